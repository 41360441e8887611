"""A wire whose operations end no sooner than `delay` after their launch, and use no CPU for it."""

import time
from dataclasses import dataclass

from fsdp_impl.comm.wire import Wire


@dataclass
class Link:
    """What the wires of one rank share. With `blocking`, a launch waits, so nothing is hidden."""

    delay: float = 0.0
    blocking: bool = False
    launches: int = 0


def _slowed(launch):
    def slowed(wire, *args):
        wire.link.launches += 1
        arrival = _Arrival(time.perf_counter() + wire.link.delay)
        works = launch(wire, *args)
        if wire.link.blocking:
            arrival.wait()
        return [*works, arrival]

    return slowed


class SlowWire(Wire):
    def __init__(self, link, *args):
        super().__init__(*args)
        self.link = link

    exchange, all_gather = _slowed(Wire.exchange), _slowed(Wire.all_gather)
    reduce_scatter, all_reduce = _slowed(Wire.reduce_scatter), _slowed(Wire.all_reduce)
    all_to_all = _slowed(Wire.all_to_all)


class _Arrival:
    def __init__(self, due):
        self._due = due

    def wait(self):
        if (left := self._due - time.perf_counter()) > 0:
            time.sleep(left)
