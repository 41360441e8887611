"""Keeping transformers from deleting a folder's old weights, and then failing to write shards."""

import functools
import inspect
import sys
from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from fsdp_impl._torch.modules import stored_parameters
from fsdp_impl.errors import FSDPError
from fsdp_impl.resting.tensor import Resting


def guard_save_pretrained() -> None:
    """In the base class, since a model may lie inside a unit or around units and be none itself."""
    if base := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None):
        _guard(base)


@functools.cache
def _guard(base: Any) -> None:
    save = base.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        params = (p for module in self.modules() for p in stored_parameters(module).values())
        if any(isinstance(param, Resting) for param in params):
            given = inspect.signature(save).bind(self, *args, **kwargs).arguments
            if _would_write_shards(self, given | kwargs):
                raise FSDPError(
                    "save_pretrained needs whole weights. Call fsdp_impl.export_safetensors(model, "
                    "path) on every rank, or save inside fsdp_impl.unsharded(model)."
                )
        return save(self, *args, **kwargs)

    base.save_pretrained = save_pretrained


def _would_write_shards(model: Any, arguments: dict[str, Any]) -> bool:
    if getattr(getattr(model.config, "distributed_config", None), "dp_size", 1) > 1:
        return False  # transformers sharded it, and gathers it too
    if (state := arguments.get("state_dict")) is None:
        writes = arguments.get("is_main_process", True) and dist.get_rank() == 0
        if "state_dict" in arguments and not writes:  # the first rank may have been given one
            return False
        state = model.state_dict()
    return any(isinstance(value, DTensor) for value in state.values())
