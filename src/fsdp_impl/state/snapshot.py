"""Reading one version of a folder while another job may be putting the next in its place."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from fsdp_impl.comm.team import LostContact, Team
from fsdp_impl.errors import FSDPError
from fsdp_impl.state.disk import shows_up

T = TypeVar("T")

MOST_OPEN = 128  # of the 1,024 files that a process may often have open
_TRIES = 20


class _Stamp(NamedTuple):
    """What tells a file from its successor."""

    inode: int
    size: int
    written: int


def _stamp(status: os.stat_result) -> _Stamp:
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


class Snapshot:
    """Files as they were at first sight: a read gives those bytes, or raises.

    They are kept open, and so stay readable when they are replaced or removed.
    """

    def __init__(self) -> None:
        self._stamps: dict[Path, _Stamp] = {}
        self._handles: dict[Path, int] = {}
        weakref.finalize(self, _close_all, self._handles)

    def add(self, path: Path, at_least: int = 0) -> int:
        """Take `path` as it is now, unless it was added before. Returns its size."""
        if path not in self._stamps:
            if not path.is_file():
                raise FSDPError(f"{path} is missing")
            if len(self._handles) < MOST_OPEN:
                self._handles[path] = os.open(path, os.O_RDONLY)
            self._stamps[path] = _stamp(os.stat(self._handles.get(path, path)))
        if (size := self._stamps[path].size) < at_least:
            raise FSDPError(f"{path} is cut: {size} of {at_least} bytes are there")
        return size

    def read(self, path: Path, start: int, length: int) -> bytes:
        """So many bytes from `start` on."""
        parts = []
        with self._opened(path, start + length) as handle:
            while length and (part := os.pread(handle, length, start)):
                parts.append(part)
                start, length = start + len(part), length - len(part)
        return b"".join(parts)

    def read_into(self, path: Path, start: int, buffer: Any) -> None:
        """Fill `buffer` with the bytes from `start` on."""
        rest = memoryview(buffer)
        with self._opened(path, start + len(rest)) as handle:
            while rest and (count := os.preadv(handle, [rest], start)):
                rest, start = rest[count:], start + count

    @contextmanager
    def _opened(self, path: Path, at_least: int) -> Iterator[int]:
        self.add(path, at_least)
        try:
            handle = self._handles[path] if path in self._handles else os.open(path, os.O_RDONLY)
            try:
                yield handle
                status = os.fstat(handle)
            finally:
                if path not in self._handles:
                    os.close(handle)
        except OSError:  # NFS keeps no file for a reader on another host
            self.check_current()
            raise
        if _stamp(status) != self._stamps[path]:
            raise _replaced(path)

    def check_current(self) -> None:
        """Raise unless every name still leads to the file that it did at first."""
        for path, stamp in self._stamps.items():
            if not path.exists() or _stamp(path.stat()) != stamp:
                raise _replaced(path)

    def close(self) -> None:
        """Let the files go, which frees the room of those that were removed."""
        _close_all(self._handles)


def _close_all(handles: dict[Path, int]) -> None:
    while handles:
        os.close(handles.popitem()[1])


def _replaced(path: Path) -> FSDPError:
    return FSDPError(f"{path} was replaced while it was read; load a copy that no job writes to")


def seen_by_all(team: Team, task: str, path: Path) -> None:
    """If any rank sees `path`, give the mounts of the others the time to show it too."""
    with team.together(task):
        seen = shows_up(path, waiting=False)
    if team.largest(seen)[0]:
        with team.together(task):
            shows_up(path)


def steadily(team: Team, task: str, folder: Path, watched: str, attempt: Callable[[], T]) -> T:
    """The result of `attempt`, which is repeated if it fails while the `watched` files change.

    It must fail on all ranks or on none, and leave nothing changed when it does.
    """
    for _ in range(_TRIES):
        before = _listing(folder, watched)
        try:
            return attempt()
        except FSDPError as error:
            lost = isinstance(error.__context__, LostContact)
            if lost or not team.largest(_listing(folder, watched) != before)[0]:
                raise
    raise FSDPError(f"Cannot {task}: {_replaced(folder)}")


def _listing(folder: Path, pattern: str) -> dict[Path, list[_Stamp]]:
    stamps: dict[Path, list[_Stamp]] = {}
    with suppress(OSError):
        for path in folder.glob(pattern):
            with suppress(OSError):
                stamps[path] = [_stamp(path.lstat())]
                stamps[path].append(_stamp(path.stat()))
    return stamps
