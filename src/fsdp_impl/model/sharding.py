"""Replacing a module's parameters with their shards."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard

from fsdp_impl import quantised
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch import patches
from fsdp_impl._torch.modules import stored_parameters
from fsdp_impl.comm.handshake import copy_first_ranks
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.errors import FSDPError
from fsdp_impl.layout import ShardLayout, merge_neighbours
from fsdp_impl.model.loading import shard_loaded_tensors
from fsdp_impl.model.placement import ModelParallel, Storage
from fsdp_impl.model.table import Origin, ParameterTable
from fsdp_impl.model.unit import Unit
from fsdp_impl.precision import has_own_grad_dtype, keeps_dtype
from fsdp_impl.resting import old_aliases
from fsdp_impl.resting.tensor import Resting, put_to_rest

PlacementFn = Callable[[nn.Parameter], Any]

# On a parameter that sharding has replaced: its name, the DTensor in its place, and its `Origin`.
SUCCESSOR = "_fsdp_impl_successor"
_OF_SOME_RANKS = "_fsdp_impl_of_some_ranks"  # on a sharded parameter: its name


@dataclass(frozen=True, eq=False)
class Sharding:
    """How one parameter will be sharded. Making one checks it, and changes nothing."""

    name: str
    param: Tensor
    dim: int | None  # None keeps it whole
    spec: internals.Spec
    origin: Origin

    @classmethod
    def of(cls, name: str, param: Tensor, unit: Unit, choose: PlacementFn | None) -> Sharding:
        """The plan for `param` in `unit`, on the dimension that `choose` gives."""
        if nn.parameter.is_lazy(param):
            raise FSDPError(f"{name} has no shape yet. Run the lazy module once before sharding.")
        if param.layout is not torch.strided:
            raise FSDPError(f"{name} is sparse. Make it dense, or pass it in ignored_params.")
        data, dim = _choose(name, param, unit, choose)
        whole = internals.local_or_plain(param).detach()
        quantised.check_format(name, param, dim)
        _check_gather_hooks(whole, name, dim or 0)
        split = ModelParallel.of(name, param, data.full)
        mesh, placements, data_dims = Storage.of(name, data, split, dim)
        stride = None if whole.is_contiguous() else torch.empty_like(whole, device="meta").stride()
        keeps = keeps_dtype(unit.precision, name, param)
        origin = Origin(
            tuple(whole.shape), stride, mesh, data, data_dims, split, unit.offload, keeps
        )
        spec = internals.make_spec(mesh, placements, (split or param).shape, param.dtype)
        return cls(name, param, dim, spec, origin)

    def cut(self, unit: Unit, whole: Tensor) -> nn.Parameter:
        """A new parameter with this rank's shard of `whole`."""
        mesh, layout = self.origin.data_mesh, ShardLayout(self.origin.shape, 1)
        if self.dim is not None:
            layout = ShardLayout(self.origin.shape, mesh.shards, self.dim)
        local = quantised.shard(whole, layout, mesh.shard_rank)
        if not local.is_meta:
            local = local.to("cpu" if unit.offload else mesh.device)
            if unit.pins(local):
                local = local.pin_memory()
        sharded = nn.Parameter(internals.wrap(local, self.spec), self.param.requires_grad)
        if mesh != unit.mesh and self.origin.mesh.size() < unit.mesh.size:
            vars(sharded)[_OF_SOME_RANKS] = self.name
        return sharded

    def succeed(self, sharded: nn.Parameter) -> None:
        """Hand attributes and hooks to `sharded`, and leave a pointer for ties in later units."""
        of_subclass = vars(self.param.detach())  # its inner tensors are attributes too
        attributes = internals.user_attributes(self.param).items()
        vars(sharded).update({name: value for name, value in attributes if name not in of_subclass})
        vars(sharded).update(quantised.marks(self.param))
        internals.move_gradient_hooks(self.param, sharded)
        if has_own_grad_dtype(self.param):
            sharded.grad_dtype = self.param.grad_dtype
        vars(self.param)[SUCCESSOR] = (self.name, sharded, self.origin)


