"""Reading and writing this rank's shard of a tensor, and gathering all of them to the host."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_impl._torch.checkpoint import local_tensor
from fsdp_impl._torch.engine import local_of, spec_of
from fsdp_impl.boxes import box_at, sharded_dim
from fsdp_impl.comm.team import Team
from fsdp_impl.quantised import nf4
from fsdp_impl.state.batches import Cargo, finish, gather_all

_GATHERED_AT_A_TIME = 4 << 20  # bytes; a larger tensor comes by itself


def plain_copy(tensor: Tensor, device: Any = "cpu") -> Tensor:
    """A contiguous copy of this rank's part, without any tensor subclass around it."""
    local = nf4.dequantised(local_tensor(tensor))
    if local.layout != torch.strided or local.is_quantized:
        return local.to(device, copy=True)
    copy = torch.empty(local.shape, dtype=local.dtype, device=device)
    copy.copy_(local)
    return copy


def fill(tensor: Tensor, part: Tensor) -> None:
    """Write this rank's part of `tensor`."""
    if part.numel() or nf4.holds(part):  # an empty NF4 shard still has the scalers' mean
        local_tensor(tensor).copy_(part)


def cargo_of(tensor: Tensor, dtype: torch.dtype) -> Cargo:
    """A DTensor goes by its own mesh and placements."""
    spec = spec_of(tensor)
    sizes, cuts = spec.mesh.shape, list(map(sharded_dim, spec.placements))
    axes = tuple(a for a, dim in enumerate(cuts) if dim is not None and sizes[a] > 1)
    piece = box_at(spec.shape, spec.placements, sizes, [0] * len(sizes)).numel * dtype.itemsize
    pieces, nbytes = math.prod(sizes[a] for a in axes), spec.shape.numel() * dtype.itemsize
    in_order = [cuts[axis] for axis in axes] in ([], [0])
    return Cargo(local_of(tensor), spec, dtype, axes, piece, pieces, nbytes, in_order)


def join(cargo: Cargo, pieces: Tensor, device: torch.device) -> Tensor:
    """The whole on `device`, from a row of bytes for each shard."""
    spec, mesh = cargo.spec, cargo.spec.mesh
    if not cargo.nbytes:
        return torch.empty(spec.shape, dtype=cargo.dtype, device=device)
    if cargo.is_in_order:
        typed = pieces.view(cargo.dtype)
        own = typed.clone(memory_format=torch.contiguous_format) if cargo.is_packed else typed
        return own.resize_(spec.shape).to(device)  # shrinking drops the padding, and moves nothing
    whole = torch.empty(spec.shape, dtype=cargo.dtype, device=device)
    cut = [range(size if axis in cargo.axes else 1) for axis, size in enumerate(mesh.shape)]
    for piece, coordinate in zip(pieces, itertools.product(*cut), strict=True):
        box = box_at(spec.shape, spec.placements, mesh.shape, coordinate)
        whole[box.index].copy_(piece.view(cargo.dtype)[: box.numel].view(box.sizes))
    return whole


def gather_each(team: Team, tensors: Iterable[Tensor], *, keep: bool) -> Iterator[Tensor | None]:
    """Each DTensor whole in host memory. Ranks may take their time between one and the next."""
    batches: list[list[Cargo]] = []
    room = 0
    for tensor in tensors:
        cargo = cargo_of(tensor, tensor.dtype)
        if not batches or cargo.nbytes > room:
            batches.append([])
            room = _GATHERED_AT_A_TIME
        batches[-1].append(cargo)
        room -= cargo.nbytes
    for batch in batches:
        team.wait_for_all()
        wholes = _to_host(batch, keep)
        while wholes:
            yield wholes.pop(0)


def gather(tensor: DTensor, *, keep: bool = True) -> Tensor | None:
    """The whole tensor in host memory. Every rank of its mesh calls this."""
    return _to_host([cargo_of(tensor, tensor.dtype)], keep)[0]


def _to_host(cargoes: list[Cargo], keep: bool) -> list[Tensor | None]:
    pieces = iter(finish(gather_all([cargo for cargo in cargoes if cargo.axes])))

    def whole(cargo: Cargo) -> Tensor:
        if not cargo.axes:
            return plain_copy(cargo.local).reshape(cargo.spec.shape)
        joined = join(cargo, next(pieces), torch.device("cpu"))
        padded = joined.untyped_storage().nbytes() > joined.nbytes  # `torch.save` would store that
        return joined.clone() if padded else joined

    return [whole(cargo) if keep else None for cargo in cargoes]
