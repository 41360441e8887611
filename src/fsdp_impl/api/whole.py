"""`unsharded`: the whole model on every rank, for a while."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError, by_rank, some
from fsdp_impl.model.loading import LOADED
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.unit import Unit, units_in
from fsdp_impl.protocol.meeting import meet
from fsdp_impl.runtime import roots
from fsdp_impl.runtime.call import current_passes, enclosing_unit
from fsdp_impl.runtime.passes import Passes
from fsdp_impl.runtime.unsharding import unshard


@contextmanager
def unsharded(model: nn.Module, *, writeback: bool = False) -> Iterator[None]:
    """Give `model` its whole parameters, in their stored dtype. Every rank must enter and leave.

    Inside, ranks need not wait for each other: each may run any number of forwards and backwards.
    Gradients are reduced on leaving. Changes to the parameters are dropped, or with `writeback`
    the first rank's are kept. What `load_state_dict` loads is kept either way.
    """
    by_root = _units_by_root(model)
    if writeback:
        _refuse_extensions(by_root)
    with ExitStack() as stack:
        views = {}
        for passes, units in by_root.items():
            for earlier in [view for view in passes.views.open if not view.scoped]:
                passes.views.end(earlier)
            if not passes.views.open:
                stack.enter_context(_generating_alone(passes, units))
            views[passes] = unshard(passes, units, scoped=True)
            stack.callback(passes.drop_copies)
            stack.callback(passes.views.end, views[passes])
        yield
        for passes, view in views.items():
            if writeback:
                passes.views.write_back(view.params)
            elif passes.structure.index.restructured():
                raise FSDPError(
                    f"Modules of {passes.structure.name} were added, removed or replaced inside "
                    "unsharded(). That stays, while changes to the weights are dropped, so a merge "
                    "of adapters is lost. Pass writeback=True."
                )
            else:
                passes.views.write_back(_loaded(passes, view.params))
    for passes in by_root:
        if not passes.views.solo_units:
            passes.reduce_unsynced("the exit from unsharded()", force_sync=False)


def _loaded(passes: Passes, params: list[ShardedParam]) -> list[ShardedParam]:
    """Those that the first rank has loaded. No other rank may have loaded more."""
    ours = {param.name for param in params if vars(passes.views.shown[param]).pop(LOADED, False)}
    team, doing = passes.structure.mesh.team, "leave unsharded()"
    theirs = meet(team, doing, doing, sorted(ours))
    first = set(theirs.get(team.ranks[0], ours))
    if more := {rank: some(lost) for rank, names in theirs.items() if (lost := set(names) - first)}:
        raise FSDPError(
            f"Inside unsharded(), some ranks have loaded what the first has not:{by_rank(more)}\n"
            "Only the first rank's values can be kept. Load there, or on every rank."
        )
    return [param for param in params if param.name in first]


def _units_by_root(model: nn.Module) -> dict[Passes, list[Unit]]:
    of_root: dict[Unit, Passes] = {}
    by_root: dict[Passes, list[Unit]] = {}
    for unit in filter(None, (enclosing_unit(model), *units_in(model))):
        if unit.root not in of_root:
            if (running := roots.passes_of(unit)) and running.computing:
                raise FSDPError(
                    "unsharded() cannot be entered during the model's own forward or backward. "
                    "There, reading a weight gathers it."
                )
            passes = current_passes(unit)  # first, since it may find the unit a root of its own
            of_root[unit.root] = passes
        by_root.setdefault(of_root[unit.root], []).append(unit)
    return by_root


def _refuse_extensions(by_root: dict[Passes, list[Unit]]) -> None:
    for passes, units in by_root.items():
        parts = (part for unit in units for part in passes.structure.parts_of[unit])
        for param in (param for part in parts for param in part.bucket.extended):
            raise FSDPError(
                f"{param.name} is gathered through its own hooks, which may lose precision, so it "
                "cannot be written back. Change its shard in place instead."
            )


@contextmanager
def _generating_alone(passes: Passes, units: list[Unit]) -> Iterator[None]:
    modules = [module for unit in units for module in passes.structure.index.modules[unit]]
    for module in modules:
        internals.announce_collective_forward(module, False)
    try:
        yield
    finally:
        for module in modules:
            internals.announce_collective_forward(module, True)
