"""The commonest calls on tensors at rest, run straight on their shards.

Clipping, moving averages and state dicts make a few such calls for each parameter. A shortcut
applies only where no rank needs another and autograd records nothing. Otherwise it returns
`NotImplemented`, having changed nothing, and the call takes the way of `routing.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain, repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor

from fsdp_impl import each, quantised
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch import resting as torch_internals
from fsdp_impl._torch.engine import local_of, spec_of
from fsdp_impl.resting import running, scratch, views
from fsdp_impl.resting.calls import Kind, kind_of, name_of, writes_in_place

Shortcut = Callable[[Any, Any, Sequence[Any], dict[str, Any]], Any]  # the class, and the call

_NUMBERS = {int, float, bool, type(None)}
_MARKS = {views.VIEW, views.FORMULA, quantised.SPANS}


def shortcut_for(function: Any) -> Shortcut | None:
    """It must be called with `__torch_function__` turned off."""
    name = name_of(function)
    single = name.removeprefix(torch_internals.FOREACH)
    if name in _BY_NAME:
        return _BY_NAME[name] if getattr(function, "__name__", "") != "__set__" else None
    if kind_of(single) is not Kind.POINTWISE:
        return None
    if single != name:
        return _write_each if writes_in_place(name) else None
    return _write if writes_in_place(name) else _compute


def _is_ordinary(cls: Any, tensor: Any) -> bool:
    """Whether its shard is all there is to it, and holds finished values."""
    if type(tensor) is not cls or type(local_of(tensor)) is not Tensor:
        return False
    if (attributes := vars(tensor)) and not _MARKS.isdisjoint(attributes):
        return False
    return not (attributes and scratch.is_own(tensor)) and _is_finished(spec_of(tensor).placements)


def _are_ordinary(cls: Any, tensors: Sequence[Any]) -> bool:
    """The same of many, and that autograd would record nothing. The loops run in C."""
    if set(map(type, tensors)) != {cls} or set(map(type, map(local_of, tensors))) != {Tensor}:
        return False
    marks = set(chain.from_iterable(map(vars, tensors)))
    if marks & _MARKS or (scratch.SCRATCH in marks and any(map(scratch.is_own, tensors))):
        return False
    is_tracked = torch.is_grad_enabled() and any(map(internals.requires_grad_of, tensors))
    placements = set(each.read(map(spec_of, tensors), "placements"))
    return not is_tracked and all(map(_is_finished, placements))


@lru_cache(maxsize=64)
def _is_finished(placements: tuple[Any, ...]) -> bool:
    return not any(place.is_partial() for place in placements)


def _shard_like(cls: Any, value: Any, spec: internals.Spec) -> Any:
    """What stands for an operand beside a shard of `spec`. `NotImplemented` if nothing does."""
    if type(value) in _NUMBERS:
        return value
    if type(value) is Tensor:
        return NotImplemented if value.ndim or value.requires_grad else value
    if not _is_ordinary(cls, value) or (value.requires_grad and torch.is_grad_enabled()):
        return NotImplemented
    own = spec_of(value)
    if own is spec or (own.mesh == spec.mesh and (_layout(own) == _layout(spec) or not own.shape)):
        return local_of(value)
    return NotImplemented


def _layout(spec: Any) -> tuple[Any, ...]:
    return spec.placements, spec.tensor_meta[:2]


def _shards(cls: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any] | None:
    """The operands of an element-wise call, if they are all cut as the first is."""
    if not args or type(args[0]) is not cls or not _has_only_numbers(kwargs):
        return None
    spec = spec_of(args[0])
    shards = [_shard_like(cls, value, spec) for value in args]
    return None if any(map(is_, shards, repeat(NotImplemented))) else shards


def _has_only_numbers(kwargs: dict[str, Any]) -> bool:
    return not kwargs or (
        _NUMBERS.issuperset(map(type, kwargs.values())) and "inplace" not in kwargs
    )


def _write(cls: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (shards := _shards(cls, args, kwargs)) is None:
        return NotImplemented
    function(*shards, **kwargs)
    _note_writes(args[:1])
    return args[0]


def _compute(cls: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (shards := _shards(cls, args, kwargs)) is None:
        return NotImplemented
    if running.any_has_a_whole(value for value in args if type(value) is cls):
        return NotImplemented  # the result needs a formula
    result, spec = function(*shards, **kwargs), spec_of(args[0])
    if result is shards[0] or type(result) is not Tensor or result.shape != shards[0].shape:
        return NotImplemented
    return internals.wrap(
        result, spec if result.dtype is shards[0].dtype else _as(spec, result), cls
    )


def _as(spec: Any, like: Tensor) -> internals.Spec:
    return replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=like.dtype))


def _write_each(cls: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not (args and _has_only_numbers(kwargs) and _are_ordinary(cls, targets := args[0])):
        return NotImplemented
    specs = list(map(spec_of, targets))
    others = [_shards_like(cls, value, specs) for value in args[1:]]
    if any(map(is_, others, repeat(NotImplemented))):
        return NotImplemented
    function(list(map(local_of, targets)), *others, **kwargs)
    _note_writes(targets)
    return targets


def _shards_like(cls: Any, value: Any, specs: list[internals.Spec]) -> Any:
    """`_shard_like` for an operand of a batched call: a list, or one number for all."""
    if not isinstance(value, list | tuple):
        return NotImplemented if getattr(value, "ndim", 0) else _shard_like(cls, value, specs[0])
    if _NUMBERS.issuperset(map(type, value)):
        return value
    is_alike = _are_ordinary(cls, value) and list(map(spec_of, value)) == specs
    return list(map(local_of, value)) if is_alike else NotImplemented


def _note_writes(tensors: Sequence[Tensor]) -> None:
    torch_internals.increment_versions(tensors)
    views.note_writes(tensors)


def _data(cls: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not _is_ordinary(cls, tensor := args[0]):
        return NotImplemented
    scratch.note_write(tensor)
    return internals.wrap(local_of(tensor).detach(), spec_of(tensor), cls)


def _detach(cls: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not (args and _is_ordinary(cls, args[0])):
        return NotImplemented
    scratch.note_write(args[0])
    return torch_internals.detached(args[0])


def norms_of(cls: Any, tensors: Sequence[Any], order: float) -> Tensor | None:
    """Each tensor's norm, stacked and left for the ranks to join, as DTensor would have them."""
    if torch_internals.REDUCES_AT_ONCE or order not in (1, 2) or not _are_ordinary(cls, tensors):
        return None
    if running.any_has_a_whole(tensors):
        return None  # the norm of a weight needs a formula
    specs, shards = list(map(spec_of, tensors)), list(map(local_of, tensors))
    meshes, placements = set(map(id, each.read(specs, "mesh"))), set(each.read(specs, "placements"))
    if len(meshes) > 1 or len(placements) > 1 or len(set(each.read(shards, "dtype"))) > 1:
        return None
    norms = torch.stack(internals.norm_each(shards, order))
    return internals.wrap(norms, torch_internals.spec_of_norms(specs[0], order, norms), cls)


_BY_NAME: dict[str, Shortcut] = {"data": _data, "detach": _detach, "clone": _compute}
