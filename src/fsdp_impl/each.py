"""Loops over a model's parameters that run in C. A steady step has no Python for each."""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import repeat
from operator import attrgetter, is_not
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


def any_given(values: Iterable[Any]) -> bool:
    """Whether any is not None. Tensors have no truth value."""
    return any(map(is_not, values, repeat(None)))
