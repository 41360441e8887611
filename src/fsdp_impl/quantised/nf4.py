"""The `Format` of torchao's `NF4Tensor`.

A *block* of values shares a scaler, and a *group* of blocks shares the factor of its scalers. Both
run on from one row to the next, so a cut may fall inside either. Repeating a scaler for smaller
blocks changes no value, and where the cuts fall between groups a shard is FSDP2's.

Its `spans` count the values of a byte, of a block and of a group.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

BY_ROW: tuple[str, ...] = ("quantized_data", "quantized_scalers", "quantization_factor")
SHAPE_PART, DTYPE_PART = "nf4_shape", "nf4"


def has_rows(shape: Sequence[int]) -> bool:
    """No byte may lie across two rows."""
    return len(shape) == 2 and shape[1] % 2 == 0


def spans(tensor: Any) -> tuple[int, ...]:
    return 2, tensor.block_size, tensor.block_size * tensor.scaler_block_size


def spans_of_shard(whole: Sequence[int], numel: int) -> tuple[int, ...]:
    return tuple(math.gcd(span, numel) for span in whole)


def to_rows(tensor: Any) -> dict[str, Tensor]:
    rows, width = tensor.shape if has_rows(tensor.shape) else (1, tensor.numel())
    parts = {"scaler_mean": tensor.scaler_mean, "nf4": tensor.nf4}
    for name, old in zip(BY_ROW, spans(tensor), strict=True):
        new = math.gcd(old, width)
        parts[name] = _resampled(getattr(tensor, name), old, new).view(rows, width // new)
    return parts


def from_rows(parts: Mapping[str, Tensor], like: Any, spans: Sequence[int]) -> Tensor:
    rows, width = parts[BY_ROW[0]].size(0), 2 * parts[BY_ROW[0]].size(1)
    names, context = like.__tensor_flatten__()
    inner = {name: parts[name] for name in names}
    for name, new in zip(BY_ROW, spans, strict=True):
        inner[name] = _resampled(parts[name], width // parts[name].size(1), new)
    size = torch.Size((rows, width) if has_rows(like.shape) else like.shape)
    stride, (_, block, group) = torch.empty(size, device="meta").stride(), spans
    changes = {"original_shape": size, "original_strides": stride, "storage_offset": 0}
    context.update(
        tensor_meta=replace(context["tensor_meta"], device=parts[BY_ROW[0]].device, **changes),
        block_size=block,
        scaler_block_size=group // block,
        n_blocks=like.n_blocks * like.block_size // block,  # of the whole, also in a shard
    )
    return like.__tensor_unflatten__(inner, context, size, stride)


def values(parts: Mapping[str, Tensor]) -> Tensor:
    (data, scalers, factors), table = (parts[name] for name in BY_ROW), parts["nf4"]
    scalers = scalers.unflatten(1, (factors.size(1), -1)) / factors[..., None]
    scalers = (scalers.to(table.dtype) + parts["scaler_mean"]).flatten(1)
    codes = torch.stack([data >> 4, data & 15], -1).flatten(1).long()
    return (table[codes].unflatten(1, (scalers.size(1), -1)) * scalers[..., None]).flatten(1)


def quantise(values: Tensor, like: Any, spans: Sequence[int]) -> Tensor:
    _, block, group = spans
    return like.from_tensor(values, block, group // block)


def _resampled(part: Tensor, old: int, new: int) -> Tensor:
    """`part`, which has an element for every `old` values, flat and with one for every `new`."""
    if old == new:
        return part.reshape(-1)
    common = math.gcd(old, new)
    fine = part.reshape(-1, 1).expand(-1, old // common).reshape(-1)
    return fine[:: new // common].contiguous()
