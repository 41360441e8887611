"""The weights and inputs that a forward computes with: mixed precision, and all-gather hooks."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fsdp_impl.harness._torch.training import BatchNorm, stand_in
from fsdp_impl.harness.scripts.reference.units import UNIT, Site, current_sites, live_units
from fsdp_impl.harness.tensors import cast_floats

_casts: list[ExitStack] = []  # one for each module that is being called
cast_modules: set[nn.Module] = set()  # modules that hold copies in their compute dtype


def has_hooks(parameter: Tensor) -> bool:
    return hasattr(parameter, "fsdp_pre_all_gather")


@functools.cache
def mesh_of_one(device_type: str) -> DeviceMesh:
    shape = (dist.get_world_size(), 1)
    return init_device_mesh(device_type, shape, mesh_dim_names=("all", "one"))["one"]


class _ThroughHooks(torch.autograd.Function):
    """What a weight's all-gather hooks make of it as one shard. Its gradient passes as it is."""

    @staticmethod
    def forward(ctx: Any, weight: Any, holder: nn.Module, policy: Any) -> Tensor:
        ctx.dtype, before = weight.dtype, weight.fsdp_pre_all_gather
        given = mesh_of_one(weight.device.type), weight.shape, weight.stride(), holder, policy
        sent, metadata = before(*given[: len(inspect.signature(before).parameters)])
        dtype = policy.param_dtype or weight.dtype
        return weight.fsdp_post_all_gather(tuple(sent), metadata, dtype)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.to(ctx.dtype), None, None


@torch.enable_grad()
def _as_computed_with(site: Site) -> Tensor:
    """BatchNorm's weights are never cast."""
    holder, _, parameter, unit = site
    policy = unit.policy or fsdp.MixedPrecisionPolicy()
    if has_hooks(parameter):
        return _ThroughHooks.apply(parameter, holder, policy)
    is_cast = parameter.is_floating_point() and not isinstance(holder, BatchNorm)
    return parameter.to(policy.param_dtype) if is_cast and policy.param_dtype else parameter


@contextmanager
def computing(within: nn.Module | None, sites: list[Site]) -> Iterator[None]:
    """Modules hold their weights in the form that a forward computes with."""
    modules = {site.holder for site in sites} if within is None else set(within.modules())
    modules -= cast_modules
    copies: dict[tuple[int, Any], Tensor] = {}
    with ExitStack() as undo:
        cast_modules.update(modules)
        undo.callback(cast_modules.difference_update, modules)
        for site in (site for site in sites if site.holder in modules):
            key = id(site.parameter), getattr(site.unit.policy, "param_dtype", None)
            if key not in copies:
                copies[key] = _as_computed_with(site)
            if copies[key] is not site.parameter:
                undo.callback(stand_in(site.holder, site.name, copies[key]))
        yield


def begin_casting(module: nn.Module, args: Any) -> None:
    _casts.append(ExitStack())
    if module not in cast_modules:
        _casts[-1].enter_context(computing(module, current_sites()))


def end_casting(module: nn.Module, args: Any, output: Any) -> None:
    _casts.pop().close()


def cast_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
    live_units.setdefault(id(module), module)  # a deep copy is first seen here
    unit = vars(module)[UNIT]
    at_the_root = unit.is_root and getattr(unit.policy, "cast_root_forward_inputs", False)
    if unit.policy and unit.policy.param_dtype and (unit.policy.cast_forward_inputs or at_the_root):
        return cast_floats((args, kwargs), unit.policy.param_dtype)
    return None


def cast_outputs(module: nn.Module, args: Any, output: Any) -> Any:
    dtype = getattr(vars(module)[UNIT].policy, "output_dtype", None)
    return cast_floats(output, dtype) if dtype else None


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    if UNIT not in vars(module):
        return
    method = getattr(module, method_name)

    @functools.wraps(method)
    def as_a_forward(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = cast_inputs(module, args, kwargs) or (args, kwargs)
        with computing(module, current_sites()):
            output = method(*args, **kwargs)
        cast = cast_outputs(module, args, output)
        return output if cast is None else cast

    setattr(module, method_name, as_a_forward)
