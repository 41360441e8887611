"""The only place where weights and gradients are handed to `torch.distributed`."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.engine import as_bytes

T = TypeVar("T")
Message = tuple[int, Tensor]  # a peer's rank in the group, and a flat tensor

_TAG = 0x46534450  # keeps gloo from matching these messages with the user's own


class Work(Protocol):
    def wait(self) -> object: ...


# An operation in progress. It yields the work that must be waited for before it is resumed, and
# its frame keeps the buffers alive until then, which is all that CUDA's allocator needs.
Stages = Generator[Sequence[Work], None, T]


class Wire:
    """Asynchronous primitives on one process group. Tensors are flat and contiguous."""

    def __init__(self, group: dist.ProcessGroup, backend: str) -> None:
        self.group = group
        self.backend = backend
        self.size = group.size()
        self.rank = group.rank()

    def piece(self, whole: Tensor) -> Tensor:
        return whole.view(self.size, whole.numel() // self.size)[self.rank]

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[Work]:
        """Messages between two ranks are matched in the order given."""
        if self.backend == "gloo" and any(not t.is_cpu for _, t in (*sends, *receives)):
            return self._post_through_host(sends, receives)
        return self._post(sends, receives)

    def all_gather(self, wholes: Sequence[Tensor]) -> list[Work]:
        """Fill each tensor around this rank's piece, which is already in place."""
        calls = [(as_bytes(t), as_bytes(self.piece(t))) for t in wholes if t.numel()]
        if self.backend == "gloo":  # it coalesces by copying, and crashes on device memory
            return self._one_by_one(internals.all_gather_flat, calls)
        return _launch(internals.coalesced, internals.all_gather_flat, self.group, calls)

    def reduce_scatter(self, pieces: Sequence[Tensor], wholes: Sequence[Tensor]) -> list[Work]:
        pairs = zip(pieces, wholes, strict=True)
        calls = [(_as_real(piece), _as_real(whole)) for piece, whole in pairs if piece.numel()]
        return _launch(internals.coalesced, internals.reduce_scatter_flat, self.group, calls)

    def all_reduce(self, tensors: Sequence[Tensor]) -> list[Work]:
        calls = [(_as_real(tensor),) for tensor in tensors if tensor.numel()]
        if self.backend == "gloo":
            return self._one_by_one(dist.all_reduce, calls)
        return _launch(internals.coalesced, dist.all_reduce, self.group, calls)

    def _one_by_one(self, collective: Callable[..., Any], calls: Sequence[Any]) -> list[Work]:
        return _launch(lambda: [collective(*c, group=self.group, async_op=True) for c in calls])

    def _post(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[Work]:
        incoming, outgoing = (
            [(peer, as_bytes(tensor)) for peer, tensor in messages if tensor.numel()]
            for messages in (receives, sends)
        )
        if self.backend == "gloo":  # it batches nothing, and torch's checks cost more than a send
            works = _launch(lambda: [self.group.recv([t], peer, _TAG) for peer, t in incoming])
            return works + _launch(lambda: [self.group.send([t], p, _TAG) for p, t in outgoing])
        operations = [
            dist.P2POp(call, tensor, group=self.group, tag=_TAG, group_peer=peer)
            for call, messages in ((dist.irecv, incoming), (dist.isend, outgoing))
            for peer, tensor in messages
        ]
        return _launch(dist.batch_isend_irecv, operations) if operations else []

    def _post_through_host(
        self, sends: Sequence[Message], receives: Sequence[Message]
    ) -> list[Work]:
        """Gloo sends from host memory only. Ranks that share one GPU come this way."""
        staged = [(peer, torch.empty_like(tensor, device="cpu")) for peer, tensor in receives]
        works = self._post([(peer, tensor.cpu()) for peer, tensor in sends], staged)
        return [*works, *(_Copy(t, s) for (_, t), (_, s) in zip(receives, staged, strict=True))]


class _Copy:
    def __init__(self, target: Tensor, source: Tensor) -> None:
        self._target, self._source = target, source

    def wait(self) -> None:
        self._target.copy_(self._source)


def _launch(call: Callable[..., Any], *arguments: Any) -> list[Work]:
    try:
        return list(call(*arguments))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # gloo refuses to send to a rank that it knows is gone
        raise ConnectionError(str(error)) from error


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor
