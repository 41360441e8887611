"""Loops over a model's parameters that run in C. A steady step has no Python for each."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat
from operator import attrgetter, is_, is_not
from typing import Any


def read(objects: Iterable[Any], path: str) -> list[Any]:
    """The attribute at a dotted `path` of each."""
    return list(map(attrgetter(path), objects))


def call(function: Callable[..., Any], *columns: Iterable[Any]) -> None:
    deque(map(function, *columns), maxlen=0)


def assign(objects: Iterable[Any], name: str, values: Iterable[Any]) -> None:
    call(setattr, objects, repeat(name), values)


def pick(values: Any, keys: Iterable[Any]) -> list[Any]:
    return list(map(values.__getitem__, keys))


def are_same(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    """Whether both list the very same objects. Comparing tensors would compute."""
    return len(ours) == len(theirs) and all(map(is_, ours, theirs))


def values_of(tables: Iterable[dict[Any, Any]]) -> list[Any]:
    """Those of all, past any subclass's `values`."""
    return list(chain.from_iterable(map(dict.values, tables)))


def any_given(values: Iterable[Any]) -> bool:
    """Whether any is not None. Tensors have no truth value."""
    return any(map(is_not, values, repeat(None)))
