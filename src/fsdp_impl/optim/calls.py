"""One step of an optimizer, made as several calls of its own code on a few plain tensors each.

Every call begins with the settings and attributes that the step began with, and only one call's
are kept. So whatever the optimizer counts goes up once a step, on every rank.
"""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.optimizers import is_hook_table
from fsdp_impl.optim import known
from fsdp_impl.state.optimizer_owners import SHARDING

_APART = ("state", "param_groups", "step", "load_state_dict", SHARDING)
_HELPERS_DEEP = 2
_PER_PARAMETER = ("params", "param_names")


@dataclass
class Update:
    """What a call is given for one parameter. Afterwards, what it has made of that."""

    param: Tensor
    weight: Tensor  # `param` itself needs no stand-in
    grad: Tensor | None
    state: Any


class Calls:
    """The calls of one step. The optimizer is unchanged until `commit`."""

    def __init__(
        self, optimizer: Optimizer, body: Callable[[Optimizer], Any], drops_empty_groups: bool
    ) -> None:
        self._optimizer, self._body, self._drops = optimizer, body, drops_empty_groups
        self._places = {
            id(param): (number, position)
            for number, group in enumerate(optimizer.param_groups)
            for position, param in enumerate(group["params"])
        }
        self._shared = shared_state(optimizer)
        self._absent: dict[int, Tensor] = {}
        self._left: tuple[dict[str, Any], dict[Any, Any]] | None = None  # attributes, shared state
        self._settings: dict[int, dict[str, Any]] = {}  # by group
        self.result: Any = None

    def call(self, updates: Sequence[Update]) -> None:
        """Run the step on these parameters alone."""
        if self._drops and not updates:
            return
        optimizer = self._optimizer
        updates = sorted(updates, key=lambda update: self._places[id(update.param)])
        stand_ins = {id(update.param): _stand_in_for(update) for update in updates}
        there = Translation(lambda key: self._stand_in(key, stand_ins))
        groups = self._groups(stand_ins, there)
        state = defaultdict(dict, there(self._shared))
        state.update({stand_ins[id(each.param)]: each.state for each in updates if each.state})
        replaced = known.redirect(optimizer, stand_ins, self._places)
        attributes = {**there(attributes_of(optimizer)), **replaced}
        with showing(optimizer, attributes, [*groups.values()], state):
            self.result = self._body(optimizer)
            left = {k: v for k, v in attributes_of(optimizer).items() if k not in replaced}
            shared, state = shared_state(optimizer), optimizer.state
        for update in updates:
            stand_in = stand_ins[id(update.param)]
            update.weight, update.grad, update.state = stand_in.data, None, state.get(stand_in)
        params = {id(new): self._param(key) for key, new in (self._absent | stand_ins).items()}
        back = Translation(params.get, lambda tensor: tensor)
        self._left = back(left), back(shared)
        for number, group in groups.items():
            if group["params"] or number not in self._settings:
                self._settings[number] = back(settings_of(group))

    def commit(self) -> None:
        """Give the optimizer the settings and attributes that the calls have left."""
        if self._left is None:
            return
        optimizer, (attributes, shared) = self._optimizer, self._left
        pairs: list[Any] = [(vars(optimizer), attributes), (optimizer.state, shared)]
        pairs += [(optimizer.param_groups[n], settings) for n, settings in self._settings.items()]
        for target, values in pairs:
            target.update({key: _merged(target.get(key), value) for key, value in values.items()})

    def _groups(self, stand_ins: dict[int, Tensor], there: "Translation") -> dict[int, Any]:
        members: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)
        for key, stand_in in stand_ins.items():
            number, position = self._places[key]
            members[number][position] = stand_in
        groups = {}
        for number, group in enumerate(self._optimizer.param_groups):
            if members[number] or not self._drops:
                groups[number] = {
                    **there(settings_of(group)),
                    "params": [*members[number].values()],
                }
                if "param_names" in group:
                    groups[number]["param_names"] = [
                        group["param_names"][p] for p in members[number]
                    ]
        return groups

    def _param(self, key: int) -> Tensor:
        number, position = self._places[key]
        return self._optimizer.param_groups[number]["params"][position]

    def _stand_in(self, key: int, present: dict[int, Tensor]) -> Tensor | None:
        """For a parameter that an attribute names and the call lacks, one with no values."""
        if key in present or key not in self._places:
            return present.get(key)
        if key not in self._absent:
            param = self._param(key)
            blank = torch.empty(param.shape, dtype=param.dtype, device="meta")
            self._absent[key] = stand_in(param, blank)
        return self._absent[key]


