"""One sharded parameter, however many modules hold it."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from fsdp_impl._torch import engine as internals
from fsdp_impl.layout import ShardLayout

if TYPE_CHECKING:
    from fsdp_impl.model.bucket import Bucket, Part
    from fsdp_impl.model.table import Origin
    from fsdp_impl.model.unit import Unit


class ShardedParam:
    """A parameter in its three forms.

    `param` is the DTensor at rest. The *whole* is its shards joined, a plain tensor. The *weight*
    is what a forward sees: the whole, as a DTensor again if it is also tensor-parallel.
    """

    bucket: Bucket
    part: Part
    position: int  # in the bucket

    def __init__(
        self,
        name: str,
        param: Tensor,
        unit: Unit,
        origin: Origin | None,
        module: torch.nn.Module,
    ) -> None:
        self.name, self.param, self.unit, self.module = name, param, unit, module
        self.spec = internals.spec_of(param)
        self._mesh_dims = unit.mesh.device_mesh.ndim
        placement = self.spec.placements[self._mesh_dims - 1]
        self.replicated = placement.is_replicate()
        self._tensor_parallel_mesh = origin.tensor_parallel_mesh if origin else None
        shape = origin.shape if origin and self._tensor_parallel_mesh else tuple(param.shape)
        self.stride = origin.stride if origin and origin.shape == shape else None
        if self.replicated or unit.mesh.shards == 1:
            self.layout, self.rank = ShardLayout(shape, 1), 0
        else:
            self.layout = ShardLayout(shape, unit.mesh.shards, placement.dim)  # type: ignore[attr-defined]
            self.rank = unit.mesh.shard_rank
        self.extended = hasattr(self.local, "fsdp_pre_all_gather")
        self.exposed: Tensor | None = None  # the weight, while the user is shown it

    @property
    def local(self) -> Tensor:
        return internals.local_of(self.param)

    @property
    def compute_dtype(self) -> torch.dtype:
        # Normalisation kernels want the weight in the dtype of the running statistics.
        if not self.param.is_floating_point() or internals.keeps_running_statistics(self.module):
            return self.param.dtype
        return self.unit.precision.param_dtype or self.param.dtype

    @cached_property
    def specs(self) -> tuple[internals.Spec, ...]:
        """Of a gradient, indexed by `Pending`: reduced, unsummed over replicas, unsummed."""
        placements, dims = self.spec.placements, self._mesh_dims
        partial = [(*[Partial("sum")] * count, *placements[count:]) for count in (dims - 1, dims)]
        mesh, shape, dtype = self.spec.mesh, self.param.shape, self.param.dtype
        return (self.spec, *(internals.make_spec(mesh, each, shape, dtype) for each in partial))

    def weight_from(self, whole: Tensor) -> Tensor:
        """A new tensor on the memory of `whole`, free to be given a place in a graph."""
        weight = whole.detach()
        if self._tensor_parallel_mesh is not None:
            placements = self.spec.placements[self._mesh_dims :]
            mesh, shape = self._tensor_parallel_mesh, self.param.shape
            weight = internals.wrap(
                weight, internals.make_spec(mesh, placements, shape, whole.dtype)
            )
        if len(vars(self.param)) > 1:
            vars(weight).update(internals.user_attributes(self.param))
        return weight

    def whole_from(self, gradient: Tensor) -> Tensor:
        """A weight or its gradient as a dense tensor that is no DTensor."""
        if type(gradient) is Tensor:
            return gradient if gradient.layout is torch.strided else gradient.to_dense()
        if isinstance(gradient, DTensor):
            placements = self.spec.placements[self._mesh_dims :]
            gradient = gradient.redistribute(placements=placements).to_local()
        return gradient.wait() if hasattr(gradient, "wait") else gradient
