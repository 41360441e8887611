"""What one rank issues in a step, in the host's order. It holds no times: those are a cluster's."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

COMPUTE = 0  # the stream that the model is called on
HOST = -1  # in place of a stream, for what the host itself computes or waits for

WEIGHTS = "weights"
GATHERED = "gathered weights"
GRADIENTS = "gradients"
OPTIMIZER = "optimizer state"
ACTIVATIONS = "activations"
LOGITS = "logits"
KINDS = (WEIGHTS, OPTIMIZER, GRADIENTS, GATHERED, ACTIVATIONS, LOGITS)

DEVICE, PAGEABLE, PINNED = "device", "pageable", "pinned"  # where a block lies


class Cost(NamedTuple):
    """The work of a kernel."""

    name: str
    nbytes: int  # read and written
    flops: int = 0
    half: bool = False  # whether it multiplies numbers of 16 bits
    attention: bool = False


class Kernel(NamedTuple):
    """An operator that a stream runs."""

    stream: int
    cost: Cost


class Group(NamedTuple):
    """A communicator. It runs one operation at a time, in the order of issue."""

    name: str
    size: int
    stride: int  # between the global ranks of neighbours


class Collective(NamedTuple):
    """One call of a group, on one or more tensors."""

    stream: int
    kind: str
    group: Group
    sizes: tuple[int, ...]  # the bytes that a rank sends of each tensor, each an operation of NCCL

    @property
    def sent(self) -> int:
        """The bytes that a rank sends in all."""
        return sum(self.sizes)


class Copy(NamedTuple):
    """Bytes that cross the bus between the host and the GPU."""

    stream: int
    to_host: bool
    nbytes: int


class Record(NamedTuple):
    """An event, which happens when its stream gets here."""

    stream: int
    event: int


class Wait(NamedTuple):
    """A stream goes on only after an event."""

    stream: int
    event: int


class Mark(NamedTuple):
    """The beginning of a part of the step."""

    name: str
    stream: int = COMPUTE


@dataclass(eq=False)
class Block:
    """The memory of one storage. What it holds may come out only later."""

    kind: str
    nbytes: int = 0
    copy_of: tuple["Block", ...] = ()
    place: str = DEVICE


class Resize(NamedTuple):
    """A block grows or shrinks. An allocator does that at once, whatever the streams are at."""

    block: Block
    change: int
    stream: int = COMPUTE
    reusable_after: tuple[int, ...] = ()  # events that the host must see first: `record_stream`


Entry = Kernel | Collective | Copy | Record | Wait | Mark | Resize


def holdings(trace: list[Entry]) -> Iterator[tuple[int, dict[str, int]]]:
    """The place of each change on the GPU, and the bytes of each kind after it, in one dict."""
    held = dict.fromkeys(KINDS, 0)
    for index, entry in enumerate(trace):
        if isinstance(entry, Resize) and entry.block.place == DEVICE:
            held[entry.block.kind] += entry.change
            yield index, held


def host_memory(trace: list[Entry]) -> tuple[int, int]:
    """The most that it takes on the host, and how much of that is pinned.

    torch rounds pinned blocks up to a power of two, and keeps each size for later.
    """
    pageable = most_pageable = 0
    in_use, most = Counter[int](), Counter[int]()  # pinned blocks, by size
    for entry in trace:
        if isinstance(entry, Resize) and entry.block.place == PAGEABLE:
            most_pageable = max(most_pageable, pageable := pageable + entry.change)
        elif isinstance(entry, Resize) and entry.block.place == PINNED and entry.change:
            size = 1 << (abs(entry.change) - 1).bit_length()
            in_use[size] += 1 if entry.change > 0 else -1
            most[size] = max(most[size], in_use[size])
    pinned = sum(size * count for size, count in most.items())
    return most_pageable + pinned, pinned


class Memory(NamedTuple):
    """What a trace holds, by kind."""

    at_peak: dict[str, int]  # when the sum is highest
    at_most: dict[str, int]  # each at its own time
    phase: str  # the last mark before the peak

    @property
    def peak(self) -> int:
        """All bytes at the peak."""
        return sum(self.at_peak.values())


def memory(trace: list[Entry]) -> Memory:
    """As an allocator counts it."""
    at_peak, at_most, highest, place = dict.fromkeys(KINDS, 0), dict.fromkeys(KINDS, 0), 0, 0
    for index, held in holdings(trace):
        kind = trace[index].block.kind  # type: ignore[union-attr]
        at_most[kind] = max(at_most[kind], held[kind])
        if (total := sum(held.values())) > highest:
            at_peak, highest, place = dict(held), total, index
    marks = [entry.name for entry in trace[:place] if isinstance(entry, Mark)]
    return Memory(at_peak, at_most, marks[-1] if marks else "")
