"""Calls of an optimizer's own code, for which its parameters become plain tensors.

A step that goes in waves makes several calls. Each begins with the settings and attributes that
the step began with, so whatever the optimizer counts goes up once a step, on every rank.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from operator import is_
from random import Random
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from fsdp_impl._torch.optimizers import IS_SHARDED, as_plain, batching_plain, is_hook_table
from fsdp_impl.errors import FSDPError
from fsdp_impl.optim import known
from fsdp_impl.state.optimizer_owners import SHARDING

_HELPERS_DEEP = 2  # they may lead to the whole program


@dataclass(frozen=True)
class Traits:
    """How an optimizer is called. The defaults suit any."""

    is_known: bool = False  # to count nothing, to leave gradients alone, and to keep no aliases
    per_tensor: bool = False  # if not, one call has all parameters
    skips_idle: bool = False  # whether parameters with no gradient are left out
    skips_empty_groups: bool = False


KNOWN = Traits(is_known=True, per_tensor=True, skips_idle=True, skips_empty_groups=True)


@dataclass(eq=False)
class Update:
    """One parameter in one step. The lists hold its weight, and then its gradient if it has one."""

    param: Any
    owner: int | None = None  # a global rank. None: every rank updates it
    shards: list[Tensor] = field(default_factory=list)
    wholes: list[Tensor] = field(default_factory=list)  # what a call is given, and then has left
    own_part: Any = ...  # the index of the shard in the whole
    state: Any = None


class Calls:
    """The calls of one step."""

    def __init__(self, optimizer: Optimizer, body: Callable[[], Any], traits: Traits) -> None:
        self._optimizer, self._body, self._traits = optimizer, body, traits
        self._places = {
            id(param): (number, position)
            for number, group in enumerate(optimizer.param_groups)
            for position, param in enumerate(group["params"])
        }
        self._shared = shared_state(optimizer)
        repeats = traits.per_tensor and not traits.is_known
        self._start = SavedAttributes(optimizer) if repeats else None
        self._settings: dict[int, dict[str, Any]] = {}  # by group, as the calls have left them
        self._shared_left = self._shared
        self.result: Any = None

    def call(self, updates: Sequence[Update]) -> None:
        """Run the step on these parameters alone, whose own gradients must be hidden."""
        optimizer = self._optimizer
        if self._traits.skips_empty_groups and not updates:
            return
        if self._start:
            self._start.restore()
        with ExitStack() as stack:
            shown = [stack.enter_context(_showing(update)) for update in updates]
            if self._traits.per_tensor:
                stack.enter_context(self._only(updates, shown))
            pairs = list(zip(updates, shown, strict=True))
            optimizer.state.update({param: each.state for each, param in pairs if each.state})
            with batching_plain(), replacing(optimizer):
                self.result = self._body()
            for update, param in pairs:
                update.state = optimizer.state.get(param)

    def commit(self) -> None:
        """Give the optimizer the settings and the shared state that the calls have left."""
        if self._traits.per_tensor:
            self._optimizer.state.update(self._shared_left)
        for number, settings in self._settings.items():
            self._optimizer.param_groups[number].update(settings)

    @contextmanager
    def _only(self, updates: Sequence[Update], shown: list[Tensor]) -> Iterator[None]:
        """Have the optimizer hold no other parameters, and no hooks."""
        optimizer = self._optimizer
        members: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)
        places = {id(p): self._places[id(u.param)] for u, p in zip(updates, shown, strict=True)}
        for param in sorted(shown, key=lambda param: places[id(param)]):
            number, position = places[id(param)]
            members[number][position] = param
        numbers = members if self._traits.skips_empty_groups else range(len(optimizer.param_groups))
        groups = {n: _part_of(optimizer.param_groups[n], members[n]) for n in numbers}
        with replacing(
            optimizer,
            param_groups=list(groups.values()),
            state=defaultdict(dict, self._shared),
            **known.options_by_place(optimizer, list(groups.values()), places),
            **without_hooks(optimizer),
        ):
            yield
            self._shared_left = shared_state(optimizer)
        self._settings.update({number: settings_of(group) for number, group in groups.items()})


def _part_of(group: dict[str, Any], members: dict[int, Tensor]) -> dict[str, Any]:
    part = {**group, "params": list(members.values())}
    if "param_names" in group:
        part["param_names"] = [group["param_names"][position] for position in members]
    return part


@contextmanager
def _showing(update: Update) -> Iterator[Tensor]:
    """What the optimizer is shown: the parameter itself, unless the values are of a subclass."""
    weight, *grads = update.wholes
    is_swapped = type(weight) is Tensor and weight is not update.param
    with as_plain(update.param, weight) if is_swapped else ExitStack():
        param = update.param if is_swapped else weight
        if grads and grads[0].dtype != param.grad_dtype:
            param.grad_dtype = None
        param.grad = grads[0] if grads else None
        try:
            yield param
        finally:
            update.wholes = [weight] if param.grad is None else [weight, param.grad]
            param.grad = None


@contextmanager
def replacing(optimizer: Optimizer, **attributes: Any) -> Iterator[None]:
    """Give the optimizer these attributes. Our wrappers stand aside, as for `super().step()`."""
    own = vars(optimizer)
    before = {name: own.pop(name) for name in (*attributes, IS_SHARDED) if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        own.update(before)


def without_hooks(optimizer: Optimizer) -> dict[str, Any]:
    return {name: OrderedDict() for name in vars(optimizer) if is_hook_table(name)}


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def shared_state(optimizer: Optimizer) -> dict[Any, Any]:
    """What it keeps in `state` under a name, and so for no one parameter."""
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}


class EvaluatedClosure:
    """Stands for a closure that ran before the step, as whole tensors cannot wait for a pass."""

    def __init__(self) -> None:
        self.is_first_use: Callable[[], bool] = lambda: True  # in this call, and on its weights

    def __call__(self) -> "_LossOfOneRank":
        if not self.is_first_use():
            _refuse_closure()
        self.is_first_use = lambda: False
        return _LossOfOneRank()


def _refuse_closure(*_: Any, **__: Any) -> NoReturn:
    raise FSDPError(
        "The optimizer reads its closure's loss, which differs by rank, or evaluates the closure "
        "at other weights. Choose one that goes by gradients alone."
    )


class _LossOfOneRank:
    """It can be returned, and no more."""

    __getattr__ = __float__ = __neg__ = __lt__ = __gt__ = __pow__ = _refuse_closure
    __add__ = __sub__ = __mul__ = __truediv__ = _refuse_closure
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse_closure


class SavedAttributes:
    """What an optimizer holds in its attributes, settings and shared state, to go back to."""

    def __init__(self, optimizer: Optimizer, *, with_arrays: bool = False) -> None:
        self._with_arrays = with_arrays  # or else only tensors that are one number
        self._undo: list[Callable[[], Any]] = []
        self._seen = {id(optimizer.state), id(vars(optimizer).get(SHARDING))}
        self._take((vars(optimizer), shared_state(optimizer)), 0)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _take(self, value: Any, depth: int) -> None:
        if isinstance(value, int | float | str | None) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, dict | list | set | deque):
            self._undo.append(partial(_refill, value, _contents(value)))
        if isinstance(value, dict | list | deque | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                self._take(item, depth)
        elif type(value) is Tensor and (self._with_arrays or value.numel() == 1):
            self._undo.append(partial(value.data.copy_, value.detach().clone()))
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            self._undo.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, torch.Generator | np.random.RandomState):
            self._undo.append(partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            bits = value.bit_generator
            self._undo.append(partial(setattr, bits, "state", bits.state))
        elif type(value) is Random:
            self._undo.append(partial(value.setstate, value.getstate()))
        elif depth < _HELPERS_DEEP and _is_helper(value):
            self._take(vars(value), depth + 1)


def _contents(container: Any) -> list[Any]:
    return list(chain(container, container.values()) if isinstance(container, dict) else container)


def _refill(container: Any, contents: list[Any]) -> None:
    now, half = _contents(container), len(contents) // 2
    if len(now) != len(contents) or not all(map(is_, now, contents)):
        container.clear()
        if isinstance(container, dict):
            container.update(dict(zip(contents[:half], contents[half:], strict=True)))
        else:
            (container.update if isinstance(container, set) else container.extend)(contents)


def _is_helper(value: Any) -> bool:
    """Whether it is nothing but its attributes, as a warm-up schedule or a counter is."""
    cls = type(value)
    is_plain = cls is SimpleNamespace or cls.__new__ is object.__new__
    is_torchs = any(base.__module__.startswith("torch.") for base in cls.__mro__)
    return is_plain and hasattr(value, "__dict__") and not is_torchs
