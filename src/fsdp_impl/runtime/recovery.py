"""Leaving a pass by an exception, without stranding the other ranks or hiding a crash.

The others may still need this rank's shards before they raise too, so it must go on serving them.
But they may also never come, and then its exception should not wait for a timeout. So a thread
serves them, the exception waits a little for it, and the next pass waits until it has finished.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import torch

from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError
from fsdp_impl.transport.channel import Channel

_PATIENCE_SECONDS = 15.0
_MEMORY_RETRIES = 100

_serving: threading.Thread | None = None


def wind_down(serve: Callable[[], object], channel: Channel, device: torch.device) -> None:
    global _serving
    earlier, go_on = _serving, threading.Event()
    stream = internals.current_stream(device)

    def run() -> None:
        if earlier is not None:
            earlier.join()
        if stream is not None:
            torch.accelerator.set_stream(stream)  # and with it the device
        try:
            with torch.no_grad(), suppress(FSDPError):
                _when_memory_allows(serve, go_on)
        except Exception as error:
            channel.failure = f"A pass that had raised could not be wound down: {error!r}"
        finally:
            go_on.set()

    _serving = threading.Thread(target=run, name="fsdp_impl recovery", daemon=True)
    _serving.start()
    go_on.wait(_PATIENCE_SECONDS)


def wait_until_wound_down() -> None:
    global _serving
    if _serving is not None:
        _serving.join()
        _serving = None


def _when_memory_allows(serve: Callable[[], object], go_on: threading.Event) -> None:
    for _ in range(_MEMORY_RETRIES):
        with suppress(torch.OutOfMemoryError):
            serve()
            return
        go_on.set()  # the exception's traceback holds the activations until it is handled
        time.sleep(0.1)
    serve()
