"""The interface of the two ways to move flat tensors: `Direct` and `Collective`."""

from collections.abc import Sequence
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
