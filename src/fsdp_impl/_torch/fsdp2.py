"""torch's own FSDP2 functions, which stay its own after `install()`, and its private types."""

from types import FunctionType, MethodType
from typing import Any

import torch
from torch.distributed import _composable_state, fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard import _fsdp_state
from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, HSDPMeshInfo
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState as TrainingState

FSDPState: Any = _fsdp_state.FSDPState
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


def register_state(module: torch.nn.Module, state: Any) -> None:
    """Where `_get_module_fsdp_state` looks, and libraries search for the unit around a layer."""
    _composable_state._insert_module_state(module, state)


def mesh_info(mesh: DeviceMesh) -> FSDPMeshInfo:
    if mesh.ndim == 1:
        return FSDPMeshInfo(mesh, shard_mesh_dim=0)
    return HSDPMeshInfo(mesh, shard_mesh_dim=1, replicate_mesh_dim=0)
