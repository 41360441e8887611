"""The commonest calls on tensors at rest, run straight on their shards.

Clipping, moving averages and state dicts make a few such calls for each parameter. A shortcut
applies only where no rank needs another and autograd records nothing. Otherwise it returns
`NotImplemented`, having changed nothing, and the call takes the way of `routing.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from fsdp_impl import each, quantised
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch import resting as torch_internals
from fsdp_impl._torch.engine import local_of, spec_of
from fsdp_impl.resting import running, scratch, views
from fsdp_impl.resting.calls import Kind, kind_of, name_of, writes_in_place
from fsdp_impl.resting.collectives import ALONE, cut_axes, operation

Shortcut = Callable[[Any, Any, Sequence[Any], dict[str, Any]], Any]  # the class, and the call

_NUMBERS = {int, float, bool, type(None), torch.dtype}
_MARKS = {views.VIEW, views.FORMULA, quantised.SPANS}
_OPTIONS = {*_NUMBERS, str, torch.device, torch.memory_format}
_CASTS_AND_REDUCTIONS = """
    all amax amin any bfloat16 clone contiguous cpu double float half linalg_vector_norm mean norm
    sum to"""
_MOST_SPECS = 4096
_ITSELF = object()
_specs: dict[tuple[Any, ...], Any] = {}  # see `_spec_of_result`
_FINISHED = {Replicate, Shard, internals.StridedShard}


def shortcut_for(function: Any) -> Shortcut | None:
    """It must be called with `__torch_function__` turned off."""
    name = name_of(function)
    single = name.removeprefix(torch_internals.FOREACH)
    if name in _BY_NAME:
        return _BY_NAME[name] if getattr(function, "__name__", "") != "__set__" else None
    if kind_of(single) is not Kind.POINTWISE:
        return None
    return _call_each if single != name else _write if writes_in_place(name) else _compute


def _ordinary_shard(cls: Any, tensor: Any) -> Tensor | None:
    """Its shard, if that is all there is to it and holds finished values."""
    if type(tensor) is not cls or type(shard := local_of(tensor)) is not Tensor:
        return None
    if (marks := vars(tensor)) and (
        not _MARKS.isdisjoint(marks) or (scratch.SCRATCH in marks and scratch.is_own(tensor))
    ):
        return None
    return shard if _FINISHED.issuperset(map(type, spec_of(tensor).placements)) else None


def _ordinary_shards(cls: Any, tensors: Sequence[Any]) -> list[Tensor] | None:
    """The same of many, if autograd would record nothing. Their placements are not looked at."""
    if not isinstance(tensors, list | tuple) or set(map(type, tensors)) != {cls}:
        return None
    shards, marks = list(map(local_of, tensors)), set[str]().union(*map(vars, tensors))
    if marks & _MARKS or (scratch.SCRATCH in marks and any(map(scratch.is_own, tensors))):
        return None
    is_tracked = torch.is_grad_enabled() and any(map(internals.requires_grad_of, tensors))
    return None if is_tracked or set(map(type, shards)) != {Tensor} else shards


def _are_finished(specs: list[internals.Spec]) -> bool:
    return _FINISHED.issuperset(map(type, chain.from_iterable(each.read(specs, "placements"))))


def _are_equal(values: list[Any]) -> bool:
    return values.count(values[0]) == len(values)


def _shards_like(cls: Any, values: Sequence[Any], spec: internals.Spec) -> list[Any] | None:
    """What stands for operands beside a shard of `spec`. None if nothing does for one of them."""
    shards, tracks = [], torch.is_grad_enabled()
    for value in values:
        if type(value) is cls:
            if (shard := _ordinary_shard(cls, value)) is None or (tracks and value.requires_grad):
                return None
            if (own := spec_of(value)) is not spec and not _is_alike(own, spec):
                return None
            shards.append(shard)
        elif type(value) in _NUMBERS or (
            type(value) is Tensor and not (value.ndim or value.requires_grad)
        ):
            shards.append(value)
        else:
            return None
    return shards


def _is_alike(own: internals.Spec, spec: internals.Spec) -> bool:
    return own.mesh == spec.mesh and (_layout(own) == _layout(spec) or not own.shape)


def _layout(spec: Any) -> tuple[Any, ...]:
    return spec.placements, spec.tensor_meta[:2]


def _shards(cls: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any] | None:
    """The operands of an element-wise call, if they are all cut as the first is."""
    if not args or type(args[0]) is not cls or (kwargs and not _has_only_numbers(kwargs)):
        return None
    return _shards_like(cls, args, spec_of(args[0]))


def _has_only_numbers(kwargs: dict[str, Any]) -> bool:
    return _NUMBERS.issuperset(map(type, kwargs.values())) and "inplace" not in kwargs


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
    if result is shards[0]:
        return args[0]
    if type(result) is not Tensor or result.shape != shards[0].shape:
        return NotImplemented
    if result.dtype is not shards[0].dtype:
        spec = _spec_of_result(spec, result.dtype, partial(_with_dtype, spec, result.dtype))
    return internals.wrap(result, spec, cls)


def _spec_of_result(spec: internals.Spec, call: Any, make: Callable[[], Any]) -> Any:
    """What `make` gave for the first such `call` on a tensor of `spec`. Making one takes long."""
    key = spec, id(spec.mesh), call  # meshes of one shape are equal, whatever their process groups
    if (known := _specs.get(key)) is None:
        if len(_specs) >= _MOST_SPECS:
            _specs.clear()
        known = _specs[key] = make()
    return known


def _with_dtype(spec: Any, dtype: torch.dtype) -> internals.Spec:
    return replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=dtype))


def _cast_or_reduce(cls: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if _shards(cls, args[:1], {}) is None or running.any_has_a_whole(args[:1]):
        return NotImplemented
    return _on_shard(cls, function, args, kwargs)


def _on_shard(cls: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call on one tensor that DTensor would repeat on the shard. Only the first asks it."""
    if not _OPTIONS.issuperset(map(type, options := (*args[1:], *kwargs.values()))):
        return NotImplemented
    shard, ask = local_of(args[0]), partial(_ask_dtensor, function, args, kwargs)
    call = function, shard.device, *options, *map(type, options), *kwargs
    known = _spec_of_result(spec_of(args[0]), call, ask)
    if known is NotImplemented:
        return known
    result = function(shard, *args[1:], **kwargs)
    if result is shard or known is _ITSELF:
        return args[0] if result is shard and known is _ITSELF else NotImplemented
    is_as_before = result.dtype is known.tensor_meta.dtype  # autocast may differ
    return internals.wrap(result, known, cls) if is_as_before else NotImplemented