def stand_in(param: Tensor, weight: Tensor) -> Tensor:
    """A plain parameter on the memory of `weight`, with the user's attributes of `param`."""
    new = nn.Parameter(weight.data, param.requires_grad)
    attributes = internals.user_attributes(param).items()
    vars(new).update({k: v for k, v in attributes if not k.startswith("_fsdp_impl")})
    return new


def _stand_in_for(update: Update) -> Tensor:
    if update.weight is update.param:
        return update.param
    new = stand_in(update.param, update.weight)
    if update.grad is not None and update.grad.dtype != new.dtype:
        new.grad_dtype = None
    new.grad = update.grad
    return new


def attributes_of(optimizer: Optimizer) -> dict[str, Any]:
    """Those that its own code keeps."""
    return {k: v for k, v in vars(optimizer).items() if k not in _APART and not is_hook_table(k)}


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _PER_PARAMETER}


def shared_state(optimizer: Optimizer) -> dict[Any, Any]:
    """What it keeps in `state` under a name, and so for no one parameter."""
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}


@contextmanager
def showing(
    optimizer: Optimizer, attributes: dict[str, Any], groups: list[Any], state: Any
) -> Iterator[None]:
    """Give the optimizer these contents and no hooks. Its closures would not see a copy."""
    own = vars(optimizer)
    hooks: dict[str, Any] = {name: OrderedDict() for name in own if is_hook_table(name)}
    optimizer.__dict__ = {**attributes, **hooks, "param_groups": groups, "state": state}
    try:
        yield
    finally:
        optimizer.__dict__ = own


def _copy_counter(tensor: Tensor) -> Tensor:
    return tensor.detach().clone() if type(tensor) is Tensor and tensor.numel() == 1 else tensor


class Translation:
    """Copies containers, with `swap(id(param))` for a parameter and that one's id for its id."""

    def __init__(
        self,
        swap: Callable[[int], Tensor | None],
        other_tensor: Callable[[Tensor], Tensor] = _copy_counter,
    ) -> None:
        self._swap, self._other_tensor = swap, other_tensor
        self._depth = 0  # in helper objects, which may lead to the whole program

    def __call__(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._other_tensor(value) if (new := self._swap(id(value))) is None else new
        if type(value) is int:
            return value if (new := self._swap(value)) is None else id(new)
        if isinstance(value, dict):
            copied = copy.copy(value)
            copied.clear()
            for key, item in value.items():
                copied[self(key)] = self(item)
            return copied
        if type(value) is deque:
            return deque(map(self, value), value.maxlen)
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(map(self, value))
        if isinstance(value, np.ndarray | np.random.Generator | np.random.RandomState | Random):
            return copy.deepcopy(value)
        if _is_helper(value) and self._depth < _HELPERS_DEEP:
            self._depth += 1
            twin = (
                SimpleNamespace() if type(value) is SimpleNamespace else object.__new__(type(value))
            )
            vars(twin).update(self(vars(value)))
            self._depth -= 1
            return twin
        return value.clone_state() if isinstance(value, torch.Generator) else value


def _is_helper(value: Any) -> bool:
    """Whether it is nothing but its attributes, as a warm-up schedule or a counter is."""
    cls = type(value)
    if cls is SimpleNamespace:
        return True
    is_plain = cls.__new__ is object.__new__ and cls.__reduce__ is object.__reduce__
    is_torchs = any(base.__module__.startswith("torch.") for base in cls.__mro__)
    has_more = hasattr(cls, "__del__") or hasattr(cls, "__slots__")
    return is_plain and hasattr(value, "__dict__") and not (is_torchs or has_more)


def _merged(old: Any, new: Any) -> Any:
    """`new`, in the objects of `old` where they can take it, since others may hold those."""
    if old is new or type(old) is not type(new):
        return new
    if type(old) is Tensor:
        alike = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
        if alike and old.numel() == 1:
            old.data.copy_(new.data)
            return old
    elif _is_helper(old):
        _merged(vars(old), vars(new))
        return old
    elif isinstance(old, dict):
        items = [(key, _merged(old.get(key), value)) for key, value in new.items()]
        old.clear()
        for key, value in items:
            old[key] = value
        return old
    elif isinstance(old, list | deque | set):
        old.clear()
        (old.update if isinstance(old, set) else old.extend)(new)
        return old
    return new
