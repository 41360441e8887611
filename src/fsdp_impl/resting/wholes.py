"""Between a DTensor and its whole."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from fsdp_impl import quantised
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.resting import inner_tensors
from fsdp_impl.boxes import box_at, box_on, is_box, sharded_dim
from fsdp_impl.nested import replace_tensors
from fsdp_impl.resting.calls import Call, is_distributed, is_tracked
from fsdp_impl.resting.collectives import joined


def is_partial(tensor: DTensor) -> bool:
    """Whether each rank holds a term of the value, such as the norm of its own shard."""
    return any(place.is_partial() for place in _across_ranks(tensor))


def is_whole(tensor: DTensor) -> bool:
    """Whether this rank holds all of it."""
    return all(place.is_replicate() for place in _across_ranks(tensor))


def is_offloaded(tensor: Any) -> bool:
    """Whether it lies in host memory, where DTensor's collectives may have no backend."""
    mesh = getattr(tensor, "device_mesh", None)
    return mesh is not None and tensor.device.type not in (mesh.device_type, "meta")


def has_empty_shard(tensor: Any) -> bool:
    """On any rank. The last has the smallest."""
    mesh, placements = tensor.device_mesh, reduced(tensor.placements)
    last = [size - 1 for size in mesh.shape]
    return is_box(mesh, placements) and not box_at(tensor.shape, placements, mesh.shape, last).numel


def is_uneven(tensor: DTensor, axis: int) -> bool:
    """Whether the ranks along an axis of its mesh may hold different numbers of rows."""
    if (dim := sharded_dim(tensor.placements[axis])) is None:
        return False
    cuts = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return tensor.size(dim) % math.prod(n for place, n in cuts if sharded_dim(place) == dim) > 0


def _across_ranks(tensor: DTensor) -> list[Placement]:
    mesh = tensor.device_mesh
    return [place for axis, place in enumerate(tensor.placements) if mesh.size(axis) > 1]


def reduced(placements: Sequence[Placement]) -> list[Placement]:
    return [Replicate() if place.is_partial() else place for place in placements]


def own_part(whole: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> Tensor:
    """This rank's shard, which is a view if it is a box. It needs no other rank."""
    if is_box(mesh, placements):
        box = box_on(mesh, whole.shape, reduced(placements))
        return whole if box.sizes == whole.shape else whole[box.index]
    everywhere = internals.as_dtensor(whole, mesh, [Replicate()] * mesh.ndim, whole.shape)
    return internals.local_of(everywhere.redistribute(placements=reduced(placements)))


def shard_like(whole: Tensor, like: DTensor, device: Any = None) -> DTensor:
    """A DTensor with a copy of this rank's part of `whole`, cut as `like` is."""
    mesh, placements = like.device_mesh, reduced(like.placements)
    part = own_part(whole.detach(), mesh, placements)
    local = part.to(device or like.device, memory_format=torch.contiguous_format, copy=True)
    return internals.as_dtensor(local, mesh, placements, like.shape)


def even_out(tensor: DTensor) -> None:
    """Give all ranks that hold the same part the first one's values, since seeds may differ."""
    mesh, held = tensor.device_mesh, inner_tensors(internals.local_of(tensor))
    for (axis, place), local in product(enumerate(tensor.placements), held):
        if place.is_replicate() and mesh.size(axis) > 1 and local.numel() and not local.is_meta:
            message = local.to(mesh.device_type, memory_format=torch.contiguous_format, copy=True)
            dist.broadcast(internals.as_bytes(message), group=mesh.get_group(axis), group_src=0)
            local.copy_(message)


def blank_whole(tensor: DTensor, device: Any = None) -> Tensor:
    """Memory laid out as one process's tensor is, on which the order of random numbers depends."""
    shape, stride = tensor.shape, tensor.stride()
    return torch.empty_strided(shape, stride, dtype=tensor.dtype, device=device or tensor.device)


def whole_of(tensor: DTensor) -> Tensor:
    """The values of all ranks, which must all ask unless each has them."""
    local, spec = internals.local_of(tensor).detach(), internals.spec_of(tensor)
    if is_whole(tensor):
        return local
    if local.is_meta:
        return blank_whole(tensor)
    if quantised.is_wrapped(tensor):
        return quantised.whole_of(tensor, whole_of)
    if (whole := joined(local := local.to(spec.mesh.device_type), spec)) is not None:
        return whole
    with torch.no_grad():
        return internals.wrap(local, spec).full_tensor()


def run_on_replicas(call: Call) -> Any:
    """For what DTensor cannot do on shards: every rank computes it all. Results are DTensors."""
    like = next(each for each in call.tensors if isinstance(each, DTensor))

    def whole(tensor: DTensor) -> Tensor:
        if is_tracked(tensor):
            return DTensor.to_local(DTensor.redistribute(tensor, placements=everywhere))
        return whole_of(tensor).to(tensor.device)

    everywhere = [Replicate()] * like.device_mesh.ndim
    return replicated(call.changing(whole, is_distributed).run(), like)


def replicated(result: Any, like: DTensor) -> Any:
    """`result`, which every rank of the mesh of `like` has, with DTensors for its tensors."""

    def wrap(tensor: Tensor) -> DTensor:
        if tensor.requires_grad:
            return DTensor.from_local(tensor, like.device_mesh)
        everywhere = (Replicate(),) * like.device_mesh.ndim
        meta = internals.TensorMeta(tensor.shape, tensor.stride(), tensor.dtype)
        return internals.wrap(tensor, internals.Spec(like.device_mesh, everywhere, meta))

    if isinstance(result, tuple):  # also torch's named ones, such as that of `sort`
        return type(result)([wrap(each) if isinstance(each, Tensor) else each for each in result])
    return replace_tensors(result, lambda _: True, wrap)
