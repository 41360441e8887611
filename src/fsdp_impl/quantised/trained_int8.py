"""The `Format` of torchao's trainable int8 weights, which have one scale for each row.

Their own all-gather hooks need even shards, and copying values into them rounds at random.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

BY_ROW: tuple[str, ...] = ("int_data", "scale")
SHAPE_PART, DTYPE_PART = "int8_shape", "scale"


def has_rows(shape: Sequence[int]) -> bool:
    return True


def spans(tensor: Any) -> tuple[int, ...]:
    return (tensor.size(1),)


def spans_of_shard(whole: Sequence[int], numel: int) -> tuple[int, ...]:
    return tuple(whole)


def to_rows(tensor: Any) -> dict[str, Tensor]:
    return {name: getattr(tensor, name) for name in BY_ROW}


def from_rows(parts: Mapping[str, Tensor], like: Any, spans: Sequence[int]) -> Tensor:
    return type(like)(*(parts[name] for name in BY_ROW))


def values(parts: Mapping[str, Tensor]) -> Tensor:
    return parts["int_data"] * parts["scale"][:, None]


def quantise(values: Tensor, like: Any, spans: Sequence[int]) -> Tensor:
    return type(like).from_float(values)
