"""What happens around every optimizer step, by torch's global step hooks."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdp_impl import process
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.resting import set_innermost_step_hooks
from fsdp_impl.errors import FSDPError
from fsdp_impl.model import masters
from fsdp_impl.model.loading import refuse_foreign_shard
from fsdp_impl.model.sharding import SUCCESSOR
from fsdp_impl.resting.tensor import Resting, set_class
from fsdp_impl.resting.views import note_writes
from fsdp_impl.resting.wholes import shard_like
from fsdp_impl.runtime import roots
from fsdp_impl.runtime.passes import Passes
from fsdp_impl.runtime.views import STANDS_IN_FOR

# These treat each element alike, so a DTensor is all that they need.
_NAMES = "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"
_ELEMENTWISE = tuple(getattr(torch.optim, name) for name in _NAMES.split())
_ELEMENTWISE_STEPS = {inspect.unwrap(cls.step) for cls in _ELEMENTWISE}
_grad_of = Tensor.grad.__get__  # type: ignore[union-attr]
_SCALAR_STATE = ("step", "mu_product", "eta", "mu")


def watch_optimizers() -> None:
    process.hook_optimizer_steps(_before_step, _after_step)
    process.hook_optimizer_loads(_before_load)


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
        process.in_step.add(optimizer)
    if not any(isinstance(param, DTensor) for param in _parameters(optimizer)):
        return None
    if elementwise := inspect.unwrap(type(optimizer).step) in _ELEMENTWISE_STEPS:
        set_innermost_step_hooks(optimizer, _use_dtensors, _put_to_rest)
    if not callable(closure):
        return None

    def closure_then_prepare() -> Any:
        _put_to_rest(optimizer)
        loss = closure()
        _prepare_to_step(optimizer)
        if elementwise:
            _use_dtensors(optimizer)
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
        passes.lender.close()


@internals.outside_compiler
def _use_dtensors(optimizer: Optimizer, *_: Any) -> None:
    """Parameters and gradients are plain DTensors during the step, and cost what those cost."""
    tensors = process.stepping.setdefault(optimizer, [])
    params = _parameters(optimizer)
    tensors += [param for param in params if type(param) is Resting]
    set_class(tensors, DTensor)
    grads = [grad for param in params if type(grad := param.grad) is Resting]
    set_class(grads, DTensor)
    tensors += grads


@internals.outside_compiler
def _put_to_rest(optimizer: Optimizer, *_: Any) -> None:
    set_class(process.stepping.pop(optimizer, ()), Resting)


@internals.outside_compiler
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Foreach and fused steps leave a DTensor's version alone, and stale weights are told by it."""
    process.in_step.discard(optimizer)
    params = _parameters(optimizer)
    for passes in roots.holding(params):
        passes.count_optimizer_step()
        sharded = passes.structure.index.params
        with internals.without_subclass_functions():
            stepped = [p for p in params if id(p) in sharded and _grad_of(p) is not None]
        torch.autograd.graph.increment_version(stepped)
        masters.note_step(passes.structure.root, sharded.values())
    note_writes(params)


def _before_load(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Shard state that is given whole, and refuse another rank's shards."""
    keys = (key for group in saved["param_groups"] for key in group["params"])
    state, cuts = dict(saved["state"]), isinstance(optimizer, _ELEMENTWISE)
    for key, param in zip(keys, _parameters(optimizer), strict=False):
        if isinstance(param, DTensor) and isinstance(state.get(key), dict):
            entries = state[key] = dict(state[key])
            for name, value in entries.items():
                refuse_foreign_shard(f"The optimizer's {name}", value, param)
                is_whole = type(value) is Tensor and value.shape == param.shape
                if cuts and is_whole and name not in _SCALAR_STATE:
                    entries[name] = shard_like(value, param)
    return {**saved, "state": state}
