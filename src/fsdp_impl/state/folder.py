"""Writing into a folder so that readers see the old contents or the new, never half of either.

Files are written into a draft, and published by renames. A new target is the draft itself, renamed.
Some mounts cannot rename a folder, so there the target is made and the files are moved in. If that
fails too, the draft is marked as whole and kept, until a later one has been published.
"""

import os
import re
import shutil
import socket
import uuid
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from fsdp_impl.errors import FSDPError
from fsdp_impl.state import switch
from fsdp_impl.state.disk import Lock, sync

_LOCK, _WHOLE = "lock", "whole"
# Where no lock can tell whether a writer lives, it is taken for dead after so long without a write.
_WRITING_SECONDS = 15 * 60
_SWITCHING_SECONDS = 10


def as_folder(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise FSDPError(f"expected the path of a folder, got {path!r}")
    if "://" in os.fspath(path):
        raise FSDPError(f"{path} is a URL; use a folder on a file system that all ranks share")
    return Path(os.path.abspath(os.path.expanduser(path)))


class _Writer(NamedTuple):
    """Someone who writes for a target, or did until killed, as the name of its folder tells."""

    home: Path
    host: str
    token: str

    @property
    def is_switching(self) -> bool:
        """Whether its files are whole, and have begun to replace the target's."""
        return (self.home / switch.PLAN).exists()

    @property
    def is_whole(self) -> bool:
        """Whether its files are whole, and a rename failed to publish them."""
        return (self.home / _WHOLE).exists()


def _mark(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"


def _places(target: Path) -> list[tuple[Path, str]]:
    """Where the homes of writers lie and how their names begin: inside `target`, or beside it."""
    return [(target, ".fsdp_impl"), (target.parent, f".fsdp_impl-{_mark(target.name)}")]


def _writers(target: Path) -> list[_Writer]:
    found = []
    for place, start in _places(target):
        pattern = re.compile(rf"{re.escape(start)}-([0-9a-f]{{8}})-([0-9a-f]{{16}})\.unfinished")
        with suppress(FileNotFoundError, PermissionError):
            matches = filter(None, map(pattern.fullmatch, os.listdir(place)))
            found += [_Writer(place / match[0], match[1], match[2]) for match in matches]
    return found


def half_published(target: Path) -> Path | None:
    """Where the rest of the new files are, if a switch in `target` has begun and not ended."""
    return next((each.home / switch.NEW for each in _writers(target) if each.is_switching), None)


def unpublished(target: Path, index: str) -> Path | None:
    """The newest draft that is whole, and has not yet given up its `index`."""
    drafts = [each.home / switch.NEW for each in _writers(target) if each.is_whole]
    return max((each for each in drafts if (each / index).exists()), key=_last_write, default=None)


class DraftFolder:
    """A hidden folder, one writer's own, whose files become part of `target` when published.

    For a new target it lies beside it and is renamed, so that the target exists only once whole.
    Making one clears away the drafts of dead writers, and fails if another is known to live.
    """

    def __init__(self, target: Path) -> None:
        if os.path.lexists(target) and not target.is_dir():
            raise FSDPError(f"{target} exists and is not a folder")
        self.target = target
        self.token = uuid.uuid4().hex[-16:]  # uuid leaves the random generators alone
        place, start = _places(target)[not target.exists()]
        host = _mark(socket.gethostname())
        self._me = _Writer(place / f"{start}-{host}-{self.token}.unfinished", host, self.token)
        self.path = self._me.home / switch.NEW
        self._superseded: list[_Writer] = []
        self._keep = False
        self._me.home.mkdir(parents=True)
        self._lock = Lock(self._me.home / _LOCK)
        try:
            _refuse_company(self._lock.busy)
            for other in self._others():
                self._clear(other)
            self.path.mkdir()
        except BaseException:
            self.close()
            raise

    def other_tokens(self) -> set[str]:
        """Those of the writers that may be at work too, since not every lock reaches every host."""
        return {other.token for other in self._others()}

    def add(self, files: Sequence[str], index: str) -> None:
        """Publish `files`, whose names are new, and then `index`, which leads readers to them."""
        with self._publishing():
            if self._become_target():
                return
            for name in files:
                (self.path / name).replace(self.target / name)
            sync(self.target)
            (self.path / index).replace(self.target / index)
            sync(self.target)

    def swap(self, files: Sequence[str], gone: Sequence[str], indexes: Sequence[str]) -> None:
        """Publish `files` over their namesakes and remove those that are `gone`, all at once."""
        with self._publishing():
            if self._become_target():
                return
            switch.plan(self._me.home, files, gone, indexes)
            if any(other.is_switching for other in self._others()):
                (self._me.home / switch.PLAN).unlink()
                _refuse_company(True)
            switch.carry_out(self._me.home, self.target)

    def close(self) -> None:
        """Give up the lock, and remove what was not published, unless readers depend on it."""
        self._lock.close()
        if not (self._keep or self._me.is_switching):
            shutil.rmtree(self._me.home, ignore_errors=True)

    @contextmanager
    def _publishing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._keep = True
            with suppress(OSError):
                (self._me.home / _WHOLE).touch()
            raise FSDPError(
                f"the new files are whole, but putting them in place failed ({error}). Move those "
                f"that are left in {self.path} into {self.target}"
            ) from error
        for other in self._superseded:
            shutil.rmtree(other.home, ignore_errors=True)

    def _become_target(self) -> bool:
        sync(self.path)
        if self.target.exists():
            return False
        try:
            self.path.rename(self.target)
        except OSError:
            (self._me.home / _WHOLE).touch()  # for readers, should this process die from here on
            self.target.mkdir(exist_ok=True)
            return False
        sync(self.target.parent)
        return True

    def _others(self) -> list[_Writer]:
        return [writer for writer in _writers(self.target) if writer != self._me]

    def _clear(self, other: _Writer) -> None:
        idle = _last_write(self._me.home) - _last_write(other.home)  # by the file system's clock
        with closing(Lock(other.home / _LOCK)) as lock:
            _refuse_company(lock.busy)
            # Some mounts keep locks to each host, and do not say so.
            dead = lock.ours and other.host == self._me.host
            if other.is_switching:
                _refuse_company(not dead and idle < _SWITCHING_SECONDS)
                switch.carry_out(other.home, self.target)
            elif not dead and idle < _WRITING_SECONDS:
                return
            elif other.is_whole:
                return self._superseded.append(other)
        shutil.rmtree(other.home, ignore_errors=True)


def _refuse_company(found: bool) -> None:
    if found:
        raise FSDPError("another process is writing there; give each model its own path")


def _last_write(home: Path) -> float:
    times = [0.0]
    with suppress(FileNotFoundError):  # its writer has just finished
        for path in (home, *home.glob("*"), *home.glob(f"{switch.NEW}/*")):
            with suppress(FileNotFoundError):
                times.append(path.lstat().st_mtime)
    return max(times)
