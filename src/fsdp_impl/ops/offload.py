"""Shards and gradients that live in host memory, and cross over without making the host wait."""

from collections import deque
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.model.bucket import Bucket


def pin_shards(params: Iterable[Tensor]) -> None:
    """`to_empty`, a load or a cast gives a shard new memory, which is not pinned."""
    for local in map(internals.local_or_plain, params):
        if type(local) is Tensor and local.is_cpu and local.numel() and not local.is_pinned():
            local.data = local.pin_memory()


class OffloadedGradients:
    """Gradients on their way to where their parameters are. The host reads none before it lands."""

    def __init__(self, stream: torch.Stream | None, most_bytes: int) -> None:
        self._stream, self._most_bytes = stream, most_bytes
        self._queue: deque[tuple[torch.Event, list[Tensor], Callable[[list[Tensor]], None]]]
        self._queue, self._nbytes = deque(), 0

    def send(
        self, bucket: Bucket, gradients: list[Tensor], then: Callable[[list[Tensor]], None]
    ) -> None:
        """Start `gradients` on their way, and call `then` with them on arrival, in order."""
        if not bucket.kind.pinned or self._stream is None:
            return then([gradient.cpu() for gradient in gradients])
        copies = [gradient.to("cpu", non_blocking=True) for gradient in gradients]
        self._queue.append((self._stream.record_event(), copies, then))
        self._nbytes += sum(copy.nbytes for copy in copies)
        while self._nbytes > self._most_bytes and len(self._queue) > 1:
            self._queue[0][0].synchronize()
            self._hand_over()

    def hand_over_all(self) -> None:
        """Deliver all that is on its way. The host must have waited for the stream."""
        while self._queue:
            self._hand_over()

    def _hand_over(self) -> None:
        _, copies, then = self._queue.popleft()
        self._nbytes -= sum(copy.nbytes for copy in copies)
        then(copies)
