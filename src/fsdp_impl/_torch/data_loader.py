"""Keeping a data loader's workers alive while their rank saves its last checkpoint.

torchrun and Slurm signal every process of a job. A worker dies of SIGTERM whatever its rank does,
and torch then raises in the rank, wherever it happens to be. So a worker ignores the signals that
its rank has a handler for, and the rank ends it with another signal.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data._utils import signal_handling

_NOTICES = "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP"


def start_shielded(start: Callable[[Any], None], process: Any) -> None:
    """In place of `start(process)`. torchdata's loader names its workers' loop as torch's does."""
    target: Any = getattr(process, "_target", None)
    is_worker = os.name == "posix" and getattr(target, "__name__", "") == "_worker_loop"
    if not is_worker or not (handled := _handled()):
        return start(process)
    process._target = partial(_run_worker, handled, target)
    # A new process inherits the mask. So would a fork server, and hand it to all its children.
    method = process._start_method or multiprocessing.get_start_method()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, () if method == "forkserver" else handled)
    try:
        start(process)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    process.terminate = partial(process._popen._send_signal, signal.SIGVTALRM)


def _handled() -> list[int]:
    numbers = (getattr(signal, name) for name in _NOTICES)
    return [number for number in numbers if callable(signal.getsignal(number))]


def _run_worker(handled: list[int], loop: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    set_torchs_handlers = signal_handling._set_worker_signal_handlers

    def set_handlers() -> None:
        set_torchs_handlers()
        for number in handled:
            signal.signal(number, lambda *_: None)  # SIG_IGN would pass on to programs that it runs
        signal.pthread_sigmask(signal.SIG_UNBLOCK, handled)

    signal.signal(signal.SIGVTALRM, lambda *_: os._exit(0))
    signal_handling._set_worker_signal_handlers = set_handlers
    loop(*args, **kwargs)
