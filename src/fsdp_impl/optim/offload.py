"""State that rests in pinned host memory, and visits the device for its update.

Single numbers, such as a count of steps, stay where the optimizer has put them.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.bus import HostBus, Transfer
from fsdp_impl.state.optimizer_owners import join_subclasses, split_subclasses
from fsdp_impl.state.tree import Path, leaves, map_leaves


class StateTraffic:
    """That of one step. A wave is updated while the next arrives and the last one leaves."""

    def __init__(self) -> None:
        self._arriving: dict[int, tuple[Any, list[Transfer]]] = {}  # by the parameter's id
        self._leaving: deque[Transfer] = deque()

    def prefetch(self, param: Tensor, state: Any, device: torch.device) -> None:
        """Start the state of `param` on its way to the device, unless it has started."""
        transfers = []

        def upload(leaf: Tensor) -> Tensor:
            [copy], transfer = HostBus(device).upload([leaf])
            transfers.append(transfer)
            return copy

        if id(param) not in self._arriving:
            self._arriving[id(param)] = to_device(state, device, upload), transfers

    def take(self, param: Tensor) -> Any:
        """What `prefetch` has brought, for use on the current stream."""
        state, transfers = self._arriving.pop(id(param))
        for transfer in transfers:
            transfer.wait()
        return state

    def send_back(self, state: Any, earlier: Any) -> Any:
        """As `to_host`."""

        def download(room: Tensor, leaf: Tensor) -> None:
            self._leaving.append(HostBus(leaf.device).download([room], [leaf]))

        return to_host(state, earlier, download)

    def free_what_has_left(self) -> None:
        """Order the current stream after all that was sent back, whose memory it may then use."""
        while self._leaving:
            self._leaving.popleft().wait()

    def end(self) -> None:
        """Order the current stream after every copy."""
        while self._arriving:
            self._leaving += self._arriving.popitem()[1][1]
        self.free_what_has_left()


def to_device(
    state: Any, device: torch.device, upload: Callable[[Tensor], Tensor] | None = None
) -> Any:
    """By default the copies go on the current stream."""

    def move(_: Path, leaf: Any) -> Any:
        if not _moves(leaf):
            return leaf
        is_plain = type(leaf) is Tensor and leaf.is_cpu
        return upload(leaf) if upload and is_plain else leaf.to(device, non_blocking=True)

    return join_subclasses(map_leaves(move, split_subclasses(state)))


def to_host(
    state: Any, earlier: Any = None, download: Callable[[Tensor, Tensor], None] | None = None
) -> Any:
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
        if download is None or leaf.is_cpu:
            return room.copy_(leaf.detach(), non_blocking=True)
        download(room, leaf.detach())
        return room

    return join_subclasses(map_leaves(move, split_subclasses(state)))


def _moves(leaf: Any) -> Any:
    is_array = isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.ndim > 0
    return is_array and not leaf.is_meta


def _outline(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype
