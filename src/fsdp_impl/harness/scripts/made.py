"""Which files a run has made and nobody else has written, and moving those aside after it.

The guard knows each time that the run opens a file for writing, or renames one. inotify tells each
time that anybody closes such a file, or renames one. A file with more of the second than of the
first has had another writer.
"""

import ctypes
import glob
import os
import re
import shutil
import struct
import tempfile
from contextlib import suppress
from typing import NamedTuple

from torch.distributed import DistError, Store

# From linux/inotify.h.
_CLOSED, _MOVED_TO, _CREATED, _OVERFLOW = 0x8, 0x80, 0x100, 0x4000
_EVENT = struct.Struct("iIII")
_libc = ctypes.CDLL(None)


class Leftovers(NamedTuple):
    """Of a run on one host: how many files were moved aside, and those that had to stay."""

    moved: int
    staying: list[str]


class MadeFiles:
    """By path, with no link among its folders. Hosts tell each other of theirs through `store`."""

    def __init__(self, store: Store | None, started: float) -> None:
        self._store, self._started = store, started
        self._awaited: dict[str, int] = {}  # how many events the run's own writes will yet cause
        self._shared: set[str] = set()  # those that somebody else may have written
        self._folders: dict[int, str] = {}  # by watch
        flags = os.O_NONBLOCK | os.O_CLOEXEC
        self._inotify = _libc.inotify_init1(flags) if hasattr(_libc, "inotify_init1") else -1

    def __contains__(self, path: str) -> bool:
        return path in self._awaited

    def add(self, path: str, events: int, appends: bool = False) -> None:
        """Before the run makes `path`, or writes to it again."""
        folder = os.path.dirname(path)
        if (watch := self._watch(folder, _CLOSED | _MOVED_TO | _CREATED)) >= 0:
            self._folders[watch] = folder
        elif appends:  # as several jobs do to one log, and nothing would tell
            self._shared.add(path)
        if path not in self and self._store is not None:
            self._store.set(_key(path), "")
            if folder not in self and self.owns(folder):  # the last host to leave it takes it away
                self.add(folder, 0)
        self._awaited[path] = self._awaited.get(path, 0) + events

    def move(self, paths: list[str], target: str) -> None:
        """Before the run renames the last of `paths`, which holds the others."""
        for path in reversed(paths):
            new = target + path.removeprefix(paths[-1])
            self.add(new, self._awaited.get(path, 0) + (new == target))
            self._folders.update({n: new for n, folder in self._folders.items() if folder == path})

    def owns(self, path: str) -> bool:
        """Whether the run made it, on any host, and nobody else is known to have written it."""
        if path in self or self._store is None:
            return path in self and path not in self._shared
        with suppress(OSError, DistError):  # this host's own disk may have an old file of that name
            return self._store.check([_key(path)]) and os.lstat(path).st_mtime >= self._started - 1
        return False

    def _watch(self, path: str, events: int) -> int:
        if self._inotify < 0:
            return -1
        return _libc.inotify_add_watch(self._inotify, os.fsencode(path), events)

    def catch_up(self) -> None:
        """Count the events so far."""
        with suppress(BlockingIOError):
            while self._inotify >= 0:
                data, start = os.read(self._inotify, 1 << 16), 0
                while start < len(data):
                    watch, kind, _, length = _EVENT.unpack_from(data, start)
                    start += _EVENT.size + length
                    name = os.fsdecode(data[start - length : start].rstrip(b"\0"))
                    self._count(os.path.join(self._folders.get(watch, ""), name), kind)

    def _count(self, path: str, kind: int) -> None:
        if kind & _OVERFLOW:
            self._shared.update(self._awaited)
        elif path in self and kind & (_CLOSED | _MOVED_TO):
            self._awaited[path] -= 1
            if self._awaited[path] < 0:
                self._shared.add(path)
        elif path in self and os.path.isfile(path) and not os.path.islink(path):
            # Two like events in a row are merged into one. This watch puts others between them.
            self._watch(path, _CLOSED)

    def set_aside(self, root: str, cwd: str, is_download: re.Pattern[str]) -> Leftovers:
        """Move them to a new folder in `root`, once the run has ended. Downloads stay."""
        self.catch_up()
        there = [p for p in self._awaited if os.path.lexists(p) and entry(p) == p]
        paths = sorted((path for path in there if not is_download.search(path)), reverse=True)
        if not paths:
            return Leftovers(0, [])
        self._shared.update(_open_for_writing())
        moved, staying, aside = 0, [], ""
        for path in paths:  # a folder comes after its files
            is_folder = os.path.isdir(path) and not os.path.islink(path)
            with suppress(OSError):
                os.makedirs(root, exist_ok=True)
                aside = aside or tempfile.mkdtemp(prefix="run-", dir=root)
                new = os.path.join(aside, path.removeprefix(cwd + os.sep).lstrip(os.sep))
                if is_folder:  # it is moved by parts, since another job may yet put a file there
                    os.rmdir(path)
                    os.makedirs(new, exist_ok=True)
                elif path not in self._shared:
                    os.makedirs(os.path.dirname(new), exist_ok=True)
                    shutil.move(path, new)
                    moved += 1
            inside = glob.glob(f"{glob.escape(path)}/*") if is_folder else []
            staying += [
                path,
                *(p for p in inside if not self.owns(p) and not is_download.search(p)),
            ]
        return Leftovers(moved, sorted(filter(os.path.isfile, set(staying))))


def entry(path: str) -> str:
    """The real path of a name itself, even if that is a link."""
    folder, name = os.path.split(path.rstrip(os.sep) or os.sep)
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _key(path: str) -> str:
    return f"fsdp-impl check/made/{os.fsencode(path).hex()}"


def _open_for_writing() -> list[str]:
    paths = []
    for descriptor in glob.glob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            if os.lstat(descriptor).st_mode & 0o200:
                paths.append(os.readlink(descriptor))
    return paths
