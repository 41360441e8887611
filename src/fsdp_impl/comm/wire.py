"""Where the weights and gradients of a pass are handed to `torch.distributed`."""

from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from functools import partial
from itertools import chain
from operator import methodcaller
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_impl._torch import distributed as c10d
from fsdp_impl._torch.engine import as_bytes, current_stream
from fsdp_impl.comm import buffers
from fsdp_impl.comm.cpu.links import Link, Swap, linked
from fsdp_impl.comm.meter import meter
from fsdp_impl.comm.side_streams import HIGH_PRIORITY, NORMAL_PRIORITY, SideWork, side_stream

T = TypeVar("T")
Message = tuple[int, Tensor]  # a peer's rank in the group, and a flat tensor
Operands = tuple[Tensor, ...]  # of one collective operation: its output, and its input if other

_TAG = 0x46534450  # keeps gloo from matching these messages with the user's own
_CPU = torch.device("cpu")
_SENT = "_fsdp_impl_sent"


class Work(Protocol):
    """A handle on something that has been launched."""

    def wait(self) -> object:
        """On a device it orders the current stream after the work. On the CPU it blocks."""


# An operation in progress. It yields the work that must be waited for before it is resumed, and
# its frame keeps the buffers alive until then, which is all that CUDA's allocator needs.
Stages = Generator[Sequence[Work], None, T]


def sent_before(error: BaseException) -> bool | None:
    """Whether any message had gone out when `error` cut a launch short. None if it cut none."""
    return vars(error).get(_SENT)


