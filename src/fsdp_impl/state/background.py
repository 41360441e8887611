"""The one save that may be running beside training."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from fsdp_impl import process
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
    process.background_saves.append(save)
    return save


def finish() -> None:
    """Wait for the running save, and raise its error unless the caller has seen it."""
    while process.background_saves:
        wait(process.background_saves)
        save = process.background_saves.pop()
        if not save.asked and (error := save.exception()):
            raise FSDPError(f"the asynchronous save before it failed. {error}") from error
