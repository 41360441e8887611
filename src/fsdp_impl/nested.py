"""Tensors inside containers and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor

# A container, its copy, and the parts that each had when the copy was made.
Copied = tuple[Any, Any, dict[Any, Any], dict[Any, Any]]


def replace_tensors(
    value: Any,
    wanted: Callable[[Tensor], bool],
    change: Callable[[Tensor], Tensor],
    copied: list[Copied] | None = None,
) -> Any:
    """`value` with `change` applied. A container with something wanted in it is copied.

    The copies of those that can be changed are noted in `copied`, for `write_back`.
    """
    return _replace(value, wanted, change, [], [] if copied is None else copied)


def write_back(copied: list[Copied]) -> None:
    """Make to each container the changes that its copy has seen."""
    for original, twin, theirs, ours in reversed(copied):
        now = _parts(twin) or {}
        if now.keys() == ours.keys() and all(now[key] is ours[key] for key in now):
            continue
        stands_for = {id(ours[key]): theirs[key] for key in ours}
        if isinstance(original, list):
            original[:] = [stands_for.get(id(part), part) for part in twin]
            continue
        for key in ours.keys() - now.keys():
            del original[key]
        for key, part in now.items():
            if key not in ours or part is not ours[key]:
                _assign(original, key, stands_for.get(id(part), part))


def _replace(value: Any, wanted: Any, change: Any, changes: list[Any], copied: list[Copied]) -> Any:
    """Each change is listed, because the compiler can count those but not compare containers."""
    before = len(changes)
    if isinstance(value, Tensor):
        if not wanted(value):
            return value
        # Attention layers test `query is key`.
        earlier = [new for original, new in changes if original is value]
        changes.append((value, earlier[0] if earlier else change(value)))
        return changes[-1][1]
    if (theirs := _parts(value)) is None:
        return value
    ours = {key: _replace(part, wanted, change, changes, copied) for key, part in theirs.items()}
    if len(changes) == before:
        return value
    if isinstance(value, tuple):
        items = list(ours.values())
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, list):
        result: Any = type(value)(list(ours.values()))
    elif type(value) is dict:
        result = dict(ours)
    else:
        result = copy.copy(value)
        for key, part in ours.items():
            _assign(result, key, part)
    copied.append((value, result, theirs, ours))
    return result


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, MutableMapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    return None


def _assign(container: Any, key: Any, part: Any) -> None:
    if isinstance(container, MutableMapping):
        container[key] = part
    else:
        object.__setattr__(container, key, part)  # it may be frozen
