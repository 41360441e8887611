"""Each rank sends each owner its piece, and the owner adds the pieces in rank order."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fsdp_impl.comm.transport import Transport
from fsdp_impl.comm.wire import Message, Stages, Wire

_SWAP_WHOLE_UP_TO = 1 << 16  # elements received; below this a second trip costs more than the bytes


class Direct(Transport):
    """The `Transport` of gloo on the CPU, made of sends and receives."""

    name = "direct"
    adds_wide = True

    def wire_dtype(self, gradient: torch.dtype, reduce: torch.dtype) -> torch.dtype:
        # Widening loses nothing when it is done on arrival instead.
        return gradient if torch.promote_types(gradient, reduce) == reduce else reduce

    def gather(self, wire: Wire, wholes: Sequence[Tensor]) -> Stages[None]:
        yield from gather_among(wire, wholes, range(wire.size))

    def scatter(
        self, wire: Wire, wholes: Sequence[Tensor], sizes: Sequence[int], dtype: torch.dtype
    ) -> Stages[list[Tensor]]:
        contributions = yield from collect(wire, wholes, sizes)
        return [_add_up(pieces, wire.rank, dtype) for pieces in contributions]

    def all_reduce(self, wire: Wire, tensors: Sequence[Tensor]) -> Stages[list[Tensor]]:
        if wire.size == 2 or sum(t.numel() for t in tensors) * wire.size <= _SWAP_WHOLE_UP_TO:
            copies = yield from swap(wire, tensors)
            return [_add_up(each, wire.rank, each[0].dtype) for each in copies]
        sizes = [-(-tensor.numel() // wire.size) for tensor in tensors]
        sums = yield from self.scatter(wire, tensors, sizes, tensors[0].dtype)
        wholes = [t.new_empty(size * wire.size) for t, size in zip(tensors, sizes, strict=True)]
        for whole, piece in zip(wholes, sums, strict=True):
            wire.piece(whole)[: piece.numel()].copy_(piece)
        yield from self.gather(wire, wholes)
        return [whole[: t.numel()] for whole, t in zip(wholes, tensors, strict=True)]


def gather_among(wire: Wire, wholes: Sequence[Tensor], ranks: range) -> Stages[None]:
    """Fill each tensor with one piece from each of `ranks`; this rank's is already in place."""
    sends: list[Message] = []
    receives: list[Message] = []
    for whole in wholes:
        pieces = dict(zip(ranks, whole.view(len(ranks), whole.numel() // len(ranks)), strict=True))
        own = pieces.pop(wire.rank)
        sends += [(peer, own) for peer in pieces]
        receives += pieces.items()
    yield wire.exchange(sends, receives)


def collect(
    wire: Wire, wholes: Sequence[Tensor], sizes: Sequence[int]
) -> Stages[list[list[Tensor]]]:
    """For each tensor, what every rank holds of this rank's piece. Padding is never sent."""
    outgoing = [
        [whole[rank * size : (rank + 1) * size] for rank in range(wire.size)]
        for whole, size in zip(wholes, sizes, strict=True)
    ]
    return (yield from _all_to_all(wire, outgoing))


def swap(wire: Wire, tensors: Sequence[Tensor]) -> Stages[list[list[Tensor]]]:
    """For each tensor, every rank's copy of it."""
    return (yield from _all_to_all(wire, [[tensor] * wire.size for tensor in tensors]))


def _all_to_all(wire: Wire, outgoing: list[list[Tensor]]) -> Stages[list[list[Tensor]]]:
    me, size = wire.rank, wire.size
    incoming = [
        [own if at == me else wire.allocate(len(own), own.dtype, own.device) for at in range(size)]
        for own in (row[me] for row in outgoing)
    ]
    peers = [(me + offset) % wire.size for offset in range(1, wire.size)]
    yield wire.exchange(
        [(peer, row[peer]) for row in outgoing for peer in peers],
        [(peer, row[peer]) for row in incoming for peer in peers],
    )
    return incoming


def _add_up(pieces: list[Tensor], own: int, dtype: torch.dtype) -> Tensor:
    """The sum in rank order, written over a received piece: this rank's belongs to autograd."""
    first, second, *others = pieces
    if own == 0:
        first, second = second, first  # the first addition commutes
    total = first.to(dtype).add_(second)
    for piece in others:
        total.add_(piece)
    return total
