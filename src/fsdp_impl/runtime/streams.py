"""Keeping the engine's work on one stream, whichever stream the model is on when it asks.

A GPU's allocator hands a freed block to the next tensor of the stream that it was made on. With
every buffer of a pass on one stream, dropping a reference is all that letting go of it takes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from fsdp_impl._torch import engine as internals

_NOTHING = nullcontext()


class HomeStream:
    """The stream on which a root was last called. On the CPU, this does nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream: torch.Stream | None = None

    def move_here(self) -> None:
        """Make the current stream the home stream."""
        self.stream = internals.current_stream(self.device)

    def entered(self, reading: Iterable[Tensor | None] = ()) -> AbstractContextManager[None]:
        """Work on the home stream, in order with the caller's, which made `reading`."""
        if self.stream is None or (caller := internals.current_stream(self.device)) == self.stream:
            return _NOTHING
        assert caller is not None
        _protect(reading, self.stream)
        return _detour(caller, self.stream)

    def catch_up(self, tensors: Iterable[Tensor | None]) -> None:
        """Order the home stream after the caller's, which has made `tensors` for it to read."""
        caller = internals.current_stream(self.device)
        if self.stream is not None and caller is not None and caller != self.stream:
            _protect(tensors, self.stream)
            self.stream.wait_stream(caller)

    def adopt(self, tensors: list[Tensor]) -> None:
        """Keep for the home stream the memory of tensors that an earlier one may have made."""
        if self.stream is not None:
            _protect(tensors, self.stream)

    def share(self, tensors: list[Tensor]) -> Shared | None:
        """Note that `tensors` have just been made on the home stream, for others to read."""
        return None if self.stream is None else Shared(tensors, self.stream)


class Shared:
    """Tensors that other streams may come to read."""

    def __init__(self, tensors: list[Tensor], stream: torch.Stream) -> None:
        self._tensors, self._device, self._readers = tensors, stream.device, [stream]
        self._ready = stream.record_event()

    def use_on_current_stream(self) -> None:
        """Order the current stream after the tensors' making, and keep their memory for it."""
        stream = internals.current_stream(self._device)
        if stream is not None and stream not in self._readers:
            self._readers.append(stream)
            stream.wait_event(self._ready)
            _protect(self._tensors, stream)


def _protect(tensors: Iterable[Tensor | None], reader: torch.Stream) -> None:
    """Once freed, their memory is not used again until `reader` is through with it."""
    for tensor in tensors:
        for leaf in () if tensor is None else internals.leaves(tensor):
            if not leaf.is_cpu and leaf.layout is torch.strided:
                internals.record_stream(leaf, reader)


@contextmanager
def _detour(caller: torch.Stream, home: torch.Stream) -> Iterator[None]:
    home.wait_stream(caller)
    with torch.accelerator.device_index(home.device_index):
        torch.accelerator.set_stream(home)
        try:
            yield
        finally:
            torch.accelerator.set_stream(caller)
            caller.wait_stream(home)
