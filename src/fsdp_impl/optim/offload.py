"""State that rests in pinned host memory, and visits the device for its update.

Copies go on the current stream and do not make the host wait. It waits once, at the end of a step.
Single numbers, such as a count of steps, stay where the optimizer has put them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.state.optimizer_owners import join_subclasses, split_subclasses
from fsdp_impl.state.tree import Path, leaves, map_leaves


def to_device(state: Any, device: torch.device) -> Any:
    def move(_: Path, leaf: Any) -> Any:
        return leaf.to(device, non_blocking=True) if _moves(leaf) else leaf

    return join_subclasses(map_leaves(move, split_subclasses(state)))


def to_host(state: Any, earlier: Any = None) -> Any:
    """In the memory of `earlier` where that fits. Its values are there once the stream is done."""
    rooms = dict(leaves(split_subclasses(earlier)))

    def move(path: Path, leaf: Any) -> Any:
        if isinstance(leaf, DTensor):
            return internals.wrap(move(path, internals.local_of(leaf)), internals.spec_of(leaf))
        if not _moves(leaf) or (leaf.is_cpu and leaf.is_pinned()):
            return leaf
        room: Any = rooms.get(path)
        if not (_moves(room) and room.is_cpu and _outline(room) == _outline(leaf)):
            room = torch.empty_like(leaf, device="cpu", pin_memory=True)
        return room.copy_(leaf.detach(), non_blocking=True)

    return join_subclasses(map_leaves(move, split_subclasses(state)))


def _moves(leaf: Any) -> Any:
    is_array = isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.ndim > 0
    return is_array and not leaf.is_meta


def _outline(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype
