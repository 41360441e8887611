"""Shard arithmetic. Nothing here needs a process group."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_TINY = 1 << 16  # elements, up to which a call costs the host more than a copy does
_COPIED_TWICE = 1 << 10  # and up to which one more copy costs less than a call to reshape
_unbind_copy: Callable[[Tensor], Any] = torch.unbind_copy


@dataclass(frozen=True)
class ShardLayout:
    """How one tensor is cut among `world` ranks, as `torch.chunk` cuts it.

    Five rows on four ranks. Every piece has room for two rows, and `.` is padding:

        rank      0     1     2     3
        piece   [0 1] [2 3] [4 .] [. .]

    Padding only ever follows the last row, so the pieces laid end to end begin with the whole
    tensor. That holds for any `dim` once it is moved to the front, which is the wire order.
    """

    shape: tuple[int, ...]
    world: int
    dim: int = 0

    @cached_property
    def wire_shape(self) -> tuple[int, ...]:
        """The shape with `dim` moved to the front."""
        if not self.shape:
            return (1,)
        return (self.shape[self.dim], *self.shape[: self.dim], *self.shape[self.dim + 1 :])

    @cached_property
    def wire_strides(self) -> tuple[int, ...]:
        """Those of a contiguous tensor of `wire_shape`."""
        return tuple(math.prod(self.wire_shape[at + 1 :]) for at in range(len(self.wire_shape)))

    @cached_property
    def numel(self) -> int:
        """The elements of the whole tensor."""
        return math.prod(self.shape)

    @cached_property
    def piece_rows(self) -> int:
        """The rows of a piece, padding included."""
        return -(-self.wire_shape[0] // self.world)

    @cached_property
    def piece_numel(self) -> int:
        """The elements of a piece, padding included."""
        return self.piece_rows * math.prod(self.wire_shape[1:])

    @cached_property
    def padded_numel(self) -> int:
        """The elements of all pieces together."""
        return self.piece_numel * self.world

    @cached_property
    def missing_rows(self) -> int:
        """The rows of padding in all pieces together."""
        return self.world * self.piece_rows - self.wire_shape[0]

    def rows(self, rank: int) -> range:
        """The rows that `rank` owns."""
        total = self.wire_shape[0]
        return range(min(rank * self.piece_rows, total), min((rank + 1) * self.piece_rows, total))

    def shard_shape(self, rank: int) -> tuple[int, ...]:
        """The shape of what `rank` owns."""
        if not self.shape:
            return ()
        return (*self.shape[: self.dim], len(self.rows(rank)), *self.shape[self.dim + 1 :])

    def shard(self, whole: Tensor, rank: int) -> Tensor:
        """The view of `whole` that `rank` owns."""
        if self.world == 1:
            return whole
        rows = self.rows(rank)
        return whole.narrow(self.dim, rows.start, len(rows))

    def shard_in(self, piece: Tensor, rank: int) -> Tensor:
        """The view of `rank`'s flat piece that is its shard."""
        shape = (len(self.rows(rank)), *self.wire_shape[1:])
        return piece[: math.prod(shape)].view(shape).movedim(0, self.dim)

    def to_wire(self, tensor: Tensor) -> Tensor:
        """A whole tensor or a shard in wire order, copied only if it has to be."""
        if self.dim:
            tensor = tensor.movedim(self.dim, 0)
        return tensor.contiguous() if self.shape else tensor.reshape(1)

    def from_wire(self, tensor: Tensor) -> Tensor:
        """The inverse of `to_wire`."""
        if self.dim:
            return tensor.movedim(0, self.dim).contiguous()
        return tensor if self.shape else tensor.reshape(())


class PackedStack(NamedTuple):
    """Packed tensors of one layout, which lie side by side and so can be copied as one."""

    layout: ShardLayout
    members: tuple[int, ...]
    start: int  # in a rank's row of the message

    def shards(self, row: Tensor, rank: int) -> Tensor:
        """The view of `rank`'s row that is a stack of its shards."""
        layout = self.layout
        shape = (len(self.members), len(layout.rows(rank)), *layout.wire_shape[1:])
        strides = (layout.piece_numel, *layout.wire_strides)
        stack = row.as_strided(shape, strides, row.storage_offset() + self.start)
        return stack.movedim(1, layout.dim + 1) if layout.dim else stack

    def wholes(self, rows: Tensor) -> Iterable[Tensor]:
        """Copies of the whole tensors in every rank's row, each with a storage of its own."""
        layout, pieces = self.layout, self._pieces(rows)
        if layout.numel > _COPIED_TWICE and not layout.dim:  # shrinking drops the padding
            return map(Tensor.resize_, _unbind_copy(pieces), repeat(layout.shape))
        stack = pieces.reshape(len(self.members), -1, *layout.wire_shape[1:])
        stack = stack[:, : layout.wire_shape[0]] if layout.missing_rows else stack
        return _unbind_copy(stack.movedim(1, layout.dim + 1) if layout.dim else stack)

    def write_wholes(self, stack: Tensor, rows: Tensor) -> None:
        """Cut a stack of whole tensors into every rank's row, with zeros for padding."""
        layout, pieces = self.layout, self._pieces(rows)
        stack = stack.movedim(layout.dim + 1, 1) if layout.dim else stack
        if layout.missing_rows:
            stack = pad(stack, (0, 0) * (stack.ndim - 2) + (0, layout.missing_rows))
        pieces.copy_(stack.reshape(pieces.shape))

    def _pieces(self, rows: Tensor) -> Tensor:
        """The view of all ranks' rows that is indexed by member, rank and element."""
        size = self.layout.piece_numel
        shape, strides = (len(self.members), self.layout.world, size), (size, rows.stride(0), 1)
        return rows.as_strided(shape, strides, rows.storage_offset() + self.start)


