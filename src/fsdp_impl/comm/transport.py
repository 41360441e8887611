"""The interface of the two ways to move flat tensors: `Direct` and `Collective`."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from fsdp_impl.comm.wire import Stages, Wire


class Transport(Protocol):
    """An algorithm for gathering and reducing, built on a `Wire`'s primitives."""

    name: str
    adds_wide: bool  # whether `scatter` adds in the dtype that it is given, or in the wire's

    def wire_dtype(self, gradient: torch.dtype, reduce: torch.dtype) -> torch.dtype:
        """What gradients must travel as, to be added with the precision of `reduce`."""

    def gather(self, wire: Wire, wholes: Sequence[Tensor]) -> Stages[None]:
        """Fill each tensor around this rank's piece, which is already in place."""

    def scatter(
        self, wire: Wire, wholes: Sequence[Tensor], sizes: Sequence[int], dtype: torch.dtype
    ) -> Stages[list[Tensor]]:
        """This rank's piece of each sum, added in `dtype` if the transport `adds_wide`.

        Pieces are `sizes` long. The last ones of a tensor may be short if it `adds_wide`, and are
        padded otherwise. `wholes` are only read.
        """

    def all_reduce(self, wire: Wire, tensors: Sequence[Tensor]) -> Stages[list[Tensor]]:
        """Each sum, the same on every rank. `tensors` may be overwritten."""
