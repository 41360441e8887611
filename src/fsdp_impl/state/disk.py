"""Writes that outlast a crash, locks that do not, and files that other hosts have made."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fsdp_impl.errors import FSDPError

SHOWS_WITHIN_SECONDS = 15.0
_WORTH_A_REQUEST = 1 << 20  # bytes


@contextmanager
def durable_file(path: Path) -> Iterator[BinaryIO]:
    """A new file that is on the disk when the block ends."""
    try:
        with open(path, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise FSDPError(f"writing {path} failed: {error.strerror or error}") from error


def start_writing_back(file: BinaryIO, start: int, length: int) -> None:
    """Have the disk begin on bytes that were just written, so that less is left for `fsync`."""
    if length >= _WORTH_A_REQUEST:
        with suppress(AttributeError, OSError):  # only advice, which not every system takes
            os.posix_fadvise(file.fileno(), start, length, os.POSIX_FADV_DONTNEED)


def sync(folder: Path) -> None:
    """Put the folder's list of names on the disk."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(handle)


def shows_up(path: Path, *, waiting: bool = True) -> bool:
    """Whether `path` exists, which another host may just have made.

    Network mounts remember that a name was missing. NFS forgets that when the folder above is
    listed, and mounts of object stores do after some seconds.
    """
    deadline = time.monotonic() + SHOWS_WITHIN_SECONDS * waiting
    while not path.exists():
        for folder in reversed(path.parents[:4]):  # so many may be new, for a draft's file
            with suppress(OSError):
                os.listdir(folder)
        if path.exists() or time.monotonic() >= deadline:
            return path.exists()
        time.sleep(0.2)
    return True


class Lock:
    """One try to lock a file. The system frees the lock when its holder dies.

    It is neither `ours` nor `busy` on a file system without locks.
    """

    def __init__(self, path: Path) -> None:
        import fcntl

        self._handle: int | None = None
        self.ours = self.busy = False
        try:
            # NFS tells other hosts only of a lock on a file that is open for writing.
            self._handle = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            fcntl.flock(self._handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.ours = True
        except OSError as error:
            self.busy = error.errno == errno.EWOULDBLOCK

    def close(self) -> None:
        """Give the lock up."""
        import fcntl

        handle, self._handle = self._handle, None
        if handle is not None:
            with suppress(OSError):  # a forked data loader may hold the handle too
                fcntl.flock(handle, fcntl.LOCK_UN)
            os.close(handle)
