"""What a program saw, kept as plain data, and how it differs from what one process saw.

Recording does not communicate, so it cannot hang or mend an engine whose ranks disagree: each rank
keeps its own shard, and is compared with the same slice of the whole tensor. Values are NumPy
arrays because there are thousands of tiny ones, and pickling a tensor costs more than computing it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor, Shard

Records = dict[str, Any]

# A value that is truly zero has no relative error, so smaller magnitudes are judged as this one.
_FLOOR = 1e-3


@dataclass(frozen=True)
class Piece:
    """A tensor of `shape`, or the part of it left by `cuts`: (dimension, parts, index) each."""

    values: np.ndarray
    shape: tuple[int, ...]
    dtype: str
    cuts: tuple[tuple[int, int, int], ...] = ()

    def cut_from(self, whole: np.ndarray) -> np.ndarray:
        for dim, parts, index in self.cuts:
            size = math.ceil(whole.shape[dim] / parts)
            whole = whole[(slice(None),) * dim + (slice(index * size, (index + 1) * size),)]
        return whole


def snapshot(value: Any) -> Any:
    """A copy of `value` that later steps cannot change and that can leave the process."""
    if not isinstance(value, torch.Tensor):
        return value
    local, cuts = value.detach(), []
    if isinstance(local, DTensor):
        if any(placement.is_partial() for placement in local.placements):
            return "an unreduced tensor"
        mesh = local.device_mesh
        cuts = [
            (placement.dim, mesh.size(axis), mesh.get_local_rank(axis))
            for axis, placement in enumerate(local.placements)
            if isinstance(placement, Shard)
        ]
        local = local.to_local()
    if local.untyped_storage().nbytes() == 0 and local.numel() > 0:
        return "a tensor whose memory was freed"
    values = local.to("cpu", torch.float64, copy=True).numpy()
    return Piece(values, tuple(value.shape), str(value.dtype), tuple(cuts))


def difference(got: Any, expected: Any, tolerance: float) -> str | None:
    """How one recorded value differs from one process's, or None if it does not."""
    if not (isinstance(got, Piece) and isinstance(expected, Piece)):
        same = type(got) is type(expected) and got == expected
        return None if same else f"is {_brief(got)}, not {_brief(expected)}"
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"is {got.dtype} {got.shape}, not {expected.dtype} {expected.shape}"
    part = got.cut_from(expected.values)
    if got.values.shape != part.shape:
        return f"has a shard of shape {got.values.shape}, not {part.shape}"
    if part.size == 0:
        return None
    errors = np.abs(got.values - part)
    worst = np.argmax(errors)  # The first NaN, if there is one.
    if errors.flat[worst] <= tolerance * max(np.abs(expected.values).max(), _FLOOR):
        return None
    return f"holds {got.values.flat[worst]:.12g}, not {part.flat[worst]:.12g}"


def first_difference(ranks: Sequence[Records], expected: Records, tolerance: float) -> str | None:
    """The earliest record on which any rank differs from one process."""
    for name, value in expected.items():
        holders = [(rank, records) for rank, records in enumerate(ranks) if name in records]
        if not holders:
            return f"{name} is missing"
        for rank, records in holders:
            if found := difference(records[name], value, tolerance):
                return f"{name} {found} (rank {rank})"
    extra = [name for records in ranks for name in records if name not in expected]
    return f"{extra[0]} should not exist" if extra else None


def _brief(value: Any) -> str:
    if not isinstance(value, Piece):
        return value if isinstance(value, str) else repr(value)
    if value.values.size and np.ptp(value.values) == 0:
        return f"{value.values.flat[0]:.6g}"
    return "a tensor"
