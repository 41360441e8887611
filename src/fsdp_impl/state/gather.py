"""The all-gather of whole state dicts, exports and streams of weights, outside any pass.

It takes many DTensors at once. Small ones share a message, and large ones arrive in place.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fsdp_impl import quantised
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.distributed import backend_name
from fsdp_impl.boxes import box_at, sharded_dim
from fsdp_impl.comm import buffers
from fsdp_impl.comm.direct import Direct
from fsdp_impl.comm.line import Line
from fsdp_impl.comm.settings import Settings, Sizes
from fsdp_impl.comm.team import Team
from fsdp_impl.comm.wire import Stages, T, Wire, Work
from fsdp_impl.layout import merge_neighbours
from fsdp_impl.state.shards import plain_copy

_ALIGNMENT = 16  # bytes; every dtype can be viewed from a multiple of it
_ALONE = Sizes().alone
AT_A_TIME = 4 << 20  # bytes; a larger tensor comes by itself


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
        message = aligned(self.piece_bytes) * self.pieces
        return message + self.nbytes * (self.is_packed or not self.is_in_order)


def gather_input_of(tensor: Tensor, dtype: torch.dtype) -> GatherInput:
    """A DTensor goes by its own mesh and placements."""
    spec = internals.spec_of(tensor)
    sizes, cuts = spec.mesh.shape, list(map(sharded_dim, spec.placements))
    axes = tuple(a for a, dim in enumerate(cuts) if dim is not None and sizes[a] > 1)
    piece = box_at(spec.shape, spec.placements, sizes, [0] * len(sizes)).numel * dtype.itemsize
    pieces, nbytes = math.prod(sizes[a] for a in axes), spec.shape.numel() * dtype.itemsize
    in_order = [cuts[axis] for axis in axes] in ([], [0])
    local = internals.local_of(tensor)
    return GatherInput(local, spec, dtype, axes, piece, pieces, nbytes, in_order)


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
    inputs = [gather_input_of(tensor, tensor.dtype) for tensor in tensors]
    for batch in merge_neighbours([each.nbytes for each in inputs], AT_A_TIME):
        team.wait_for_all()
        wholes = _to_host([inputs[index] for index in batch], keep)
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
            widths[0] += aligned(gather_input.piece_bytes)
        else:
            places.append((len(widths), 0))
            widths.append(gather_input.piece_bytes)
    return places, widths


def aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
