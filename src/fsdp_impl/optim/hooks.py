"""What happens around every optimizer step, by torch's global step hooks."""

import traceback
from collections.abc import Callable
from itertools import chain, compress, repeat
from operator import is_not
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdp_impl import process
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.distributed import lost_contact
from fsdp_impl._torch.optimizers import grad_of, wrap_step
from fsdp_impl.errors import FSDPError
from fsdp_impl.model import masters
from fsdp_impl.model.loading import refuse_foreign_shard
from fsdp_impl.model.sharding import SUCCESSOR
from fsdp_impl.optim.elementwise import ELEMENTWISE, SCALAR_STATE, is_elementwise, step_on_shards
from fsdp_impl.resting.tensor import Resting, as_dtensors, set_class
from fsdp_impl.resting.views import note_writes
from fsdp_impl.resting.wholes import shard_like
from fsdp_impl.runtime import roots
from fsdp_impl.runtime.passes import Passes
from fsdp_impl.runtime.views import STANDS_IN_FOR
from fsdp_impl.state.optimizer_owners import SHARDING, Ownership, parameters

Body = Callable[..., Any]  # a class's `step`, without the hooks around it


def watch_optimizers() -> None:
    process.hook_optimizer_steps(_before_step, _after_step)
    process.hook_optimizer_loads(_before_load)
    process.hook_zero_grad(_around_zero_grad)


def refuse_stale(params: list[Tensor], reader: str) -> None:
    """Raise for a tensor that only looks like a parameter of a sharded model."""
    if {SUCCESSOR, STANDS_IN_FOR}.isdisjoint(chain.from_iterable(map(vars, params))):
        return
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


def prepare_to_read_gradients(params: list[Tensor], reader: str) -> list[Passes]:
    """Make `.grad` of each parameter the finished gradient. Returns their roots' passes."""
    refuse_stale(params, reader)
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


def take_over_step(optimizer: Optimizer) -> Body | None:
    """Have its class's steps on DTensors come here. None for a class that runs no hooks."""
    return wrap_step(type(optimizer), _around_step)


@internals.outside_compiler
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    _prepare_to_step(optimizer)
    if _are_ours(parameters(optimizer)):
        take_over_step(optimizer)


def _are_ours(params: list[Tensor]) -> bool:
    """Those of another engine's model are left alone."""
    return Resting in map(type, params) or bool(roots.holding(params))


@internals.outside_compiler
def _prepare_to_step(optimizer: Optimizer) -> None:
    reader = f"{type(optimizer).__name__}.step"
    for passes in prepare_to_read_gradients(parameters(optimizer), reader):
        for view in list(passes.views.open):
            passes.views.end(view)
        passes.residency.invalidate()
        passes.lender.close()


