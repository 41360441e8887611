"""The transport of GPUs: nothing but collectives, and as a rule one tensor in each.

A tensor that travels alone is received in place, and one that is packed must be copied. But each
further tensor of a call can cost NCCL another trip round the ring. The copy and the trip both take
longer with every rank, so the choice depends on the bytes of a rank's piece. Only between two ranks
is the trip a single hop, which smaller pieces repay.

Sends and receives are never used. torch's NCCL backend calls `record_stream` on their tensors, so
their memory could not be used again for as long as the host is ahead of the device.
"""

import math
from collections.abc import Sequence
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.transport import Joined, Transport
from fsdp_impl.comm.wire import Message, Stages, Wire
from fsdp_impl.layout import Packing, ShardLayout

_ALIGNMENT = 16  # bytes; NCCL copies a rank's piece quickly only from a multiple of it


class Collective(Transport):
    """The `Transport` of NCCL and its like, which leaves the sums to the backend."""

    name = "collective"
    adds_wide = False

    def __init__(self, alone_piece: float, alone_half: float = math.inf) -> None:
        """A tensor travels alone from pieces of `alone_piece` bytes, or two of `alone_half`."""
        self._alone_piece, self._alone_half = alone_piece, min(alone_half, alone_piece)

    def _alone_from(self, ranks: int) -> float:
        return self._alone_half if ranks == 2 else self._alone_piece

    def packing(self, layouts: Sequence[ShardLayout], itemsize: int, *, casts: bool) -> Packing:
        alone_from = math.inf if casts or not layouts else self._alone_from(layouts[0].world)
        if sum(each.numel > 0 for each in layouts) == 1 and not (casts or self.packs_a_lone_tensor):
            alone_from = 0
        pieces = [each.piece_numel * itemsize for each in layouts]
        packs = [nbytes < alone_from or nbytes % _ALIGNMENT > 0 for nbytes in pieces]
        return Packing.of(layouts, packs, alignment=_ALIGNMENT // itemsize)

    def wire_dtype(self, gradient: torch.dtype, reduce: torch.dtype) -> torch.dtype:
        return reduce

    def gather(self, wire: Wire, wholes: Sequence[Tensor]) -> Stages[None]:
        """Small ones are joined here if no `Packing` covers them, as those of extensions are."""
        limit = self._alone_from(wire.size) * wire.size
        small = [whole for whole in wholes if 0 < whole.nbytes < limit]
        if len(small) < 2:
            return (yield from self._all_gather(wire, wholes))
        allocate = partial(self.gather_buffer, wire, device=small[0].device)
        joined = Joined(wire, list(map(internals.as_bytes, small)), allocate, _ALIGNMENT)
        yield from self._all_gather(
            wire, [*(t for t in wholes if t.nbytes >= limit), joined.message]
        )
        joined.split()

    def gather_in_place(self, wire: Wire, wholes: Sequence[Tensor]) -> Stages[None]:
        return self._all_gather(wire, wholes)

    def _all_gather(self, wire: Wire, wholes: Sequence[Tensor]) -> Stages[None]:
        yield wire.all_gather(wholes)

    def scatter(
        self, wire: Wire, wholes: Sequence[Tensor], sizes: Sequence[int], dtype: torch.dtype
    ) -> Stages[list[Tensor]]:
        pairs = zip(wholes, sizes, strict=True)
        pieces = [self.scatter_buffer(wire, size, t.dtype, t.device) for t, size in pairs]
        return self._reduce_scatter(wire, pieces, wholes)

    def _reduce_scatter(
        self, wire: Wire, pieces: list[Tensor], wholes: Sequence[Tensor]
    ) -> Stages[list[Tensor]]:
        yield wire.reduce_scatter(pieces, wholes)
        return pieces

    def collect(
        self, wire: Wire, wholes: Sequence[Tensor], sizes: Sequence[int]
    ) -> Stages[list[Tensor]]:
        received = list(map(torch.empty_like, wholes))
        yield wire.all_to_all(received, wholes)
        return [each.view(wire.size, size) for each, size in zip(received, sizes, strict=True)]

    def all_reduce(self, wire: Wire, tensors: Sequence[Tensor]) -> Stages[list[Tensor]]:
        yield wire.all_reduce(tensors)
        return list(tensors)

    def exchange(
        self, wire: Wire, sends: Sequence[Message], receives: Sequence[Message], on: torch.device
    ) -> Stages[None]:
        sources, send_sizes = _by_peer(sends, wire.size)
        targets, receive_sizes = _by_peer(receives, wire.size)
        outgoing = torch.cat(sources) if sources else wire.allocate(0, torch.uint8, on)
        incoming = wire.allocate(sum(receive_sizes), torch.uint8, on)
        yield wire.all_to_all([incoming], [outgoing], receive_sizes, send_sizes)
        if targets:
            torch.split_with_sizes_copy(incoming, list(map(len, targets)), out=targets)


def _by_peer(messages: Sequence[Message], peers: int) -> tuple[list[Tensor], list[int]]:
    """The messages as bytes in the order of their peers, and how many bytes each peer has."""
    sizes = [0] * peers
    for peer, tensor in messages:
        sizes[peer] += tensor.nbytes
    ordered = sorted(messages, key=itemgetter(0))
    return [internals.as_bytes(tensor) for _, tensor in ordered if tensor.numel()], sizes
