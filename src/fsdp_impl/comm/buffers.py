"""Memory to receive into. On the CPU, a page that is new to the process costs more than its bytes.

A GPU's allocator caches, and torch's CPU allocator does not. A pool of our own would hold memory
that activations and the optimizer could not use, so malloc is asked to keep what is freed instead.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
from functools import cache

import torch
from torch import Tensor

_HUGE_PAGES_FROM = 4 << 20
_LARGEST_HEAP_BLOCK = 31 << 20  # glibc's limit is 32 MiB
_FREE_HEAP_KEPT = 256 << 20
_MADV_HUGEPAGE, _M_TRIM_THRESHOLD = 14, -1


def empty(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    buffer = torch.empty(numel, dtype=dtype, device=device)
    if not buffer.is_cpu or type(buffer) is not Tensor:
        return buffer
    keep_freed_memory()
    if buffer.nbytes >= _HUGE_PAGES_FROM and (libc := _glibc()):
        # Only advice: where huge pages are off, it fails and nothing changes.
        skipped = -buffer.data_ptr() % mmap.PAGESIZE
        libc.madvise(buffer.data_ptr() + skipped, buffer.nbytes - skipped, _MADV_HUGEPAGE)
    return buffer


@cache
def keep_freed_memory() -> None:
    """Or the heap shrinks after each step, and the next faults the same pages in again."""
    if (libc := _glibc()) is None or _user_tunes_malloc():
        return
    # Once a block from mmap is freed, blocks up to its size come from the heap. Unlike mallopt,
    # that yields to a threshold that the program has set. This block begins too large for any
    # hole in the heap, and is never touched.
    libc.free(libc.realloc(libc.malloc(1 << 30), _LARGEST_HEAP_BLOCK))
    libc.mallopt(_M_TRIM_THRESHOLD, _FREE_HEAP_KEPT)


@cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc, pointer, size = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t
    libc.malloc.restype, libc.malloc.argtypes = pointer, [size]
    libc.realloc.restype, libc.realloc.argtypes = pointer, [pointer, size]
    libc.free.argtypes, libc.madvise.argtypes = [pointer], [pointer, size, ctypes.c_int]
    return libc


def _user_tunes_malloc() -> bool:
    thresholds = ("MALLOC_TRIM_", "MALLOC_MMAP_", "MALLOC_TOP_PAD_")
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    return "glibc.malloc." in tunables or any(name.startswith(thresholds) for name in os.environ)
