"""What happens around the step of an optimizer that holds sharded parameters.

[Note: How an optimizer steps]
Before any step, gradients that `no_sync` left are reduced, and gathered weights are let go. Then
the optimizer's own code runs in one of three ways. They differ in what it finds in `param_groups`.

- *On shards* (`shards.py`). It finds this rank's rows, as plain tensors, and no rank talks to
  another. That is right if each element is updated by itself, so only torch's element-wise
  optimizers, such as AdamW and SGD, take this way. With `offload`, they get a few shards at a time.
- *On DTensors* (this file). It finds the parameters as they are, and each operation communicates
  if it must. That is right for any code that can take them, and slow. It is the way of any other
  optimizer by default, and of an element-wise one that is compiled or has unusual tensors.
- *On whole tensors* (`wholes.py`). It finds whole weights and gradients, so it gives one process's
  bits. `shard_optimizer` asks for this way. If the optimizer works tensor by tensor, each parameter
  has one *owner* rank, which alone keeps its state and updates it. If not, every rank is the owner
  of all of them, which is right whatever the code couples.

Only `known.py`, or the user's `per_tensor=True`, says that an optimizer works tensor by tensor.
A trial (`trial.py`) can refute the user's word. It cannot prove it.
"""

import traceback
from collections.abc import Callable
from itertools import chain, compress, repeat
from operator import is_not, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch import patches
from fsdp_impl._torch.distributed import lost_contact
from fsdp_impl._torch.optimizers import IS_SHARDED, PLAIN_CLASSES, grad_of
from fsdp_impl.errors import FSDPError
from fsdp_impl.model import masters
from fsdp_impl.model.loading import refuse_foreign_shard
from fsdp_impl.model.sharding import SUCCESSOR
from fsdp_impl.model.weight import FreedWeight, Weight
from fsdp_impl.optim.calls import EvaluatedClosure
from fsdp_impl.optim.known import ELEMENTWISE, is_elementwise
from fsdp_impl.optim.shards import SCALAR_STATE, step_on_shards
from fsdp_impl.report.steps import reporter
from fsdp_impl.resting import running
from fsdp_impl.resting.tensor import Resting, as_dtensors, put_to_rest, set_class
from fsdp_impl.resting.views import copied_shards, note_writes
from fsdp_impl.resting.wholes import shard_like
from fsdp_impl.runtime import roots
from fsdp_impl.runtime.passes import Passes
from fsdp_impl.runtime.views import STANDS_IN_FOR
from fsdp_impl.state.optimizer_owners import (
    OF_ANOTHER_RANK,
    OWNED,
    SHARDING,
    Ownership,
    keeps_whole,
    parameters,
)

Body = Callable[..., Any]  # a class's `step`, without the hooks around it

_STALE = {SUCCESSOR, STANDS_IN_FOR}


def watch_optimizers() -> None:
    patches.before_optimizer_steps(_before_step)
    patches.before_optimizer_loads(_before_load)
    patches.around_zero_grad(_around_zero_grad)


def refuse_stale(params: list[Tensor], reader: str) -> None:
    """Raise for a tensor that only looks like a parameter of a sharded model."""
    attributes, classes = chain.from_iterable(map(vars, params)), map(type, params)
    if _STALE.isdisjoint(attributes) and {Weight, FreedWeight}.isdisjoint(classes):
        return
    for param in params:
        if isinstance(param, Weight) and param.requires_grad:
            raise FSDPError(
                f"{reader} was given a gathered copy of {param.slot.name}, as a module gives it "
                "between a forward and its backward. Take it from model.parameters()."
            )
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


def prepare_to_read_gradients(params: list[Tensor], reader: str) -> list[Passes]:
    """Make `.grad` of each parameter the finished gradient. Returns their roots' passes."""
    refuse_stale(params, reader)
    found = roots.holding(params)
    for passes in found:
        passes.lender.settle()
        passes.lender.make_way()  # called from a hook, it must find the gradients so far reduced
        if passes.views.solo_units:
            raise FSDPError(
                f"{reader} was called inside unsharded(), where gradients are not reduced yet and "
                "the gathered weights would go stale. Leave it first."
            )
        if passes.history.has_unreduced and not passes.recomputing:
            passes.reduce_unsynced("the reduction of unsynced gradients", force_sync=True)
    return found


