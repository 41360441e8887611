"""What happens around every optimizer step, by torch's global step hooks."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError
from fsdp_impl.runtime.passes import Tree, live_trees
from fsdp_impl.runtime.views import STANDS_IN_FOR

# On a parameter that sharding has replaced: its name, and the DTensor that took its place.
SUCCESSOR = "_fsdp_impl_successor"


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def refuse_gradient(name: str, successor: Tensor, gradient: Tensor) -> None:
    """A hook on a replaced parameter, which a list or a closure in the model may still hold."""
    if any(tree.awaits_backward for tree in trees_of([successor])):
        raise FSDPError(
            f"A gradient reached {name} as it was before sharding, which is no longer trained. "
            "The model keeps that old tensor somewhere, such as in a list, a closure or a tie to "
            "a module outside every unit. Read it from its module when it is needed."
        )


def trees_of(params: Iterable[Tensor]) -> list[Tree]:
    """In the same order on every rank."""
    ids = set(map(id, params))
    trees = [t for t in live_trees if t.root.tree is t and not ids.isdisjoint(t.survey.slots)]
    return sorted(trees, key=lambda tree: tree.root.serial)


def prepare_to_read_gradients(params: list[Tensor], reader: str) -> list[Tree]:
    """Make `.grad` of each parameter the finished gradient. Returns the trees that they are in."""
    for param in params:
        if SUCCESSOR in vars(param) and param.requires_grad:
            raise FSDPError(
                f"{reader} was given {vars(param)[SUCCESSOR][0]} as it was before sharding, which "
                "the model no longer trains. Take model.parameters(), and build the optimizer, "
                "after sharding. If the parameter is tied to a module outside every unit, shard "
                "the root too."
            )
        if STANDS_IN_FOR in vars(param) and param.requires_grad:
            raise FSDPError(
                f"{reader} was given a gathered copy of {vars(param)[STANDS_IN_FOR]}, which holds "
                "no gradient and is not trained. Take model.parameters() outside unsharded(), or "
                "after reshard()."
            )
    trees = trees_of(params)
    for tree in trees:
        if tree.self_sufficient:
            raise FSDPError(
                f"{reader} was called inside unsharded(), where gradients are not reduced yet and "
                "the gathered weights would go stale. Leave it first."
            )
        if tree.has_unreduced and not tree.recomputing:
            tree.settle("the reduction of unsynced gradients", force_sync=True)
    return trees


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


@internals.outside_compiler
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """`args` begin with the optimizer."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    _prepare_to_step(optimizer)
    if not callable(closure) or not any(isinstance(p, DTensor) for p in _parameters(optimizer)):
        return None

    def closure_then_prepare() -> Any:
        loss = closure()
        _prepare_to_step(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], closure_then_prepare, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure_then_prepare}


def _prepare_to_step(optimizer: Optimizer) -> None:
    reader = f"{type(optimizer).__name__}.step"
    for tree in prepare_to_read_gradients(_parameters(optimizer), reader):
        for exposure in list(tree.exposures):
            exposure.end()
        tree.residency.clear()


@internals.outside_compiler
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Foreach and fused steps leave a DTensor's version alone, and stale weights are told by it."""
    params = _parameters(optimizer)
    for tree in trees_of(params):
        tree.root.steps += 1
        slots = tree.survey.slots
        stepped = [param for param in params if id(param) in slots and param.grad is not None]
        torch.autograd.graph.increment_version(stepped)
