"""The one save that may be running beside training."""

import atexit
import ctypes
import logging
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache

from fsdp_impl.errors import FSDPError


class _Save(Future[None]):
    """Knows whether anyone has asked how it went."""

    asked = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.asked = True
        return error


running_saves: list[_Save] = []


def start(work: Callable[[], None]) -> Future[None]:
    save = _Save()
    save.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            logging.getLogger("fsdp_impl").error("%s", error)  # the job may end without asking
            save.set_exception(error)
        else:
            save.set_result(None)

    # Not a daemon: a script that ends waits for its last checkpoint.
    threading.Thread(target=run, name="fsdp_impl checkpoint", daemon=False).start()
    running_saves.append(save)
    _watch_the_exit(os.getpid())
    return save


def finish() -> None:
    """Wait for the running save, and raise its error unless the caller has seen it."""
    if error := _unseen_error():
        raise FSDPError(f"the asynchronous save before it failed. {error}") from error


def _unseen_error() -> BaseException | None:
    while running_saves:
        wait(running_saves)
        save = running_saves.pop()
        if not save.asked and (error := save.exception()):
            return error
    return None


@cache
def _watch_the_exit(pid: int) -> None:
    """A process whose last save failed unseen must not report success."""

    def exit_last_with_1() -> None:
        # A hook of Python's could set the status only by cutting off the other hooks, and the
        # flushing of files. One of the C library's runs when the interpreter is through.
        if os.getpid() == pid and _unseen_error():
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)

    def exit_now_with_1() -> None:
        if _unseen_error():
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            os._exit(1)

    if multiprocessing.parent_process() is None:
        atexit.register(exit_last_with_1)
    else:  # a forked child ends by `os._exit`, after the finalizer of the lowest priority
        multiprocessing.util.Finalize(None, exit_now_with_1, exitpriority=-sys.maxsize)
