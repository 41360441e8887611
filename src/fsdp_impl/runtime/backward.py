"""One backward pass of one tree: from whole gradients to `.grad`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from operator import or_
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.wire import Stages
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.ops import gradients
from fsdp_impl.ops.gradients import Pending
from fsdp_impl.ops.offload import OffloadedGradients
from fsdp_impl.protocol.plan import REDUCE, VOTE, Op

if TYPE_CHECKING:
    from fsdp_impl.protocol.schedule import Schedule
    from fsdp_impl.runtime.passes import Tree

_CARRY = "carry"  # a reduction that takes along what earlier backwards left unreduced


class Backward:
    schedule: Schedule

    def __init__(self, tree: Tree, *, local: bool, force_sync: bool) -> None:
        """A `local` pass talks to no other rank, and leaves all its gradients unreduced."""
        self.task = internals.graph_task()
        self.failed = False
        self.flushed: set[Bucket] = set()
        self.lingering: list[Tensor] = []  # weights that must outlast autograd's last kernel
        self._tree, self._local = tree, local
        # Under `autograd.grad`, gradients are handed back to autograd and `.grad` is left alone.
        self._returning = self.task is not None and not internals.backward_fills_every_grad()
        self._divide_by = tree.options.divide_factor()
        self.targets = [self._target(bucket, force_sync) for bucket in tree.buckets]
        self._fresh: dict[Bucket, dict[ShardedParam, Tensor]] = {}  # this rank's, not sent yet
        self._masks = [bucket.trainable for bucket in tree.buckets]
        self._used = [0] * len(tree.buckets)
        self._held: dict[ShardedParam, Tensor] = {}  # reduced, but not for `.grad`, or not yet
        self._arrivals = OffloadedGradients(tree.home.stream)
        self._ready: set[Bucket] = set()  # for the next vote
        self._done = False
        self._leftovers: set[Bucket] = set()
        if tree.has_unreduced and not self._returning:
            for slot in tree.slots:
                if state := gradients.pending(slot):
                    self._mark_used(slot)
                    if state > self.targets[slot.bucket.index]:
                        self._leftovers.add(slot.bucket)

    @property
    def settings(self) -> tuple[object, ...]:
        return self._returning, self._divide_by, tuple(map(int, self.targets))

    @property
    def reduced(self) -> bool:
        return any(self._used)

    @property
    def hint(self) -> bool:
        return bool(self._leftovers)

    def explain(self) -> list[str]:
        syncs = ("reduced", "reduced, but not across replicas", "not reduced (no_sync)")
        return [
            f"gradients go to {'autograd.grad' if self._returning else '.grad'}",
            f"the gradient divide factor is {self._divide_by}",
            *(
                f"gradients of {b.name} are {syncs[self.targets[b.index]]}"
                for b in self._tree.buckets
            ),
        ]

    def receive(self, slots: list[ShardedParam], weight_gradients: Sequence[Tensor | None]) -> None:
        """Take this rank's gradients of some weights of one bucket."""
        if self._local and self._returning:
            raise FSDPError(
                "Gradients of parameters need every rank, so autograd.grad and "
                "backward(inputs=...) cannot give them inside unsharded(). Leave it first."
            )
        index = slots[0].bucket.index
        fresh = self._fresh.setdefault(slots[0].bucket, {})
        bits = 0
        with self._tree.home.entered(reading=weight_gradients):
            for slot, gradient in zip(slots, weight_gradients, strict=True):
                if gradient is not None and slot.param.requires_grad:  # it may be frozen by now
                    whole = slot.whole_from(gradient)
                    fresh[slot] = fresh[slot] + whole if slot in fresh else whole
                    bits |= 1 << slot.position
        self._used[index] |= bits
        self._masks[index] |= bits

    def flush(self, bucket: Bucket) -> None:
        """Start on what `bucket` has received. More may still come, at the cost of more traffic."""
        self.flushed.add(bucket)
        if not self._fresh.get(bucket) and bucket not in self._leftovers:
            return
        if self.targets[bucket.index] == Pending.ALL:
            fresh = self._fresh.pop(bucket)
            self._arrivals.send(bucket, [*fresh.values()], partial(self._add_unreduced, [*fresh]))
        elif not self._tree.options.reproducible or bucket in self._leftovers:
            self.schedule.request(self._op(bucket))
        elif bucket not in self._tree.graph.recomputed and not self._done:
            self._ready.add(bucket)
            self.schedule.request(Op(VOTE))

    def vote(self) -> list[Op]:
        """The reductions for which every rank has its last word.

        Reproducible mode adds contributions in rank order, so it cannot let one rank send zeros
        now and its gradient later.
        """
        if not self._tree.options.reproducible:
            return []
        ours = self._fresh if self._done else self._ready
        ballot = (self._done, {self._op(bucket) for bucket in ours if self._fresh.get(bucket)})
        ballots = self.schedule.share("choose what to reduce", ballot).values() or [ballot]
        proposed = set().union(*(ops for _, ops in ballots))
        chosen = [op for op in proposed if all(done or op in ops for done, ops in ballots)]
        return sorted(chosen, reverse=True)

    def reduce(self, op: Op) -> Stages[None]:
        """Send what this rank has for the operation now, whichever rank asked for it."""
        bucket = self._tree.buckets[op.bucket]
        reducer = self._tree.reducer(bucket, op.mask)
        fresh = self._fresh.get(bucket, {})
        wholes = [fresh.pop(slot, None) for slot in reducer.slots]
        self._ready.discard(bucket)
        dtype, divisor = bucket.kind.compute, self._divisor(bucket)
        if op.variant == _CARRY:
            wholes = [
                self._carry(s, w, divisor) for s, w in zip(reducer.slots, wholes, strict=True)
            ]
            dtype, divisor = bucket.kind.stored, 1
            self._leftovers.discard(bucket)
        elif self._tree.options.reproducible:
            by_rank = yield from reducer.contributions(wholes)
            return self._deliver_in_order(reducer.slots, by_rank, divisor)
        across = self.targets[op.bucket] == Pending.NONE
        transport = self._tree.transport
        shards = yield from reducer.sum(wholes, transport, dtype, divisor, across_replicas=across)
        return self._deliver(reducer.slots, shards)

    def finish(self) -> dict[ShardedParam, Tensor]:
        """End the pass on all ranks. Returns the gradients that must go through autograd."""
        self._done = True
        for bucket in sorted({*self._fresh, *self._leftovers}, key=lambda each: -each.index):
            self.flush(bucket)
        reports = self.schedule.close(tuple(self._used))
        del self.schedule  # it refers back to this, and may hold weights that nobody claimed
        self._tree.wait_for_host_copies()
        self._arrivals.hand_over_all()
        for bucket in self._tree.buckets if reports else ():
            if not bucket.kind.local:
                theirs = (reports[rank][bucket.index] for rank in bucket.kind.mesh.ranks)
                self._used[bucket.index] = reduce(or_, theirs)
                self._match_other_ranks(bucket)
        if not self._returning:
            self._tree.has_unreduced = any(self.targets)
        for_autograd: dict[ShardedParam, Tensor] = {}
        for slot, shard in self._held.items():
            if self._is_used(slot):
                if self._returning or internals.needs_autograd(slot.param):
                    for_autograd[slot] = internals.wrap(shard, slot.spec)
                else:
                    self._add(slot.bucket, [(slot, shard)])
        self._held = {}
        return for_autograd

    def abandon(self) -> None:
        """From now on this rank sends zeros, and leaves `.grad` alone."""
        self.failed = self._done = True
        self._fresh, self._held, self._arrivals = {}, {}, OffloadedGradients(None)
        self._tree.has_unreduced |= any(self.targets)

    def _target(self, bucket: Bucket, force_sync: bool) -> Pending:
        """Not syncing only saves messages, so it gives way wherever it would change a result."""
        if bucket.shard_wire is None and not bucket.replica_wires:
            return Pending.NONE
        if self._local:
            return Pending.ALL
        if force_sync or self._returning or self._tree.options.reproducible:
            return Pending.NONE
        if not any(unit.sync_gradients for unit in bucket.units):
            target = Pending.ALL
        elif bucket.shard_wire and bucket.replica_wires:
            target = Pending(not any(unit.sync_replicas for unit in bucket.units))
        else:
            return Pending.NONE
        return Pending.NONE if any(map(internals.needs_autograd, bucket.params)) else target

    def _divisor(self, bucket: Bucket) -> float:
        return 1 if bucket.kind.local else self._divide_by or bucket.kind.mesh.size

    def _op(self, bucket: Bucket) -> Op:
        variant = _CARRY if bucket in self._leftovers else ""
        unit = self._tree.index_of[bucket.units[0]]
        if bucket.is_tail:  # reduced in a turn of its own
            unit += len(self._tree.index_of)
        return Op(REDUCE, bucket.index, unit, variant, self._masks[bucket.index])

    def _mark_used(self, slot: ShardedParam) -> None:
        self._used[slot.bucket.index] |= 1 << slot.position
        self._masks[slot.bucket.index] |= 1 << slot.position

    def _is_used(self, slot: ShardedParam) -> bool:
        return bool(self._used[slot.bucket.index] >> slot.position & 1)

    def _carry(self, slot: ShardedParam, fresh: Tensor | None, divisor: float) -> Tensor | None:
        earlier = None if self.failed else gradients.take_unreduced(slot)
        if fresh is None:
            return earlier
        if earlier is None:
            return fresh.to(slot.param.dtype) / divisor
        return earlier.add_(fresh, alpha=1 / divisor)

    def _goes_to_grad(self, slot: ShardedParam) -> bool:
        """Zeros must not become the gradient of a parameter that no rank turns out to have used."""
        param = slot.param
        if self._returning or internals.needs_autograd(param):
            return False
        return self._is_used(slot) or param.grad is not None

    def _deliver(self, slots: list[ShardedParam], shards: list[Tensor]) -> None:
        if not self.failed:
            self._arrivals.send(slots[0].bucket, shards, partial(self._take, slots))

    def _take(self, slots: list[ShardedParam], shards: list[Tensor]) -> None:
        now = []
        for slot, shard in zip(slots, shards, strict=True):
            if self._goes_to_grad(slot):
                now.append((slot, shard))
            else:
                self._held[slot] = self._held[slot].add_(shard) if slot in self._held else shard
        self._add(slots[0].bucket, now)

    def _deliver_in_order(
        self, slots: list[ShardedParam], by_rank: list[list[Tensor]], divisor: float
    ) -> None:
        first, *others = by_rank
        totals = [shard.clone() for shard in first]  # it may be a view of autograd's tensor
        if divisor == 1:
            for shards in (totals, *others):
                self._deliver(slots, shards)
        else:
            for shards in others:
                internals.add_each(totals, shards)
            self._deliver(slots, [total.div_(divisor) for total in totals])

    def _add(self, bucket: Bucket, pairs: list[tuple[ShardedParam, Tensor]]) -> None:
        if self.targets[bucket.index] == Pending.NONE:
            gradients.add_reduced(pairs)
        else:
            for slot, shard in pairs:
                gradients.add(slot, shard, Pending.REPLICAS)

    def _add_unreduced(self, slots: list[ShardedParam], wholes: list[Tensor]) -> None:
        for slot, whole in zip(slots, wholes, strict=True):
            gradients.add(slot, whole, Pending.ALL, 1 / self._divisor(slot.bucket))

    def _match_other_ranks(self, bucket: Bucket) -> None:
        """A gradient has the same placements on every rank, also on one that added nothing."""
        if self.targets[bucket.index] == Pending.ALL:
            for slot in bucket.slots:
                if self._is_used(slot):
                    gradients.hold_as(slot, Pending.ALL)


def accumulate_through_autograd(finished: dict[ShardedParam, Tensor]) -> None:
    if finished:
        torch.autograd.backward([slot.param for slot in finished], list(finished.values()))
