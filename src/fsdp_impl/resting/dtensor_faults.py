"""The calls that DTensor gets wrong, or raises for on some ranks only. They run on whole tensors.

`property_tests/test_operators.py` finds them, in torch's own catalogue of operators.
"""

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
    is_smallest = name in NORMS and has_negative_order(call)
    if name == "linalg_matrix_norm" or (is_smallest and is_tracked(first)):
        return has_empty_shard(first)
    return name in _ALWAYS or name.startswith("fft_")


def has_negative_order(norm: Call) -> bool:
    """Such a norm is ruled by the smallest element."""
    orders = (*norm.args[1:2], norm.kwargs.get("p"), norm.kwargs.get("ord"))
    return any(isinstance(order, int | float) and order < 0 for order in orders)


def averages_unequal_shards(call: Call, result: Any) -> bool:
    """As DTensor's losses do. The mean of the shards' means is then not the whole's."""
    if not isinstance(result, DTensor) or Partial("avg") not in result.placements:
        return False
    axes = [axis for axis, place in enumerate(result.placements) if place == Partial("avg")]
    operands = (each for each in call.tensors if isinstance(each, DTensor))
    return any(is_uneven(each, axis) for each in operands for axis in axes)
