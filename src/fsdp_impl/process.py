"""The log, and the tunings of the whole process for training on the CPU."""

import ctypes
import logging
import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

log = logging.getLogger("fsdp_impl")


_SWITCH = "FSDP_IMPL_TUNE_PROCESS"
_LARGEST_HEAP_BLOCK = 31 << 20  # glibc's limit is 32 MiB
_FREE_HEAP_KEPT = 256 << 20
_M_TRIM_THRESHOLD = -1


@cache
def keep_freed_memory() -> None:
    """Have malloc keep what is freed, or each step would fault the same pages in again.

    A pool of our own would hold memory that activations and the optimizer could not use.
    """
    if (libc := glibc()) and not _user_tunes_malloc() and _may("have malloc keep freed memory"):
        # Once a block from mmap is freed, blocks up to its size come from the heap. Unlike
        # mallopt, that yields to a threshold that the program has set. This block begins too
        # large for any hole in the heap, and is never touched.
        libc.free(libc.realloc(libc.malloc(1 << 30), _LARGEST_HEAP_BLOCK))
        libc.mallopt(_M_TRIM_THRESHOLD, _FREE_HEAP_KEPT)


def calm_gloo() -> None:
    """Move gloo's socket threads to Linux's batch policy, under which waking takes no core.

    Such a thread polls for a connection's lock. If it takes the core from the thread that holds
    the lock, it spins until its time slice ends: milliseconds for a message that takes a tenth.
    """
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread may have ended
            if name.read_text().startswith("gloo_tcp_loop") and _may("reschedule gloo's threads"):
                stop_preempting(int(name.parent.name))


def stop_preempting(thread_id: int) -> None:
    """Give a thread the batch policy, unless the user has chosen one. 0 is the calling thread."""
    with suppress(AttributeError, OSError):  # not Linux, or not allowed
        if os.sched_getscheduler(thread_id) == os.SCHED_OTHER:
            os.sched_setscheduler(thread_id, os.SCHED_BATCH, os.sched_param(0))


@cache
def glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc, pointer, size = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t
    libc.malloc.restype, libc.malloc.argtypes = pointer, [size]
    libc.realloc.restype, libc.realloc.argtypes = pointer, [pointer, size]
    libc.free.argtypes, libc.madvise.argtypes = [pointer], [pointer, size, ctypes.c_int]
    libc.process_vm_readv.restype = ctypes.c_ssize_t
    libc.process_vm_readv.argtypes = [ctypes.c_int, pointer, size, pointer, size, size]
    return libc


@cache
def _may(tuning: str) -> bool:
    if allowed := os.environ.get(_SWITCH) != "0":
        log.info("To train faster on the CPU, we %s. %s=0 turns that off.", tuning, _SWITCH)
    return allowed


def _user_tunes_malloc() -> bool:
    thresholds = ("MALLOC_TRIM_", "MALLOC_MMAP_", "MALLOC_TOP_PAD_")
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    return "glibc.malloc." in tunables or any(name.startswith(thresholds) for name in os.environ)
