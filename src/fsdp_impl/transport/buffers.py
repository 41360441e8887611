"""Memory to receive into. On the CPU, a page that is new to the process costs more than its bytes.

A GPU's allocator caches, and torch's CPU allocator does not. A pool of our own would hold memory
that activations and the optimizer could not use, so freed buffers are left with malloc instead.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
from functools import cache

import torch
from torch import Tensor

# Up to 32 MiB, glibc learns from a freed block to keep twice as much of its heap.
_LARGEST_HEAP_BLOCK = 31 << 20
_HUGE_PAGES_FROM = 4 << 20
_MADV_HUGEPAGE = 14  # some builds of Python lack the name


def empty(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    buffer = torch.empty(numel, dtype=dtype, device=device)
    if sys.platform == "linux" and buffer.is_cpu and type(buffer) is Tensor:
        libc = _prepared_libc()
        if (nbytes := buffer.nbytes) >= _HUGE_PAGES_FROM:
            # Only advice: where huge pages are off, it fails and nothing changes.
            skipped = -buffer.data_ptr() % mmap.PAGESIZE
            libc.madvise(buffer.data_ptr() + skipped, nbytes - skipped, _MADV_HUGEPAGE)
    return buffer


@cache
def _prepared_libc() -> ctypes.CDLL:
    """Or the heap shrinks after each step, and the next faults the same pages in again.

    Any program that frees a tensor of this size has the same effect, and malloc ignores it if the
    user has chosen its thresholds. Only a block from mmap counts, so this one begins too large for
    any hole in the heap. It is never touched.
    """
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    libc.realloc.restype = ctypes.c_void_p
    libc.realloc.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.free.argtypes = [ctypes.c_void_p]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    libc.free(libc.realloc(libc.malloc(1 << 30), _LARGEST_HEAP_BLOCK))
    return libc
