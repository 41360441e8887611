"""Measuring how much of a device's memory a step leaves unused."""

from dataclasses import dataclass

from fsdp_impl.comm.buffers import Memory

_USABLE = 0.9  # of a device's memory. The rest is for fragments, and for the growth below.
_GROWTH = 17 / 16  # of a batch, that needs no new measurement


@dataclass
class _Need:
    """What forwards of one kind, and all until the next, add to the memory in use."""

    batch: int  # the largest that it has been measured for
    nbytes: int | None = None


class Headroom:
    """Finds the room for what is kept. A batch larger than any before has none, and is measured."""

    def __init__(self) -> None:
        self._needs: dict[bool, _Need] = {}  # by whether gradients are enabled
        self._open: list[_Need] = []  # of the forwards since the last measurement
        self._floor = self._peak = self._spare = 0  # at that time
        self._kept: int | None = None  # the least since

    def room(self, memory: Memory, held: int, batch: int, grad: bool, *, overlaps: bool) -> int:
        """In bytes, of which `held` are in use. A forward `overlaps` one that awaits a backward."""
        if not overlaps:
            self._measure(memory)
            self._floor, self._kept = memory.in_use - held, None
            self._spare = int(_USABLE * memory.capacity) - self._floor
        need = self._needs.get(grad)
        if need is None or batch > _GROWTH * need.batch:
            need = self._needs[grad] = _Need(batch)
        if all(need is not each for each in self._open):
            self._open.append(need)
        return 0 if need.nbytes is None else max(0, self._spare - need.nbytes)

    def note_kept(self, nbytes: int) -> None:
        """What the ranks have settled on."""
        self._kept = nbytes if self._kept is None else min(self._kept, nbytes)

    def _measure(self, memory: Memory) -> None:
        """The peak is the process's, so it is only an upper bound unless it has just moved."""
        for need in self._open:
            if need.nbytes is None or memory.peak != self._peak:
                need.nbytes = max(need.nbytes or 0, memory.peak - self._floor - (self._kept or 0))
        self._open, self._peak = [], memory.peak
