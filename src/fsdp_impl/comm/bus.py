"""Copies between the host and a device, and the host's own work on what travels.

Each direction has a stream of its own, so both overlap the model and each other.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, Protocol

import torch
from torch import Tensor

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.side_streams import NORMAL_PRIORITY, SideWork, side_stream

_CHUNK = 1 << 18  # elements. Adding two dtypes makes a copy, which then stays in the cache.


class Transfer(Protocol):
    """Copies that have been launched."""

    def wait(self) -> object:
        """Order the stream that launched them after them."""

    def synchronize(self) -> object:
        """Block the host until they have ended."""


class HostBus:
    """PCIe, or whatever joins one device to its host. Tensors on the host should be pinned."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @classmethod
    def of(cls, device: torch.device) -> "HostBus | None":
        """None for a device that has no streams, such as the CPU."""
        return None if internals.current_stream(device) is None else cls(device)

    def upload(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Transfer]:
        """Copies on the device, which belong to the current stream."""
        rooms = [torch.empty_like(tensor, device=self._device) for tensor in tensors]
        return rooms, self._copy(rooms, tensors, "to the device", held=rooms)

    def download(self, rooms: Sequence[Tensor], tensors: Sequence[Tensor]) -> Transfer:
        """Fill `rooms` on the host."""
        return self._copy(rooms, tensors, "to the host", held=[*tensors])

    def drain(self) -> None:
        """Block the host until every stream of the device is idle."""
        torch.accelerator.synchronize(self._device)

    def room_for(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Pinned memory of its shape. torch uses it again only when no copy is under way."""
        return torch.empty_like(tensor, dtype=dtype, device="cpu", pin_memory=True)

    def cast(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """Pinned copies of tensors on the host."""
        rooms = [self.room_for(tensor, dtype) for tensor in tensors]
        self.compute(Tensor.copy_, rooms, tensors)
        return rooms

    def compute(
        self, operator: Callable[..., Any], targets: Sequence[Tensor], sources: Sequence[Tensor]
    ) -> None:
        """Run an element-wise, in-place `operator` on the host, with this rank's share of cores."""
        threads = torch.get_num_threads()
        pairs = list(_chunks(targets, sources, _CHUNK * threads))
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        # torchrun leaves each rank one thread, which could not keep up with the bus.
        workers = min((os.cpu_count() or 1) // (ranks * threads), _count(targets) // _CHUNK)

        def work(share: list[tuple[Tensor, Tensor]]) -> None:
            with torch.inference_mode():
                for target, source in share:
                    operator(target, source)

        if workers < 2:
            return work(pairs)
        list(_threads().map(work, (pairs[first::workers] for first in range(workers))))

    def _copy(
        self, rooms: Sequence[Tensor], tensors: Sequence[Tensor], way: str, held: Sequence[Tensor]
    ) -> Transfer:
        copy = partial(each.call, partial(Tensor.copy_, non_blocking=True), rooms, tensors)
        home = torch.accelerator.current_stream(self._device.index)
        return _Copying(copy, side_stream(home.device, NORMAL_PRIORITY, way), home, held)


class _Copying(SideWork):
    """It may be waited for from any stream, and more than once."""

    def __init__(
        self, run: Callable[[], object], stream: Any, home: Any, held: Sequence[Tensor]
    ) -> None:
        super().__init__(run, stream, home, held)
        self._home: torch.Stream | None = home

    def wait(self) -> None:
        if self._home is not None:
            self._home.wait_event(self._done)
            self._home, self._tensors = None, ()


def _chunks(
    targets: Sequence[Tensor], sources: Sequence[Tensor], numel: int
) -> Iterator[tuple[Tensor, Tensor]]:
    for target, source in zip(targets, sources, strict=True):
        if target.numel() <= numel:
            yield target, source
        else:
            rows = max(1, numel * len(target) // target.numel())
            yield from zip(target.split(rows), source.split(rows), strict=True)


def _count(tensors: Sequence[Tensor]) -> int:
    return sum(map(Tensor.numel, tensors))


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="fsdp_impl offload")
