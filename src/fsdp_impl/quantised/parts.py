"""NF4 weights in checkpoints and whole state dicts: as their inner tensors, so no bit changes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.boxes import Box, Stored, own_box, same_bits, sharded_dim
from fsdp_impl.errors import FSDPError
from fsdp_impl.quantised import nf4

_SHAPE = "nf4_shape"


def taken_apart(state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` with a dict of ordinary tensors in place of each NF4 weight."""
    return {name: _parts(name, v) if nf4.holds(v) else v for name, v in state.items()}


def _parts(name: str, weight: Tensor) -> dict[str, Any]:
    parts: dict[str, Any] = nf4.to_rows(internals.local_or_plain(weight))
    if isinstance(weight, DTensor) and nf4.has_rows(weight.shape):
        if any(map(sharded_dim, weight.placements)):
            raise FSDPError(f"{name!r} is an NF4 weight that is cut by columns; cut it by rows")
        for key in nf4.BY_ROW:
            shape = (weight.size(0), parts[key].size(1))
            parts[key] = internals.as_dtensor(
                parts[key], weight.device_mesh, weight.placements, shape
            )
    return {**parts, _SHAPE: list(weight.shape)}


def put_together(parts: Mapping[str, Any], param: Tensor) -> Tensor:
    """The whole of `param`, from the wholes of its parts."""
    return nf4.from_rows(parts, internals.local_or_plain(param), nf4.Spans.of_whole(param))


@dataclass(frozen=True, eq=False)
class _StoredParts(Stored):
    """To all but an NF4 weight, it is the dequantised tensor."""

    parts: Mapping[str, Any]


def as_stored(saved: Mapping[str, Any]) -> dict[str, Any]:
    """`saved` with one `Stored` in place of the parts of each NF4 weight."""

    def joined(parts: Mapping[str, Any]) -> Stored:
        read = partial(_read_values, parts)
        return _StoredParts(tuple(parts[_SHAPE]), parts["nf4"].dtype, read, parts)

    return {n: joined(v) if isinstance(v, dict) and _SHAPE in v else v for n, v in saved.items()}


def read_own_part(name: str, saved: Stored, target: Tensor) -> Tensor:
    """What this rank must hold of `target`, which may be an NF4 weight."""
    if not nf4.holds(target):
        return saved.read(own_box(target))
    if not isinstance(saved, _StoredParts):
        return nf4.own_rows(saved.whole(), target)
    local, parts = internals.local_or_plain(target), _read_rows(saved.parts, own_box(target))
    own = nf4.from_rows(parts, local, nf4.Spans.of(local))
    if saved.dtype != target.dtype or not all(
        same_bits(part, parts[key]) for key, part in nf4.to_rows(own).items()
    ):
        raise FSDPError(f"{name!r} was quantised to NF4 with other block sizes or another dtype")
    return own


def _read_rows(parts: Mapping[str, Any], box: Box) -> dict[str, Tensor]:
    start, count = (box.offsets[0], box.sizes[0]) if nf4.has_rows(parts[_SHAPE]) else (0, 1)
    rows = {
        key: parts[key].read(Box((start, 0), (count, parts[key].shape[1]))) for key in nf4.BY_ROW
    }
    return rows | {key: parts[key].whole() for key in nf4.SHARED}


def _read_values(parts: Mapping[str, Any], box: Box) -> Tensor:
    """A checkpoint is read where torchao may not be installed."""
    data, scalers, factors, mean, table = _read_rows(parts, box).values()
    scalers = scalers.unflatten(1, (factors.size(1), -1)) / factors[..., None]
    scalers = (scalers.to(table.dtype) + mean).flatten(1)
    codes = torch.stack([data >> 4, data & 15], -1).flatten(1).long()
    values = (table[codes].unflatten(1, (scalers.size(1), -1)) * scalers[..., None]).flatten(1)
    if nf4.has_rows(parts[_SHAPE]):
        return values[:, box.index[1]].contiguous()
    return values.view(parts[_SHAPE])[box.index].contiguous()
