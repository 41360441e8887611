"""When each entry of a trace happens on a cluster.

A stream runs its entries in order. A group runs its collectives in the order of issue, whichever
streams they are on. Collectives and copies that use one medium at the same time share it equally.
Nothing begins before the host has issued it, and all ranks do the same.
"""

import heapq
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

from fsdp_impl.harness.timeline.hardware import Cluster
from fsdp_impl.harness.timeline.trace import (
    COMPUTE,
    DEVICE,
    HOST,
    Collective,
    Copy,
    Entry,
    Kernel,
    Record,
    Resize,
    Wait,
)


class Timeline(NamedTuple):
    """Modelled seconds."""

    ends: list[float]  # of each entry
    computing: float  # in kernels of the compute stream, which waits for the rest of the time
    peak: int  # bytes that are allocated, or freed and not yet reusable

    @property
    def seconds(self) -> float:
        """Of the whole trace."""
        return max(self.ends, default=0.0)


@dataclass
class _Flight:
    """A collective or a copy that has begun."""

    index: int
    medium: str
    flows_from: float
    left: float  # seconds, if it had the medium to itself


def replay(trace: list[Entry], cluster: Cluster) -> Timeline:
    """The same trace and cluster always give the same times."""
    return _Replay(trace, cluster).run()


class _Replay:
    def __init__(self, trace: list[Entry], cluster: Cluster) -> None:
        self._trace, self._cluster = trace, cluster
        self._ends, self._computing, self._now = [0.0] * len(trace), 0.0, 0.0
        self._issued: list[float] = []  # of each entry that the host has got to
        self._queues: dict[object, deque[int]] = defaultdict(deque)  # of each stream and group
        self._free_at: dict[object, float] = defaultdict(float)
        self._recorded = {entry.event for entry in trace if isinstance(entry, Record)}
        self._happened: dict[int, float] = {}
        self._flights: dict[int, _Flight] = {}  # by stream
        for index, entry in enumerate(trace):
            if entry.stream != HOST:
                self._queues[entry.stream].append(index)
            if isinstance(entry, Collective):
                self._queues[entry.group].append(index)

    def run(self) -> Timeline:
        streams = sorted({entry.stream for entry in self._trace} - {HOST})
        while True:
            while self._issue() + sum(map(self._advance, streams)):
                pass
            if not self._flights:
                assert not any(self._queues.values()), "the streams wait for each other"
                return Timeline(self._ends, self._computing, self._peak())
            self._flow()

    def _issue(self) -> bool:
        """Run the host until it must wait. True if it has moved."""
        first, cluster = len(self._issued), self._cluster
        time = self._issued[-1] if first else 0.0
        for index in range(first, len(self._trace)):
            entry = self._trace[index]
            if entry.stream == HOST and isinstance(entry, Wait) and entry.event in self._recorded:
                if entry.event not in self._happened:
                    break
                time = max(time, self._happened[entry.event])
            self._issued.append(time := time + cluster.host.seconds(entry, cluster.gpus_a_host))
            self._ends[index] = time
        return len(self._issued) > first

    def _advance(self, stream: int) -> bool:
        """Run a stream until it must wait. True if it has moved."""
        queue, time = self._queues[stream], self._free_at[stream]
        waiting = len(queue)
        while queue and queue[0] < len(self._issued) and stream not in self._flights:
            entry = self._trace[index := queue[0]]
            time = max(time, self._issued[index])
            if isinstance(entry, Kernel):
                time += (seconds := self._cluster.gpu.seconds(entry.cost))
                self._computing += seconds if stream == COMPUTE else 0
            elif isinstance(entry, Record):
                self._happened[entry.event] = time
            elif isinstance(entry, Wait) and entry.event in self._recorded:  # in this trace
                if entry.event not in self._happened:
                    break
                time = max(time, self._happened[entry.event])
            elif isinstance(entry, Collective):
                if self._queues[entry.group][0] == index:
                    latency, seconds, medium = self._cluster.transfer(entry)
                    begins = max(time, self._free_at[entry.group])
                    self._flights[stream] = _Flight(index, medium, begins + latency, seconds)
                break
            elif isinstance(entry, Copy):
                latency, seconds, medium = self._cluster.copy(entry)
                self._flights[stream] = _Flight(index, medium, time + latency, seconds)
                break
            self._ends[queue.popleft()] = time
        self._free_at[stream] = time
        return len(queue) < waiting

    def _flow(self) -> None:
        """Go on until a collective ends, or begins to use its medium."""
        flights, now = self._flights.values(), self._now
        sharing = Counter(each.medium for each in flights if each.flows_from <= now)
        changes = {
            stream: now + each.left * sharing[each.medium]
            if each.flows_from <= now
            else each.flows_from
            for stream, each in self._flights.items()
        }
        self._now = min(changes.values())
        for stream, flight in list(self._flights.items()):
            if flight.flows_from <= now:
                flight.left -= (self._now - now) / sharing[flight.medium]
                if changes[stream] == self._now:
                    self._land(self._flights.pop(stream).index)

    def _land(self, index: int) -> None:
        entry = self._trace[index]
        for queue in entry.stream, *([entry.group] if isinstance(entry, Collective) else []):
            self._ends[self._queues[queue].popleft()] = self._free_at[queue] = self._now

    def _peak(self) -> int:
        """The allocator works at the host's time, so what it holds back grows with its lead."""
        peak = held = 0
        held_back: list[tuple[float, int]] = []  # a heap of: until when, and how many bytes
        for entry, now in zip(self._trace, self._issued, strict=True):
            if not isinstance(entry, Resize) or entry.block.place != DEVICE:
                continue
            while held_back and held_back[0][0] <= now:
                held -= heapq.heappop(held_back)[1]
            if entry.reusable_after:
                until = max(self._happened.get(event, 0.0) for event in entry.reusable_after)
                heapq.heappush(held_back, (until, -entry.change))
            else:
                peak = max(peak, held := held + entry.change)
        return peak
