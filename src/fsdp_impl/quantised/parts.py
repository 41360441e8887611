"""Wrapped weights in checkpoints and whole state dicts: as their parts, so that no bit changes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.boxes import Box, Stored, own_box, same_bits, sharded_dim
from fsdp_impl.errors import FSDPError
from fsdp_impl.quantised import wrapped
from fsdp_impl.quantised.wrapped import Format, format_of, is_wrapped


def taken_apart(state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` with a dict of ordinary tensors in place of each wrapped weight."""
    return {name: _parts(name, v) if is_wrapped(v) else v for name, v in state.items()}


def _parts(name: str, weight: Tensor) -> dict[str, Any]:
    kind = format_of(weight)
    parts: dict[str, Any] = kind.to_rows(internals.local_or_plain(weight))
    if isinstance(weight, DTensor) and kind.has_rows(weight.shape):
        if any(map(sharded_dim, weight.placements)):
            raise FSDPError(
                f"{name!r} is a quantised weight that is cut by columns; cut it by rows"
            )
        for key in parts.keys() & kind.BY_ROW:
            shape = (weight.size(0), *parts[key].shape[1:])
            parts[key] = internals.as_dtensor(
                parts[key], weight.device_mesh, weight.placements, shape
            )
    return {**parts, kind.SHAPE_PART: list(weight.shape)}


def put_together(wholes: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, Tensor]:
    """The wrapped weights of `state`, each whole, from the wholes of what `taken_apart` gave."""
    return {
        name: format_of(param).from_rows(
            wholes[name], internals.local_or_plain(param), wrapped.spans_of_whole(param)
        )
        for name, param in state.items()
        if name in wholes and is_wrapped(param)
    }


def whole_of(weight: DTensor, gather: Callable[[DTensor], Tensor]) -> Tensor:
    """A wrapped weight as one process has it. `gather` gives the whole of a plain DTensor."""
    wholes = _parts("The tensor", weight)
    for key, part in wholes.items():
        if isinstance(part, DTensor):
            local = internals.local_of(part)
            sent = local.view(torch.uint8) if local.itemsize == 1 else local  # gloo lacks float8
            shards = internals.as_dtensor(sent, part.device_mesh, part.placements, part.shape)
            wholes[key] = gather(shards).view(local.dtype)
    return put_together({"": wholes}, {"": weight})[""]


@dataclass(frozen=True, eq=False)
class _StoredParts(Stored):
    """To all but a wrapped weight of its format, it is the dequantised tensor."""

    format: Format
    parts: Mapping[str, Any]


def as_stored(saved: Mapping[str, Any]) -> dict[str, Any]:
    """`saved` with one `Stored` in place of the parts of each wrapped weight."""

    def joined(parts: Any) -> Any:
        for kind in wrapped.FORMATS.values():
            if isinstance(parts, dict) and kind.SHAPE_PART in parts:
                shape, dtype = tuple(parts[kind.SHAPE_PART]), parts[kind.DTYPE_PART].dtype
                return _StoredParts(shape, dtype, partial(_read_values, kind, parts), kind, parts)
        return parts

    return {name: joined(value) for name, value in saved.items()}


def read_own_part(name: str, saved: Stored, target: Tensor) -> Tensor:
    """What this rank must hold of `target`, which may be a wrapped weight."""
    if not is_wrapped(target):
        return saved.read(own_box(target))
    kind, local = format_of(target), internals.local_or_plain(target)
    if not isinstance(saved, _StoredParts) or saved.format is not kind:
        return wrapped.own_rows(saved.whole(), target)
    parts = _read_rows(kind, saved.parts, own_box(target))
    if _outline(parts) == _outline(kind.to_rows(local)):
        own = kind.from_rows(parts, local, kind.spans(local))
        if all(same_bits(part, parts[key]) for key, part in kind.to_rows(own).items()):
            return own
    raise FSDPError(f"{name!r} was quantised with other block sizes or another dtype")


def _outline(parts: Mapping[str, Tensor]) -> dict[str, Any]:
    return {key: (part.shape, part.dtype) for key, part in parts.items()}


def _read_rows(kind: Format, parts: Mapping[str, Any], box: Box) -> dict[str, Tensor]:
    def rows(key: str, part: Stored) -> Tensor:
        if key not in kind.BY_ROW or not kind.has_rows(parts[kind.SHAPE_PART]):
            return part.whole()
        rest = Box.whole(part.shape[1:])
        return part.read(Box((box.offsets[0], *rest.offsets), (box.sizes[0], *rest.sizes)))

    return {key: rows(key, part) for key, part in parts.items() if key != kind.SHAPE_PART}


def _read_values(kind: Format, parts: Mapping[str, Any], box: Box) -> Tensor:
    values = kind.values(_read_rows(kind, parts, box))
    if kind.has_rows(shape := parts[kind.SHAPE_PART]):
        return values[(slice(None), *box.index[1:])].contiguous()
    return values.view(shape)[box.index].contiguous()
