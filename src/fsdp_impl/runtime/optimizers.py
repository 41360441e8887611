"""What happens around every optimizer step, by torch's global step hooks."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdp_impl import process
from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.sharding import SUCCESSOR
from fsdp_impl.runtime import roots
from fsdp_impl.runtime.passes import Passes
from fsdp_impl.runtime.views import STANDS_IN_FOR


def watch_optimizers() -> None:
    process.hook_optimizer_steps(_before_step, _after_step)


def prepare_to_read_gradients(params: list[Tensor], reader: str) -> list[Passes]:
    """Make `.grad` of each parameter the finished gradient. Returns their roots' passes."""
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
    found = roots.holding(params)
    for passes in found:
        if passes.views.solo_units:
            raise FSDPError(
                f"{reader} was called inside unsharded(), where gradients are not reduced yet and "
                "the gathered weights would go stale. Leave it first."
            )
        if passes.history.has_unreduced and not passes.recomputing:
            passes.reduce_unsynced("the reduction of unsynced gradients", force_sync=True)
    return found


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


@internals.outside_compiler
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """`args` begin with the optimizer."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    _prepare_to_step(optimizer)
    if torch.is_grad_enabled():
        process.stepping.add(optimizer)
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
    for passes in prepare_to_read_gradients(_parameters(optimizer), reader):
        for view in list(passes.views.open):
            passes.views.end(view)
        passes.residency.invalidate()


@internals.outside_compiler
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Foreach and fused steps leave a DTensor's version alone, and stale weights are told by it."""
    process.stepping.discard(optimizer)
    params = _parameters(optimizer)
    for passes in roots.holding(params):
        passes.count_optimizer_step()
        sharded = passes.structure.index.params
        stepped = [param for param in params if id(param) in sharded and param.grad is not None]
        torch.autograd.graph.increment_version(stepped)
