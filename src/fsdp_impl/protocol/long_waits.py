"""Logging what a rank has long been waiting for. One thread watches all waits and channels."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakKeyDictionary

from fsdp_impl import process
from fsdp_impl.comm.board import SILENT, WAITS
from fsdp_impl.comm.channel import Channel
from fsdp_impl.errors import by_rank

_WARN_SECONDS = 10.0
_NAME_SECONDS = 60.0
_POLL_SECONDS = 0.5
_TEXT = "Rank %d has waited %g s for the other ranks to %s. Every rank must make this call."


class _PassWaits:
    """What has been said of a channel's `waiting`.

    Half way, a rank says on the board that it waits. Those that say nothing are then the cause.
    """

    def __init__(self) -> None:
        self._posted: tuple[str, float] | None = None
        self._is_logged = False

    def look(self, channel: Channel) -> None:
        waiting = channel.waiting
        if self._posted and self._posted is not waiting:
            channel.board.for_a_thread.replace(WAITS + self._posted[0], SILENT)
            self._posted, self._is_logged = None, False
        if waiting is None or self._is_logged:
            return
        task, seconds = waiting[0], time.monotonic() - waiting[1]
        if seconds > _NAME_SECONDS / 2 and not self._posted:
            channel.board.for_a_thread.replace(SILENT, WAITS + task)
            self._posted = waiting
        elif seconds > _NAME_SECONDS:
            words, self._is_logged = channel.board.for_a_thread.read(channel.ranks), True
            del words[me := channel.board.rank]
            absent = {rank: word for rank, word in words.items() if not word.startswith(WAITS)}
            others = f"It waits for:{by_rank(absent)}" if absent else f"So do all:{by_rank(words)}"
            process.log.warning(
                "Rank %d has waited %g s to %s. %s", me, _NAME_SECONDS, task, others
            )


class _Watch:
    """The calls that wait and have not been logged, and the channels that passes use."""

    def __init__(self) -> None:
        self._waits: dict[object, tuple[float, int, str]] = {}  # since when, the rank, its task
        self._channels: WeakKeyDictionary[Channel, _PassWaits] = WeakKeyDictionary()
        self._lock = threading.RLock()  # a signal handler may wait too
        self._thread: threading.Thread | None = None

    @contextmanager
    def over(self, rank: int, task: str) -> Iterator[None]:
        """A rank that is late cannot be told from one that waits in a collective of the user's."""
        with self._lock:
            self._waits[key := object()] = time.monotonic(), rank, task
            self._start()
        try:
            yield
        finally:
            self._waits.pop(key, None)

    def add(self, channel: Channel) -> None:
        """For as long as it lives. A pass waits too often to announce each wait."""
        with self._lock:
            if not channel.is_alone and channel not in self._channels:
                self._channels[channel] = _PassWaits()
                self._start()

    def _start(self) -> None:
        if not (self._thread and self._thread.is_alive()):
            with suppress(RuntimeError):  # from an exit hook, Python may start no thread
                thread = threading.Thread(target=self._run, name="fsdp_impl watch", daemon=True)
                thread.start()
                self._thread = thread

    def _run(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            self._look()
            with self._lock:
                if not (self._waits or self._channels):
                    self._thread = None
                    return

    def _look(self) -> None:
        for key, (since, rank, task) in self._waits.copy().items():
            if time.monotonic() - since > _WARN_SECONDS:
                self._waits.pop(key, None)
                process.log.warning(_TEXT, rank, _WARN_SECONDS, task)
        with self._lock:
            channels = list(self._channels.items())
        for channel, waits in channels:
            with suppress(RuntimeError):  # the store has gone with its host
                waits.look(channel)


_watch = _Watch()
warning_of_a_long_wait, watch_passes_on = _watch.over, _watch.add
