"""Reading the memory of another process on this host, with Linux's `process_vm_readv`."""

import ctypes
import os
from collections.abc import Sequence

import numpy as np

from fsdp_impl import process

Span = tuple[int, int]  # an address and a number of bytes, laid out as the kernel's `iovec`

_SPANS_IN_A_CALL = 1024


def read(pid: int, theirs: Sequence[Span], ours: Sequence[Span]) -> None:
    """Fill each of `ours` from the span of the same length in that process. Raises OSError."""
    if (libc := process.glibc()) is None:
        raise OSError("only glibc on Linux can read another process's memory")
    spans = np.array([ours, theirs], dtype=np.uintp)
    while spans.size:
        count = min(spans.shape[1], _SPANS_IN_A_CALL)
        done = libc.process_vm_readv(
            pid, spans[0].ctypes.data, count, spans[1].ctypes.data, count, 0
        )
        if done <= 0:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        # A call ends after 2 GiB, perhaps in the middle of a span.
        ends = spans[0, :, 1].cumsum()
        first = int(ends.searchsorted(done, side="right"))
        if (spans := spans[:, first:]).size:
            left = ends[first] - np.uintp(done)
            spans[:, 0, 0] += spans[:, 0, 1] - left
            spans[:, 0, 1] = left
