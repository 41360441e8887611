"""A wire whose operations end no sooner than `delay` after their launch, and use no CPU for it."""

import time

from fsdp_impl.comm.wire import Wire


class SlowWire:
    """Make it once on each rank. With `blocking`, the launch waits, so nothing can be hidden."""

    def __init__(self):
        self.delay, self.blocking, self.launches = 0.0, False, 0
        for name in "exchange", "all_gather", "reduce_scatter", "all_reduce":
            setattr(Wire, name, self._slowed(getattr(Wire, name)))

    def _slowed(self, launch):
        def slowed(*args):
            self.launches += 1
            arrival = _Arrival(time.perf_counter() + self.delay)
            works = launch(*args)
            if self.blocking:
                arrival.wait()
            return [*works, arrival]

        return slowed


class _Arrival:
    def __init__(self, due):
        self._due = due

    def wait(self):
        if (left := self._due - time.perf_counter()) > 0:
            time.sleep(left)
