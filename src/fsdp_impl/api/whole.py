"""`unsharded`: the whole model on every rank, for a while."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.unit import Unit, units_in
from fsdp_impl.runtime.call import current_tree, enclosing_unit
from fsdp_impl.runtime.passes import Tree
from fsdp_impl.runtime.views import UnshardedView


@contextmanager
def unsharded(model: nn.Module, *, writeback: bool = False) -> Iterator[None]:
    """Give `model` its whole parameters, in their stored dtype. Every rank must enter and leave.

    Inside, ranks need not wait for each other: each may run any number of forwards and backwards.
    Gradients are reduced on leaving. Changes to the parameters are dropped, or with `writeback`
    the first rank's are kept.
    """
    by_tree = _units_by_tree(model)
    if writeback:
        _refuse_extensions(by_tree)
    with ExitStack() as stack:
        exposures = []
        for tree, units in by_tree.items():
            for earlier in [each for each in tree.exposures if not each.scoped]:
                earlier.end()
            if not tree.exposures:
                stack.enter_context(_generating_alone(tree, units))
            exposures.append(exposure := UnshardedView(tree, units, scoped=True))
            stack.callback(exposure.end)
        yield
        for exposure in exposures:
            if writeback:
                exposure.write_back()
            elif exposure.tree.survey.restructured():
                raise FSDPError(
                    f"Modules of {exposure.tree.name} were added, removed or replaced inside "
                    "unsharded(). That stays, while changes to the weights are dropped, so a merge "
                    "of adapters is lost. Pass writeback=True."
                )
    for tree in by_tree:
        if not tree.self_sufficient:
            tree.settle("the exit from unsharded()", force_sync=False)


def _units_by_tree(model: nn.Module) -> dict[Tree, list[Unit]]:
    trees: dict[Unit, Tree] = {}
    by_tree: dict[Tree, list[Unit]] = {}
    for unit in filter(None, (enclosing_unit(model), *units_in(model))):
        if unit.root not in trees:
            running = unit.root.tree
            if running is not None and (running.depth or running.recomputing):
                raise FSDPError(
                    "unsharded() cannot be entered during the model's own forward or backward. "
                    "There, reading a weight gathers it."
                )
            tree = current_tree(unit)
            trees[unit.root] = tree
        by_tree.setdefault(trees[unit.root], []).append(unit)
    return by_tree


def _refuse_extensions(by_tree: dict[Tree, list[Unit]]) -> None:
    for tree, units in by_tree.items():
        for slot in (s for u in units for part in tree.parts_of[u] for s in part.bucket.extended):
            raise FSDPError(
                f"{slot.name} is gathered through its own hooks, which may lose precision, so it "
                "cannot be written back. Change its shard in place instead."
            )


@contextmanager
def _generating_alone(tree: Tree, units: list[Unit]) -> Iterator[None]:
    modules = [module for unit in units for module in tree.survey.modules[unit]]
    for module in modules:
        internals.announce_collective_forward(module, False)
    try:
        yield
    finally:
        for module in modules:
            internals.announce_collective_forward(module, True)
