"""Turns a whole parameter into the DTensor that it rests as, and finds its route back."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch import tracing
from fsdp_impl.layout import ShardLayout
from fsdp_impl.mesh import DataMesh
from fsdp_impl.traceable.gather import Cut, TensorParallel


def local(tensor: Tensor) -> Tensor:
    """This rank's memory behind `tensor`, outside autograd."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def dim_to_shard(param: Tensor, shard_dim: int | None) -> int | None:
    """Scalars are replicated. A parameter without `shard_dim`, such as a bias, is cut along 0."""
    if shard_dim is None or param.ndim == 0:
        return None
    return shard_dim if shard_dim < param.ndim else 0


def objection(name: str, param: Tensor, mesh: DeviceMesh, shard_dim: int | None) -> str | None:
    """Why `param` cannot be placed on `mesh`, if it cannot."""
    if nn.parameter.is_lazy(param):
        return f"{name!r} has no shape yet. Run one forward before data_parallel."
    if type(local(param)) not in (Tensor, *tracing.STAND_INS) or param.layout != torch.strided:
        return (
            f"{name!r} is not a plain dense tensor, which data_parallel needs. "
            "fully_shard takes tensor subclasses."
        )
    if not isinstance(param, DTensor):
        return None
    inner = param.device_mesh
    if not tracing.are_disjoint_slices(mesh, inner):
        return (
            f"{name!r} is already a DTensor on {inner}. To add data parallelism to it, slice both "
            "meshes from one named mesh, such as mesh['dp'] and mesh['tp']. "
            "A model cannot be under both fully_shard and data_parallel."
        )
    dim = dim_to_shard(param, shard_dim)
    pieces = tracing.pieces_along(param, dim) if dim is not None else 1
    if dim is not None and pieces > 1 and param.shape[dim] % (pieces * mesh.size(-1)):
        return (
            f"{name!r} is split along dimension {dim} by both tensor and data parallelism, so its "
            f"length {param.shape[dim]} must be a multiple of {pieces * mesh.size(-1)}."
        )
    return None


def at_rest(param: Tensor, data_mesh: DataMesh, dim: int | None) -> nn.Parameter:
    """The replacement for `param` that holds this rank's part of it."""
    mesh, whole = data_mesh.device_mesh, local(param)
    placements: list[Placement] = [Replicate()] * mesh.ndim
    piece = whole
    if dim is not None:
        placements[-1] = (
            tracing.shard_within(param, dim) if isinstance(param, DTensor) else Shard(dim)
        )
        layout = ShardLayout(tuple(whole.shape), data_mesh.shards, dim)
        piece = layout.shard(whole, data_mesh.shard_rank)
    if isinstance(param, DTensor):
        mesh = internals.concatenate_meshes(mesh, param.device_mesh)
        placements += param.placements
    device = whole.device if whole.is_meta else data_mesh.device
    resting = DTensor.from_local(
        piece.to(device, copy=True, memory_format=torch.contiguous_format),
        mesh,
        placements,
        shape=param.shape,
        stride=torch.empty(param.shape, device="meta").stride(),
    )
    replacement = nn.Parameter(resting, param.requires_grad)
    vars(replacement).update(internals.user_attributes(param))
    return replacement


def cut_and_replicas(
    param: Tensor, mesh: DeviceMesh, dim: int | None
) -> tuple[Cut | None, tuple[str, ...]]:
    """The group that `param` is gathered over, and those that only its gradient crosses."""
    groups = {d: mesh.get_group(d).group_name for d in range(mesh.ndim) if mesh.size(d) > 1}
    cut = None
    if dim is not None and (group := groups.pop(mesh.ndim - 1, None)) is not None:
        cut = Cut(dim, local(param).shape[dim], mesh.size(-1), group)
    return cut, tuple(groups.values())


def tensor_parallel(param: Tensor) -> TensorParallel | None:
    if not isinstance(param, DTensor):
        return None
    return TensorParallel(param.device_mesh, tuple(param.placements))
