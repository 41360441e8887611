"""Leaving a pass by an exception, without stranding the other ranks or hiding a crash.

The others may still need this rank's shards before they raise too, so it must go on serving them.
But they may also never come, and then its exception should not wait for a timeout. So a thread
serves them, and the exception waits a little for it. If that is not enough, the next pass and the
program's own collectives wait instead: on every rank they must come after the pass's.

Those wait at a fence in torch's dispatcher. A private NCCL communicator would need no fence, but it
costs device memory, loses the options of the user's group, and can deadlock against it.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from fsdp_impl._torch import patches
from fsdp_impl.comm.channel import WINDS_DOWN, Channel
from fsdp_impl.errors import FSDPError

_MEMORY_RETRIES = 100

wind_downs: list["_Server"] = []  # the thread that is finishing a pass which raised, if any
_fences: list[Callable[[], None]] = []  # what lifts the fence, if one is up


def wind_down(
    serve: Callable[[], object],
    channel: Channel,
    patience: float,
    stream: torch.Stream | None = None,
    weights: list[Any] | None = None,
) -> None:
    """Run `serve` on a thread, and wait for it for up to `patience` seconds.

    It empties `weights` once the device is idle: a forked stream may still be reading them.
    """
    earlier = next(iter(wind_downs), None)
    server = _Server(channel, (serve, stream, weights or [], earlier))
    wind_downs[:] = [server]  # it waits for the earlier one
    server.start()
    try:
        server.exception_may_go_on.wait(patience)
    finally:
        if not (server.done or _fences):
            _fences.append(patches.before_every_collective(_wait_at_fence))


def wait_until_wound_down() -> None:
    if wind_downs:
        wind_downs[0].join()
        wind_downs.clear()
        while _fences:
            _fences.pop()()


def _wait_at_fence() -> None:
    for server in () if isinstance(threading.current_thread(), _Server) else wind_downs:
        server.join()
        if server.gave_up:  # the others wait in an operation that this one would be paired with
            server.channel.check()


class _Server(threading.Thread):
    """The thread that winds one pass down."""

    def __init__(self, channel: Channel, job: tuple[Any, ...]) -> None:
        super().__init__(name=WINDS_DOWN, daemon=True)
        self.channel, self.exception_may_go_on = channel, threading.Event()
        self.done = self.gave_up = False
        self._job = job

    def run(self) -> None:
        (serve, stream, weights, earlier), self._job = self._job, ()  # it holds the pass's buffers
        if earlier is not None:
            earlier.join()
        try:
            if stream is not None:
                torch.accelerator.set_stream(stream)  # and with it the device
            if weights:
                torch.accelerator.synchronize()
                weights.clear()
            with torch.no_grad(), suppress(FSDPError):
                self._when_memory_allows(serve)
        except Exception as error:
            self.channel.failure = f"A pass that had raised could not be wound down: {error!r}"
            self.gave_up = True
        finally:
            self.done = True
            self.exception_may_go_on.set()

    def _when_memory_allows(self, serve: Callable[[], object]) -> None:
        for _ in range(_MEMORY_RETRIES):
            with suppress(torch.OutOfMemoryError):
                serve()
                return
            self.exception_may_go_on.set()  # its traceback holds the activations
            time.sleep(0.1)
        serve()
