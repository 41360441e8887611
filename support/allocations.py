"""Counting the memory that a piece of code takes."""

import gc
import weakref

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_impl._torch.engine import flatten, has_storage, storage_key


class Allocations(TorchDispatchMode):
    """Counts the bytes of the tensors that are made under it, on the meta device too."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(each, DTensor) for each in types):
            return NotImplemented  # it comes back here with its local tensors
        known = set(map(storage_key, _stored((args, kwargs))))
        result = func(*args, **(kwargs or {}))
        for tensor in _stored(result):
            if (key := storage_key(tensor)) not in known:
                known.add(key)
                storage = tensor.untyped_storage()
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes):
        self.live += nbytes
        self.peak = max(self.peak, self.live)


def _stored(values):
    return [each for each in flatten(values) if isinstance(each, Tensor) and has_storage(each)]


def peak_of(function):
    """The most bytes that `function` holds on the default device, as its allocator counts them."""
    gc.collect()
    if torch.get_default_device().type != "cpu":
        torch.accelerator.synchronize()
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        function()
        return torch.accelerator.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    return peak_in(profile)


def peak_in(profile, since=None):
    """The same, from a profile of memory; if `since` names a `record_function`, from there on."""
    events = sorted(profile.profiler.kineto_results.events(), key=lambda e: e.start_ns())
    start = [e.name() for e in events].index(since) if since else 0
    changes = torch.tensor([e.nbytes() if e.name() == "[memory]" else 0 for e in events])
    return changes.cumsum(0)[start:].max().item()
