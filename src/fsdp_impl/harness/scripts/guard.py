"""Stops a script before it changes a file that was there before, and lists those that it makes.

It sees what Python's own file functions, `torch.save` and safetensors do. It does not see other
native code, other programs, or anything remote. Caches are left to the script, and so is appending.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NoReturn

import safetensors.torch
from torch.distributed import Store

from fsdp_impl.harness._torch.scripts import before_torch_saves

_CACHES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")
_WRITING = os.O_WRONLY | os.O_RDWR
# By audit event, where its folder's descriptor is among the arguments.
_DIR_FD = {"os.remove": 1, "os.rmdir": 1, "os.mkdir": 2, "os.rename": 2, "os.symlink": 2}


class Guard:
    """`store()` is the run's, through which a rank knows what the others have made."""

    def __init__(self, store: Callable[[], Any], rank: int, stop: Callable[[str], NoReturn]):
        self._store, self._rank, self._stop = store, rank, stop
        self._thread = threading.local()
        self.active, self._started = True, time.time()
        caches = ["~/.cache", "~/.triton", "/proc", *filter(None, map(os.environ.get, _CACHES))]
        self._free = tuple(os.path.realpath(os.path.expanduser(path)) + os.sep for path in caches)

    def install(self) -> None:
        """For the rest of the process, and its forks."""
        sys.addaudithook(self._audit)
        before_torch_saves(self._saving)
        serialize = safetensors.torch.serialize_file

        def serialize_file(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
            self._saving(filename)
            return serialize(tensors, filename, *args, **kwargs)

        vars(safetensors.torch)["serialize_file"] = serialize_file

    def _saving(self, path: Any) -> None:
        self._audit("open", (path, "w", os.O_WRONLY | os.O_CREAT))

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if not args[2] & _WRITING:
                return
        elif event not in (*_DIR_FD, "os.link", "os.truncate", "shutil.rmtree"):
            return
        # Names within an open folder come from `rmtree`, which has been looked at as a whole.
        elsewhere = event in _DIR_FD and args[_DIR_FD[event]] not in (None, -1)
        busy = getattr(self._thread, "busy", False)
        if self.active and not (busy or elsewhere or isinstance(args[0], int)):
            self._thread.busy = True
            try:
                self._look_at(event, args)
            finally:
                self._thread.busy = False

    def _look_at(self, event: str, args: tuple[Any, ...]) -> None:
        path = _entry(args[0])
        if event in ("open", "os.truncate"):
            path = os.path.realpath(path)
            if event != "open" or args[2] & os.O_TRUNC or not args[2] & (os.O_APPEND | os.O_EXCL):
                self._protect([path], "write over")
            self._making(path)
        elif event == "os.mkdir":
            self._making(path)
        elif event in ("os.link", "os.symlink"):
            self._making(_entry(args[1]))
        elif event == "os.rename":
            target, moved = _entry(args[1]), _tree(path)
            self._protect(moved, "move")
            self._protect([target], "write over")
            for each in moved:
                self._making(target + each.removeprefix(path))
        else:
            self._protect(_tree(path) if event == "shutil.rmtree" else [path], "delete")

    def _is_free(self, path: str) -> bool:
        folders = path.split(os.sep)
        return path.startswith(self._free) or "__pycache__" in folders or path.endswith(".lock")

    def _is_made(self, path: str) -> bool:
        """Native code, such as a tokenizer's, writes unseen into folders that the script made."""
        if self._store().check([_key(path)]):
            return True
        return _is_new(path, self._started) and self._store().check([_key(os.path.dirname(path))])

    def _protect(self, paths: list[str], verb: str) -> None:
        for path in paths:
            is_file = os.path.isfile(path) or os.path.islink(path)
            if is_file and not self._is_free(path) and not self._is_made(path):
                self._stop(f"it was about to {verb} {path}")

    def _making(self, path: str) -> None:
        if not os.path.lexists(path) and not self._is_free(path):
            self._store().set(_key(path), "")
            self._store().append(_list_key(self._rank), os.fsencode(path).hex() + " ")


def _entry(path: Any) -> str:
    """The absolute path of a name itself, even if that is a link."""
    folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
    return os.path.join(os.path.realpath(folder), name)


def _tree(path: str) -> list[str]:
    walked = () if os.path.islink(path) else os.walk(path)
    inside = [os.path.join(top, name) for top, folders, files in walked for name in folders + files]
    return [path, *inside]


def _is_new(path: str | bytes, started: float) -> bool:
    """A file that another program moved there has kept its old time."""
    with suppress(OSError):
        return os.lstat(path).st_mtime >= started
    return True  # it is gone


def _key(path: str) -> str:
    return f"fsdp-impl check/made/{os.fsencode(path).hex()}"


def _list_key(rank: int) -> str:
    return f"fsdp-impl check/made by rank {rank}"


def remove_made(store: Store, ranks: Iterable[int], started: float) -> None:
    """Or the next run, or the user's own, would resume from this one's checkpoint."""
    keys = [key for key in map(_list_key, ranks) if store.check([key])]
    made = {bytes.fromhex(word) for key in keys for word in store.get(key).decode().split()}
    for path in sorted(made, reverse=True):  # a folder after its files
        with suppress(OSError):  # gone already, or a folder that holds someone else's file
            if os.path.islink(path) or not os.path.isdir(path):
                os.remove(path)
                continue
            for entry in list(os.scandir(path)):
                if entry.is_file() and _is_new(entry.path, started):
                    os.remove(entry.path)
            os.rmdir(path)
