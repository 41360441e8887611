"""Making units, and keeping their weights alike on all ranks."""

import functools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fsdp_impl._torch.modules import stored_parameters
from fsdp_impl.harness._torch import scripts as internals
from fsdp_impl.harness.scripts.reference.casting import (
    begin_casting,
    cast_inputs,
    cast_outputs,
    end_casting,
    has_hooks,
    mesh_of_one,
)
from fsdp_impl.harness.scripts.reference.modules import replicated_class
from fsdp_impl.harness.scripts.reference.units import (
    MESHES,
    UNIT,
    Meshes,
    Unit,
    Unsupported,
    all_reduce,
    by_mesh,
    current_sites,
    live_units,
    local_values,
)


def fully_shard(
    modules: list[nn.Module],
    mesh: DeviceMesh,
    device: torch.device,
    *,
    mp_policy: Any = None,
    ignored_params: Iterable[Tensor] | None = None,
    shard_placement_fn: Any = None,
    grad_reduction: str | None = None,
    dp_mesh_dims: Any = None,
    **options_that_change_no_result: Any,
) -> None:
    """Make a unit of `modules`. All ranks start from the first one's parameters and buffers."""
    if dp_mesh_dims is not None:
        raise Unsupported("dp_mesh_dims needs DTensors")
    unit = Unit(mesh, mp_policy, grad_reduction == "sum")
    ignored = set(map(id, ignored_params or ()))
    for module in modules:
        for holder in _own_modules(module):
            _take_parameters(holder, mesh, device, ignored, shard_placement_fn)
            _take_buffers(holder, mesh, device, getattr(mp_policy, "buffer_dtype", None))
            internals.mark_as_sharded(holder, True)
            own = stored_parameters(holder).values()
            if getattr(mp_policy, "param_dtype", None) or any(map(has_hooks, own)):
                holder.register_forward_pre_hook(begin_casting, prepend=True)
                holder.register_forward_hook(end_casting, always_call=True)
        for inner in module.modules():
            if UNIT in vars(inner):
                vars(inner)[UNIT].is_root = False
        vars(module)[UNIT] = unit
        module.__class__ = replicated_class(type(module))  # type: ignore[arg-type]
        module.register_forward_pre_hook(cast_inputs, prepend=True, with_kwargs=True)
        module.register_forward_hook(cast_outputs)
        live_units[id(module)] = module


def _own_modules(module: nn.Module) -> Iterator[nn.Module]:
    if UNIT not in vars(module):
        yield module
        for child in module.children():
            yield from _own_modules(child)


@torch.no_grad()
def _take_parameters(
    holder: nn.Module, mesh: DeviceMesh, device: torch.device, ignored: set[int], place: Any
) -> None:
    meshes = vars(holder).setdefault(MESHES, Meshes())
    for name, parameter in stored_parameters(holder).items():
        if id(parameter) in ignored:
            meshes[name] = None
            continue
        if isinstance(parameter, DTensor) and has_hooks(parameter.to_local()):
            raise Unsupported("a weight has both all-gather hooks and tensor parallelism")
        if has_hooks(parameter):
            mesh_of_one(device.type)  # now, while all ranks are here to make it
        if place and (info := getattr(place(parameter), "mesh_info", None)):
            meshes[name] = info.mesh
        if not parameter.is_meta:
            if not isinstance(parameter, DTensor) and parameter.device != device:
                _move(parameter, device)
            _copy_first_rank(parameter, meshes.get(name, mesh).get_all_groups())


def _move(parameter: Tensor, device: torch.device) -> None:
    """In place, so that ties last."""
    if has_hooks(parameter):
        moved = nn.Parameter(parameter.to(device), parameter.requires_grad)
        torch.utils.swap_tensors(parameter, moved)
    else:
        parameter.data = parameter.to(device)


