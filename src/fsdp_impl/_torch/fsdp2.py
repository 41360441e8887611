"""torch's own FSDP2 functions, which stay its own after `install()`."""

from types import FunctionType, MethodType
from typing import Any

import torch
from torch.distributed import fsdp

REDUCES_IN_STORED_DTYPE = torch.__version__ >= "2.15"  # where a policy has no reduce_dtype


def _copy_of(name: str) -> Any:
    function = getattr(fsdp, name)
    copy = FunctionType(
        function.__code__, function.__globals__, name, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__module__, copy.__qualname__ = __name__, name  # where pickle looks for it
    return copy


fully_shard = _copy_of("fully_shard")
register_fsdp_forward_method = _copy_of("register_fsdp_forward_method")
share_comm_ctx = _copy_of("share_comm_ctx")


def is_registered_forward_method(value: Any) -> bool:
    """Whether torch's `register_fsdp_forward_method` made it, to call FSDP2's runtime."""
    made = register_fsdp_forward_method.__code__.co_consts
    return type(value) is MethodType and getattr(value, "__code__", value) in made
