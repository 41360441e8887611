"""Finding out whether an optimizer may be run tensor by tensor, by trying it on tiny ones.

It takes three steps on a miniature of all its parameters. Then it takes them as two owners would,
each with half the parameters in two waves. Any bit that differs shows that tensors are coupled.
"""

import copy
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from fsdp_impl._torch import engine as internals
from fsdp_impl.boxes import same_bits
from fsdp_impl.errors import FSDPError
from fsdp_impl.optim import calls
from fsdp_impl.optim.calls import Calls, Translation, Update
from fsdp_impl.state import randomness
from fsdp_impl.state.optimizer_owners import parameters, split_subclasses
from fsdp_impl.state.tree import Path, leaves, map_leaves

_STEPS, _STEP_WITH_GAPS = 3, 1
_SIDE = 12  # of a miniature; it can be cut into two, three or four heads
_RATE = 1e-2  # in place of a learning rate that a warm-up has set to zero


class Unsuited(FSDPError):
    """An optimizer that cannot be run on stand-ins for its parameters."""


@dataclass(frozen=True)
class OptimizerTraits:
    """How an optimizer has to be called."""

    separable: bool = True  # if not, one call must have all parameters
    visits_idle: bool = False  # whether it needs the parameters that have no gradient
    drops_empty_groups: bool = False  # whether it cannot be shown a group with no parameters
    random: bool = False
    clears: Literal["none", "zeros"] | None = None  # what it leaves in place of gradients
    failure: str | None = None  # why nothing is known of it


_STEPS_UNTIL_AN_UPDATE = 64  # of one that accumulates, or warms up from zero
_COUPLED = OptimizerTraits(separable=False, visits_idle=True)
_CANDIDATES = [
    OptimizerTraits(True, idle, drops) for drops in (False, True) for idle in (False, True)
]


def find_traits(optimizer: Optimizer, body: Callable[..., Any]) -> OptimizerTraits:
    """The cheapest way to call it that gives one process's bits. Nothing is changed by this."""
    _refuse_by_attributes(optimizer)
    with _leaving_no_trace(optimizer):
        trial, before = _Trial(optimizer, body), randomness.capture()
        whole = trial.run()
        if random := randomness.capture() != before:
            trial.repeats_draws = True
            whole = trial.run()
        if isinstance(whole, Exception):  # it may count on every parameter having a gradient
            trial.has_gaps = False
            whole = trial.run()
        _refuse_by_closure(trial, whole)
        if isinstance(whole, Exception):
            return replace(_COUPLED, failure=f"{type(whole).__name__}: {whole}")
        if _same(whole.tensors, (start := trial.run(steps=0)).tensors):
            later = trial.run(steps=_STEPS_UNTIL_AN_UPDATE)
            if isinstance(later, Exception) or not _same(later.tensors, start.tensors):
                return replace(_COUPLED, clears=whole.clears)  # the trial has shown nothing
            raise _unsuited(optimizer, "does not update the parameters in its param_groups")
        for traits in _CANDIDATES:
            if all(_agree(trial.run(traits, half), whole, half) for half in (0, 1)):
                return replace(traits, random=random, clears=whole.clears)
    return replace(_COUPLED, clears=whole.clears)


def _unsuited(optimizer: Optimizer, why: str) -> Unsuited:
    return Unsuited(f"shard_optimizer cannot take {type(optimizer).__name__}, which {why}.")


def _refuse_by_attributes(optimizer: Optimizer) -> None:
    own = set(map(id, parameters(optimizer)))
    kept = {**calls.attributes_of(optimizer), "param_groups": optimizer.param_groups}
    for (name, *_), value in leaves({**kept, "state": calls.shared_state(optimizer)}):
        if isinstance(value, Optimizer):
            raise _unsuited(optimizer, f"wraps another as {name}. Give it that one instead")
        if isinstance(value, DTensor) and id(value) not in own:
            raise _unsuited(optimizer, f"keeps sharded tensors in {name}. Keep them in its state")
    if all(callable(getattr(optimizer, name, None)) for name in ("train", "eval")):
        raise _unsuited(optimizer, "changes weights in train() and eval(). Use it as it is")


