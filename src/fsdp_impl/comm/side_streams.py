"""Running a collective beside the model, on a stream of the engine's own.

An asynchronous call would run on the backend's stream, at normal priority, where its kernel queues
behind the model's. So the call is made synchronously on a stream of high priority, as FSDP2 does.
Its buffers still belong to the caller's stream, and are held until that has waited for it.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

HIGH_PRIORITY, NORMAL_PRIORITY = -1, 0


@cache
def side_stream(device: torch.device, priority: int, group: str = "") -> torch.Stream:
    """Where the collectives of the group with this name run, the user's own, or copies."""
    return torch.Stream(device, priority=priority)


class SideWork:
    """What `run` has put on `stream`, after all that is on `home` so far."""

    def __init__(
        self,
        run: Callable[[], object],
        stream: torch.Stream,
        home: torch.Stream,
        tensors: Sequence[Tensor] = (),
    ) -> None:
        self._stream, self._tensors = stream, tensors
        stream.wait_stream(home)
        torch.accelerator.set_stream(stream)
        try:
            run()
        finally:
            torch.accelerator.set_stream(home)
        self._done = stream.record_event()

    def wait(self) -> None:
        """Order the current stream after it."""
        self._done.wait()
        self._tensors = ()

    def synchronize(self) -> None:
        """Block the host until it has ended."""
        self._done.synchronize()

    def __del__(self) -> None:
        """An exception may drop it while the stream still uses the tensors."""
        for tensor in self._tensors:
            tensor.record_stream(self._stream)