def _take_buffers(
    holder: nn.Module, mesh: DeviceMesh, device: torch.device, dtype: torch.dtype | None
) -> None:
    for buffer in holder.buffers(recurse=False):
        if dtype and buffer.is_floating_point():
            buffer.data = buffer.to(dtype)
        if not (buffer.is_meta or isinstance(buffer, DTensor)):
            buffer.data = buffer.to(device)
            _copy_first_rank(buffer, mesh.get_all_groups())


def _copy_first_rank(tensor: Tensor, groups: list[Any]) -> None:
    local = local_values(tensor)
    if local.numel():
        sent = local.clone(memory_format=torch.contiguous_format)
        for group in groups:
            dist.broadcast(sent.view(-1).view(torch.uint8), group=group, group_src=0)
        if not torch.equal(sent, local):  # an expanded buffer cannot be written to
            local.copy_(sent)


def seeds_differ(mesh: DeviceMesh) -> bool:
    seed = torch.initial_seed() >> 1 ^ (torch.initial_seed() & 1) << 40
    seeds = torch.tensor([seed, -seed], device=mesh.device_type)
    all_reduce(seeds, mesh, dist.ReduceOp.MAX)
    return bool(seeds.sum())


@torch.no_grad()
def join_draws(model: nn.Module) -> bool:
    """Give each weight the rows that their owners hold, if ranks have different seeds.

    That is what drawing weights after sharding then means. Returns whether any weight changed.
    """
    modules, changed = set(model.modules()), False
    for mesh, sites in by_mesh(s for s in current_sites() if s.holder in modules).items():
        *replicas, shards = mesh.get_all_groups()
        for site in sites if seeds_differ(mesh) else ():
            rows = torch.atleast_1d(local_values(site.parameter))
            if rows.is_floating_point() and rows.element_size() > 1:
                size = math.ceil(len(rows) / shards.size())
                mine = slice(shards.rank() * size, (shards.rank() + 1) * size)
                joined = rows.new_zeros(rows.shape)
                joined[mine] = rows[mine]
                dist.all_reduce(joined, group=shards)
                _copy_first_rank(joined, replicas)
                changed |= not torch.equal(joined, rows)
                rows.copy_(joined)
    return changed


def load_weights(model: Any, source: Any, revision: str | None, device: torch.device) -> None:
    """What `auto_shard(weights=...)` does, by transformers' own loader or by names."""
    dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
    if hasattr(model, "config_class") and hasattr(model, "from_pretrained"):
        options = {"config": model.config, "revision": revision, "output_loading_info": True}
        dtype = functools.reduce(torch.promote_types, dtypes.values())
        with torch.random.fork_rng(devices=[]):
            loaded, found = model._plain_class.from_pretrained(source, dtype=dtype, **options)
        stored = dict((*loaded.state_dict().items(), *loaded.named_buffers(remove_duplicate=False)))
        stored = {name: t for name, t in stored.items() if name not in found["missing_keys"]}
    else:
        files = sorted(Path(source).glob("*.safetensors"))
        stored = {name: tensor for file in files for name, tensor in load_file(file).items()}
    if missing := model.state_dict().keys() - stored.keys():
        raise Unsupported(f"weights= has no tensor with the name {min(missing)}")
    if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        model.to_empty(device=device)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name in stored:
            tensor.detach().copy_(stored[name])


@contextmanager
def unsharded(model: nn.Module, *, writeback: bool = False) -> Iterator[None]:
    """Changes to the weights are dropped, or with `writeback` the first rank's are kept."""
    modules = set(model.modules())
    sites = [site for site in current_sites() if site.holder in modules]
    kept = [] if writeback else [(p, p.detach().to("cpu", copy=True)) for _, _, p, _ in sites]
    for module in modules:
        internals.mark_as_sharded(module, False)
    try:
        yield
    finally:
        for module in modules:
            internals.mark_as_sharded(module, True)
        for parameter, values in kept:
            parameter.data.copy_(values)
    for site in sites if writeback else ():
        _copy_first_rank(site.parameter, site.unit.mesh.get_all_groups())
