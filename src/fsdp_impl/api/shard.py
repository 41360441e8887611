"""`fully_shard`: making a module, or a list of modules, a unit."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import DTensor

from fsdp_impl import quantised
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.composable import is_replicated
from fsdp_impl._torch.modules import stored_parameters
from fsdp_impl._torch.versions import warn_if_untested
from fsdp_impl.api.module import make_unit_module
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.index import is_sharded, walk
from fsdp_impl.model.sharding import SUCCESSOR, PlacementFn, Sharding, install
from fsdp_impl.model.table import ParameterTable
from fsdp_impl.model.unit import Unit, model_wide, unit_of
from fsdp_impl.optim.hooks import watch_optimizers
from fsdp_impl.precision import MixedPrecision, resolve
from fsdp_impl.runtime import roots
from fsdp_impl.runtime.call import add_submodule_entries
from fsdp_impl.runtime.set_up import Draft, Site, bridge_precision, set_up
from fsdp_impl.traceable.gather import routes_of

M = TypeVar("M", bound=nn.Module | Sequence[nn.Module])

_default_keep_gathered: int | str | None = None


def fully_shard(
    module: M,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: PlacementFn | None = None,
    mp_policy: MixedPrecision | MixedPrecisionPolicy | None = None,
    offload_policy: OffloadPolicy | None = None,
    ignored_params: Iterable[nn.Parameter] | None = None,
    dp_mesh_dims: Any = None,
    grad_reduction: Literal["mean", "sum"] | None = None,
    reproducible: bool | None = None,
    keep_gathered: int | Literal["auto"] | None = None,
) -> M:
    """Shard the parameters of `module` that no inner unit holds, in place, and return it.

    Call it on every rank: on the inner modules first, then on the root, then build the optimizer.
    All ranks start from the first rank's parameters and buffers.

    Args:
        module: A module, or a list of modules that are gathered together.
        mesh: 1-D to shard, or named and 2-D to replicate and shard. By default all ranks.
        reshard_after_forward: True frees the gathered weights after the forward, False keeps them
            for the backward, and an integer keeps one copy in each group of so many ranks. None
            frees them, but for the root's and a few of the last used.
        shard_placement_fn: Gives a parameter's `Shard(dim)`, None for dimension 0, or torch's
            `ShardPlacementResult` to put it on a mesh of its own.
        mp_policy: The precision to compute and reduce in.
        offload_policy: `CPUOffloadPolicy()` keeps shards and their gradients on the CPU.
        ignored_params: Parameters that are left as they are, and not reduced.
        dp_mesh_dims: torch's `DataParallelMeshDims`, which names the data-parallel dimensions of
            a `mesh` that has others too. Parameters must then be DTensors on all of it.
        grad_reduction: "mean" (the default) or "sum" over ranks, for the whole model.
        reproducible: Add gradients in an order that no mesh changes, for the whole model.
        keep_gathered: Bytes of gathered weights that stay until the optimizer steps, whatever
            `reshard_after_forward` says, for the whole model. "auto" takes what is spare, 0 the
            least, and None no more than FSDP2 would.
    """
    warn_if_untested()
    data_mesh = DataMesh.of(mesh, dp_mesh_dims)
    draft = partial(
        draft_unit,
        module,
        data_mesh,
        reshard_after_forward=reshard_after_forward,
        shard_placement_fn=shard_placement_fn,
        mp_policy=mp_policy,
        offload_policy=offload_policy,
        ignored_params=ignored_params,
        grad_reduction=grad_reduction,
        reproducible=reproducible,
        keep_gathered=keep_gathered,
    )
    set_up(data_mesh, type(module).__name__, draft)
    watch_optimizers()
    return module


def draft_unit(
    module: Any,
    mesh: DataMesh,
    *,
    reshard_after_forward: Any = None,
    shard_placement_fn: Any = None,
    mp_policy: Any = None,
    offload_policy: Any = None,
    ignored_params: Any = None,
    grad_reduction: Any = None,
    reproducible: Any = None,
    keep_gathered: Any = None,
) -> Draft:
    """Check a call of `fully_shard` on this rank, and change nothing."""
    if grad_reduction not in (None, "mean", "sum"):
        raise FSDPError(f'grad_reduction must be "mean" or "sum", not {grad_reduction!r}.')
    if not isinstance(reproducible, bool | None):
        raise FSDPError(f"reproducible must be True or False, not {reproducible!r}.")
    if not isinstance(offload_policy, OffloadPolicy | None):
        raise FSDPError(f"offload_policy must be like CPUOffloadPolicy(), not {offload_policy!r}.")
    if not isinstance(reshard := reshard_after_forward, bool | None):
        if not isinstance(reshard, int) or reshard < 1 or mesh.shards % reshard:
            raise FSDPError(
                "reshard_after_forward must be a bool, or a group size that divides the "
                f"{mesh.shards} shards, not {reshard!r}."
            )
        reshard = {mesh.shards: True, 1: False}.get(reshard, reshard)
    fields = {
        "precision": resolve(mp_policy),
        "reshard_after_forward": reshard,
        "offload": isinstance(offload_policy, CPUOffloadPolicy),
        "pin_memory": isinstance(offload_policy, CPUOffloadPolicy) and offload_policy.pin_memory,
        "grad_reduction": grad_reduction,
        "reproducible": reproducible,
        "keep_gathered": _checked_keep_gathered(keep_gathered),
        "default_keep_gathered": _default_keep_gathered,
    }
    return UnitDraft(module, mesh, fields, shard_placement_fn, ignored_params)


def set_default_keep_gathered(value: Any) -> None:
    """For the models that are sharded from now on, unless one of their units is given its own."""
    global _default_keep_gathered
    _default_keep_gathered = _checked_keep_gathered(value)


def _checked_keep_gathered(value: Any) -> int | str | None:
    if type(value) in (int, float) and value >= 0 == value % 1:
        return int(value)
    if value not in (None, "auto"):
        raise FSDPError(f'keep_gathered must be a number of bytes, "auto" or None, not {value!r}.')
    return value


def _modules(target: Any) -> list[nn.Module]:
    given = list(target) if isinstance(target, list | tuple) else [target]
    if not given or not all(isinstance(module, nn.Module) for module in given):
        raise FSDPError(f"fully_shard takes a module or a list of modules, not {target!r:.80}.")
    for module in given:
        if unit_of(module) is not None:
            raise FSDPError(f"This {type(module).__name__} is sharded already. Shard it only once.")
        for name, inner in module.named_modules():
            is_torchs = unit_of(inner) is None and isinstance(inner, fsdp.FSDPModule)
            if is_torchs and (inner is module or not is_replicated(inner)):
                raise FSDPError(
                    f"{name or 'This module'} was sharded by torch's fully_shard. Use fsdp_impl's "
                    "for every unit of a model."
                )
            if isinstance(inner, internals.ScriptModule) and stored_parameters(inner):
                raise FSDPError(
                    f"{name or 'This module'} is TorchScript, which cannot be given gathered "
                    "weights. Shard the module that it was made from, and use torch.compile."
                )
            if routes_of(inner):
                raise FSDPError(
                    f"{name or 'This module'} is under data_parallel already. Use that or "
                    "fully_shard, not both."
                )
    inside = {inner for module in given for inner in module.modules() if inner is not module}
    return [module for module in dict.fromkeys(given) if module not in inside]


class UnitDraft(Draft):
    """The draft of a unit of the eager engine, with `fields` as its options."""

    def __init__(
        self, target: Any, mesh: DataMesh, fields: Any, choose: PlacementFn | None, ignored: Any
    ) -> None:
        unit = Unit(_modules(target), mesh, **fields)
        self._ignored = {id(param): param for param in ignored or ()}
        if not all(isinstance(param, Tensor) for param in self._ignored.values()):
            raise FSDPError("ignored_params must hold parameters, not names or modules.")
        found = list(walk(unit.modules))
        self._own = {module: prefix for prefix, module, inner in found if inner is None}
        self._inner = {inner: prefix.removesuffix(".") for prefix, _, inner in found if inner}
        quantised.prepare_layers(self._own, mesh.device)
        super().__init__(unit, self._own, [f"{name} is {value}" for name, value in fields.items()])
        self.params = [site for site in self.params if self._takes(site, choose)]
        family = {unit: "this unit"}
        for module in unit.modules:
            family |= {u: name for name, m in module.named_modules() if (u := unit_of(m))}
        for option in ("grad_reduction", "reproducible", "keep_gathered"):
            model_wide(family, option)

    def facts(self) -> list[str]:
        return [*super().facts(), *(f"{name} is a unit" for name in self._inner.values())]

    def _takes(self, site: Site, choose: PlacementFn | None) -> bool:
        """Plan the sharding of a parameter, if it needs one. False if its site is done already."""
        path, module, name, param = site
        table = internals.own_parameters(module)
        origin = table.origins.get(name) if isinstance(table, ParameterTable) else None
        if id(param) in self._ignored:
            return True
        if is_sharded(param, self.unit, origin):
            return False
        if SUCCESSOR in vars(param):
            first, _, origin = vars(param)[SUCCESSOR]
            if origin.data_mesh != self.unit.mesh and not (origin.model_parallel or choose):
                raise FSDPError(
                    f"{path} is tied to {first}, which is sharded on another mesh. Give both "
                    "units the same mesh."
                )
        elif id(param) not in self.shardings:
            self.shardings[id(param)] = Sharding.of(path, param, self.unit, choose)
        return True

    def _place(self, site: Site, on_meta: bool) -> Tensor:
        return site.tensor if isinstance(site.tensor, DTensor) else super()._place(site, on_meta)

    def _install(self) -> None:
        unit = self.unit
        for _, module, name, param in self.params:
            if id(param) in self._ignored:
                ParameterTable.of(module).ignored.add(name)
            else:
                install(module, name, *vars(param)[SUCCESSOR][1:])
        quantised.adopt_layers(self._own, unit.mesh, on_meta=unit.born_on_meta)
        for inner in self._inner:
            inner.parent = inner.parent or unit
        for module in unit.modules:
            make_unit_module(module, unit)
        add_submodule_entries(unit, self._own)
        roots.outdate_around(unit)
        for module in self._own:
            internals.announce_collective_forward(module, True)
        if dtype := unit.precision.param_dtype:
            whole_units = (m for u in self._inner if u.storage != "sharded" for m in u.modules)
            for module in (*self._own, *whole_units):
                bridge_precision(module, dtype)
