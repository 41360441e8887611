"""Settings of malloc for ranks that copy a model many times over, or whose memory is measured."""

import mmap
import os
import resource
from pathlib import Path

from fsdp_impl.process import glibc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_MADV_HUGEPAGE = 14


def reuse_freed_memory() -> None:
    """Have malloc keep all that is freed, in a heap of huge pages, until this process ends.

    glibc maps each large tensor anew, and faulting its pages in costs several times as much as
    filling them.
    """
    if (libc := glibc()) is None:
        return
    os.environ["MALLOC_TRIM_THRESHOLD_"] = "-1"  # or the engine would set a smaller one
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.mallopt(_M_MMAP_MAX, 0)
    # Advice holds only for addresses that the heap has already. Untouched, they cost nothing.
    size = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2
    if _addresses_are_free() and (block := libc.malloc(size)):
        skipped = -block % mmap.PAGESIZE
        libc.madvise(block + skipped, size - skipped, _MADV_HUGEPAGE)
        libc.free(block)


def compact_heap() -> dict[str, str]:
    """Variables with which a new process needs about a quarter less heap for the same tensors.

    Aligning a tensor leaves a small chunk at each end. While malloc caches those, the tensor's
    room is just too small for the next of its size.
    """
    tunables = ["glibc.malloc.tcache_count=0", "glibc.malloc.mxfast=0"]
    return {"GLIBC_TUNABLES": ":".join(filter(None, [*tunables, os.environ.get("GLIBC_TUNABLES")]))}


def return_freed_memory() -> bool:
    """Have malloc give each freed tensor back at once, if it can, so that only live ones count."""
    if (libc := glibc()) is None:
        return False
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or the engine would have malloc keep them
    return bool(libc.mallopt(_M_MMAP_THRESHOLD, 65536))


def trim() -> None:
    """Give back what is free now."""
    if libc := glibc():
        libc.malloc_trim(0)


def _addresses_are_free() -> bool:
    """Whether memory counts against a limit only once it is used."""
    limits = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    mode = Path("/proc/sys/vm/overcommit_memory")
    return limits == {resource.RLIM_INFINITY} and mode.exists() and mode.read_text().strip() != "2"
