"""Memory for processes that copy a whole model many times over, and then end."""

import mmap
import os
import resource
from pathlib import Path

from fsdp_impl.process import glibc

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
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


def _addresses_are_free() -> bool:
    """Whether memory counts against a limit only once it is used."""
    limits = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    mode = Path("/proc/sys/vm/overcommit_memory")
    return limits == {resource.RLIM_INFINITY} and mode.exists() and mode.read_text().strip() != "2"
