"""Settings of glibc's malloc, which moves both the speed and the memory of a CPU rank."""

import ctypes
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory():
    """The thresholds that fsdp_impl sets on the CPU, for any engine."""
    _glibc("mallopt", _M_MMAP_THRESHOLD, 31 << 20)
    _glibc("mallopt", _M_TRIM_THRESHOLD, 256 << 20)


def return_freed_memory():
    """From now on, every freed tensor goes back to the kernel."""
    _glibc("mallopt", _M_MMAP_THRESHOLD, 1 << 16)


def trim():
    """Give back what is free now."""
    _glibc("malloc_trim", 0)


def _glibc(function, *args):
    with suppress(AttributeError):  # other C libraries return large blocks unasked
        getattr(ctypes.CDLL(None), function)(*args)
