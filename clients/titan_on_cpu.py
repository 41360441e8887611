"""What torchtitan lacks on a CPU: a device module, and an attention that has a backward.

`--module clients.titan_on_cpu` finds the two configurations. Parallelism is all torchtitan's own.
"""

from importlib import import_module
from types import SimpleNamespace

import torch
from torchtitan.tools import utils

_IDLE = ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats")

# Before the rest of torchtitan is imported, which copies these names.
utils.device_type, utils.get_local_device = "cpu", lambda: torch.device("cpu")
utils.get_peak_flops = lambda name: 1e12
utils.device_module = SimpleNamespace(
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: SimpleNamespace(total_memory=1 << 30),
    memory_stats=lambda device: {},
    current_device=lambda: 0,
    **dict.fromkeys(_IDLE, lambda *_: None),
)
if not hasattr(torch.distributed, "set_timeout"):  # its name in later releases of torch
    torch.distributed.set_timeout = torch.distributed.distributed_c10d._set_pg_timeout

_llama3 = import_module("torchtitan.models.llama3.config_registry")
_deepseek = import_module("torchtitan.models.deepseek_v3.config_registry")
_attention = import_module("torchtitan.models.common.attention")


def _shortened(config):
    model = config.model_spec.model
    model.layers = model.layers[:4]
    for layer in model.layers:
        layer.attention.inner_attention = _attention.ScaledDotProductAttention.Config()
    return config


def llama():
    return _shortened(_llama3.llama3_debugmodel())


def experts():
    return _shortened(_deepseek.deepseek_v3_debugmodel())
