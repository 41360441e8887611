"""What torchtitan lacks on CPU ranks of torch 2.13, with either engine.

`--module clients.titan_on_cpu` finds the configurations. Parallelism is all torchtitan's own.
"""

import inspect
from importlib import import_module
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.pipelining import schedules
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


def _all_to_all(outputs, inputs, group=None):
    """gloo's takes only equal sizes as lists."""
    received, sizes = torch.cat(outputs), [[*map(len, each)] for each in (outputs, inputs)]
    dist.all_to_all_single(received, torch.cat(inputs), *sizes, group=group)
    for output, part in zip(outputs, received.split(sizes[0]), strict=True):
        output.copy_(part)


def _taking_microbatches(step):
    """Later releases of torch take a batch that is cut already."""

    def joined(self, *, arg_mbs, kwarg_mbs, target_mbs, **options):
        args = map(torch.cat, zip(*arg_mbs or (), strict=True))
        kwargs = {name: torch.cat([each[name] for each in kwarg_mbs]) for name in kwarg_mbs[0]}
        return step(self, *args, target=target_mbs and torch.cat(target_mbs), **kwargs, **options)

    return joined


# Experts would compute in bf16 even in a float32 run, and blow up a difference in the last bit.
torch.Tensor.bfloat16 = lambda tensor: tensor
dist.all_to_all = _all_to_all
if not hasattr(dist, "set_timeout"):
    dist.set_timeout = dist.distributed_c10d._set_pg_timeout
for _kind in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
    if "arg_mbs" not in inspect.signature(_kind.step).parameters:
        _kind.step = _taking_microbatches(_kind.step)

_llama3 = import_module("torchtitan.models.llama3.config_registry")
_deepseek = import_module("torchtitan.models.deepseek_v3.config_registry")
_checkpointing = import_module("torchtitan.distributed.activation_checkpoint")
_attention = import_module("torchtitan.models.common.attention")


def _shortened(config):
    model = config.model_spec.model
    model.layers = model.layers[:4]
    for layer in model.layers:
        layer.attention.inner_attention = _attention.ScaledDotProductAttention.Config()
    return config


def llama():
    return _shortened(_llama3.llama3_debugmodel())


def llama_recomputing_all():
    """A selective checkpoint allows one backward, and zero-bubble schedules make two."""
    config = llama()
    config.activation_checkpoint = _checkpointing.FullAC.Config()
    return config


def experts():
    return _shortened(_deepseek.deepseek_v3_debugmodel())
