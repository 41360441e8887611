"""The interface of the two ways to move flat tensors: `Direct` and `Collective`."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from fsdp_impl.comm.wire import Message, Stages, Wire
from fsdp_impl.layout import Packing, ShardLayout


class Transport(Protocol):
    """An algorithm for gathering and reducing, built on a `Wire`'s primitives."""

    name: str
    adds_wide: bool  # whether `scatter` adds in the dtype that it is given, or in the wire's
    packs_a_lone_tensor: bool = False  # as it must if messages lie in special memory

    def packing(self, layouts: Sequence[ShardLayout], itemsize: int, *, casts: bool) -> Packing:
        """Which tensors share a message. With `casts`, each is copied whether it does or not."""

    def wire_dtype(self, gradient: torch.dtype, reduce: torch.dtype) -> torch.dtype:
        """What gradients must travel as, to be added with the precision of `reduce`."""

    def gather_buffer(
        self, wire: Wire, numel: int, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """Memory for the one packed message of the next `gather`."""
        return wire.allocate(numel, dtype, device)

    def scatter_buffer(
        self, wire: Wire, numel: int, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """Memory for the one packed message of the next `scatter`."""
        return torch.empty(numel, dtype=dtype, device=device)

    def gather(self, wire: Wire, wholes: Sequence[Tensor]) -> Stages[None]:
        """Fill each tensor around this rank's piece, which is already in place."""

    def gather_in_place(self, wire: Wire, wholes: Sequence[Tensor]) -> Stages[None]:
        """`gather` with no copy, however small the tensors."""
        return self.gather(wire, wholes)

    def scatter(
        self, wire: Wire, wholes: Sequence[Tensor], sizes: Sequence[int], dtype: torch.dtype
    ) -> Stages[list[Tensor]]:
        """This rank's piece of each sum, added in `dtype` if the transport `adds_wide`.

        Pieces are `sizes` long. The last ones of a tensor may be short if it `adds_wide`, and are
        padded otherwise. `wholes` are only read.
        """

    def collect(
        self, wire: Wire, wholes: Sequence[Tensor], sizes: Sequence[int]
    ) -> Stages[list[Tensor]]:
        """What `scatter` would add up: for each tensor, a row from every rank."""

    def all_reduce(self, wire: Wire, tensors: Sequence[Tensor]) -> Stages[list[Tensor]]:
        """Each sum, the same on every rank. `tensors` may be overwritten."""

    def exchange(
        self, wire: Wire, sends: Sequence[Message], receives: Sequence[Message], on: torch.device
    ) -> Stages[None]:
        """Two ranks' messages pair up in order. Every rank calls it, also one that has none."""


class Joined:
    """Flat tensors of one dtype as one all-gather's `message`, with this rank's pieces in place."""

    def __init__(
        self,
        wire: Wire,
        wholes: Sequence[Tensor],
        allocate: Callable[[int, torch.dtype], Tensor],
        alignment: int = 1,
    ) -> None:
        """A rank's part of the message is padded to a multiple of `alignment` elements."""
        columns = [whole.view(wire.size, -1) for whole in wholes]
        if padding := -sum(column.size(1) for column in columns) % alignment:
            columns.append(columns[0].new_zeros(wire.size, padding))
        self._columns, self._widths = columns, [column.size(1) for column in columns]
        self.message = allocate(wire.size * sum(self._widths), wholes[0].dtype)
        torch.cat([column[wire.rank] for column in columns], out=wire.piece(self.message))

    def split(self) -> None:
        """Fill the tensors from the message, once it has arrived."""
        rows = self.message.view(-1, sum(self._widths))
        torch.split_with_sizes_copy(rows, self._widths, dim=1, out=self._columns)