@internals.frame_outside_compiler
def _around_step(body: Body, compiling: bool, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if (step := _begin(optimizer, body)) is None:
        return body(optimizer, *args, **kwargs)
    closure = args[0] if args else kwargs.get("closure")
    if not callable(closure):
        return step.run(compiling, args, kwargs)
    other = step.pausing_for(closure) if step.is_at_rest else None
    args, kwargs = ((other, *args[1:]), kwargs) if args else (args, {**kwargs, "closure": other})
    if step.is_at_rest:
        return step.run(compiling, args, kwargs)
    with torch.enable_grad():
        loss = closure()
    _prepare_to_step(optimizer)
    step.run(compiling, args, kwargs)
    return loss


@internals.outside_compiler
def _begin(optimizer: Optimizer, body: Body) -> "_HookedStep | None":
    params = parameters(optimizer)
    concerns_us = SHARDING in vars(optimizer) or _are_ours(params)
    return _HookedStep(optimizer, body, params) if concerns_us else None


class _HookedStep:
    """The body of one step. Under `torch.compile`, that body is all that the compiler sees."""

    def __init__(self, optimizer: Optimizer, body: Body, params: list[Tensor]) -> None:
        self._optimizer, self._body, self._params = optimizer, body, params
        self._sharding: Ownership | None = vars(optimizer).get(SHARDING)
        self._elementwise = is_elementwise(type(optimizer), body)
        self.is_at_rest = not (self._sharding or self._elementwise)  # on parameters as they are
        self._resting: list[Tensor] = []

    @internals.frame_outside_compiler
    def run(self, compiling: bool, args: Any, kwargs: Any) -> Any:
        process.in_step[self] = self._params
        try:
            if self._sharding:
                return self._run_sharded(args, kwargs)
            if self._elementwise and self._try_on_shards(compiling):
                return None
            return self._body(self._optimizer, *args, **kwargs)
        except Exception as error:
            self._blame_shards(error)
            raise
        finally:
            self._end()

    def pausing_for(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def closure_then_prepare() -> Any:
            del process.in_step[self]
            loss = closure()
            _prepare_to_step(self._optimizer)
            process.in_step[self] = self._params
            return loss

        return internals.frame_outside_compiler(closure_then_prepare)

    @internals.outside_compiler
    def _run_sharded(self, args: Any, kwargs: Any) -> Any:
        assert self._sharding
        return self._sharding.step(self._optimizer, lambda each: self._body(each, *args, **kwargs))

    @internals.outside_compiler
    def _try_on_shards(self, compiling: bool) -> bool:
        """Or else get ready for a step on plain DTensors, which cost less than those at rest."""
        if not compiling and step_on_shards(self._optimizer, self._body):
            return True
        tensors = (*self._params, *(param.grad for param in self._params))
        self._resting = [tensor for tensor in tensors if type(tensor) is Resting]
        set_class(self._resting, DTensor)
        return False

    @internals.outside_compiler
    def _end(self) -> None:
        process.in_step.pop(self, None)
        set_class(self._resting, Resting)

    @internals.outside_compiler
    def _blame_shards(self, error: Exception) -> None:
        """Not for what the closure raised, or an optimizer's own error of a kind to be caught."""
        known = isinstance(error, FSDPError | torch.OutOfMemoryError) or lost_contact(error)
        if known or not self.is_at_rest or self not in process.in_step:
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
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """A step on shards leaves a DTensor's version alone, and stale weights are told by it."""
    params = parameters(optimizer)
    for passes in roots.holding(params):
        passes.count_optimizer_step()
        sharded = passes.structure.index.params
        with internals.without_subclass_functions():
            ours = list(compress(params, map(sharded.__contains__, map(id, params))))
            stepped = compress(ours, map(is_not, map(grad_of, ours), repeat(None)))
            torch.autograd.graph.increment_version(list(stepped))
        masters.note_step(passes.structure.root, sharded.values())
    note_writes(params)


@internals.outside_compiler
def _around_zero_grad(zero_grad: Body, optimizer: Optimizer, set_to_none: bool) -> None:
    """It reads `.grad` several times for each parameter, which costs more at rest."""
    params = parameters(optimizer)
    with internals.without_subclass_functions():
        grads = [] if set_to_none else [g for g in map(grad_of, params) if g is not None]
    with as_dtensors([*params, *(grad for grad in grads if not vars(grad))]):
        zero_grad(optimizer, set_to_none)
    note_writes(grads)


def _before_load(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Shard state that is given whole, and refuse another rank's shards."""
    keys = (key for group in saved["param_groups"] for key in group["params"])
    state, cuts = dict(saved["state"]), isinstance(optimizer, ELEMENTWISE)
    for key, param in zip(keys, parameters(optimizer), strict=False):
        if isinstance(param, DTensor) and isinstance(state.get(key), dict):
            entries = state[key] = dict(state[key])
            for name, value in entries.items():
                refuse_foreign_shard(f"The optimizer's {name}", value, param)
                is_whole = type(value) is Tensor and value.shape == param.shape
                if cuts and is_whole and name not in SCALAR_STATE:
                    entries[name] = shard_like(value, param)
    return {**saved, "state": state}
