"""The collectives and hooks that FSDP2's setters give a unit, as a `Transport`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.side_streams import HIGH_PRIORITY, NORMAL_PRIORITY, SideWork, side_stream
from fsdp_impl.comm.transport import Joined, Transport
from fsdp_impl.comm.wire import Message, Stages, Wire, Work
from fsdp_impl.layout import Packing, ShardLayout


@dataclass(frozen=True, eq=False)
class Collectives:
    """What the user has given one unit. None leaves a step to the engine."""

    all_gather: Any = None
    reduce_scatter: Any = None
    all_reduce: Any = None
    prepare_input: Any = None  # of the reduce-scatter
    hook: Any = None  # on the reduced shards, end to end
    hook_stream: torch.Stream | None = None

    @property
    def take_part_in_reductions(self) -> bool:
        """Whether any of them sees gradients."""
        given = self.reduce_scatter, self.all_reduce, self.prepare_input, self.hook
        return any(each is not None for each in given)

    def call_hook(self, shards: Sequence[Tensor]) -> Stages[None]:
        """Let the hook change `shards` in place."""
        assert self.hook
        for each in shards:
            yield _beside(partial(self.hook, each), each.device, NORMAL_PRIORITY, self.hook_stream)


class Custom(Transport):
    """Calls the user's collectives as FSDP2 does: on their own buffers, and not asynchronously.

    They may hand out one buffer again and again, so each result is copied out at once.
    """

    name = "custom"

    def __init__(self, base: Transport, given: Collectives, *, only_sums: bool) -> None:
        self._base, self._given, self._only_sums = base, given, only_sums
        self.adds_wide = base.adds_wide and given.reduce_scatter is None

    def packing(self, layouts: Sequence[ShardLayout], itemsize: int, *, casts: bool) -> Packing:
        """They expect one call for a unit, and no padding but FSDP2's."""
        several = sum(layout.numel > 0 for layout in layouts) > 1
        return Packing.of(layouts, [several or self._base.packs_a_lone_tensor] * len(layouts))

    def gather_buffer(
        self, wire: Wire, numel: int, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        if self._given.all_gather is None:
            return self._base.gather_buffer(wire, numel, dtype, device)
        return super().gather_buffer(wire, numel, dtype, device)

    def scatter_buffer(
        self, wire: Wire, numel: int, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        if self._given.reduce_scatter is None:
            return self._base.scatter_buffer(wire, numel, dtype, device)
        return super().scatter_buffer(wire, numel, dtype, device)

    def wire_dtype(self, gradient: torch.dtype, reduce: torch.dtype) -> torch.dtype:
        return self._base.wire_dtype(gradient, reduce) if self.adds_wide else reduce

    def gather(self, wire: Wire, wholes: Sequence[Tensor]) -> Stages[None]:
        if (comm := self._given.all_gather) is None:
            return (yield from self._base.gather(wire, wholes))

        def run() -> None:
            given = list(filter(Tensor.numel, wholes))
            if len({whole.dtype for whole in given}) > 1:
                given = list(map(internals.as_bytes, given))
            if given:
                joined = Joined(wire, given, lambda numel, _: _buffer(comm, given[0], numel))
                output, piece = joined.message, wire.piece(joined.message)
                _wait(
                    comm(output_tensor=output, input_tensor=piece, group=wire.group, async_op=False)
                )
                joined.split()

        yield _beside(run, wholes[0].device, HIGH_PRIORITY)

    def scatter(
        self, wire: Wire, wholes: Sequence[Tensor], sizes: Sequence[int], dtype: torch.dtype
    ) -> Stages[list[Tensor]]:
        if (comm := self._given.reduce_scatter) is None:
            return (yield from self._base.scatter(wire, wholes, sizes, dtype))
        pieces = [wholes[0].new_empty(size, dtype=dtype) for size in sizes]
        op, scale = self._op(wire, wholes[0].dtype)

        def run() -> None:
            for whole, piece in zip(wholes, pieces, strict=True):
                if size := piece.numel():
                    given, output = (
                        _buffer(comm, whole, size * wire.size),
                        _buffer(comm, whole, size),
                    )
                    given.copy_(whole)
                    _wait(comm(output_tensor=output, input_tensor=given, group=wire.group, op=op))
                    piece.copy_(output).mul_(scale)

        yield _beside(run, wholes[0].device, HIGH_PRIORITY)
        return pieces

    def collect(
        self, wire: Wire, wholes: Sequence[Tensor], sizes: Sequence[int]
    ) -> Stages[list[Tensor]]:
        return self._base.collect(wire, wholes, sizes)

    def all_reduce(self, wire: Wire, tensors: Sequence[Tensor]) -> Stages[list[Tensor]]:
        if (comm := self._given.all_reduce) is None:
            return (yield from self._base.all_reduce(wire, tensors))

        def run() -> None:
            for tensor in tensors:
                op, scale = self._op(wire, tensor.dtype)
                _wait(comm(tensor, group=wire.group, op=op))
                tensor.mul_(scale)

        yield _beside(run, tensors[0].device, NORMAL_PRIORITY)
        return list(tensors)

    def exchange(
        self, wire: Wire, sends: Sequence[Message], receives: Sequence[Message], on: torch.device
    ) -> Stages[None]:
        return self._base.exchange(wire, sends, receives, on)

    def _op(self, wire: Wire, dtype: torch.dtype) -> tuple[Any, int]:
        """What FSDP2 would ask for, since some can do no other; and what makes it a sum."""
        averages = dtype in (torch.float32, torch.bfloat16) and not self._only_sums
        return (ReduceOp.AVG, wire.size) if averages else (ReduceOp.SUM, 1)


def _buffer(comm: Any, like: Tensor, numel: int) -> Tensor:
    return comm.allocate((numel,), dtype=like.dtype, device=like.device)


def _wait(work: Work | None) -> None:
    if work is not None:
        work.wait()


def _beside(
    run: Callable[[], None], device: torch.device, priority: int, stream: Any = None
) -> list[Work]:
    """Call `run` on a second stream, so that what it waits for does not hold up the model."""
    if (home := internals.current_stream(device)) is None:
        run()
        return []
    return [SideWork(run, stream or side_stream(home.device, priority), home)]
