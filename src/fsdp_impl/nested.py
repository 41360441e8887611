"""Tensors inside containers and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor


def replace_tensors(
    value: Any, wanted: Callable[[Tensor], bool], change: Callable[[Tensor], Tensor]
) -> Any:
    """The caller's containers are never changed, and one with nothing wanted is passed on."""
    return _replace(value, wanted, change, [])


def _replace(value: Any, wanted: Any, change: Any, changes: list[tuple[Any, Any]]) -> Any:
    """Each change is listed, because the compiler can count those but not compare containers."""
    before = len(changes)
    if isinstance(value, Tensor):
        if not wanted(value):
            return value
        # Attention layers test `query is key`.
        earlier = [new for original, new in changes if original is value]
        changes.append((value, earlier[0] if earlier else change(value)))
        return changes[-1][1]
    if isinstance(value, (list, tuple)):
        items = [_replace(item, wanted, change, changes) for item in value]
        if len(changes) == before:
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        parts = dict(value.items())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    else:
        return value
    parts = {key: _replace(part, wanted, change, changes) for key, part in parts.items()}
    if len(changes) == before:
        return value
    if type(value) is dict:
        return parts
    result = copy.copy(value)
    for key, part in parts.items():
        if isinstance(result, MutableMapping):
            result[key] = part
        else:
            object.__setattr__(result, key, part)  # it may be frozen
    return result