def _refuse_by_closure(trial: "_Trial", whole: Any) -> None:
    if "closure" not in inspect.signature(trial.body).parameters:
        return
    evaluations: list[Tensor] = []

    def closure() -> Tensor:
        evaluations.append(torch.tensor(0.1 / (1 + len(evaluations))))
        return evaluations[-1]

    outcome = trial.run(closure=closure)
    if not isinstance(outcome, Exception) and (
        len(evaluations) > _STEPS or not _same(outcome, whole)
    ):
        raise _unsuited(
            trial.optimizer,
            "goes by its closure's loss, and each rank has another. Choose one that goes by "
            "gradients alone",
        )


@contextmanager
def _leaving_no_trace(optimizer: Optimizer) -> Iterator[None]:
    """Gradients are hidden, in case the optimizer reaches its parameters by way of the model."""
    generators, grads = randomness.capture(), [(p, p.grad) for p in parameters(optimizer)]
    try:
        for param, _ in grads:
            param.grad = None
        with (
            warnings.catch_warnings(),
            torch.compiler.set_stance("force_eager"),
            internals.bookkeeping(grad=True),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        randomness.restore(generators)
        for param, grad in grads:
            param.grad = grad


class _Outcome(NamedTuple):
    tensors: list[Any]  # each parameter's weight and state
    common: Any  # what all ranks must have alike
    clears: Any


def _agree(part: Any, whole: _Outcome, half: int) -> bool:
    return (
        not isinstance(part, Exception)
        and _same(part.common, whole.common)
        and _same(part.tensors[half::2], whole.tensors[half::2])
    )


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, _Outcome) and isinstance(other, _Outcome):
        one, other = list(one), list(other)
    ours, theirs = (dict(leaves(split_subclasses(each))) for each in (one, other))
    return ours.keys() == theirs.keys() and all(_same_leaf(x, theirs[p]) for p, x in ours.items())


def _same_leaf(one: Any, other: Any) -> bool:
    """Objects are not looked into. What differs in them shows in the weights."""
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.is_meta or other.is_meta or same_bits(one.detach(), other.detach())
    is_value = isinstance(one, int | float | complex | str)
    return type(one) is type(other) and (not is_value or repr(one) == repr(other))


