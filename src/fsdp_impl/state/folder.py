"""Writing into a folder so that readers see the old contents or the new, never half of either."""

import errno
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from fsdp_impl.errors import FSDPError

_DRAFT = ".unfinished"


def as_folder(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise FSDPError(f"expected the path of a folder, got {path!r}")
    if "://" in os.fspath(path):
        raise FSDPError(f"{path} is a URL; use a folder on a file system that all ranks share")
    return Path(os.path.abspath(os.path.expanduser(path)))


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


class Draft:
    """A hidden folder, held by one writer, whose files become part of `target` when published.

    For a new target it lies beside it and is renamed, so that the target exists only once whole.
    """

    def __init__(self, target: Path) -> None:
        if os.path.lexists(target) and not target.is_dir():
            raise FSDPError(f"{target} exists and is not a folder")
        self.target = target
        self.path = (
            target / _DRAFT if target.exists() else target.with_name(f".{target.name}{_DRAFT}")
        )
        self.path.mkdir(parents=True, exist_ok=True)
        self._handle = os.open(self.path, os.O_RDONLY)
        if not _lock(self._handle):
            os.close(self._handle)
            raise FSDPError("another process is writing there; give each model its own path")
        for left_by_a_killed_writer in self.path.iterdir():
            with suppress(OSError):
                left_by_a_killed_writer.unlink()

    def publish(self, files: Sequence[str], index: str) -> None:
        """Move `files` into the target, then `index`: that one rename is what readers notice."""
        _sync(self.path)
        if not self.target.exists():
            self.path.rename(self.target)
            _sync(self.target.parent)
            return
        for name in files:
            (self.path / name).replace(self.target / name)
        _sync(self.target)
        (self.path / index).replace(self.target / index)
        _sync(self.target)

    def close(self) -> None:
        """Remove what was not published, and give up the lock."""
        shutil.rmtree(self.path, ignore_errors=True)
        _lock(self._handle, release=True)  # a forked data loader may hold the handle too
        os.close(self._handle)


def _lock(handle: int, *, release: bool = False) -> bool:
    """False if someone else has the lock. The system frees it when its holder dies."""
    import fcntl

    try:
        fcntl.flock(handle, fcntl.LOCK_UN if release else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # any other error is a file system without locks
        return error.errno != errno.EWOULDBLOCK
    return True


def _sync(folder: Path) -> None:
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(handle)
