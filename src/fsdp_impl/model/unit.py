"""A unit is what one `fully_shard` call makes: modules whose weights are gathered together."""

from __future__ import annotations

import copy
import threading
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from fsdp_impl.comm.custom import Collectives
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.comm.settings import Settings, settings_for
from fsdp_impl.errors import FSDPError
from fsdp_impl.precision import MixedPrecision

UNIT = "_fsdp_impl_unit"


@dataclass(eq=False, repr=False)
class Unit:
    """Some modules, and what the user asked for them. What follows from that is a `Structure`."""

    modules: list[nn.Module]
    mesh: DataMesh
    precision: MixedPrecision
    serial: tuple[int, ...] = ()  # the same on every rank, and different for every unit
    storage: Literal["sharded", "whole", "per_rank"] = "sharded"
    reshard_after_forward: bool | int | None = None
    reshard_after_backward: bool = True
    offload: bool = False
    pin_memory: bool = False
    forward_prefetch: int = 1  # how many units are gathered ahead while this one runs
    backward_prefetch: int = 1
    separate_reductions: bool = False  # whether they have a group of their own
    sync_gradients: bool = True
    sync_replicas: bool = True
    divide_factor: float | None = None  # also for the units below that have none
    collectives: Collectives | None = None
    only_sums: bool = False  # whether `collectives` are never asked for a mean
    registered: Literal["group", "symmetric"] | None = None  # memory; see `comm/registered.py`
    born_on_meta: bool = False
    default_keep_gathered: int | str | None = None  # `install`'s. The root's counts.

    # These hold for the whole model, whichever unit was given them.
    grad_reduction: str | None = None
    reproducible: bool | None = None
    static_graph: bool | None = None
    keep_gathered: int | str | None = None

    parent: Unit | None = None
    active: bool = False  # while its modules hold gathered weights
    copies_made: int = 0
    turn: threading.RLock = field(default_factory=threading.RLock)  # held while a root is called
    settings: Settings = field(init=False)

    def __post_init__(self) -> None:
        self.settings = settings_for(self.mesh)

    @property
    def root(self) -> Unit:
        """The outermost unit around this one, or this one."""
        return self if self.parent is None else self.parent.root

    @property
    def stays_whole(self) -> bool:
        """Whether FSDP2 would leave its weights gathered after a forward, for a loss to read."""
        choice = self.reshard_after_forward
        return choice is False or (choice is None and self.parent is None)

    def pins(self, shard: Tensor) -> bool:
        """Whether an offloaded shard is pinned, and not a cast of it. See [Note: Offload]."""
        compute = self.precision.param_dtype or shard.dtype
        is_cast = type(shard) is Tensor and compute.itemsize < shard.dtype.itemsize
        return self.pin_memory and self.mesh.device.type != "cpu" and not is_cast

    def near_group(self, mesh: DataMesh) -> ProcessGroup | None:
        """With an integer reshard_after_forward, the ranks that keep a copy between them."""
        choice = self.reshard_after_forward
        return mesh.near_group(choice) if type(choice) is int else None

    def __deepcopy__(self, memo: dict[int, Any]) -> Unit:
        self.copies_made += 1
        twin = memo[id(self)] = object.__new__(Unit)
        vars(twin).update(vars(self))
        twin.serial = (*self.serial, self.copies_made)
        twin.active, twin.copies_made, twin.turn = False, 0, threading.RLock()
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


def model_wide(units: dict[Unit, str], option: str) -> Any:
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
