"""Holds up each change of a file by a rank, and describes it to the guard in another process.

Linux does that for us: a seccomp filter hands the system calls of the rank and of all that it
starts to whoever holds the filter's *listener*. Where that is not to be had, Python's audit hooks
take its place. They see neither native code nor other programs.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import pickle
import platform
import re
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import safetensors.numpy
import safetensors.torch

from fsdp_impl.harness._torch.scripts import before_torch_saves

OPEN, WRITE, MAKE, MOVE, DELETE = "open", "write", "make", "move", "delete"
_CHANGING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CREATING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


class Change(NamedTuple):
    """What a process is about to do. Paths are absolute, and `flags` are those of an `OPEN`."""

    action: str
    paths: list[str]
    flags: int = _CREATING


def _located(pid: int, folder: str, name: str) -> str:
    """The path by which another process reaches what `pid` calls `name`."""
    path = os.path.join(folder, name)
    for number, stream in enumerate(("stdin", "stdout", "stderr")):
        path = f"/dev/fd/{number}" if path == f"/dev/{stream}" else path
    return re.sub(r"^/(proc/(thread-)?self/|dev/(?=fd/))", f"/proc/{pid}/", path)


# By the kernel


class _SystemCall(NamedTuple):
    """A system call.

    Attributes:
        numbers: On x86-64, and on ARM64 if it has the call.
        arguments: A letter for each: a `p`ath, the `d`irectory of the next path, a `f`ile's
            descriptor, or `o`pen's flags.
        only_if: It matters only if each of these arguments has one of these bits.
        refusal: If given, it fails with this error, as on an old kernel. Callers then use another.
    """

    numbers: tuple[int, ...]
    action: str = ""
    arguments: str = ""
    only_if: tuple[tuple[int, int], ...] = ()
    refusal: int = 0


_CALLS = {
    "open": _SystemCall((2,), OPEN, "po", ((1, _CHANGING),)),
    "openat": _SystemCall((257, 56), OPEN, "dpo", ((2, _CHANGING),)),
    "creat": _SystemCall((85,), OPEN, "p"),
    "truncate": _SystemCall((76, 45), WRITE, "p"),
    "ftruncate": _SystemCall((77, 46), WRITE, "f"),
    "fallocate": _SystemCall((285, 47), WRITE, "f"),
    "mmap": _SystemCall((9, 222), WRITE, "----f", ((2, mmap.PROT_WRITE), (3, mmap.MAP_SHARED))),
    "mkdir": _SystemCall((83,), MAKE, "p"),
    "mkdirat": _SystemCall((258, 34), MAKE, "dp"),
    "link": _SystemCall((86,), MAKE, "-p"),
    "linkat": _SystemCall((265, 37), MAKE, "--dp"),
    "symlink": _SystemCall((88,), MAKE, "-p"),
    "symlinkat": _SystemCall((266, 36), MAKE, "-dp"),
    "rename": _SystemCall((82,), MOVE, "pp"),
    "renameat": _SystemCall((264, 38), MOVE, "dpdp"),
    "renameat2 with flags": _SystemCall((316, 276), only_if=((4, 0xFF),), refusal=errno.EINVAL),
    "renameat2": _SystemCall((316, 276), MOVE, "dpdp"),
    "unlink": _SystemCall((87,), DELETE, "p"),
    "unlinkat": _SystemCall((263, 35), DELETE, "dp"),
    "rmdir": _SystemCall((84,), DELETE, "p"),
    "openat2": _SystemCall((437, 437), refusal=errno.ENOSYS),
    "io_uring_setup": _SystemCall((425, 425), refusal=errno.ENOSYS),
}
# By machine: its place in a call's `numbers`, the kernel's code for it, and `seccomp`'s number.
_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}
# From linux/filter.h, linux/seccomp.h, linux/prctl.h and fcntl.h.
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_NO_NEW_PRIVILEGES, _SET_FILTER, _NEW_LISTENER, _UNINTERRUPTED = 38, 1, 8, 32
_RECEIVE, _SEND, _CONTINUE, _WORKING_DIRECTORY = 0xC0502100, 0xC0182101, 1, -100
_NOTIFICATION, _RESPONSE = struct.Struct("=QI4xi12x6Q"), struct.Struct("=QqiI")


def _calls_here() -> list[tuple[int, _SystemCall]]:
    place = _MACHINES[platform.machine()][0]
    return [(call.numbers[place], call) for call in _CALLS.values() if place < len(call.numbers)]


def _filter(machine: int) -> Iterator[tuple[int, int, int, int]]:
    """Classic BPF: an operation, how many to skip if its test holds and if not, and a constant."""
    yield from [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, machine), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    for number, call in _calls_here():
        tests = [(0, _IF_EQUAL, number), *((16 + 8 * n, _IF_ANY_BIT, b) for n, b in call.only_if)]
        for done, (offset, test, constant) in enumerate(tests, 1):
            yield from [(_LOAD, 0, 0, offset), (test, 0, 2 * (len(tests) - done) + 1, constant)]
        yield _RETURN, 0, 0, _FAIL | call.refusal if call.refusal else _NOTIFY
    yield _RETURN, 0, 0, _ALLOW


def intercept_in_the_kernel(guard: socket.socket) -> None:
    """For good, in this thread and in the threads and processes that it starts."""
    _, machine, seccomp = _MACHINES[platform.machine()]
    code = b"".join(struct.pack("HBBI", *each) for each in _filter(machine))
    memory, libc = ctypes.create_string_buffer(code), ctypes.CDLL(None, use_errno=True)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(memory))
    libc.prctl(*map(ctypes.c_long, (_NO_NEW_PRIVILEGES, 1, 0, 0, 0)))
    for flags in _NEW_LISTENER | _UNINTERRUPTED, _NEW_LISTENER:  # the first is from Linux 5.19
        if (listener := libc.syscall(seccomp, _SET_FILTER, flags, program)) >= 0:
            socket.send_fds(guard, [pickle.dumps(None)], [listener])
            return os.close(listener)
    raise OSError(ctypes.get_errno(), "the kernel hands over no system calls")


def answer_the_kernel(listener: int, allows: Callable[[Change], bool]) -> None:
    """Take one system call. If it is not allowed, it never returns."""
    with suppress(FileNotFoundError):  # its process has been killed, or interrupted
        message = fcntl.ioctl(listener, _RECEIVE, bytes(_NOTIFICATION.size))
        key, pid, number, *arguments = _NOTIFICATION.unpack(message)
        try:
            if not allows(_decoded(pid, dict(_calls_here())[number], arguments)):
                return
            response = _RESPONSE.pack(key, 0, 0, _CONTINUE)
        except OSError:  # what cannot be looked at must not happen
            response = _RESPONSE.pack(key, 0, -errno.EPERM, 0)
        fcntl.ioctl(listener, _SEND, response)


def _decoded(pid: int, call: _SystemCall, arguments: list[int]) -> Change:
    paths, flags, folder = [], _CREATING, f"/proc/{pid}/cwd"
    for kind, value in zip(call.arguments, arguments, strict=False):
        descriptor = ctypes.c_int(value).value
        if kind == "p":
            with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                name = os.pread(memory.fileno(), 4096, value).partition(b"\0")[0]
            paths.append(_located(pid, folder, os.fsdecode(name)))
        elif kind == "d":
            is_cwd = descriptor == _WORKING_DIRECTORY
            folder = f"/proc/{pid}/cwd" if is_cwd else f"/proc/{pid}/fd/{descriptor}"
        elif kind == "f":
            paths.append(f"/proc/{pid}/fd/{descriptor}")
        elif kind == "o":
            flags = descriptor
    return Change(call.action, paths, flags)


# By Python

# By audit event: the action, and for each path its place and that of its directory's descriptor.
_EVENTS: dict[str, tuple[str, list[tuple[int, int | None]]]] = {
    "os.truncate": (WRITE, [(0, None)]),
    "os.mkdir": (MAKE, [(0, 2)]),
    "os.link": (MAKE, [(1, 3)]),
    "os.symlink": (MAKE, [(1, 2)]),
    "os.rename": (MOVE, [(0, 2), (1, 3)]),
    "os.remove": (DELETE, [(0, 1)]),
    "os.rmdir": (DELETE, [(0, 1)]),
}


def intercept_in_python(guard: socket.socket) -> None:
    """For good, in this process and its forks."""

    def ask(change: Change) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:  # `theirs` stays open, so with no answer this never returns
            socket.send_fds(guard, [pickle.dumps(change)], [theirs.fileno()])
            ours.recv(1)

    def opening(name: Any, flags: int = _CREATING) -> None:
        if flags & _CHANGING and not isinstance(name, int):
            # No event tells of `truncate()` on a file object, so "a+" counts as writing over.
            ask(Change(OPEN, [_path(name)], flags & ~os.O_APPEND if flags & os.O_RDWR else flags))

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            opening(args[0], args[2])
        elif event in _EVENTS:
            action, places = _EVENTS[event]
            ask(Change(action, [_path(args[at], -1 if d is None else args[d]) for at, d in places]))

    def open_by_path(path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None) -> int:
        if dir_fd is not None and flags & _CHANGING:  # which the event leaves out
            path = _path(path, dir_fd)
        return plain_open(path, flags, mode, dir_fd=dir_fd)

    def serialize_file(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        opening(filename)
        return plain_serialize(tensors, filename, *args, **kwargs)

    plain_open, plain_serialize = os.open, safetensors.serialize_file
    vars(os)["open"] = open_by_path
    os.supports_dir_fd.add(open_by_path)
    for module in safetensors, safetensors.numpy, safetensors.torch:
        vars(module)["serialize_file"] = serialize_file
    before_torch_saves(opening)
    sys.addaudithook(audit)


def _path(name: Any, dir_fd: int = -1) -> str:
    if not isinstance(name, int):
        return _located(
            os.getpid(), os.getcwd() if dir_fd < 0 else _path(dir_fd), os.fsdecode(name)
        )
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(name, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return f"/proc/{os.getpid()}/fd/{name}"
