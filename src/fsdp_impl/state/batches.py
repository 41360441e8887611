"""Gathering many DTensors at once. Small ones share a message, and large ones arrive in place."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.distributed import backend_name
from fsdp_impl.comm import buffers
from fsdp_impl.comm.settings import Settings, Sizes
from fsdp_impl.comm.wire import Stages, Wire
from fsdp_impl.model.nf4 import dequantised
from fsdp_impl.state.shards import box_at, sharded_dim

_ALIGNMENT = 16  # bytes; every dtype can be viewed from a multiple of it
_ALONE = Sizes().alone


class Cargo(NamedTuple):
    """A DTensor that is wanted whole, in `dtype`."""

    local: Tensor
    spec: internals.Spec
    dtype: torch.dtype
    axes: tuple[int, ...]  # of the mesh, along which it is cut
    piece_bytes: int  # of the largest shard
    pieces: int
    nbytes: int  # of the whole

    @classmethod
    def of(cls, tensor: Tensor, dtype: torch.dtype) -> "Cargo":
        """It goes by the tensor's own mesh and placements."""
        spec = internals.spec_of(tensor)
        sizes, cuts = spec.mesh.shape, map(sharded_dim, spec.placements)
        axes = tuple(a for a, dim in enumerate(cuts) if dim is not None and sizes[a] > 1)
        piece = box_at(spec.shape, spec.placements, sizes, [0] * len(sizes)).numel
        pieces, nbytes = math.prod(sizes[a] for a in axes), spec.shape.numel() * dtype.itemsize
        local = internals.local_of(tensor)
        return cls(local, spec, dtype, axes, piece * dtype.itemsize, pieces, nbytes)

    @property
    def is_in_order(self) -> bool:
        """Whether its padded shards, laid end to end, begin with the whole."""
        return len(self.axes) == 1 and sharded_dim(self.spec.placements[self.axes[0]]) == 0

    @property
    def is_packed(self) -> bool:
        """Whether it shares its message."""
        return self.nbytes < _ALONE

    @property
    def room(self) -> int:
        """The bytes that gathering it takes: its message, and the whole unless that is the same."""
        message = _aligned(self.piece_bytes) * self.pieces
        return message + self.nbytes * (self.is_packed or not self.is_in_order)


def gather_all(cargoes: Sequence[Cargo]) -> Stages[list[Tensor]]:
    """The wholes, in new memory on their meshes' devices. The first stage is all that most need."""
    routes: dict[tuple[DeviceMesh, tuple[int, ...]], list[int]] = {}
    for index, cargo in enumerate(cargoes):
        routes.setdefault((cargo.spec.mesh, cargo.axes), []).append(index)
    running = {
        tuple(indices): _gather_on(*route, [cargoes[index] for index in indices])
        for route, indices in routes.items()
    }
    wholes: dict[int, Tensor] = {}
    while running:
        works: list[Any] = []
        for indices, stages in list(running.items()):
            try:
                works += next(stages)
            except StopIteration as stop:
                wholes.update(zip(indices, stop.value, strict=True))
                del running[indices]
        yield works
    return [wholes[index] for index in range(len(cargoes))]


def _gather_on(
    mesh: DeviceMesh, axes: tuple[int, ...], cargoes: list[Cargo]
) -> Stages[list[Tensor]]:
    device = torch.device(mesh.device_type)
    if not axes:
        wholes = [torch.empty(c.spec.shape, dtype=c.dtype, device=device) for c in cargoes]
        return [t.copy_(dequantised(c.local)) for t, c in zip(wholes, cargoes, strict=True)]
    places, widths = _lay_out(cargoes)
    sizes = [mesh.size(axis) for axis in axes]
    count = math.prod(sizes)
    messages = [buffers.empty(count * w, torch.uint8, device).view(*sizes, w) for w in widths]
    slots = tuple(mesh.get_group(axis).rank() for axis in axes)
    own = [message[slots] for message in messages]
    for cargo, (number, start) in zip(cargoes, places, strict=True):
        local = dequantised(cargo.local)
        room = own[number][start : start + local.numel() * cargo.dtype.itemsize]
        room.view(cargo.dtype).view(local.shape).copy_(local, non_blocking=True)
    for depth in reversed(range(len(axes))):
        group, lines = mesh.get_group(axes[depth]), [each[slots[:depth]] for each in messages]
        backend = backend_name(group, device)
        transport = Settings().transport_on(backend, device)
        yield from transport.gather(Wire(group, backend), [line.view(-1) for line in lines])
    rows = [message.flatten(0, -2) for message in messages]
    given = zip(cargoes, places, strict=True)
    return [_join(c, rows[number][:, at : at + c.piece_bytes]) for c, (number, at) in given]


def _lay_out(cargoes: list[Cargo]) -> tuple[list[tuple[int, int]], list[int]]:
    """Each piece's message and first byte, and the messages' widths. The first is the packed."""
    places, widths = [], [0]
    for cargo in cargoes:
        if cargo.is_packed:
            places.append((0, widths[0]))
            widths[0] += _aligned(cargo.piece_bytes)
        else:
            places.append((len(widths), 0))
            widths.append(cargo.piece_bytes)
    return places, widths


def _join(cargo: Cargo, pieces: Tensor) -> Tensor:
    """The whole, from a row of bytes for each shard."""
    spec, mesh = cargo.spec, cargo.spec.mesh
    if not cargo.nbytes:
        return pieces.new_empty(spec.shape, dtype=cargo.dtype)
    if cargo.is_in_order:
        typed = pieces.view(cargo.dtype)
        own = typed.clone(memory_format=torch.contiguous_format) if cargo.is_packed else typed
        return own.resize_(spec.shape)  # shrinking drops the padding, and moves nothing
    whole = pieces.new_empty(spec.shape, dtype=cargo.dtype)
    cut = [range(size if axis in cargo.axes else 1) for axis, size in enumerate(mesh.shape)]
    for piece, coordinate in zip(pieces, itertools.product(*cut), strict=True):
        box = box_at(spec.shape, spec.placements, mesh.shape, coordinate)
        whole[box.index].copy_(piece.view(cargo.dtype)[: box.numel].view(box.sizes))
    return whole


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
