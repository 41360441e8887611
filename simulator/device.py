"""`torch.sim`, which has what libraries use of `torch.cuda`."""

import os
import struct
from contextlib import contextmanager, nullcontext

import _simulator
import torch

# A context whose `waits` and `read_backs` list what the host asked of the device, by cause. Its
# `collectives` has the name of each call to a process group, with the priority of its stream.
Activity = _simulator.Activity
is_from_group_allocator = _simulator.is_from_group_allocator

current_stream = torch.accelerator.current_stream
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize
empty_cache = torch.accelerator.empty_cache

_initialized = _capturing = False


def is_available():
    return True


def device_count():
    """`SIM_CARDS` hides all but the first so many."""
    return min(int(os.environ.get("SIM_CARDS") or _simulator.DEVICES), _simulator.DEVICES)


def is_initialized():
    """As with CUDA, the first tensor or the first question about a device makes it so."""
    return _initialized


def _lazy_init():
    global _initialized
    _initialized = True


def _is_in_bad_fork():
    return False


def current_device():
    _lazy_init()
    return torch.accelerator.current_device_index()


def set_device(device):
    _lazy_init()
    torch.accelerator.set_device_index(device)


def device(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return torch.accelerator.device_index(index)


def get_device_name(device=None):
    _lazy_init()
    return "simulated accelerator"


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return torch.Stream("sim" if device is None else device, priority=priority)


class Event(torch.Event):
    def __new__(cls, **options):
        return torch.Event("sim", **options)


@contextmanager
def stream(stream):
    with nullcontext() if stream is None else device(stream.device):
        previous = current_stream()
        set_stream(stream or previous)
        try:
            yield
        finally:
            set_stream(previous)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation=True):
    return True


def manual_seed(seed):
    _simulator.set_random_state(seed % 2**64, 0)


manual_seed_all = manual_seed


def get_rng_state(device=None):
    state = struct.pack("QQ", *_simulator.get_random_state())
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def set_rng_state(state, device=None):
    _simulator.set_random_state(*struct.unpack("QQ", state.numpy().tobytes()))


def is_current_stream_capturing():
    return _capturing


@contextmanager
def capture():
    """Refuses what the capture of a CUDA graph refuses. The work runs once, and has no replay."""
    global _capturing
    synchronize()
    _capturing = True
    try:
        with stream(Stream()), Activity() as activity:
            yield
    finally:
        _capturing = False
    if asked := [*activity.waits, *activity.read_backs]:
        raise RuntimeError(f"not permitted while a graph is being captured: {', '.join(asked)}")
    synchronize()
