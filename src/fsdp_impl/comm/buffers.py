"""Memory to receive into, and how much of it there is."""

import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fsdp_impl import process

Allocator = Callable[[int, torch.dtype, torch.device], Tensor]

_HUGE_PAGES_FROM = 4 << 20
_MADV_HUGEPAGE = 14


def empty(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the CPU, a page that is new costs more than filling it does."""
    buffer = torch.empty(numel, dtype=dtype, device=device)
    if not buffer.is_cpu or type(buffer) is not Tensor:
        return buffer
    process.keep_freed_memory()
    if buffer.nbytes >= _HUGE_PAGES_FROM and (libc := process.glibc()):
        # Only advice: where huge pages are off, it fails and nothing changes.
        skipped = -buffer.data_ptr() % mmap.PAGESIZE
        libc.madvise(buffer.data_ptr() + skipped, buffer.nbytes - skipped, _MADV_HUGEPAGE)
    return buffer


class Memory(NamedTuple):
    """A process's bytes on one device."""

    capacity: int  # what it could hold
    in_use: int
    peak: int
    total: int = 0  # the device's size, which does not change from run to run


def memory_of(device: torch.device) -> Memory:
    """It resets no statistic, since those are the user's too."""
    if device.type == "cpu":
        return _host_memory() if sys.platform == "linux" else Memory(0, 0, 0)
    free, total = torch.accelerator.get_memory_info(device)
    stats = torch.accelerator.memory_stats(device)
    names = (
        "reserved_bytes.all.current",
        "allocated_bytes.all.current",
        "allocated_bytes.all.peak",
    )
    reserved, in_use, peak = (stats.get(name, 0) for name in names)
    return Memory(free + reserved, in_use, peak, total)


def _host_memory() -> Memory:
    """What is free is shared among the host's ranks."""
    text = Path("/proc/meminfo").read_text() + Path("/proc/self/status").read_text()
    kib = dict(line.split()[:2] for line in text.splitlines() if line.endswith("kB"))
    names = "MemAvailable:", "VmRSS:", "VmHWM:", "MemTotal:"
    free, in_use, peak, total = (int(kib[name]) << 10 for name in names)
    with suppress(OSError, ValueError, KeyError):  # in no container, or in one with no limit
        limit, used, counts = (
            Path(f"/sys/fs/cgroup/memory.{name}").read_text() for name in ("max", "current", "stat")
        )
        cached = dict(map(str.split, counts.splitlines()))["inactive_file"]  # it gives way
        free, total = min(free, int(limit) - int(used) + int(cached)), min(total, int(limit))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", torch.distributed.get_world_size()))
    return Memory(in_use + free // ranks, in_use, peak, total // ranks)