class _Trial:
    """Runs of the optimizer's own code, all from the same miniatures and gradients."""

    def __init__(self, optimizer: Optimizer, body: Callable[..., Any]) -> None:
        self.optimizer, self.body = optimizer, body
        self.has_gaps, self.repeats_draws = True, False
        self._params = parameters(optimizer)
        self._is_alone = len(self._params) == 1  # then it gets company, as it may later on
        self._params *= 1 + self._is_alone
        generator = torch.Generator().manual_seed(0)
        self._values = [_draw(p, index, generator) for index, p in enumerate(self._params)]

    def run(
        self,
        traits: OptimizerTraits | None = None,
        half: int = 0,
        steps: int = _STEPS,
        **options: Any,
    ) -> Any:
        """The `_Outcome` of one process, or with `traits` of one owner. Or else the error."""
        optimizer = self.optimizer
        try:
            pairs = zip(self._params, self._values, strict=True)
            tiny = [calls.stand_in(param, values[0].clone()) for param, values in pairs]
            with calls.showing(optimizer, *self._contents(tiny)):
                for step in range(steps):
                    self._set_gradients(tiny, step)
                    with _RepeatedDraws(tiny[0].device) if self.repeats_draws else nullcontext():
                        if traits is None:
                            self.body(optimizer, **options)
                        else:
                            self._step_as_owner(tiny[half::2], traits)
                tensors = [[param, optimizer.state.get(param) or {}] for param in tiny]
                return _Outcome(tensors, self._common(), _cleared([param.grad for param in tiny]))
        except Exception as error:
            return error

    def _contents(self, tiny: list[Tensor]) -> tuple[dict[str, Any], list[Any], Any]:
        optimizer, pairs = self.optimizer, list(zip(self._params, tiny, strict=True))
        by_id = {id(param): new for param, new in reversed(pairs)}
        there = Translation(by_id.get, lambda tensor: tensor.detach().clone())
        groups = there(optimizer.param_groups)
        for group in groups:
            if isinstance(rate := group.get("lr"), Tensor | float | int) and not rate:
                group["lr"] = rate + _RATE
            if self._is_alone and group["params"]:
                group.update({key: group[key] * 2 for key in group.keys() & {"param_names"}})
                group["params"] = list(tiny)
        state = defaultdict(dict, there(calls.shared_state(optimizer)))
        for param, new in pairs:
            if entries := optimizer.state.get(param):
                state[new] = _shrunk(entries, new.device)
        return there(calls.attributes_of(optimizer)), groups, state

    def _set_gradients(self, tiny: list[Tensor], step: int) -> None:
        for index, (param, values) in enumerate(zip(tiny, self._values, strict=True)):
            skips = self.has_gaps and step == _STEP_WITH_GAPS and index % 2 == 0
            learns = param.is_floating_point() or param.is_complex()
            param.grad = values[1 + step % _STEPS].clone() if learns and not skips else None

    def _step_as_owner(self, owned: list[Tensor], traits: OptimizerTraits) -> None:
        state = self.optimizer.state
        step = Calls(self.optimizer, self.body, traits.drops_empty_groups)
        due = [param for param in owned if traits.visits_idle or param.grad is not None]
        for wave in [due[::2], *filter(None, [due[1::2]])]:
            updates = [Update(p, p.detach().clone(), p.grad, state.get(p)) for p in wave]
            step.call(updates)
            for update in updates:
                update.param.data.copy_(update.weight)
                state[update.param] = update.state or {}
        step.commit()

    def _common(self) -> Any:
        """Of attributes, real numbers: they may hold statistics that only later steps act on."""
        optimizer = self.optimizer
        numbers = {
            name: value
            for name, value in calls.attributes_of(optimizer).items()
            if isinstance(value, float) or (type(value) is Tensor and not value.ndim)
        }
        return (
            [*map(calls.settings_of, optimizer.param_groups)],
            calls.shared_state(optimizer),
            numbers,
        )


def _cleared(grads: list[Any]) -> str | None:
    if not (left := [grad for grad in grads if grad is not None]):
        return "none"
    return None if any(grad.any() for grad in left) else "zeros"


def _draw(param: Tensor, index: int, generator: torch.Generator) -> list[Tensor]:
    """A small weight, on which any update shows, and gradients of very different sizes."""
    device: Any = param.device_mesh.device_type if isinstance(param, DTensor) else param.device
    scales = [0.01, *(30.0 ** ((index + step) % 3 - 1) for step in range(_STEPS))]
    shape = [min(size, _SIDE) for size in param.shape]
    values = (torch.randn(shape, generator=generator, device="cpu") * scale for scale in scales)
    return [each.to("cpu" if str(device) == "meta" else device, param.dtype) for each in values]


def _shrunk(state: Any, device: torch.device) -> Any:
    """State that the optimizer has made already."""

    def shrink(_: Path, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return copy.deepcopy(leaf)
        shape = [min(size, _SIDE) for size in leaf.shape]
        if type(leaf) is not Tensor or leaf.is_meta:
            return torch.full(shape, 0.01, device=device).to(leaf.dtype)
        return leaf.detach()[tuple(map(slice, shape))].clone()

    return map_leaves(shrink, state)


class _RepeatedDraws(TorchFunctionMode):
    """Every operation draws the same numbers, so that it does not matter what came before it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        modules = [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]
        self._states = [(module, module.get_rng_state()) for module in modules]

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return function(*args, **kwargs or {})
        finally:
            for module, state in self._states:
                module.set_rng_state(state)