def take_over_step(optimizer: Optimizer) -> Body | None:
    """Have its steps come here. Returns their body, or None for a class that runs no hooks."""
    vars(optimizer)[IS_SHARDED] = True
    return patches.wrap_step(type(optimizer), _around_step)


@internals.disable_compiler
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Every optimizer in the process calls this, so a plain model's must get through quickly."""
    params = list(chain.from_iterable(map(itemgetter("params"), optimizer.param_groups)))
    classes, attributes = set(map(type, params)), chain.from_iterable(map(vars, params))
    if classes <= PLAIN_CLASSES and _STALE.isdisjoint(attributes):
        return
    if SHARDING in vars(optimizer) and IS_SHARDED not in vars(optimizer):
        return  # its code calls `super().step()`
    if _prepare_to_step(optimizer, params) or Resting in classes:  # not another engine's DTensors
        take_over_step(optimizer)


def _prepare_to_step(optimizer: Optimizer, params: list[Tensor]) -> list[Passes]:
    found = prepare_to_read_gradients(params, f"{type(optimizer).__name__}.step")
    for passes in found:
        passes.prepare_for_step()
    return found


@internals.frame_outside_compiler
def _around_step(body: Body, compiling: bool, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Under `torch.compile`, the compiler sees the closure and the body, and nothing of ours."""
    step, closure = _OptimizerStep(optimizer, body), args[0] if args else kwargs.get("closure")
    if not callable(closure):
        return step.run(compiling, args, kwargs)

    @internals.frame_outside_compiler
    def evaluate() -> Any:
        running.in_step.pop(step, None)
        loss = closure()
        step.resume()
        return loss

    given = evaluate if step.is_left_alone else step.evaluated
    args, kwargs = ((given, *args[1:]), kwargs) if args else (args, {**kwargs, "closure": given})
    if step.is_left_alone:
        return step.run(compiling, args, kwargs)
    with torch.enable_grad():
        loss = evaluate()
    step.run(compiling, args, kwargs)
    return loss


class _OptimizerStep:
    """One step of an optimizer of sharded parameters. See [Note: How an optimizer steps]."""

    @internals.outside_compiler
    def __init__(self, optimizer: Optimizer, body: Body) -> None:
        self._optimizer, self._body = optimizer, body
        self._params = [param for group in optimizer.param_groups for param in group["params"]]
        self._sharding: Ownership | None = vars(optimizer).get(SHARDING)
        self.is_left_alone = not (self._sharding or is_elementwise(type(optimizer), body))
        self.evaluated = EvaluatedClosure() if self._sharding else None  # in a closure's place
        self._resting: list[Tensor] = []

    @internals.frame_outside_compiler
    def run(self, compiling: bool, args: Any, kwargs: Any) -> Any:
        running.in_step[self] = self._params
        try:
            if self._sharding:
                result = self._run_sharded(args, kwargs)
            elif not self.is_left_alone and self._try_on_shards(compiling):
                result = None
            else:
                result = self._body(self._optimizer, *args, **kwargs)
        except Exception as error:
            self._blame_shards(error)
            raise
        finally:
            self._end()
        self._note_changes()
        return result

    @internals.outside_compiler
    def resume(self) -> None:
        """After a closure, whose forward and backward have gathered weights again."""
        _prepare_to_step(self._optimizer, self._params)
        running.in_step[self] = self._params

    @internals.outside_compiler
    def _run_sharded(self, args: Any, kwargs: Any) -> Any:
        assert self._sharding
        return self._sharding.step(self._optimizer, self._body, args, kwargs)

    @internals.outside_compiler
    def _try_on_shards(self, compiling: bool) -> bool:
        """If that cannot be done, the tensors get DTensor's own class, which is faster."""
        if not compiling and step_on_shards(self._optimizer, self._body):
            return True
        tensors = (*self._params, *(param.grad for param in self._params), *self._state())
        self._resting = [tensor for tensor in tensors if type(tensor) is Resting]
        set_class(self._resting, DTensor)
        return False

    @internals.outside_compiler
    def _blame_shards(self, error: Exception) -> None:
        """Not for what the closure raised, or an optimizer's own error of a kind to be caught."""
        known = isinstance(error, FSDPError | torch.OutOfMemoryError) or lost_contact(error)
        if known or not self.is_left_alone or self not in running.in_step:
            return
        cls, (*_, (frame, _)) = type(self._optimizer), traceback.walk_tb(error.__traceback__)
        is_own = frame.f_globals.get("__name__") in {each.__module__ for each in cls.__mro__}
        if is_own and type(error) is not RuntimeError:
            return
        raise FSDPError(
            f"{cls.__name__}.step failed on sharded parameters, with {type(error).__name__}: "
            f"{error}\nTo have it run on whole tensors, call fsdp_impl.shard_optimizer(optimizer) "
            "after building it."
        ) from error

    @internals.outside_compiler
    def _end(self) -> None:
        running.in_step.pop(self, None)
        if self._resting:
            set_class(self._resting, Resting)
            each.call(put_to_rest, self._state())  # the step may have made some

    def _state(self) -> list[Any]:
        state = self._optimizer.state  # as a plain dictionary, or owners would be asked
        return internals.flatten(list(dict.values(state))) if isinstance(state, dict) else []

    @internals.outside_compiler
    def _note_changes(self) -> None:
        """A step on shards leaves a DTensor's version alone, and stale weights are told by it."""
        for passes in (found := roots.holding(params := self._params)):
            passes.count_optimizer_step()
            root, sharded = passes.structure.root, passes.structure.index.params
            with internals.without_subclass_functions():
                ours = list(compress(params, map(sharded.__contains__, map(id, params))))
                stepped = compress(ours, map(is_not, map(grad_of, ours), repeat(None)))
                torch.autograd.graph.increment_version(list(stepped))
            if root not in masters.stepped_roots:
                masters.note_first_step(root, sharded.values())
        if copied_shards or running.with_wholes:
            if not (self.is_left_alone or self._sharding):  # torch's skip those with no gradient
                with internals.without_subclass_functions():
                    params = [param for param in params if grad_of(param) is not None]
            note_writes([*params, *self._state()] if copied_shards else params)
        if reporter.is_wanted:
            reporter.note_step(each.read(found, "structure"))


@internals.outside_compiler
def _around_zero_grad(zero_grad: Body, optimizer: Optimizer, set_to_none: bool) -> None:
    """It reads `.grad` several times for each parameter, which costs more at rest."""
    if running.unsettled:
        running.settle()
    params = [param for group in optimizer.param_groups for param in group["params"]]
    with internals.without_subclass_functions():
        if set_to_none:
            return each.call(internals.set_grad, params, repeat(None))
        grads = [grad for grad in map(grad_of, params) if grad is not None]
    with as_dtensors([*params, *(grad for grad in grads if not vars(grad))]):
        zero_grad(optimizer, set_to_none)
    note_writes(grads)


def _before_load(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Shard state that is given whole, and refuse another rank's shards."""
    keys = (key for group in saved["param_groups"] for key in group["params"])
    state = dict(saved["state"])
    cuts = isinstance(optimizer, ELEMENTWISE) and not keeps_whole(optimizer)
    if len(saved.get(OWNED, params := parameters(optimizer))) < len(params):
        raise FSDPError(OF_ANOTHER_RANK)
    masters.restore(params, only_unfrozen=True)  # state is cast to its parameter's dtype
    for key, param in zip(keys, params, strict=False):
        if isinstance(param, DTensor) and isinstance(state.get(key), dict):
            entries = state[key] = dict(state[key])
            is_sharded = any(isinstance(value, DTensor) for value in entries.values())
            for name, value in entries.items():
                refuse_foreign_shard(f"The optimizer's {name}", value, param)
                is_whole = type(value) is Tensor and value.shape == param.shape
                if cuts and is_whole and not is_sharded and name not in SCALAR_STATE:
                    value = shard_like(value, param)
                entries[name] = put_to_rest(value)
    return {**saved, "state": state}
