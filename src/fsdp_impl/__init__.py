"""Fully Sharded Data Parallel training for PyTorch."""

from fsdp_impl.startup.hand_over import hand_over_early

hand_over_early()  # only the command `run`, which would otherwise import torch twice

from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

from fsdp_impl.api.auto import auto_shard
from fsdp_impl.api.batchnorm import auto_wrap_bn
from fsdp_impl.api.clip import clip_grad_norm_
from fsdp_impl.api.install import install
from fsdp_impl.api.module import FSDPModule, register_fsdp_forward_method
from fsdp_impl.api.shard import fully_shard
from fsdp_impl.api.stats import step_stats
from fsdp_impl.api.whole import unsharded
from fsdp_impl.checkpoint.sharded import load_checkpoint, save_checkpoint
from fsdp_impl.checkpoint.whole import (
    full_state_dict,
    load_full_state_dict,
    load_optim_state_dict,
    optim_state_dict,
)
from fsdp_impl.errors import FSDPError
from fsdp_impl.optim.sharding import shard_optimizer
from fsdp_impl.precision import MixedPrecision
from fsdp_impl.pretrained.export import export_safetensors
from fsdp_impl.pretrained.stream import stream_weights
from fsdp_impl.traceable.front import data_parallel

__all__ = [
    "CPUOffloadPolicy",
    "FSDPError",
    "FSDPModule",
    "MixedPrecision",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "auto_shard",
    "auto_wrap_bn",
    "clip_grad_norm_",
    "data_parallel",
    "export_safetensors",
    "full_state_dict",
    "fully_shard",
    "install",
    "load_checkpoint",
    "load_full_state_dict",
    "load_optim_state_dict",
    "optim_state_dict",
    "register_fsdp_forward_method",
    "save_checkpoint",
    "shard_optimizer",
    "step_stats",
    "stream_weights",
    "unsharded",
]
