"""A root's side of a loss that reads its weights after the forward, as fused cross-entropy does.

The loss is lent the forward's gathered copy, and its gradient joins the model's backward. So a rank
may read a weight more often than another, and `no_sync` holds for that gradient too.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from fsdp_impl import process
from fsdp_impl._torch import engine as internals
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.resting.owners import Memory, Period, memory_of
from fsdp_impl.resting.tensor import can_rest


class Lender:
    """Finds the `Owner` of a parameter's memory, for `resting/owners.py`."""

    def __init__(self, passes: Any) -> None:
        self._passes, self.serial = weakref.proxy(passes), passes.structure.root.serial
        self.period: Period | None = None

    def open(self) -> None:
        """A forward has ended."""
        structure = self._passes.structure
        self.close()
        factor = structure.options.divide_factors().get(structure.root)
        self.period = Period(factor in (None, structure.root.mesh.size))
        process.lenders.add(self)

    def close(self) -> None:
        """Its gathered copies are gone, or may be out of date."""
        if self.period is not None:
            self.period.shadows.clear()
        self.period = None
        process.lenders.discard(self)

    @property
    def has_weights_at_hand(self) -> bool:
        """Whether the forward may have left the root's weights gathered."""
        return self._passes.awaits_backward

    def owner_of(self, memory: Memory) -> _Loan | None:
        """That of this root's parameter whose shard lies in `memory`."""
        param = self._by_memory.get(memory)
        found = param is not None and memory_of(param.dtensor) == memory
        return _Loan(self._passes, param) if param and found else None

    @cached_property
    def _by_memory(self) -> dict[Memory, ShardedParam]:
        params = self._passes.structure.params
        return {memory_of(param.dtensor): param for param in params if can_rest(param.dtensor)}


@dataclass(frozen=True)
class _Loan:
    """An `Owner`."""

    passes: Any
    param: ShardedParam

    @property
    def parameter(self) -> Tensor:
        return self.param.dtensor

    @property
    def period(self) -> Period | None:
        return self.passes.lender.period

    @property
    def is_at_hand(self) -> bool:
        structure, param = self.passes.structure, self.param
        is_the_roots = self.period is not None and param.unit is structure.root and self._is_plain
        return is_the_roots and self.passes.residency.has(structure.part_of[param].bucket, param)

    def reduction(self) -> tuple[tuple[int, ...], float]:
        param = self.param
        if param.unit.storage == "per_rank":
            return (), 1
        factor = self.passes.structure.options.divide_factors().get(param.unit)
        return param.data_dims, factor or param.mesh.size

    def keep_at_rest(self) -> None:
        self.passes.structure.index.keep_at_rest(self.param.dtensor)

    def lend(self) -> Tensor | None:
        passes, param = self.passes, self.param
        if self.period is None or not self._is_plain:
            return None
        bucket, clock = passes.structure.part_of[param].bucket, passes.residency.clock
        with internals.bookkeeping():
            wholes, versions, *_ = passes.residency.gathered_again(bucket, clock, clock)
        is_current = versions[param.position] == internals.version_of(param.dtensor)
        return wholes[param.position].detach() if is_current else None

    def take(self, gradient: Tensor, *, lent: bool) -> bool:
        passes, param = self.passes, self.param
        if not (self._is_plain and passes.awaits_backward):
            return False
        bucket = passes.structure.part_of[param].bucket
        if passes.backward_is_open or passes.arrivals.is_reached():
            if not (lent or gradient.dtype == bucket.kind.compute or self._is_reproducible):
                return False  # rounding it would lose what the caller has paid for
            with internals.bookkeeping():
                own = gradient.to(bucket.device, bucket.kind.compute, copy=True)
                passes.current_backward().receive(bucket, [param], [own])
            return True
        # The loss has a backward of its own, perhaps for each chunk. The model's is still to come.
        hooked = internals.needs_autograd(param.dtensor)
        if hooked or not (lent and bucket.shard_wire and internals.backward_fills_every_grad()):
            return False
        passes.add_unreduced(param, gradient)
        return True

    @property
    def _is_plain(self) -> bool:
        """Not tensor-parallel, so that the forward's whole is the whole parameter."""
        return self.param.model_parallel is None

    @property
    def _is_reproducible(self) -> bool:
        return self.passes.structure.options.reproducible
