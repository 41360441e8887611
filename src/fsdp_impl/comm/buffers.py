"""Memory to receive into. On the CPU, a page that is new costs more than filling it does."""

import mmap
from collections.abc import Callable

import torch
from torch import Tensor

from fsdp_impl import process

Allocator = Callable[[int, torch.dtype, torch.device], Tensor]

_HUGE_PAGES_FROM = 4 << 20
_MADV_HUGEPAGE = 14


def empty(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    buffer = torch.empty(numel, dtype=dtype, device=device)
    if not buffer.is_cpu or type(buffer) is not Tensor:
        return buffer
    process.keep_freed_memory()
    if buffer.nbytes >= _HUGE_PAGES_FROM and (libc := process.glibc()):
        # Only advice: where huge pages are off, it fails and nothing changes.
        skipped = -buffer.data_ptr() % mmap.PAGESIZE
        libc.madvise(buffer.data_ptr() + skipped, buffer.nbytes - skipped, _MADV_HUGEPAGE)
    return buffer
