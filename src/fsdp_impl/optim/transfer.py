"""Shards on their way to the owners, and back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fsdp_impl._torch.distributed import lost_contact
from fsdp_impl.boxes import Box, box_at, own_box, sharded_dim
from fsdp_impl.comm.agreement import disagreement
from fsdp_impl.comm.channel import Channel
from fsdp_impl.comm.mesh import DataMesh, own_group, ranks_by_place
from fsdp_impl.comm.settings import settings_for
from fsdp_impl.comm.wire import Message, Stages, Work
from fsdp_impl.optim.calls import Update
from fsdp_impl.protocol import meeting
from fsdp_impl.protocol.schedule import ControlMessage
from fsdp_impl.state.optimizer_owners import join_subclasses, split_subclasses
from fsdp_impl.state.shards import plain_copy
from fsdp_impl.state.tree import Path, map_leaves

TensorsByPeer = dict[int, list[Tensor]]

_FIX = (
    "Give the optimizer the same parameters and settings on every rank, and drop gradients alike."
)


def ranks_of(mesh: DeviceMesh) -> tuple[int, ...]:
    return tuple(sorted(mesh.mesh.flatten().tolist()))


@dataclass(frozen=True)
class _Layout:
    """By global rank, which part of a parameter it holds, and of which replica."""

    boxes: dict[int, Box]
    replicas: dict[int, tuple[int, ...]]

    @classmethod
    def of(cls, param: DTensor) -> _Layout:
        own_box(param)  # which refuses a shard that is cut in another way
        mesh, placements, shape = param.device_mesh, param.placements, tuple(param.shape)
        ranks, sizes = ranks_by_place(mesh), mesh.shape
        places = dict(zip(ranks, product(*map(range, sizes)), strict=True))
        copies = [axis for axis, each in enumerate(placements) if sharded_dim(each) is None]
        return cls(
            {rank: box_at(shape, placements, sizes, at) for rank, at in places.items()},
            {rank: tuple(at[axis] for axis in copies) for rank, at in places.items()},
        )

    def feeds(self, rank: int, owner: int) -> bool:
        """Whether `rank` sends its part to `owner`, which has the whole from its own replica."""
        return self.boxes[rank].numel > 0 and self.replicas[rank] == self.replicas[owner]


class OwnerGroup:
    """The ranks of a mesh, which share out the parameters on every mesh of just those ranks."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = DataMesh.of(_flattened(mesh))
        group, settings = self._mesh.groups[0], settings_for(self._mesh)
        self._wire = settings.wire(group, self._mesh.backend, settings.allocate)
        # With this wire, a transport allocates its buffers and then yields the launch, undone.
        self._deferring: Any = SimpleNamespace(
            size=self._wire.size,
            allocate=self._wire.allocate,
            exchange=partial(partial, self._wire.exchange),
            all_to_all=partial(partial, self._wire.all_to_all),
        )
        self.ranks, self._device = ranks_of(mesh), self._mesh.device
        self._transport = settings.transport_on(self._mesh.backend, self._device)
        self._peers = {rank: at for at, rank in enumerate(dist.get_process_group_ranks(group))}
        self._me = dist.get_rank()
        self._layouts: dict[Any, _Layout] = {}
        self._channel = Channel.of(self._mesh)
        self._channel.count_unit(self._mesh)

    def compare(self, doing: str, lines: list[str]) -> dict[int, list[str]]:
        """Every rank's lines, or nothing if all have these. The device is not involved."""
        self._channel.follow(self._mesh)
        bodies = meeting.compare(self._channel, ControlMessage((), doing, "\0".join(lines)))
        return {rank: body.split("\0") for rank, body in bodies.items()}

    def insist_alike(self, doing: str, facts: list[str]) -> None:
        if notes := self.compare(doing, facts):
            raise disagreement(doing, notes, _FIX)

    def broadcast(self, state: Any, rank: int) -> Any:
        """A copy in host memory of the `state` that `rank` has."""

        def on_host(_: Path, leaf: Any) -> Any:
            return plain_copy(leaf) if isinstance(leaf, Tensor) else leaf

        box = [map_leaves(on_host, split_subclasses(state)) if rank == self._me else None]
        with torch.device("cpu"):
            dist.broadcast_object_list(box, rank, self._mesh.groups[0])
        return join_subclasses(box[0])

    def fetch(self, wave: Sequence[Update]) -> Transfer:
        """Bring the shards to their owners, whose updates get `wholes` if they lack them."""
        sends: TensorsByPeer = defaultdict(list)
        receives: TensorsByPeer = defaultdict(list)
        for update in wave:
            layout, owner = self._layout(update.param), update.owner
            for rank in layout.boxes if owner is None else [owner]:
                if layout.feeds(self._me, rank):
                    sends[rank] += update.shards
            if owner in (None, self._me):
                shape, lacking = update.param.shape, update.shards[len(update.wholes) :]
                update.wholes += [self._allocate(shape, shard.dtype) for shard in lacking]
                update.own_part = layout.boxes[self._me].index
                for rank, box in layout.boxes.items():
                    if layout.feeds(rank, self._me):
                        receives[rank] += [whole.data[box.index] for whole in update.wholes]
        return self._exchange(sends, receives)

    def deliver(self, wave: Sequence[Update]) -> Transfer:
        """Write the owners' `wholes` to every rank's `shards`."""
        sends: TensorsByPeer = defaultdict(list)
        receives: TensorsByPeer = defaultdict(list)
        for update in wave:
            boxes, owner = self._layout(update.param).boxes, update.owner
            pairs = zip(update.wholes, update.shards, strict=False)
            wholes = [whole.data.to(shard.dtype) for whole, shard in pairs]
            for rank in [self._me] if owner is None else boxes:
                if boxes[rank].numel:
                    sends[rank] += [whole[boxes[rank].index] for whole in wholes]
            if boxes[self._me].numel:
                receives[self._me if owner is None else owner] += update.shards
        return self._exchange(sends, receives)

    def _layout(self, param: DTensor) -> _Layout:
        key = (param.device_mesh, param.placements, param.shape)
        if key not in self._layouts:
            self._layouts[key] = _Layout.of(param)
        return self._layouts[key]

    def _allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        flat = self._wire.allocate(torch.Size(shape).numel(), dtype, self._device)
        return flat.view(shape).data  # not a view, whose base would count as an alias

    def _exchange(self, sends: TensorsByPeer, receives: TensorsByPeer) -> Transfer:
        own = list(zip(receives.pop(self._me, ()), sends.pop(self._me, ()), strict=True))
        outgoing = [
            (self._peers[rank], self._flat(tensor))
            for rank, tensors in sends.items()
            for tensor in tensors
        ]
        incoming: list[Message] = []
        copies: list[tuple[Tensor, Tensor]] = []
        for rank, tensors in receives.items():
            for room in tensors:
                if not self._travels_as_it_is(room):
                    copies.append((room, room := self._allocate(room.shape, room.dtype)))
                incoming.append((self._peers[rank], room.view(-1)))
        stages: Any = self._transport.exchange(self._deferring, outgoing, incoming, self._device)
        return Transfer(self._channel, stages, next(stages), own, copies)

    def _travels_as_it_is(self, tensor: Tensor) -> bool:
        return type(tensor) is Tensor and tensor.is_contiguous() and tensor.device == self._device

    def _flat(self, tensor: Tensor) -> Tensor:
        ready = tensor if self._travels_as_it_is(tensor) else plain_copy(tensor, self._device)
        return ready.view(-1)


