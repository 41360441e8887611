"""State in and out of a sharded model: whole dicts, checkpoints and safetensors folders.

Everything here works from DTensor metadata alone, so it serves any engine's models.
"""

from fsdp_impl.state.checkpoint import load_checkpoint, save_checkpoint
from fsdp_impl.state.export import export_safetensors
from fsdp_impl.state.stream import stream_weights
from fsdp_impl.state.whole import (
    full_state_dict,
    load_full_state_dict,
    load_optim_state_dict,
    optim_state_dict,
)

__all__ = [
    "export_safetensors",
    "full_state_dict",
    "load_checkpoint",
    "load_full_state_dict",
    "load_optim_state_dict",
    "optim_state_dict",
    "save_checkpoint",
    "stream_weights",
]
