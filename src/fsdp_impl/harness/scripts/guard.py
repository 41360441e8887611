"""Stops a script before it changes a file that is not its own, and then moves its own aside.

The guard is a thread of the process that forked a host's ranks. That process outlives them, and
the command too if that is killed. `intercepting` tells it of each change, and `made` keeps count.
"""

import os
import pickle
import re
import select
import socket
import stat
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from fsdp_impl.harness.launchers import Host, Launcher
from fsdp_impl.harness.scripts import intercepting
from fsdp_impl.harness.scripts.intercepting import DELETE, MAKE, MOVE, OPEN, Change
from fsdp_impl.harness.scripts.made import Leftovers, MadeFiles, entry
from fsdp_impl.harness.scripts.messages import ABOUT_TO, Done

_DYING_SECONDS = 2.0  # that a killed rank's children get to close their files


class FileGuard:
    """The `Overseer` of a host's ranks.

    Args:
        in_the_kernel: Whether the kernel intercepts, or else Python.
        aside: The folder that takes what they made.
    """

    def __init__(self, host: Host, in_the_kernel: bool, aside: str) -> None:
        self._address = None if host.group is None else host.address
        self._in_the_kernel, self._aside, self._cwd = in_the_kernel, aside, os.getcwd()
        self._downloads, self._started = _downloads(), time.time()
        self._ranks = range(len(host.environs))

    def prepare(self) -> None:
        """Before the ranks are forked."""
        self._sockets = [socket.socketpair(type=socket.SOCK_DGRAM) for _ in self._ranks]

    def enter(self, rank: int) -> None:
        """In a rank."""
        # Python and CUDA write over their old caches of compiled code.
        os.environ.update(PYTHONDONTWRITEBYTECODE="1", CUDA_CACHE_DISABLE="1")
        sys.dont_write_bytecode = True
        if self._in_the_kernel:
            intercepting.intercept_in_the_kernel(self._sockets[rank][1])
        else:
            intercepting.intercept_in_python(self._sockets[rank][1])

    def start(self, report: Callable[[int, Any], None]) -> None:
        """Once they are forked."""
        store = dist.TCPStore(*self._address) if self._address else None
        self._made, self._report = MadeFiles(store, self._started), report
        self._deadline = float("inf")
        self._tried: dict[str, set[str]] = {}  # by the folder that was missing
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def finish(self) -> Leftovers:
        """Once they are dead."""
        self._deadline = time.monotonic() + _DYING_SECONDS
        self._thread.join()
        return self._made.set_aside(self._aside, self._cwd, self._downloads)

    def _serve(self) -> None:
        sockets = {ours.fileno(): rank for rank, (ours, _) in enumerate(self._sockets)}
        listeners: dict[int, int] = {}
        waiting = select.poll()
        for descriptor in sockets:
            waiting.register(descriptor, select.POLLIN)
        while self._deadline == float("inf") or (listeners and time.monotonic() < self._deadline):
            ready = waiting.poll(20)
            self._made.catch_up()
            for descriptor, events in ready:
                if descriptor in sockets:
                    rank = sockets[descriptor]
                    message, [sent], _, _ = socket.recv_fds(self._sockets[rank][0], 1 << 16, 1)
                    if (change := pickle.loads(message)) is None:
                        listeners[sent] = rank
                        waiting.register(sent, select.POLLIN)
                        continue
                    with suppress(OSError), open(sent, "wb") as answer:
                        answer.write(b"y" * self._allows(rank, change))
                elif events & select.POLLIN:
                    allows = partial(self._allows, listeners[descriptor])
                    intercepting.answer_the_kernel(descriptor, allows)
                else:  # all processes under its filter have ended
                    waiting.unregister(descriptor)
                    del listeners[descriptor]

    def _allows(self, rank: int, change: Change) -> bool:
        self._made.catch_up()
        try:
            harm = self._harm_of(change)
        except OSError as error:
            harm = f"change {change.paths[0]}, which cannot be looked at ({error.strerror})"
        if harm:
            self._report(rank, Done(f"{ABOUT_TO} {harm}", ends_all=True))
        return not harm

    def _harm_of(self, change: Change) -> str | None:
        """What it would do to a file that is not the run's own. If nothing, it is counted."""
        path = entry(change.paths[0])
        if change.action == MAKE:
            if _can_be_made(path):
                self._made.add(path, 0)
                for inner in self._tried.pop(path, ()):
                    self._made.add(inner, 0)
            elif not os.path.lexists(folder := os.path.dirname(path)):
                # Another rank may yet make that folder before the kernel gets to this call.
                self._tried.setdefault(folder, set()).add(path)
            return None
        if change.action == DELETE:
            return None if _is_full_folder(path) or self._may_go(path) else f"delete {path}"
        if change.action == MOVE:
            return self._harm_of_moving(path, entry(change.paths[1]))
        return self._harm_of_writing(
            change.paths[0], change.flags if change.action == OPEN else None
        )

    def _may_go(self, path: str) -> bool:
        return not os.path.lexists(path) or self._made.owns(path) or _holds_no_data(path)

    def _harm_of_moving(self, source: str, target: str) -> str | None:
        if not os.path.lexists(source) or _is_full_folder(target):
            return None  # it will fail
        walked = () if os.path.islink(source) else os.walk(source, topdown=False)
        inside = [os.path.join(top, name) for top, dirs, files in walked for name in files + dirs]
        for path in *inside, source:
            if not self._may_go(path):
                return f"move {path}"
        if os.path.isdir(target) and not os.path.islink(target) and not os.path.isdir(source):
            return None  # it will fail too
        if not self._may_go(target):
            return f"write over {target}"
        self._made.move([*inside, source], target)
        return None

    def _harm_of_writing(self, name: str, flags: int | None) -> str | None:
        """`flags` are those of an opening. With None, the contents are changed at once."""
        path, opens_to_write = os.path.realpath(name), bool((flags or 0) & os.O_ACCMODE)
        appends = bool((flags or 0) & os.O_APPEND)
        try:
            file = os.stat(name)
        except OSError:
            if (flags or 0) & os.O_CREAT and _can_be_made(path):
                self._made.add(path, opens_to_write, appends)
            return None
        is_stored = file.st_nlink and not path.startswith(("/proc/", "/sys/"))
        if not stat.S_ISREG(file.st_mode) or not is_stored or (flags or 0) & os.O_EXCL:
            return None
        overwrites = flags is None or flags & os.O_TRUNC or (opens_to_write and not appends)
        # A new name may be a hard link to an old file.
        is_own = self._made.owns(path) and file.st_nlink == 1
        if overwrites and not is_own and not _holds_no_data(path):
            return f"write over {path}"
        if opens_to_write and path in self._made:
            self._made.add(path, 1, appends)
        return None