def _fresh(cls: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A new tensor of the same shape, such as an optimizer's state. It reads no value."""
    if not args or _ordinary_shard(cls, args[0]) is None or kwargs.get("requires_grad"):
        return NotImplemented
    if (result := _on_shard(cls, function, args, kwargs)) is not NotImplemented:
        scratch.offer(name_of(function), result)
    return result


def _extreme(cls: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Along a dimension, DTensor has collectives of its own for the indices."""
    return NotImplemented if kwargs or args[1:] else _cast_or_reduce(cls, function, args, kwargs)


def _ask_dtensor(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The spec of its result. `NotImplemented` if it would communicate, or raises."""
    args = internals.wrap(local_of(args[0]), spec_of(args[0])), *args[1:]
    try:
        with operation.on(ALONE):
            result = function(*args, **kwargs)
    except (RuntimeError, IndexError, TypeError, ValueError):
        return NotImplemented
    if result is args[0]:
        return _ITSELF
    if type(result) is not DTensor or type(local_of(result)) is not Tensor:
        return NotImplemented
    is_cut_alike = cut_axes(result.placements) == cut_axes(args[0].placements)
    return spec_of(result) if is_cut_alike else NotImplemented


def _call_each(cls: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An element-wise call on lists, as optimizers make."""
    if not (args and _has_only_numbers(kwargs) and (shards := _ordinary_shards(cls, args[0]))):
        return NotImplemented
    if not _are_finished(specs := list(map(spec_of, args[0]))):
        return NotImplemented
    others = [_batched_shards(cls, value, specs) for value in args[1:]]
    if any(map(is_, others, repeat(NotImplemented))):
        return NotImplemented
    results = function(shards, *others, **kwargs)
    if writes_in_place(name_of(function)):
        _note_writes(args[0])
        return args[0]
    if each.read(results, "dtype") != each.read(shards, "dtype"):
        return NotImplemented
    return type(results)(internals.wrap_each(results, specs, cls))


def _batched_shards(cls: Any, value: Any, specs: list[internals.Spec]) -> Any:
    """What stands for an operand of a batched call: a list, or one number for all."""
    if not isinstance(value, list | tuple):
        shards = None if getattr(value, "ndim", 0) else _shards_like(cls, [value], specs[0])
        return NotImplemented if shards is None else shards[0]
    if _NUMBERS.issuperset(map(type, value)):
        return value
    shards = _ordinary_shards(cls, value)
    return shards if shards and list(map(spec_of, value)) == specs else NotImplemented


def _note_writes(tensors: Sequence[Tensor]) -> None:
    internals.increment_versions(tensors)
    views.note_writes(tensors)


def _data(cls: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (shard := _ordinary_shard(cls, tensor := args[0])) is None:
        return NotImplemented
    scratch.note_write(tensor)
    return internals.wrap(shard.detach(), spec_of(tensor), cls)


def _detach(cls: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not args or _ordinary_shard(cls, args[0]) is None:
        return NotImplemented
    if scratch.SCRATCH in vars(args[0]):
        scratch.note_write(args[0])
    return torch_internals.detached(args[0])


def norms_of(cls: Any, tensors: Sequence[Any], order: float) -> Any:
    """Each tensor's norm, stacked and left for the ranks to join. None if they are not alike."""
    if order not in (1, 2) or not (shards := _ordinary_shards(cls, tensors)):
        return None
    if running.any_has_a_whole(tensors):
        return None  # the norm of a weight needs a formula
    specs = list(map(spec_of, tensors))
    columns = each.read(specs, "mesh"), each.read(specs, "placements"), each.read(shards, "dtype")
    if not (all(map(_are_equal, columns)) and _are_finished(specs[:1])):
        return None
    norms = torch.stack(internals.norm_each(shards, order))
    return internals.wrap(norms, torch_internals.spec_of_norms(specs[0], order, norms), cls)


def _call(cls: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


_BY_NAME: dict[str, Shortcut] = {"data": _data, "detach": _detach, "requires_grad_": _call}
_BY_NAME |= dict.fromkeys(_CASTS_AND_REDUCTIONS.split(), _cast_or_reduce)
_BY_NAME |= dict.fromkeys(("max", "min"), _extreme)
_BY_NAME |= dict.fromkeys(("empty_like", "full_like", "ones_like", "zeros_like"), _fresh)
