"""A unit is what one `fully_shard` call makes: modules whose weights are gathered together."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from torch import nn

from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.errors import FSDPError
from fsdp_impl.precision import MixedPrecision

if TYPE_CHECKING:
    from fsdp_impl.protocol.plan import PlanBook
    from fsdp_impl.runtime.passes import Tree

UNIT = "_fsdp_impl_unit"


@dataclass(eq=False, repr=False)
class Unit:
    """What the user asked for. Everything derived from it lives in the `Tree`."""

    modules: list[nn.Module]
    mesh: DataMesh
    precision: MixedPrecision
    serial: tuple[int, ...] = ()  # the same on every rank, and different for every unit
    storage: Literal["sharded", "whole", "local"] = "sharded"
    reshard_after_forward: bool | int | None = None
    reshard_after_backward: bool = True
    offload: bool = False
    pin_memory: bool = False
    sync_gradients: bool = True
    sync_replicas: bool = True
    born_on_meta: bool = False

    # These hold for the whole tree, whichever unit was given them.
    grad_reduction: str | None = None
    reproducible: bool | None = None
    divide_factor: float | None = None
    static_graph: bool | None = None

    parent: Unit | None = None
    tree: Tree | None = None
    plans: PlanBook | None = None  # of a root; they outlive a tree that one rank alone rebuilds
    steps: int = 0  # of a root: optimizer steps since its last pass
    active: bool = False
    copies_made: int = 0

    @property
    def root(self) -> Unit:
        return self if self.parent is None else self.parent.root

    @property
    def pins_shards(self) -> bool:
        return self.pin_memory and self.mesh.device.type != "cpu"

    def __deepcopy__(self, memo: dict[int, Any]) -> Unit:
        self.copies_made += 1
        twin = memo[id(self)] = Unit(**vars(self))
        twin.serial = (*self.serial, self.copies_made)
        twin.tree, twin.plans, twin.active, twin.copies_made = None, None, False, 0
        twin.modules = copy.deepcopy(self.modules, memo)
        twin.parent = copied_along(self.parent, memo)
        return twin

    def __reduce__(self) -> Any:
        raise FSDPError(
            "A sharded module cannot be pickled, because each rank holds only a part of it. Use "
            "fsdp_impl.save_checkpoint, or save fsdp_impl.full_state_dict(model)."
        )


def unit_of(module: nn.Module) -> Unit | None:
    return vars(module).get(UNIT)


def units_in(model: nn.Module) -> list[Unit]:
    return list(dict.fromkeys(filter(None, map(unit_of, model.modules()))))


def copied_along(unit: Unit | None, memo: dict[int, Any]) -> Unit | None:
    """The copy of an enclosing unit, unless only something inside it is being copied."""
    if unit is not None and any(id(module) in memo for module in unit.modules):
        return copy.deepcopy(unit, memo)
    return None


def tree_wide(units: dict[Unit, str], option: str) -> Any:
    """The one value that the named units give `option`, or None."""
    given = {getattr(unit, option): name for unit, name in units.items()}
    given.pop(None, None)
    if len(given) > 1:
        sides = " and ".join(f"{value!r} for {name}" for value, name in given.items())
        raise FSDPError(
            f"{option} holds for a whole model, but it is {sides}. Give it once, or give every "
            "unit the same value."
        )
    return next(iter(given), None)
