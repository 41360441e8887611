"""Collectives on memory that the backend has registered, for FSDP2's two setters that ask for it.

All of a unit's tensors are packed, so only the packed message lies in that memory.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fsdp_impl._torch import distributed as c10d
from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.collective import Collective
from fsdp_impl.comm.wire import Stages, Wire, Work


class InGroupMemory(Collective):
    """Messages come from the process group's allocator, so that a switch may add them in place."""

    name = "collective in the process group's memory"
    packs_a_lone_tensor = True

    def __init__(self) -> None:
        super().__init__(math.inf)

    def gather_buffer(
        self, wire: Wire, numel: int, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        return c10d.group_empty(wire.group, numel, dtype, device)

    scatter_buffer = gather_buffer


@dataclass
class _Slot:
    """Symmetric memory that gathers use again and again."""

    memory: Tensor | None = None
    message: Tensor | None = None  # on it, of a gather that has not ended
    works: Sequence[Work] = ()
    stream: torch.Stream | None = None  # that unpacks the last gather

    def vacate(self) -> None:
        """Move a gather that is still to be unpacked into ordinary memory."""
        if self.message is not None and self.works:
            for work in self.works:
                work.wait()
            self.message.set_(self.message.clone())  # type: ignore[call-overload]
        self.message, self.works = None, ()


_slots: WeakKeyDictionary[ProcessGroup, deque[_Slot]] = WeakKeyDictionary()


class InSymmetricMemory(Collective):
    """Messages lie in symmetric memory, which lets NCCL gather them with its copy engines.

    Every rank must then allocate and free alike. Reductions begin and end in one order on all
    ranks. But a rank ends a gather when it needs the weights, which depends on its path, so
    gathers free nothing: they take turns with two slots.
    """

    name = "collective in symmetric memory"
    packs_a_lone_tensor = True

    def __init__(self, *, reductions_too: bool) -> None:
        super().__init__(math.inf)
        self._reductions_too = reductions_too

    def gather_buffer(
        self, wire: Wire, numel: int, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        slot, nbytes = _slots_of(wire)[0], numel * dtype.itemsize
        slot.vacate()
        earlier, slot.stream = slot.stream, internals.current_stream(device)
        if earlier and slot.stream and earlier != slot.stream:  # another model's, for example
            slot.stream.wait_stream(earlier)
        if slot.memory is None or len(slot.memory) < nbytes:
            slot.memory = None  # so that the pool can give the old one out again
            slot.memory = c10d.symmetric_empty(nbytes, torch.uint8, device)
        slot.message = slot.memory[:nbytes].view(dtype)
        return slot.message

    def _all_gather(self, wire: Wire, wholes: Sequence[Tensor]) -> Stages[None]:
        slot = (slots := _slots_of(wire))[0]
        if slot.works or not any(whole is slot.message for whole in wholes):
            return (yield from super()._all_gather(wire, wholes))
        c10d.rendezvous(slot.memory, wire.group)
        slot.works = works = wire.all_gather(wholes)
        slots.rotate()
        yield works
        if slot.works is works:
            slot.message, slot.works = None, ()

    def scatter_buffer(
        self, wire: Wire, numel: int, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        if not self._reductions_too:
            return super().scatter_buffer(wire, numel, dtype, device)
        return c10d.symmetric_empty(numel, dtype, device)

    def _reduce_scatter(
        self, wire: Wire, pieces: list[Tensor], wholes: Sequence[Tensor]
    ) -> Stages[list[Tensor]]:
        if not self._reductions_too:
            return (yield from super()._reduce_scatter(wire, pieces, wholes))
        for tensor in filter(Tensor.numel, (*wholes, *pieces)):
            c10d.rendezvous(internals.base_of(tensor), wire.group)
        yield wire.reduce_scatter(pieces, wholes)
        return [piece.clone() for piece in pieces]  # the user frees `.grad` at any time


def _slots_of(wire: Wire) -> deque[_Slot]:
    """The next one comes first."""
    return _slots.setdefault(wire.group, deque([_Slot(), _Slot()]))
