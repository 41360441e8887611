"""Gathering many DTensors at once. Small ones share a message, and large ones arrive in place."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fsdp_impl import quantised
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.distributed import backend_name
from fsdp_impl.comm import buffers
from fsdp_impl.comm.direct import Direct
from fsdp_impl.comm.line import Line
from fsdp_impl.comm.settings import Settings, Sizes
from fsdp_impl.comm.wire import Stages, T, Wire, Work

_ALIGNMENT = 16  # bytes; every dtype can be viewed from a multiple of it
_ALONE = Sizes().alone


class GatherInput(NamedTuple):
    """A DTensor that is wanted whole, in `dtype`."""

    local: Tensor
    spec: internals.Spec
    dtype: torch.dtype
    axes: tuple[int, ...]  # of the mesh, along which it is cut
    piece_bytes: int  # of the largest shard
    pieces: int
    nbytes: int  # of the whole
    is_in_order: bool  # whether its padded shards, laid end to end, begin with the whole

    @property
    def is_packed(self) -> bool:
        """Whether it shares its message."""
        return self.nbytes < _ALONE

    @property
    def room(self) -> int:
        """The bytes that gathering it takes: its message, and the whole unless that is the same."""
        message = _aligned(self.piece_bytes) * self.pieces
        return message + self.nbytes * (self.is_packed or not self.is_in_order)


def gather_all(
    gather_inputs: Sequence[GatherInput], line: Line | None = None
) -> Stages[list[Tensor]]:
    """For each, a row of bytes for each shard, on its mesh's device. Most need just one stage.

    They travel on their meshes' groups, unless a `line` is given.
    """
    routes: dict[tuple[DeviceMesh, tuple[int, ...]], list[int]] = {}
    for index, gather_input in enumerate(gather_inputs):
        routes.setdefault((gather_input.spec.mesh, gather_input.axes), []).append(index)
    running = {
        tuple(indices): _gather_on(*route, [gather_inputs[index] for index in indices], line)
        for route, indices in routes.items()
    }
    pieces: dict[int, Tensor] = {}
    while running:
        works: list[Any] = []
        for indices, stages in list(running.items()):
            try:
                works += next(stages)
            except StopIteration as stop:
                pieces.update(zip(indices, stop.value, strict=True))
                del running[indices]
        yield works
    return [pieces[index] for index in range(len(gather_inputs))]


def finish(stages: Stages[T], works: Sequence[Work] = ()) -> T:
    """Wait for `works`, which `stages` has yielded, and then for all its other stages."""
    try:
        with internals.bookkeeping():
            while True:
                for work in works:
                    work.wait()
                works = next(stages)
    except StopIteration as stop:
        return stop.value


def _gather_on(
    mesh: DeviceMesh, axes: tuple[int, ...], gather_inputs: list[GatherInput], line: Line | None
) -> Stages[list[Tensor]]:
    device = torch.device(mesh.device_type)
    places, widths = _lay_out(gather_inputs)
    sizes = [mesh.size(axis) for axis in axes]
    count = math.prod(sizes)
    messages = [buffers.empty(count * w, torch.uint8, device).view(*sizes, w) for w in widths]
    slots = tuple(mesh.get_group(axis).rank() for axis in axes)
    own = [message[slots] for message in messages]
    for gather_input, (number, start) in zip(gather_inputs, places, strict=True):
        local = quantised.dequantised(gather_input.local)
        room = own[number][start : start + local.numel() * gather_input.dtype.itemsize]
        room.view(gather_input.dtype).view(local.shape).copy_(local)
    for depth in reversed(range(len(axes))):
        group, wholes = mesh.get_group(axes[depth]), [t[slots[:depth]].view(-1) for t in messages]
        if line is None:
            backend = backend_name(group, device)
            yield from Settings().transport_on(backend, device).gather(Wire(group, backend), wholes)
        else:
            yield from Direct(_ALONE).gather(line.wire(dist.get_process_group_ranks(group)), wholes)
    rows = [message.view(count, message.size(-1)) for message in messages]
    given = zip(gather_inputs, places, strict=True)
    return [rows[number][:, at : at + c.piece_bytes] for c, (number, at) in given]


def _lay_out(gather_inputs: list[GatherInput]) -> tuple[list[tuple[int, int]], list[int]]:
    """Each piece's message and first byte, and the messages' widths. The first is the packed."""
    places, widths = [], [0]
    for gather_input in gather_inputs:
        if gather_input.is_packed:
            places.append((0, widths[0]))
            widths[0] += _aligned(gather_input.piece_bytes)
        else:
            places.append((len(widths), 0))
            widths.append(gather_input.piece_bytes)
    return places, widths


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
