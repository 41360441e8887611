"""A CPU platform for verl, for both engines. verl imports this by VERL_USE_EXTERNAL_MODULES."""

import types
from functools import partial

import torch
import torch.distributed as dist
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform


def _nothing(*_, **__):
    return 0


_DEVICE = types.SimpleNamespace(
    **dict.fromkeys(["set_device", "synchronize", "empty_cache", "manual_seed"], _nothing),
    **dict.fromkeys(["memory_allocated", "max_memory_allocated"], _nothing),
    **dict.fromkeys(["memory_reserved", "max_memory_reserved"], _nothing),
    is_available=lambda: False,
    mem_get_info=lambda *_: (1, 1),
    get_device_name=lambda: "CPU",
    get_rng_state=torch.get_rng_state,
    set_rng_state=torch.set_rng_state,
)


class Cpu(PlatformCUDA):
    device_name, device_module = "cpu", _DEVICE
    set_device = synchronize = empty_cache = set_allocator_settings = _nothing

    def current_device(self):
        return "cpu"


def _over_gloo(original, backend, **options):
    """verl names a backend for the CPU and another for the device."""
    if not dist.is_initialized():
        original("gloo", **options)


set_platform(Cpu())
dist.init_process_group = partial(_over_gloo, dist.init_process_group)
torch.Tensor.pin_memory = lambda tensor: tensor
