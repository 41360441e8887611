"""Measuring, for the whole process, the time spent waiting for other ranks and the bytes sent.

[Note: Time on a device]
The host runs ahead of a device, so its clock says nothing of who waits. There, a point in time is
an event on the model's stream, and a reading is delivered once the device has passed it. The host
only ever asks whether it has.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from fsdp_impl._torch.engine import is_capturing

_Mark = tuple[Any, bool]  # a point in time, and whether the time before it was spent waiting


class Reading(NamedTuple):
    """Totals since the meter was started."""

    seconds: float
    waited: float
    within: float  # bytes to ranks of this host
    across: float
    within_again: float  # of those, for weights that the step had gathered before
    across_again: float


class Meter:
    """Its callers ask `is_on` first, so that it costs nothing while it is off."""

    def __init__(self) -> None:
        self.is_on = False
        self.host_of: dict[int, object] = {}  # by global rank
        self.gathered: set[Hashable] = set()  # in this step
        self.device, self._last = torch.device("cpu"), None
        self._seconds = [0.0, 0.0]  # not waiting, and waiting
        self.sent = [0.0] * 4  # as in a `Reading`
        self._marks: list[_Mark] = []
        self._due: deque[tuple[list[_Mark], list[float], Callable[[Reading], None]]] = deque()
        self._crossings: WeakKeyDictionary[Any, tuple[list[bool], float]] = WeakKeyDictionary()
        self._lock = threading.RLock()

    def start(self, device: torch.device) -> None:
        """With the clock of `device`."""
        self.device, self.is_on = device, True

    def learn_hosts(self, host_of: Mapping[int, object]) -> None:
        """Of the ranks of a model."""
        self.host_of.update(host_of)
        self._crossings.clear()

    @property
    def is_paused(self) -> bool:
        """A CUDA graph that is being captured allows no question about an event."""
        return self.device.type != "cpu" and is_capturing(self.device)

    def mark(self, *, waited: bool) -> None:
        """Say whether the time since the last mark was spent waiting."""
        if self.device.type == "cpu":
            self._marks.append((time.perf_counter(), waited))
        elif not self.is_paused:
            event = torch.get_device_module(self.device).Event(enable_timing=True)
            event.record(torch.accelerator.current_stream(self.device.index))
            self._marks.append((event, waited))

    def note_gather(self, key: Hashable, sent_before: list[float]) -> None:
        """One has been launched since `sent_before`."""
        if key in self.gathered:
            self.sent[2] += self.sent[0] - sent_before[0]
            self.sent[3] += self.sent[1] - sent_before[1]
        self.gathered.add(key)

    def count_sent(self, group: Any, messages: Iterable[tuple[int, float]]) -> None:
        """Each is a peer's rank in `group`, and bytes."""
        crosses, _ = self._crossings_of(group)
        for peer, nbytes in messages:
            self.sent[crosses[peer]] += nbytes

    def count_ring(self, group: Any, nbytes: int) -> None:
        """One trip round a ring. The ranks of a host share what leaves it equally."""
        crosses, share = self._crossings_of(group)
        sent = nbytes * (1 - 1 / len(crosses))
        self.sent[0] += sent * (1 - share)
        self.sent[1] += sent * share

    def _crossings_of(self, group: Any) -> tuple[list[bool], float]:
        """Whether each rank is on another host, and how many of a ring's links join two hosts."""
        if not isinstance(group, dist.ProcessGroup):  # a `Line`, which is no part of a step
            return [False] * group.size(), 0.0
        if (found := self._crossings.get(group)) is None:
            hosts = list(map(self.host_of.get, dist.get_process_group_ranks(group)))
            links = sum(host != hosts[at - 1] for at, host in enumerate(hosts))
            found = [host != hosts[group.rank()] for host in hosts], links / len(hosts)
            self._crossings[group] = found
        return found

    def read(self, taker: Callable[[Reading], None]) -> None:
        """Give `taker` the totals up to here, now or later. See [Note: Time on a device]."""
        self.mark(waited=False)
        with self._lock:
            marks, self._marks = self._marks, []
            self._due.append((marks, self.sent.copy(), taker))
        self.deliver()

    def deliver(self) -> None:
        """The readings that are ready."""
        on_cpu = self.device.type == "cpu"
        with self._lock:
            while self._due and (on_cpu or all(e.query() for e, _ in reversed(self._due[0][0]))):
                marks, nbytes, taker = self._due.popleft()
                for now, waited in marks:
                    if (last := self._last) is not None:
                        self._seconds[waited] += (
                            now - last if on_cpu else last.elapsed_time(now) / 1000
                        )
                    self._last = now
                taker(Reading(sum(self._seconds), self._seconds[True], *nbytes))


meter = Meter()