def cut_all(
    shardings: Iterable[Sharding], unit: Unit, *, from_first_rank: bool
) -> dict[Sharding, nn.Parameter]:
    """Shards of the first rank's values, or of this one's. Large wholes are moved one at a time."""
    by_mesh: dict[DataMesh, list[Sharding]] = {}
    for sharding in shardings:
        by_mesh.setdefault(sharding.origin.data_mesh, []).append(sharding)
    shards = {}
    for mesh, of_mesh in by_mesh.items():
        sizes = [math.prod(each.origin.shape) * each.param.dtype.itemsize for each in of_mesh]
        for run in merge_neighbours(sizes, unit.settings.sizes.alone):
            some = of_mesh[run.start : run.stop]
            wholes = {each.name: internals.local_or_plain(each.param).detach() for each in some}
            if from_first_rank:
                wholes = {name: whole.to(mesh.device) for name, whole in wholes.items()}
                copy_first_ranks(wholes, mesh)
            shards.update({each: each.cut(unit, wholes[each.name]) for each in some})
    return shards


def refuse_unplaced_experts(params: Iterable[Tensor], task: str) -> None:
    """Nothing says how such a parameter relates to the one that other ranks hold instead."""
    marks = map(methodcaller("get", _OF_SOME_RANKS), map(vars, params))
    if name := next(filter(None, marks), None):
        raise FSDPError(
            f"Cannot {task}: {name} lies on only some of its unit's ranks, and the others may hold "
            "other experts in its place. Make the experts one DTensor on the expert-parallel mesh "
            "before sharding."
        )


def install(module: nn.Module, name: str, sharded: Tensor, origin: Origin) -> None:
    if not isinstance(internals.own_parameters(module), ParameterTable) or not (
        ParameterTable.of(module).origins
    ):
        module.register_load_state_dict_pre_hook(shard_loaded_tensors)
        module.register_state_dict_pre_hook(_refuse_lost_writes)
    patches.introduce_tensor_class(Resting)
    table = ParameterTable.of(module)
    table[name], table.origins[name] = put_to_rest(sharded), origin
    table.refuse_lost_writes("")
    if isinstance(module, nn.RNNBase):
        vars(module)["flatten_parameters"] = _leave_weights_in_place
        internals.refresh_rnn(module)


def _leave_weights_in_place() -> None:
    """Moving gathered weights would look like a write. cuDNN copies them for each call instead."""


def _choose(
    name: str, param: Any, unit: Unit, choose: PlacementFn | None
) -> tuple[DataMesh, int | None]:
    """The mesh that `param` is sharded over, and the dimension of it that is cut."""
    has_rows = param.ndim > 0 and quantised.can_be_cut(param)
    mesh, sharded = unit.mesh, unit.storage == "sharded" and has_rows
    placement: Any = choose(param) if choose and sharded else None
    if info := getattr(placement, "mesh_info", None):  # torch's ShardPlacementResult
        dims, placement = getattr(info, "dp_mesh_dims", None), placement.placement
        mesh = DataMesh.of(info.mesh if dims is None else info.spmd_mesh, dims)
    only_replicates = mesh.full is not None and not mesh.full.shard
    return mesh, _dim_of(name, param, placement) if sharded and not only_replicates else None


def _dim_of(name: str, param: Tensor, placement: Any) -> int | None:
    if placement is None:
        return 0
    if isinstance(placement, Replicate):
        return None
    if type(placement) is not Shard:
        raise FSDPError(
            f"shard_placement_fn returned {placement!r} for {name}, but must return Shard(dim), "
            "Replicate(), a ShardPlacementResult or None."
        )
    if not -param.ndim <= placement.dim < param.ndim:
        raise FSDPError(
            f"shard_placement_fn returned {placement!r} for {name}, which has only "
            f"{param.ndim} dimensions."
        )
    return placement.dim % param.ndim


def _check_gather_hooks(local: Any, name: str, shard_dim: int) -> None:
    hooks = [hasattr(local, f"fsdp_{when}_all_gather") for when in ("pre", "post")]
    if not any(hooks):
        return
    if not all(hooks):
        raise FSDPError(
            f"{name} is a {type(local).__name__}, which must define both fsdp_pre_all_gather and "
            "fsdp_post_all_gather, or neither."
        )
    if len(inspect.signature(local.fsdp_pre_all_gather).parameters) not in (1, 5):
        raise FSDPError(
            f"fsdp_pre_all_gather of {name} must take (mesh) or "
            "(mesh, outer_size, outer_stride, module, mp_policy)."
        )
    if shard_dim:
        raise FSDPError(
            f"{name} has all-gather hooks, whose results are joined along dimension 0. Have "
            "shard_placement_fn return None or Shard(0) for it."
        )


def _refuse_lost_writes(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    if isinstance(table := internals.own_parameters(module), ParameterTable):
        table.refuse_lost_writes(prefix)
        if old_aliases.watched:
            old_aliases.refuse_lost_writes(stored_parameters(module).values())
