"""Finding tensors in a user's values, and measuring the distance between two."""

import copy
import dataclasses
import math
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

_PIECE = 1 << 16  # elements
# Squares that vanish in float32 add up to at most 1e-33 in a piece, which is nothing beside this.
_LEAST_SQUARES = 1e-26


def _children(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def named_tensors(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested mappings, sequences and dataclasses, each with the way to it."""
    if isinstance(value, Tensor):
        yield path, value
    for key, child in _children(value).items():
        yield from named_tensors(
            child, f"{path}.{key}" if isinstance(key, str) else f"{path}[{key}]"
        )


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with its tensors replaced. A container in which nothing changes is not copied."""
    if isinstance(value, Tensor):
        return function(value)
    old = _children(value)
    new = {key: map_tensors(function, child) for key, child in old.items()}
    changed = {key: child for key, child in new.items() if child is not old[key]}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(new.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return new
    result = copy.copy(value)
    for key, child in changed.items():
        if isinstance(value, MutableMapping | list):
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, value)


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def widen(tensor: Tensor) -> Tensor:
    """A dense, real, float64 view of the values."""
    tensor = tensor.to_dense()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


@dataclasses.dataclass(frozen=True)
class Rows:
    """Stands for `torch.cat(parts)` in `size_of`, `distance` and `rounding_of`, with no copy."""

    parts: tuple[Tensor, ...]

    @property
    def lengths(self) -> list[int]:
        """The number of rows in each part."""
        return [len(part) for part in self.parts]


def _in_pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Float32 or float64 pieces that fit the cache: a whole copy costs more than the arithmetic."""
    pieces = tensor.to_dense().flatten().split(_PIECE)
    if tensor.dtype == torch.float32:
        return iter(pieces)
    return (widen(piece).flatten() for piece in pieces)


def _norm(piece: Tensor) -> float:
    """Where float32's squares could overflow or vanish, they are taken again in float64."""
    squares = piece.dot(piece).item()  # several times as fast as `norm`
    if piece.dtype == torch.float32 and not _LEAST_SQUARES < squares < math.inf:
        return _norm(piece.double())
    return math.sqrt(squares)


def size_of(value: Any) -> float:
    """The L2 norm of a tensor's finite elements. Anything else has none."""
    if isinstance(value, Rows):
        return math.hypot(*map(size_of, value.parts))
    if not isinstance(value, Tensor):
        return 0.0
    return math.hypot(*map(_size, _in_pieces(value)))


def _size(piece: Tensor) -> float:
    norm = _norm(piece)
    return norm if math.isfinite(norm) else _norm(piece.nan_to_num(0.0, 0.0, 0.0))


def is_finite(tensor: Tensor) -> bool:
    tensor = tensor.to_dense()
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())  # a sum can overflow


def distance(actual: Any, expected: Any) -> float:
    """The L2 norm of the difference. It is zero only if all elements are equal.

    It is infinite if only one is a tensor, if shapes differ, or if they are not finite in the
    same places and the same way.
    """
    if isinstance(actual, Rows):
        return _distance_by_rows(actual, expected)
    if isinstance(expected, Rows):
        return _distance_by_rows(expected, actual)
    if not isinstance(actual, Tensor) or not isinstance(expected, Tensor):
        return 0.0 if actual is None and expected is None else math.inf
    if actual.shape != expected.shape or actual.is_complex() != expected.is_complex():
        return math.inf
    if actual.dtype == expected.dtype and _have_the_same_bits(actual, expected):
        return 0.0
    return math.hypot(*map(_distance, _in_pieces(actual), _in_pieces(expected)))


def _have_the_same_bits(a: Tensor, b: Tensor) -> bool:
    a, b = a.to_dense(), b.to_dense()
    if a.dtype == torch.float32 and a.is_contiguous() and b.is_contiguous():
        with suppress(RuntimeError):  # an odd length or offset
            a, b = a.view(-1).view(torch.int64), b.view(-1).view(torch.int64)  # twice as quick
    return torch.equal(a, b)


def _distance_by_rows(rows: Rows, other: Any) -> float:
    if isinstance(other, Rows) and other.lengths == rows.lengths:
        return math.hypot(*map(distance, rows.parts, other.parts))
    other = torch.cat(other.parts) if isinstance(other, Rows) else other
    if not isinstance(other, Tensor) or other.shape[:1] != (sum(rows.lengths),):
        return math.inf
    return math.hypot(*map(distance, rows.parts, other.to_dense().split(rows.lengths)))


def _distance(a: Tensor, b: Tensor) -> float:
    norm = _norm(a - b)
    if not math.isfinite(norm):
        a, b = a.double(), b.double()
        norm = _norm((a - b).masked_fill((a == b) | (a.isnan() & b.isnan()), 0.0))
    return norm if math.isfinite(norm) else math.inf


def rounding_of(value: Any) -> float:
    """The relative spacing of a tensor's dtype; zero where values are exact."""
    value = value.parts[0] if isinstance(value, Rows) else value
    inexact = isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
    return torch.finfo(value.dtype).eps if inexact else 0.0


class NudgedSums(TorchFunctionMode):
    """Has `nudge` move the last bits of the 16-bit results of the functions with these `names`.

    A control of an optimizer needs that, since sharding reorders sums such as Muon's products.
    """

    PRODUCTS = frozenset({"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm"})

    def __init__(self, nudge: Callable[[Tensor], Any], names: Container[str] = PRODUCTS) -> None:
        super().__init__()
        self._nudge, self._names = nudge, names

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_sum = getattr(func, "__name__", "") in self._names
        if is_sum and rounding_of(result) and result.element_size() == 2:
            self._nudge(result)
        return result
