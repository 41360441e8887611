"""Quantised weights. Other packages use only the names here, and no library is imported.

There are two kinds:

- A *packed* weight is a plain tensor of packed values, whose scales lie beside it. It is sharded
  as any tensor is. bitsandbytes has these; see `bnb.py`.
- A *wrapped* weight is a tensor subclass around its values and its scales. It is cut by rows, and
  each shard is again of that class. torchao has these; see `wrapped.py`.
"""

from typing import Any

from torch import Tensor

from fsdp_impl._torch.engine import local_or_plain
from fsdp_impl.quantised import bnb, wrapped
from fsdp_impl.quantised.bnb import (
    adopt_layers,
    as_packed,
    check_packed,
    is_packed,
    is_same_packed,
    load_unsharded_scales,
    prepare_layers,
    unpacked,
    unpacked_dtype,
    weight_of_scale,
)
from fsdp_impl.quantised.parts import as_stored, put_together, read_own_part, taken_apart, whole_of
from fsdp_impl.quantised.wrapped import (
    SPANS,
    GatherHooks,
    can_be_cut,
    dequantised,
    give_memory,
    is_wrapped,
    keeps_dtype,
    own_rows,
    shard,
    shard_like,
)

__all__ = [
    "SPANS",
    "GatherHooks",
    "adopt_layers",
    "as_packed",
    "as_stored",
    "can_be_cut",
    "check_format",
    "check_packed",
    "dequantised",
    "give_memory",
    "is_packed",
    "is_same_packed",
    "is_wrapped",
    "keeps_dtype",
    "load_unsharded_scales",
    "marks",
    "own_rows",
    "prepare_layers",
    "put_together",
    "read_own_part",
    "shard",
    "shard_like",
    "taken_apart",
    "unpacked",
    "unpacked_dtype",
    "weight_of_scale",
    "whole_of",
]


def check_format(name: str, param: Tensor, shard_dim: int | None) -> None:
    """Refuse a quantised weight that cannot be sharded, while nothing has been changed."""
    bnb.refuse_8_bit(name, param)
    wrapped.check_format(name, local_or_plain(param), shard_dim)


def marks(param: Tensor) -> dict[str, Any]:
    """The attributes by which a sharded parameter remembers how `param` was quantised."""
    return bnb.marks(param) | wrapped.marks(param)
