"""Each rank sends each owner its piece, and the owner adds the pieces in rank order."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from fsdp_impl._torch.engine import concatenate_flat
from fsdp_impl.comm.transport import Transport
from fsdp_impl.comm.wire import Message, Stages, Wire
from fsdp_impl.layout import Packing, ShardLayout
from fsdp_impl.precision import narrowest_exact

_SWAP_WHOLE_UP_TO = 1 << 16  # elements received; below this a second trip costs more than the bytes


class Direct(Transport):
    """The `Transport` of gloo on the CPU, made of sends and receives."""

    name = "direct"
    adds_wide = True

    def __init__(self, alone: int) -> None:
        """A tensor of `alone` bytes or more is a message of its own."""
        self._alone = alone

    def packing(self, layouts: Sequence[ShardLayout], itemsize: int, *, casts: bool) -> Packing:
        small = [0 < layout.numel * itemsize < self._alone for layout in layouts]
        return Packing.of(layouts, small if sum(small) > 1 else [False] * len(small)).in_runs(
            layouts
        )

    def wire_dtype(self, gradient: torch.dtype, reduce: torch.dtype) -> torch.dtype:
        return narrowest_exact(gradient, reduce)

    def gather(self, wire: Wire, wholes: Sequence[Tensor]) -> Stages[None]:
        sends: list[Message] = []
        receives: list[Message] = []
        for whole in wholes:
            pieces = dict(enumerate(whole.view(wire.size, whole.numel() // wire.size)))
            own = pieces.pop(wire.rank)
            sends += [(peer, own) for peer in pieces]
            receives += pieces.items()
        yield wire.exchange(sends, receives)

    def scatter(
        self, wire: Wire, wholes: Sequence[Tensor], sizes: Sequence[int], dtype: torch.dtype
    ) -> Stages[list[Tensor]]:
        contributions = yield from _all_to_all(wire, _pieces(wire, wholes, sizes))
        return [_add_up(pieces, wire.rank, dtype) for pieces in contributions]

    def collect(
        self, wire: Wire, wholes: Sequence[Tensor], sizes: Sequence[int]
    ) -> Stages[list[Tensor]]:
        outgoing = _pieces(wire, wholes, sizes)
        stacks = [row[0].new_empty(wire.size, len(row[wire.rank])) for row in outgoing]
        for stack, row in zip(stacks, outgoing, strict=True):
            stack[wire.rank] = row[wire.rank]
        yield from _all_to_all(wire, outgoing, list(map(list, stacks)))
        return stacks

    def all_reduce(self, wire: Wire, tensors: Sequence[Tensor]) -> Stages[list[Tensor]]:
        if wire.size == 2 or sum(t.numel() for t in tensors) * wire.size <= _SWAP_WHOLE_UP_TO:
            copies = yield from _all_to_all(wire, [[tensor] * wire.size for tensor in tensors])
            return [_add_up(each, wire.rank, each[0].dtype) for each in copies]
        sizes = [-(-tensor.numel() // wire.size) for tensor in tensors]
        sums = yield from self.scatter(wire, tensors, sizes, tensors[0].dtype)
        wholes = [t.new_empty(size * wire.size) for t, size in zip(tensors, sizes, strict=True)]
        for whole, piece in zip(wholes, sums, strict=True):
            wire.piece(whole)[: piece.numel()].copy_(piece)
        yield from self.gather(wire, wholes)
        return [whole[: t.numel()] for whole, t in zip(wholes, tensors, strict=True)]

    def exchange(
        self, wire: Wire, sends: Sequence[Message], receives: Sequence[Message], on: torch.device
    ) -> Stages[None]:
        outgoing = [(peer, concatenate_flat(pack)) for peer, pack in self._packs(sends)]
        packs = self._packs(receives)
        rooms = [
            wire.allocate(sum(map(len, pack)), pack[0].dtype, on) if pack[1:] else pack[0]
            for _, pack in packs
        ]
        yield wire.exchange(
            outgoing, [(p, room) for (p, _), room in zip(packs, rooms, strict=True)]
        )
        for (_, pack), room in zip(packs, rooms, strict=True):
            if pack[1:]:
                torch.split_with_sizes_copy(room, list(map(len, pack)), out=pack)

    def _packs(self, messages: Sequence[Message]) -> list[tuple[int, list[Tensor]]]:
        """A large tensor is a message of its own. A peer's small ones of a dtype share one."""
        packs: defaultdict[tuple[int, object], list[Tensor]] = defaultdict(list)
        for index, (peer, tensor) in enumerate(messages):
            packs[peer, index if tensor.nbytes >= self._alone else tensor.dtype].append(tensor)
        return [(peer, pack) for (peer, _), pack in packs.items()]


def _pieces(wire: Wire, wholes: Sequence[Tensor], sizes: Sequence[int]) -> list[list[Tensor]]:
    """For each tensor, every rank's piece of it. Padding is never sent."""
    return [
        [whole[rank * size : (rank + 1) * size] for rank in range(wire.size)]
        for whole, size in zip(wholes, sizes, strict=True)
    ]


def _all_to_all(
    wire: Wire, outgoing: list[list[Tensor]], incoming: list[list[Tensor]] | None = None
) -> Stages[list[list[Tensor]]]:
    """Send each rank its entry of each list. Returns the lists of what they have sent here."""
    me, size = wire.rank, wire.size
    incoming = incoming or [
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