def _can_be_made(path: str) -> bool:
    return not os.path.lexists(path) and os.access(os.path.dirname(path), os.W_OK)


def _is_full_folder(path: str) -> bool:
    """No single call deletes or replaces one."""
    return os.path.isdir(path) and not os.path.islink(path) and bool(os.listdir(path))


def _holds_no_data(path: str) -> bool:
    """Whether it is of a kind that libraries write over, or delete, just to read something.

    Those are sockets, pipes, empty lock files, and the Hub cache's note of a branch's commit.
    """
    file = os.lstat(path)
    if stat.S_ISREG(file.st_mode):
        is_commit = file.st_size in (0, 40) and re.search("/(models|datasets)--[^/]+/refs/", path)
        return bool(is_commit) or (path.endswith(".lock") and not file.st_size)
    return stat.S_ISSOCK(file.st_mode) or stat.S_ISFIFO(file.st_mode)


def _downloads() -> re.Pattern[str]:
    """Finds what libraries download or compile, which stays so that it is needed only once."""
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    hugging_face = os.environ.get("HF_HOME", f"{cache}/huggingface")
    folders = [
        *(f"{hugging_face}/{name}" for name in ("hub", "modules", "xet")),
        os.environ.get("TORCH_HOME", f"{cache}/torch") + "/hub",
        f"{cache}/torch_extensions",
        os.environ.get("HF_DATASETS_CACHE") or f"{hugging_face}/datasets",
        "~/.triton",
    ]
    real = [os.path.realpath(os.path.expanduser(folder)) for folder in folders]
    real = [re.escape(folder) for folder in real if not Path.cwd().is_relative_to(folder)]
    anywhere = r"/(models--|datasets--|torchinductor_|\.locks(/|$))"
    return re.compile("|".join([*(f"^{folder}(/|$)" for folder in real), anywhere]))


def kernel_intercepts(launcher: Launcher, world: int) -> bool:
    """Whether that works on every host. It takes Linux 5.5, and some containers forbid it."""
    return all(launcher.on_hosts(world, lambda ranks: _try_on_host, lambda rank, value: None))


class _SeccompTrial(FileGuard):
    """Its ranks put only one thread under the filter, and so can still answer if that fails."""

    def enter(self, rank: int) -> None:
        def try_it() -> None:
            FileGuard.enter(self, rank)
            os.mkdir(os.sep)

        with ThreadPoolExecutor(1) as thread:
            works = isinstance(thread.submit(try_it).exception(), FileExistsError)
        if not works:
            os._exit(1)


def _try_on_host(host: Host) -> dict[int, bool]:
    outcomes, _ = host.run(int, 600, overseer=_SeccompTrial(host, True, ""))
    return {rank: outcome.status == "returned" for rank, outcome in outcomes.items()}