class Wire:
    """Asynchronous primitives on one process group. Tensors are flat and contiguous."""

    def __init__(
        self, group: dist.ProcessGroup, backend: str, allocate: buffers.Allocator = buffers.empty
    ) -> None:
        self.group, self.backend, self.allocate = group, backend, allocate
        self.size, self.rank = group.size(), group.rank()

    def piece(self, whole: Tensor) -> Tensor:
        """This rank's share of a tensor that divides evenly."""
        numel = whole.numel() // self.size
        return whole.narrow(0, self.rank * numel, numel)

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[Work]:
        """Send and receive. Two ranks' calls pair up, and so do their messages, in order."""
        if meter.is_on:
            meter.count_sent(self.group, [(peer, tensor.nbytes) for peer, tensor in sends])
        if self.backend == "gloo" and any(not t.is_cpu for _, t in (*sends, *receives)):
            return self._post_through_host(sends, receives)
        if links := linked.get(self.group):
            return self._hand_to(links, sends, receives)
        return self._post(sends, receives)

    def all_gather(self, wholes: Sequence[Tensor]) -> list[Work]:
        """Fill each tensor around this rank's piece, which is already in place."""
        if meter.is_on:
            meter.count_ring(self.group, _nbytes(wholes))
        pairs = [(t, self.piece(t)) for t in map(as_bytes, wholes) if t.numel()]
        return self._issue(c10d.all_gather, self._coalesce(pairs), HIGH_PRIORITY)

    def reduce_scatter(self, pieces: Sequence[Tensor], wholes: Sequence[Tensor]) -> list[Work]:
        """Fill each of `pieces` with this rank's share of the sum of one of `wholes`."""
        if meter.is_on:
            meter.count_ring(self.group, _nbytes(wholes))
        given = zip(pieces, wholes, strict=True)
        pairs = [(_as_real(piece), _as_real(whole)) for piece, whole in given if piece.numel()]
        return self._issue(c10d.reduce_scatter, self._coalesce(pairs), HIGH_PRIORITY)

    def all_reduce(self, tensors: Sequence[Tensor]) -> list[Work]:
        """Replace each tensor with its sum over the ranks. Nothing waits for that soon."""
        if meter.is_on:
            meter.count_ring(self.group, 2 * _nbytes(tensors))
        real = [(_as_real(tensor),) for tensor in tensors if tensor.numel()]
        return self._issue(c10d.all_reduce, self._coalesce(real), NORMAL_PRIORITY)

    def all_to_all(
        self,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        output_bytes: Sequence[int] = (),
        input_bytes: Sequence[int] = (),
    ) -> list[Work]:
        """Send each rank its part of each input: so many bytes, or by default an equal share."""
        if meter.is_on:
            shares = enumerate(input_bytes or [_nbytes(inputs) // self.size] * self.size)
            meter.count_sent(self.group, [share for share in shares if share[0] != self.rank])
        given = zip(outputs, inputs, strict=True)
        calls = [[(as_bytes(t), as_bytes(s))] for t, s in given if input_bytes or s.numel()]
        make = partial(c10d.all_to_all, list(output_bytes), list(input_bytes))
        return self._issue(make, calls, HIGH_PRIORITY)

    def _coalesce(self, operands: Sequence[Operands]) -> list[Sequence[Operands]]:
        """Gloo coalesces by copying, and crashes on device memory."""
        # Fake tensors have no coalesced collectives.
        several = len(operands) > 1 and self.backend != "gloo" and not c10d.is_faking()
        if several and c10d.can_coalesce(self.group, operands[0][0].device):
            return [operands]
        return [[each] for each in operands]

    def _issue(
        self, make: Callable[..., c10d.Call], calls: Sequence[Sequence[Operands]], priority: int
    ) -> list[Work]:
        """On a device they go on a side stream, but for gloo's, which would block the host."""
        home = current_stream(calls[0][0][0].device) if calls and self.backend != "gloo" else None
        ready = [make(self.group, operands, is_async=home is None) for operands in calls]
        if home is None:
            return _launch(ready)

        def run() -> None:
            for work in filter(None, _launch(ready)):  # NCCL returns none, but others may
                work.wait()

        stream = side_stream(home.device, priority, self.group.group_name)
        return [SideWork(run, stream, home, [*chain.from_iterable(chain(*calls))])]

    def _hand_to(
        self, links: dict[int, Link], sends: Sequence[Message], receives: Sequence[Message]
    ) -> list[Work]:
        swaps: dict[int, Swap] = defaultdict(partial(Swap, c10d.group_timeout(self.group, _CPU)))
        for peer, tensor in filter(_has_data, sends):
            swaps[peer].sends.append(tensor)
        for peer, tensor in filter(_has_data, receives):
            swaps[peer].receives.append(tensor)
        _launch([partial(links[peer].put, swap) for peer, swap in swaps.items()])
        return [*swaps.values()]

    def _post(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[Work]:
        calls = [
            partial(post, [as_bytes(tensor)], peer, _TAG)
            for post, messages in ((self.group.recv, receives), (self.group.send, sends))
            for peer, tensor in filter(_has_data, messages)
        ]
        if self.backend == "gloo":
            return [_GlooMessages(_launch(calls), self.group)]
        brackets = calls and c10d.batch_brackets(self.group, calls[0].args[0][0].device)
        return _launch([brackets[0], *calls], brackets[1]) if brackets else _launch(calls)

    def _post_through_host(
        self, sends: Sequence[Message], receives: Sequence[Message]
    ) -> list[Work]:
        """Gloo sends from host memory only. Ranks that share one GPU come this way."""
        staged = [(peer, torch.empty_like(tensor, device="cpu")) for peer, tensor in receives]
        works = self._post([(peer, tensor.cpu()) for peer, tensor in sends], staged)
        return [*works, *(_Copy(t, s) for (_, t), (_, s) in zip(receives, staged, strict=True))]


class _GlooMessages:
    """Left alone, gloo would wait for them by the timeout that the group was made with."""

    def __init__(self, works: list[Any], group: dist.ProcessGroup) -> None:
        self._works, self._group = works, group

    def wait(self) -> None:
        timeout = c10d.group_timeout(self._group, _CPU)
        for work in self._works:
            work.wait(timeout)


class _Copy:
    """A copy to the device, as the last `Work` of a message."""

    def __init__(self, target: Tensor, source: Tensor) -> None:
        self._target, self._source = target, source

    def wait(self) -> None:
        self._target.copy_(self._source)


def _launch(calls: Sequence[c10d.Call], close_batch: c10d.Call | None = None) -> list[Work]:
    """The loop is in C, so Ctrl-C comes before the first call or after the last."""
    results: list[Any] = []
    try:
        results.extend(map(methodcaller("__call__"), [*calls, *filter(None, [close_batch])]))
    except BaseException as error:
        if close_batch and 0 < len(results) < len(calls):
            # If only the opening call went through, nothing was sent.
            results = [close_batch()][: len(results) - 1]
        abandoned_works.extend(results)
        vars(error)[_SENT] = bool(results)
        raise
    return results[-1:] if close_batch else results


def _nbytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _has_data(message: Message) -> bool:
    return message[1].numel() > 0


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor


abandoned_works: list[Any] = []  # nobody waits for them, but gloo may still write to their buffers
