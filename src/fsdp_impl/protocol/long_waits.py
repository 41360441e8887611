"""Logging what a rank has long been waiting for. One thread watches all waits, while any come."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fsdp_impl import process

_WARN_SECONDS = 10.0
_POLL_SECONDS = 0.5
_TEXT = "Rank %d has waited %g s for the other ranks to %s. Every rank must make this call."


class _Watch:
    """The waits that are under way, and have not been logged."""

    def __init__(self) -> None:
        self._waits: dict[object, tuple[float, int, str]] = {}  # since when, the rank, its task
        self._lock = threading.RLock()  # a signal handler may wait too
        self._thread: threading.Thread | None = None

    @contextmanager
    def over(self, rank: int, task: str) -> Iterator[None]:
        """A rank that is late cannot be told from one that waits in a collective of the user's."""
        with self._lock:
            self._waits[key := object()] = time.monotonic(), rank, task
            if self._thread is None:
                with suppress(RuntimeError):  # from an exit hook, Python may start no thread
                    thread = threading.Thread(target=self._run, name="fsdp_impl watch", daemon=True)
                    thread.start()
                    self._thread = thread
        try:
            yield
        finally:
            self._waits.pop(key, None)

    def _run(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            for key, (since, rank, task) in self._waits.copy().items():
                if time.monotonic() - since > _WARN_SECONDS:
                    self._waits.pop(key, None)
                    process.log.warning(_TEXT, rank, _WARN_SECONDS, task)
            with self._lock:
                if not self._waits:
                    self._thread = None
                    return


warning_of_a_long_wait = _Watch().over
