"""Two ways to move flat tensors among ranks, behind one interface."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from fsdp_impl.comm.collective import Collective
from fsdp_impl.comm.direct import Direct
from fsdp_impl.comm.wire import Stages, Wire
from fsdp_impl.errors import FSDPError


class Transport(Protocol):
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

        Pieces are `sizes` long, so the last ones of a tensor may be short. `wholes` are only read.
        """

    def all_reduce(self, wire: Wire, tensors: Sequence[Tensor]) -> Stages[list[Tensor]]:
        """Each sum, the same on every rank. `tensors` may be overwritten."""


def choose_transport(backend: str, device: torch.device) -> Transport:
    # Gloo's reduce-scatter is a whole all-reduce, several times slower than sending the pieces.
    default = "direct" if backend == "gloo" and device.type == "cpu" else "collective"
    name = os.environ.get("FSDP_IMPL_TRANSPORT") or default
    if name == "direct":
        return Direct()
    if name == "collective":
        return Collective()
    raise FSDPError(f'FSDP_IMPL_TRANSPORT must be "direct" or "collective", not {name!r}.')
