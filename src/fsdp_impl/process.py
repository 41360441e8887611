"""Everything that this package keeps, or changes, for the whole process."""

import ctypes
import logging
import os
import platform
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fsdp_impl._torch import distributed as c10d
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch import optimizers, resting

log = logging.getLogger("fsdp_impl")

# Registries. Their values' classes lie in higher layers.

meshes: WeakValueDictionary[Any, Any] = WeakValueDictionary()  # DataMesh, by ids
# By default group, then by ranks. One that outlived its group would keep the store alive.
channels: WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = WeakKeyDictionary()
background_teams: WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = WeakKeyDictionary()
links: WeakKeyDictionary[Any, dict[int, Any]] = WeakKeyDictionary()  # by group, then by peer
own_groups: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()  # by default group, name
running_models: WeakSet[Any] = WeakSet()  # the Passes of each root
last_to_run: WeakValueDictionary[Any, Any] = WeakValueDictionary()  # Passes, by channel
weights_numbered: Counter[tuple[int, ...]] = Counter()  # by `data_parallel`, for a mesh's ranks
backwards: dict[Any, Any] = {}  # in progress; see `recovery.after_backward`
wind_downs: list[Any] = []  # threads that finish passes which raised
abandoned_works: list[Any] = []  # nobody waits for them, but gloo may still write to their buffers
background_saves: list[Any] = []
stepped_roots: WeakSet[Any] = WeakSet()  # see `model/masters.py`
in_step: dict[Any, list[Any]] = {}  # the parameters of each optimizer step that is updating now

# Hooks in torch

_fences: list[Callable[[], None]] = []


@cache
def hook_optimizer_steps(before: Callable[..., Any]) -> None:
    """Have every optimizer call this before its step, from now on."""
    register_optimizer_step_pre_hook(before)


@cache
def introduce_tensor_class(cls: type) -> None:
    """Have torch's optimizers, clipping, initialisers and transforms know a DTensor subclass."""
    resting.allow_foreach(cls)
    resting.offer_truncated_normal(cls)
    resting.offer_transform_inputs(cls)


hook_optimizer_loads = cache(resting.before_optimizer_loads)
hook_zero_grad = cache(optimizers.around_zero_grad)
hook_custom_gradients = cache(resting.filter_custom_gradients)
hook_backwards = cache(internals.around_backward)
hook_transforms = cache(internals.set_hooks_aside_for_transforms)
hook_saved_tensors = cache(internals.filter_saved_tensors)


@cache
def side_stream(device: torch.device, priority: int, group: str = "") -> torch.Stream:
    """Where the collectives of the group with this name run, or the user's own."""
    return torch.Stream(device, priority=priority)


def fence_collectives(wait: Callable[[], None]) -> None:
    """Have every collective of the process call `wait` first, until `lift_fence`."""
    if not _fences:
        _fences.append(c10d.before_every_collective(wait))


def lift_fence() -> None:
    while _fences:
        _fences.pop()()


# Tunings for training on the CPU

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
