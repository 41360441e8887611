"""The `Format` of torchao's int8 and float8 weights, whose values are (code - zero point) * scale.

A *block* of values shares a scale: a row as a rule, but it may be the whole tensor, or a part of a
row. A shard repeats the scales for each of its rows. Its `spans` are the sizes of a block.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fsdp_impl.errors import FSDPError

BY_ROW: tuple[str, ...] = ("qdata", "scale", "zero_point")
SHAPE_PART, DTYPE_PART = "affine_shape", "of_dtype"


def has_rows(shape: Sequence[int]) -> bool:
    return True


def spans(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.block_size)


def spans_of_shard(whole: Sequence[int], numel: int) -> tuple[int, ...]:
    return 1, *whole[1:]


def to_rows(tensor: Any) -> dict[str, Tensor]:
    parts = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    if (height := tensor.block_size[0]) > 1:
        for name in parts.keys() & BY_ROW[1:]:
            parts[name] = parts[name].repeat_interleave(height, 0)
    return {**parts, DTYPE_PART: torch.zeros((), dtype=tensor.dtype, device="cpu")}


def from_rows(parts: Mapping[str, Tensor], like: Any, spans: Sequence[int]) -> Tensor:
    names, context = like.__tensor_flatten__()
    inner = {name: parts[name] for name in names}
    for name in inner.keys() & BY_ROW[1:]:
        inner[name] = inner[name][:: spans[0]].contiguous()
    context["block_size"] = type(like.block_size)(spans)
    return like.__tensor_unflatten__(inner, context, inner["qdata"].shape, inner["qdata"].stride())


def values(parts: Mapping[str, Tensor]) -> Tensor:
    result = parts["qdata"].float()

    def for_each_value(part: Tensor) -> Tensor:
        for dim in range(1, result.ndim):
            part = part.repeat_interleave(result.size(dim) // part.size(dim), dim)
        return part

    if "zero_point" in parts:
        result -= for_each_value(parts["zero_point"])
    result *= for_each_value(parts["scale"])
    if "act_pre_scale" in parts:  # the layer multiplies its input by it
        result *= parts["act_pre_scale"]
    return result.to(parts[DTYPE_PART].dtype)


def quantise(values: Tensor, like: Any, spans: Sequence[int]) -> Tensor:
    """The tensor does not remember how its scales were chosen, so torchao cannot either."""
    raise FSDPError(
        f"a torchao {type(like).__name__} takes only weights that are quantised in the same way. "
        "Load the weights first, then call quantize_, and then shard the model"
    )
