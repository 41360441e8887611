"""The calls that DTensor gets wrong, or raises for on some ranks only. They run on whole tensors.

`property_tests/test_operators.py` finds them, in torch's own catalogue of operators.
"""

import math
from typing import Any

from torch.distributed.tensor import DTensor, Partial

from fsdp_impl.resting.calls import Call, is_tracked
from fsdp_impl.resting.wholes import has_empty_shard, is_uneven

NORMS = ("norm", "linalg_norm", "linalg_vector_norm")
_NAMES = """
    binary_cross_entropy conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    corrcoef cosine_embedding_loss cov linalg_matrix_rank linalg_pinv nanquantile one_hot
    squeeze_copy trapezoid trapz"""
_ALWAYS = set(_NAMES.split())


def needs_wholes(call: Call) -> bool:
    """Whether DTensor must not be given it. All ranks come to the same answer."""
    name, first = call.name, call.tensors[0]
    if name in ("argmax", "argmin"):
        is_number = first.ndim < 2 or (len(call.args) < 2 and call.kwargs.get("dim") is None)
        return is_number or has_empty_shard(first)  # torch 2.11 raises for one, all for the other
    if name == "linalg_matrix_norm":
        return has_empty_shard(first)
    if name in NORMS:  # the backward would look for the extreme element in each shard
        return is_tracked(first) and not 0 <= order_of(call) < math.inf
    return name in _ALWAYS or name.startswith("fft_")


def order_of(norm: Call) -> float:
    """2 if it is not given as a number."""
    orders = (*norm.args[1:2], norm.kwargs.get("p"), norm.kwargs.get("ord"))
    return next((order for order in orders if isinstance(order, int | float)), 2)


def averages_unequal_shards(call: Call, result: Any) -> bool:
    """As DTensor's losses do. The mean of the shards' means is then not the whole's."""
    if not isinstance(result, DTensor) or Partial("avg") not in result.placements:
        return False
    axes = [axis for axis, place in enumerate(result.placements) if place == Partial("avg")]
    operands = (each for each in call.tensors if isinstance(each, DTensor))
    return any(is_uneven(each, axis) for each in operands for axis in axes)
