"""Adding the ranks' gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fsdp_impl.harness._torch import scripts as internals
from fsdp_impl.harness.scripts.reference.casting import cast_modules, computing
from fsdp_impl.harness.scripts.reference.units import (
    Site,
    Unsupported,
    all_reduce,
    by_mesh,
    current_sites,
    local_values,
)


class Reducer:
    """Stands in for autograd's two entry points.

    As a control, it adds and takes norms in another precision: in 16 bits where the script's policy
    allows that, and otherwise in float64.
    """

    def __init__(self, control: bool) -> None:
        self._control = control
        self._backward, self._grad = torch.autograd.backward, torch.autograd.grad
        self._running = False

    def install(self) -> None:
        """For the rest of the process."""
        vars(torch.autograd).update(backward=self._reducing_backward, grad=self._reducing_grad)
        if self._control:
            internals.wrap_total_norm(_in_float64)

    @contextmanager
    def _autograd(self, sites: list[Site]) -> Iterator[None]:
        self._running = True
        try:
            with computing(None, sites):  # for recomputations
                yield
        finally:
            self._running = False

    def _reducing_backward(self, *args: Any, **kwargs: Any) -> None:
        if self._running or cast_modules:  # inside a reentrant checkpoint, or a forward
            return self._backward(*args, **kwargs)
        sites = current_sites()
        trained = by_mesh(site for site in sites if site.parameter.requires_grad)
        earlier = {site.parameter: site.parameter.grad for s in trained.values() for site in s}
        for parameter in earlier:
            parameter.grad = None
        try:
            with self._autograd(sites), internals.without_hooks(earlier):
                self._backward(*args, **kwargs)
            new = {parameter: parameter.grad for parameter in earlier}
        finally:
            for parameter, gradient in earlier.items():
                parameter.grad = gradient
        for mesh, group in trained.items():
            for site in _used(mesh, group, [new[site.parameter] for site in group]):
                self._backward(site.parameter, self._reduce(site, new.pop(site.parameter)))

    def _reducing_grad(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._running or cast_modules or isinstance(inputs, dict):
            return self._grad(outputs, inputs, *args, **kwargs)
        inputs = list(inputs) if not isinstance(inputs, Tensor) else [inputs]
        sites = {id(site.parameter): site for site in current_sites()}
        with self._autograd(current_sites()):
            found = list(self._grad(outputs, inputs, *args, **kwargs))
        for number, tensor in enumerate(inputs):
            site, gradient = sites.get(id(tensor)), found[number]
            if site and gradient is not None and gradient.requires_grad:
                raise Unsupported("the script differentiates the gradient of a parameter")
            if site and _used(site.unit.mesh, [site], [gradient]):
                found[number] = self._reduce(site, gradient)
        return tuple(found)

    @torch.no_grad()
    def _reduce(self, site: Site, gradient: Tensor | None) -> Tensor:
        parameter, unit = site.parameter, site.unit
        if gradient is None:
            gradient = torch.zeros_like(parameter)
        if isinstance(gradient, DTensor) and isinstance(parameter, DTensor):
            gradient = gradient.redistribute(placements=parameter.placements)
        gradient = (
            gradient.clone() if isinstance(gradient, DTensor) else gradient.to_dense().clone()
        )
        local = local_values(gradient)
        total = local.to(self._sum_dtype(local.dtype, unit.policy)).contiguous()
        all_reduce(total, unit.mesh)
        local.copy_(total / (unit.divide_factor or unit.mesh.size()))
        return gradient

    def _sum_dtype(self, stored: torch.dtype, policy: Any) -> torch.dtype:
        asked = (policy and (policy.reduce_dtype or policy.param_dtype)) or stored
        if self._control and asked.itemsize == 2:
            return asked
        return torch.promote_types(stored, torch.float64 if self._control else torch.float32)


def _used(mesh: DeviceMesh, sites: list[Site], gradients: list[Tensor | None]) -> list[Site]:
    """Those for which any rank has a gradient."""
    flags = [int(gradient is not None) for gradient in gradients]
    counts = torch.tensor(flags, device=mesh.device_type)
    all_reduce(counts, mesh)
    return [site for site, count in zip(sites, counts.tolist(), strict=True) if count]


def _in_float64(total_norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def wide_total_norm(tensors: Any, norm_type: Any = 2.0, *args: Any, **kwargs: Any) -> Tensor:
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        if not tensors or any(isinstance(t, DTensor) or t.is_complex() for t in tensors):
            return total_norm(tensors, norm_type, *args, **kwargs)
        order = float(norm_type)
        norms = [torch.linalg.vector_norm(t, order, dtype=torch.float64) for t in tensors]
        return total_norm(norms, order, *args, **kwargs).to(tensors[0].dtype)

    return wide_total_norm