@dataclass
class Transfer:
    """An exchange that has all its memory, and the copies that put what it brings in place."""

    channel: Channel
    stages: Stages[None]
    launch: Callable[[], Sequence[Work]] | None
    own_copies: list[tuple[Tensor, Tensor]]
    copies: list[tuple[Tensor, Tensor]]
    works: Sequence[Work] = ()

    def start(self) -> None:
        assert self.launch
        self.works = self.launch()
        for target, source in self.own_copies:
            target.copy_(source)
        self.launch, self.own_copies = None, []

    def finish(self) -> None:
        try:
            for work in self.works:
                work.wait()
        except RuntimeError as error:
            if lost_contact(error):
                raise self.channel.lost("exchange an optimizer's tensors", error) from error
            raise
        next(self.stages, None)
        for target, source in self.copies:
            target.copy_(source)
        self.works, self.copies = (), []


def _flattened(mesh: DeviceMesh) -> DeviceMesh:
    """The same ranks in one dimension, on a group that exists already if there is one."""
    if mesh.ndim == 1:
        return mesh
    groups = (*mesh.get_all_groups(), dist.group.WORLD)
    group = next((each for each in groups if each and each.size() == mesh.size()), None)
    if group is None:
        like, device = mesh.get_group(0), torch.device(mesh.device_type)
        group = own_group("owners", ranks_of(mesh), like, device)
    return DeviceMesh.from_group(group, mesh.device_type)
