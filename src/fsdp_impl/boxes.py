"""Which part of a tensor a rank holds, and tensors that are read part by part."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from fsdp_impl._torch.checkpoint import split_factor
from fsdp_impl._torch.engine import as_bytes, leaves, local_of, spec_of
from fsdp_impl.errors import FSDPError
from fsdp_impl.layout import ShardLayout

_COMPARED_AT_A_TIME = 1 << 20  # elements


@dataclass(frozen=True)
class Box:
    """A rectangular part of a tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @staticmethod
    def whole(shape: Sequence[int]) -> Box:
        """All of a tensor of `shape`."""
        return Box((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        """The elements in it."""
        return math.prod(self.sizes)

    @property
    def index(self) -> tuple[slice, ...]:
        """The slices that pick it out of the whole tensor."""
        return tuple(slice(at, at + n) for at, n in zip(self.offsets, self.sizes, strict=True))

    def within(self, outer: Box) -> Box:
        """The same elements, counted from the corner of `outer`."""
        offsets = zip(self.offsets, outer.offsets, strict=True)
        return Box(tuple(mine - theirs for mine, theirs in offsets), self.sizes)

    def overlap(self, other: Box) -> Box:
        """The part that lies in both boxes."""
        pairs = list(zip(self.index, other.index, strict=True))
        return Box(
            tuple(max(a.start, b.start) for a, b in pairs),
            tuple(max(0, min(a.stop, b.stop) - max(a.start, b.start)) for a, b in pairs),
        )


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor that lies elsewhere. `read` returns a part of it, in new host memory."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[Box], Tensor]

    def whole(self) -> Tensor:
        """Read all of it."""
        return self.read(Box.whole(self.shape))

    def on_meta(self) -> Tensor:
        """A tensor of its shape and dtype, with no memory."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


def sharded_dim(placement: Placement) -> int | None:
    return getattr(placement, "dim", None)


def box_at(
    shape: Sequence[int],
    placements: Sequence[Placement],
    mesh_shape: Sequence[int],
    coordinate: Sequence[int],
) -> Box:
    """The part held at one coordinate of a mesh, in `torch.chunk` layout."""
    return _box_at(tuple(shape), tuple(placements), tuple(mesh_shape), tuple(coordinate))


@functools.lru_cache(maxsize=1024)  # a model has many tensors, but few shapes
def _box_at(
    shape: Sequence[int],
    placements: Sequence[Placement],
    mesh_shape: Sequence[int],
    coordinate: Sequence[int],
) -> Box:
    if any(placement.is_partial() for placement in placements):
        raise FSDPError(f"a tensor placed as {tuple(placements)} has no value until it is reduced")
    offsets, sizes = [0] * len(shape), list(shape)
    for dim in range(len(shape)):
        if (order := _order_of_cuts(dim, placements, mesh_shape)) is None:
            raise FSDPError(f"shards placed as {tuple(placements)} are not contiguous")
        for axis in order:
            rows = ShardLayout((sizes[dim],), mesh_shape[axis]).rows(coordinate[axis])
            offsets[dim], sizes[dim] = offsets[dim] + rows.start, len(rows)
    return Box(tuple(offsets), tuple(sizes))


def _order_of_cuts(
    dim: int, placements: Sequence[Placement], mesh_shape: Sequence[int]
) -> list[int] | None:
    """The mesh dimensions that cut `dim`, in turn. None if that leaves a rank several pieces.

    A strided shard cuts what the mesh dimensions to its right have left.
    """
    order: list[int] = []
    for axis in reversed(range(len(placements))):
        if sharded_dim(placements[axis]) == dim:
            parts = [math.prod(mesh_shape[a] for a in order[:n]) for n in range(len(order) + 1)]
            if split_factor(placements[axis]) not in parts:
                return None
            order.insert(parts.index(split_factor(placements[axis])), axis)
    return order


def is_box(mesh: DeviceMesh, placements: Sequence[Placement]) -> bool:
    """Whether a shard is one box of the whole. That of a flattened tensor may not be."""
    strided = (sharded_dim(each) or 0 for each in placements if split_factor(each) > 1)
    return all(_order_of_cuts(dim, placements, mesh.shape) is not None for dim in strided)


def box_on(mesh: DeviceMesh, shape: Sequence[int], placements: Sequence[Placement]) -> Box:
    """This rank's part of a tensor with the given shape and placements."""
    return _box_at(tuple(shape), tuple(placements), *_place_on(weakref.ref(mesh), id(mesh)))


@functools.lru_cache(maxsize=64)  # by identity, since an equal mesh may have other groups
def _place_on(reference: Callable[[], Any], _: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A mesh's shape, and this rank's coordinate."""
    if (mesh := reference()).get_coordinate() is None:
        raise FSDPError(f"this rank is not part of {mesh}, which holds the model")
    # A group may sort the ranks of a permuted mesh, and collectives go by the group.
    return tuple(mesh.shape), tuple(map(mesh.get_local_rank, range(mesh.ndim)))


def own_box(tensor: Tensor) -> Box:
    if not isinstance(tensor, DTensor):
        return Box.whole(tensor.shape)
    spec = spec_of(tensor)
    box, held = box_on(spec.mesh, spec.shape, spec.placements), local_of(tensor)
    if box.sizes != tuple(held.shape) and (box.numel or held.numel()):
        raise FSDPError(
            f"a tensor of shape {tuple(tensor.shape)} placed as {tensor.placements} should have a "
            f"shard of shape {box.sizes} here, but has {tuple(held.shape)}"
        )
    return box


def same_bits(a: Tensor, b: Tensor) -> bool:
    alike = a.shape == b.shape and a.dtype == b.dtype
    bits = ([as_bytes(leaf.contiguous()) for leaf in leaves(each)] for each in (a, b))
    return alike and all(map(torch.equal, *bits))


def same_values(a: Stored, b: Stored) -> bool:
    if a is b or a.shape != b.shape or not a.shape:
        return a is b or same_bits(a.whole(), b.whole())
    whole = Box.whole(a.shape)
    rows = max(1, _COMPARED_AT_A_TIME * a.shape[0] // max(1, whole.numel))
    boxes = (
        Box((start, *whole.offsets[1:]), (rows, *a.shape[1:])).overlap(whole)
        for start in range(0, a.shape[0], rows)
    )
    return all(same_bits(a.read(box), b.read(box)) for box in boxes)


def misfit(name: str, saved: Stored, target: Tensor) -> str | None:
    """Why `saved` cannot be loaded into `target`, if it cannot."""
    if saved.shape != tuple(target.shape):
        return f"{name!r} has shape {tuple(target.shape)} but was saved with {saved.shape}"
    kinds = [(d.is_floating_point, d.is_complex) for d in (saved.dtype, target.dtype)]
    if kinds[0] != kinds[1]:
        return f"{name!r} is {target.dtype} but was saved as {saved.dtype}"
    return None