def _runs(layouts: Sequence[ShardLayout], packed: Sequence[int]) -> tuple[PackedStack, ...]:
    """They cost one more copy and save a call for each tensor, so they are for tiny ones."""
    members: dict[ShardLayout, list[int]] = {}
    for index in packed:
        members.setdefault(layouts[index], []).append(index)
    tiny = all(layout.shape and layout.numel <= _TINY for layout in members)
    if not tiny or 2 * len(members) > len(packed):
        return ()
    starts = accumulate((each.piece_numel * len(members[each]) for each in members), initial=0)
    return tuple(map(PackedStack, members, map(tuple, members.values()), starts))


@dataclass(frozen=True)
class Packing:
    """Which of several tensors share one message, and which travel alone with no copy.

    A packed message holds a *row* for each rank in turn: that rank's piece of every packed tensor,
    and then `padding`.
    """

    packed: tuple[int, ...]
    alone: tuple[int, ...]
    piece_sizes: tuple[int, ...]
    runs: tuple[
        PackedStack, ...
    ] = ()  # all of `packed`, if it is many tiny tensors of a few shapes
    padding: int = 0

    @classmethod
    def of(
        cls, layouts: Sequence[ShardLayout], packs: Sequence[bool], alignment: int = 1
    ) -> Packing:
        """Pack those that `packs` picks, in rows of a multiple of `alignment` elements.

        Pieces that are such a multiple come first, so that they begin at one too.
        """
        picked = {index for index, layout in enumerate(layouts) if packs[index] and layout.numel}
        packed = sorted(picked, key=lambda at: (layouts[at].piece_numel % alignment > 0, at))
        alone = tuple(index for index in range(len(layouts)) if index not in picked)
        sizes = tuple(layouts[index].piece_numel for index in packed)
        return cls(tuple(packed), alone, sizes, padding=-sum(sizes) % alignment)

    def in_runs(self, layouts: Sequence[ShardLayout]) -> Packing:
        """The same, with tiny tensors of one shape side by side if that saves calls."""
        if not (runs := _runs(layouts, self.packed)):
            return self
        packed = tuple(index for run in runs for index in run.members)
        return Packing(packed, self.alone, tuple(layouts[i].piece_numel for i in packed), runs)

    def cuts(self, layouts: Sequence[ShardLayout], rank: int) -> list[int]:
        """The sizes in `rank`'s row of a shard, its padding, the next shard, and so on."""
        cuts = []
        for index, size in zip(self.packed, self.piece_sizes, strict=True):
            cuts += [numel := math.prod(layouts[index].shard_shape(rank)), size - numel]
        if cuts:
            cuts[-1] += self.padding
        return cuts

    def split(self, rows: Sequence[Tensor]) -> list[Tensor]:
        """Views of each tensor's piece, given the messages' rows along their last dimension."""
        pieces = dict(zip(self.alone, rows, strict=False))
        if self.packed:
            cuts = rows[-1].unsafe_split_with_sizes([*self.piece_sizes, self.padding], -1)
            pieces.update(zip(self.packed, cuts, strict=False))
        return [pieces[index] for index in range(len(pieces))]

    @cached_property
    def row_numel(self) -> int:
        """The elements that one rank has in the packed message."""
        return sum(self.piece_sizes) + self.padding


def tail_of(sizes: Sequence[int], least: int) -> list[int]:
    """The last items of at least `least`, as many as come nearest to half of all.

    Empty unless that is between a quarter and three quarters.
    """
    large = [index for index, size in enumerate(sizes) if size >= least]
    tails = [large[start:] for start in range(len(large))]
    total = sum(sizes)

    def imbalance(tail: list[int]) -> int:
        return abs(2 * sum(sizes[index] for index in tail) - total)

    best = min(tails, key=imbalance, default=[])
    return best if 2 * imbalance(best) <= total else []


def merge_neighbours(sizes: Sequence[int], limit: int) -> list[range]:
    """Cut `sizes` into runs that each hold one item, or add up to at most `limit`."""
    runs: list[range] = []
    total = 0
    for index, size in enumerate(sizes):
        if runs and total + size <= limit:
            runs[-1] = range(runs[-1].start, index + 1)
            total += size
        else:
            runs.append(range(index, index + 1))
            total = size
    return runs
