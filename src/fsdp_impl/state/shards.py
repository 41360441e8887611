"""Reading and writing this rank's shard of a tensor, and gathering all of them to the host."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_impl import quantised
from fsdp_impl._torch.checkpoint import local_tensor
from fsdp_impl._torch.engine import local_of, spec_of
from fsdp_impl.boxes import box_at, sharded_dim
from fsdp_impl.comm.team import Team
from fsdp_impl.state.batches import GatherInput, finish, gather_all

_GATHERED_AT_A_TIME = 4 << 20  # bytes; a larger tensor comes by itself


def plain_copy(tensor: Tensor, device: Any = "cpu") -> Tensor:
    """A contiguous copy of this rank's part, without any tensor subclass around it."""
    local = quantised.dequantised(local_tensor(tensor))
    if local.layout != torch.strided or local.is_quantized:
        return local.to(device, copy=True)
    copy = torch.empty(local.shape, dtype=local.dtype, device=device)
    copy.copy_(local)
    return copy


def fill(tensor: Tensor, part: Tensor) -> None:
    """Write this rank's part of `tensor`."""
    if part.numel() or quantised.is_wrapped(part):  # it has parts that are not cut
        local_tensor(tensor).copy_(part)


def gather_input_of(tensor: Tensor, dtype: torch.dtype) -> GatherInput:
    """A DTensor goes by its own mesh and placements."""
    spec = spec_of(tensor)
    sizes, cuts = spec.mesh.shape, list(map(sharded_dim, spec.placements))
    axes = tuple(a for a, dim in enumerate(cuts) if dim is not None and sizes[a] > 1)
    piece = box_at(spec.shape, spec.placements, sizes, [0] * len(sizes)).numel * dtype.itemsize
    pieces, nbytes = math.prod(sizes[a] for a in axes), spec.shape.numel() * dtype.itemsize
    in_order = [cuts[axis] for axis in axes] in ([], [0])
    return GatherInput(local_of(tensor), spec, dtype, axes, piece, pieces, nbytes, in_order)


def join(gather_input: GatherInput, pieces: Tensor, device: torch.device) -> Tensor:
    """The whole on `device`, from a row of bytes for each shard."""
    spec, mesh = gather_input.spec, gather_input.spec.mesh
    if not gather_input.nbytes:
        return torch.empty(spec.shape, dtype=gather_input.dtype, device=device)
    if gather_input.is_in_order:
        typed = pieces.view(gather_input.dtype)
        own = (
            typed.clone(memory_format=torch.contiguous_format) if gather_input.is_packed else typed
        )
        return own.resize_(spec.shape).to(device)  # shrinking drops the padding, and moves nothing
    whole = torch.empty(spec.shape, dtype=gather_input.dtype, device=device)
    cut = [range(size if axis in gather_input.axes else 1) for axis, size in enumerate(mesh.shape)]
    for piece, coordinate in zip(pieces, itertools.product(*cut), strict=True):
        box = box_at(spec.shape, spec.placements, mesh.shape, coordinate)
        whole[box.index].copy_(piece.view(gather_input.dtype)[: box.numel].view(box.sizes))
    return whole


def gather_each(team: Team, tensors: Iterable[Tensor], *, keep: bool) -> Iterator[Tensor | None]:
    """Each DTensor whole in host memory. Ranks may take their time between one and the next."""
    batches: list[list[GatherInput]] = []
    room = 0
    for tensor in tensors:
        gather_input = gather_input_of(tensor, tensor.dtype)
        if not batches or gather_input.nbytes > room:
            batches.append([])
            room = _GATHERED_AT_A_TIME
        batches[-1].append(gather_input)
        room -= gather_input.nbytes
    for batch in batches:
        team.wait_for_all()
        wholes = _to_host(batch, keep)
        while wholes:
            yield wholes.pop(0)


def gather(tensor: DTensor, *, keep: bool = True) -> Tensor | None:
    """The whole tensor in host memory. Every rank of its mesh calls this."""
    return _to_host([gather_input_of(tensor, tensor.dtype)], keep)[0]


def _to_host(gather_inputs: list[GatherInput], keep: bool) -> list[Tensor | None]:
    pieces = iter(
        finish(gather_all([gather_input for gather_input in gather_inputs if gather_input.axes]))
    )

    def whole(gather_input: GatherInput) -> Tensor:
        if not gather_input.axes:
            return plain_copy(gather_input.local).reshape(gather_input.spec.shape)
        joined = join(gather_input, next(pieces), torch.device("cpu"))
        padded = joined.untyped_storage().nbytes() > joined.nbytes  # `torch.save` would store that
        return joined.clone() if padded else joined

    return [whole(gather_input) if keep else None for gather_input in gather_inputs]
