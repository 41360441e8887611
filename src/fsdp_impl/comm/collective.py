"""All-gather, reduce-scatter and all-reduce, each coalesced into one call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fsdp_impl.comm.transport import Transport
from fsdp_impl.comm.wire import Stages, Wire


class Collective(Transport):
    """The `Transport` of NCCL and its like, which leaves the sums to the backend."""

    name = "collective"
    adds_wide = False

    def wire_dtype(self, gradient: torch.dtype, reduce: torch.dtype) -> torch.dtype:
        return reduce

    def gather(self, wire: Wire, wholes: Sequence[Tensor]) -> Stages[None]:
        yield wire.all_gather(wholes)

    def scatter(
        self, wire: Wire, wholes: Sequence[Tensor], sizes: Sequence[int], dtype: torch.dtype
    ) -> Stages[list[Tensor]]:
        pieces = [whole.new_empty(size) for whole, size in zip(wholes, sizes, strict=True)]
        yield wire.reduce_scatter(pieces, wholes)
        return pieces

    def all_reduce(self, wire: Wire, tensors: Sequence[Tensor]) -> Stages[list[Tensor]]:
        yield wire.all_reduce(tensors)
        return list(tensors)
