"""One backward pass of one root: from whole gradients to `.grad`.

[Note: Replicas hold the same bits]
Each reduction gives all replicas the same bits, and reductions end in one order on all ranks. But
on different paths a gradient comes in several *pieces*, and each rank gets them at another point
of its own backward. A sum depends on its order, so nothing that only this rank knows may pick it:

- A piece that cannot go to `.grad` yet is held, and later pieces join it there.
- A term that autograd brings to the shards, such as a penalty's, first suspends the backward.
- The ranks tell each other which parameters have hooks or unreduced gradients. All then treat
  those alike.
- An exception stops the ranks at different points. What it leaves in `.grad` counts as unreduced,
  with zeros on all replicas but the first, until it is discarded or reduced.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial, reduce
from itertools import repeat
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.hosts import HostTier
from fsdp_impl.comm.wire import Stages
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.structure import Structure
from fsdp_impl.model.unit import Unit
from fsdp_impl.ops import gradients
from fsdp_impl.ops.gradients import Pending
from fsdp_impl.ops.offload import OffloadedGradients, grads_of
from fsdp_impl.ops.reduce import Earlier, Reducer
from fsdp_impl.protocol.plan import REDUCE, VOTE, Op
from fsdp_impl.protocol.schedule import Schedule
from fsdp_impl.runtime.accumulation import unsynced_states
from fsdp_impl.runtime.streams import HomeStream

Finished = dict[ShardedParam, Tensor]  # reduced gradients that autograd must hand to parameters

# The variants of a reduction, by the least reduced of the leftovers that it takes along.
_CARRIES = ("", "with shards", "with columns", "with wholes")


class Irregular(NamedTuple):
    """Masks of the parameters of a bucket that a rank cannot simply add reduced pieces to."""

    half_reduced: int = 0  # `Pending.REPLICAS`
    in_columns: int = 0  # `Pending.HOSTS`
    unreduced: int = 0  # `Pending.ALL`
    hooked: int = 0


class Backward:
    """The gradients in flight. Each is received whole, reduced with its bucket, and delivered.

    A `solo` one talks to no other rank, and leaves all its gradients unreduced.
    """

    schedule: Schedule

    def __init__(
        self,
        structure: Structure,
        home: HomeStream,
        reducer: Callable[[Bucket, int], Reducer],
        *,
        solo: bool,
        force_sync: bool,
        has_unreduced: bool,
        parks: bool,
        on_device: Collection[Bucket],
    ) -> None:
        self.task = internals.graph_task()
        self.keeps_graph = False  # as with `retain_graph`
        self.lingering: list[Tensor] = []  # weights that must outlast autograd's last kernel
        self._structure, self._home, self._reducer, self.solo = structure, home, reducer, solo
        self._parks = parks  # whether columns of gradients wait in host memory
        self._on_device = on_device  # offloaded buckets whose gradients wait there for more
        # Under `autograd.grad`, gradients are handed back to autograd and `.grad` is left alone.
        self._returning = self.task is not None and not internals.backward_fills_every_grad()
        self._factors = structure.options.divide_factors()
        syncs = force_sync or self._returning or not structure.options.skips_sync()
        self._unsynced = {} if syncs else self._find_unsynced()
        self._targets = [self._target(bucket, force_sync) for bucket in structure.buckets]
        self.leaves_unreduced = has_unreduced if self._returning else any(self._targets)
        self._fresh: dict[Bucket, dict[ShardedParam, Tensor]] = {}  # this rank's, not sent yet
        self._masks = [bucket.trainable for bucket in structure.buckets]
        self._used = [0] * len(structure.buckets)
        self._held: Finished = {}  # reduced, but not for `.grad`, or not yet
        downloading = structure.settings.sizes.downloading
        self._offloaded = OffloadedGradients(downloading) if structure.has_bus else None
        self._done = self._failed = False
        self._hooked = [0] * len(structure.buckets)  # on any replica
        self._leftovers: dict[Bucket, Pending] = {}  # the least reduced of each
        self.irregular: dict[int, Irregular] = {}  # by bucket; the other ranks are told
        if not self._returning:
            for bucket in structure.buckets:
                self._inspect(bucket, has_unreduced)
        self.lockstep: list[Bucket] = []  # of the unit that it is in; see `lockstep.py`
        _refuse_new_collectives(structure)

    @property
    def settings(self) -> tuple[object, ...]:
        """What must be the same on every rank."""
        numbers = self._structure.number_of
        factors = tuple((numbers[unit], factor) for unit, factor in self._factors.items())
        unsynced = tuple(each.read(self._unsynced, "index"))
        return self._returning, factors, tuple(map(int, self._targets)), unsynced

    @property
    def skips_sync(self) -> bool | None:
        """Whether it runs under `no_sync`. None if it leaves `.grad` alone."""
        return None if self._returning else bool(self._unsynced)

    @property
    def sends_nothing(self) -> bool:
        """Whether every gradient stays on this rank."""
        pairs = zip(self._structure.buckets, self._targets, strict=True)
        return all(t == Pending.ALL for b, t in pairs if b.shard_wire or b.replica_wires)

    @property
    def hint(self) -> bool:
        """What may differ by rank, and tells one plan from another."""
        return bool(self._leftovers)

    def explain(self) -> list[str]:
        """The `settings` in words."""
        syncs = "reduced", "reduced, but not across replicas", "reduced within hosts", "left whole"
        buckets = self._structure.buckets
        pairs = [(b, "not reduced (no_sync)" if b in self._unsynced else syncs[0]) for b in buckets]
        pairs += zip(buckets, each.pick(syncs, self._targets), strict=True)
        return [
            f"gradients go to {'autograd.grad' if self._returning else '.grad'}",
            *(
                f"the gradient divide factor of {name} is {self._factors.get(unit)}"
                for unit, name in self._structure.index.names.items()
            ),
            *(f"gradients of {bucket.name} are {words}" for bucket, words in pairs),
        ]

    def begin(self, schedule: Schedule) -> None:
        """Start on the pass that the ranks have opened. See [Note: Replicas hold the same bits]."""
        self.schedule = schedule
        for rank, of_rank in schedule.notes.items():
            for index, irregular in of_rank.items():
                bucket = self._structure.buckets[index]
                if bucket.replica_wires and rank in bucket.kind.mesh.ranks:
                    self._allow_for(bucket, irregular)

    def receive(
        self, bucket: Bucket, params: list[ShardedParam], of_weights: Sequence[Tensor | None]
    ) -> None:
        """Take this rank's gradients of some weights of `bucket`."""
        if not params:
            return None
        if self.solo and self._returning:
            raise FSDPError(
                "Gradients of parameters need every rank, so autograd.grad and "
                "backward(inputs=...) cannot give them inside unsharded(). Leave it first."
            )
        fresh, bits = self._fresh.setdefault(bucket, {}), 0
        if not fresh and bucket.entire.is_plain and _are_all_taken(params, of_weights):
            with self._home.entered(reading=of_weights):
                fresh.update(zip(params, of_weights, strict=True))  # type: ignore[arg-type]
            return self._mark_used(bucket, sum(each.read(params, "bit")))
        with self._home.entered(reading=of_weights):
            for param, gradient in zip(params, of_weights, strict=True):
                if gradient is not None and param.dtensor.requires_grad:  # it may be frozen by now
                    whole = param.term_from(gradient)
                    fresh[param] = fresh[param] + whole if param in fresh else whole
                    bits |= param.bit
        self._mark_used(bucket, bits)

    def flush(self, bucket: Bucket, *, even_if_empty: bool = False) -> None:
        """Start on what `bucket` has received. More may still come, at the cost of more traffic."""
        self.receive(bucket, *take_gradients(bucket))
        forced = even_if_empty and bucket.trainable and not self._returning
        if self._targets[bucket.index] == Pending.ALL:
            if fresh := self._fresh.pop(bucket, None):
                add = partial(self._add_unreduced, [*fresh])
                self._send(bucket, [*fresh.values()], add)
        elif self._fresh.get(bucket) or bucket in self._leftovers or forced:
            self._request(bucket)

    def vote(self) -> list[Op]:
        """The reductions that the ranks choose together. Here each asks for its own instead."""
        return []

    def reduce(self, op: Op) -> Stages[None]:
        """Send what this rank has for the operation now, whichever rank asked for it."""
        bucket, reducer, wholes = self._take_fresh(op)
        dtype, divisor = bucket.kind.compute, self._divisor(reducer.params[0])
        carried, earlier = Pending(_CARRIES.index(op.variant)), None
        divisors_differ = len({*map(self._factors.get, bucket.units)}) > 1
        if carried:
            whole_terms, earlier = self._take_leftovers(reducer, carried)
            if carried == Pending.ALL or divisors_differ:
                wholes = list(map(self._carry, reducer.params, wholes, whole_terms))
                dtype, divisor, divisors_differ = bucket.kind.gradient, 1, False
            del whole_terms
        target, tier = self._targets[op.bucket], self._tier_for(bucket, carried)
        shards = yield from reducer.sum(wholes, dtype, divisor, target, tier, earlier)
        if divisors_differ:
            ratios = [divisor / self._divisor(param) for param in reducer.params]
            internals.scale_each(shards, ratios)
        self._deliver(reducer, shards)

    def finish(self) -> Finished:
        """End the pass on all ranks."""
        self._done = True
        for bucket in self._structure.buckets:
            self.receive(bucket, *take_gradients(bucket))
        for bucket in sorted({*self._fresh, *self._leftovers}, key=lambda one: -one.index):
            self.flush(bucket)
        reports = self.schedule.close(tuple(self._used))
        del self.schedule  # it refers back to this, and may hold weights that nobody claimed
        if self._offloaded:
            self._offloaded.hand_over_all()
        for bucket in self._structure.buckets if reports else ():
            if not bucket.kind.per_rank:
                theirs = (reports[rank][bucket.index] for rank in bucket.kind.mesh.ranks)
                self._used[bucket.index] = reduce(or_, theirs)
                self._match_other_ranks(bucket)
        finished: Finished = {}
        for param, shard in self._held.items():
            if self._is_used(bucket := self._structure.part_of[param].bucket, param):
                if self._returning or internals.needs_autograd(param.dtensor):
                    finished[param] = internals.wrap(shard, param.grad_spec)
                else:
                    self._add(bucket, [param], [shard])
        self._held = {}
        return finished

    def abandon(self) -> None:
        """From now on this rank sends zeros, and adds nothing to `.grad`."""
        self._failed = self._done = True
        each.call(take_gradients, self._structure.buckets)
        self._fresh, self._held = {}, {}
        if self._offloaded:
            self._offloaded.abandon()
        for bucket in self._structure.buckets:
            if bucket.replica_wires and not (self.solo or self._returning):
                each.call(gradients.keep_first_replica, bucket.params)
                self.leaves_unreduced = True

    def _inspect(self, bucket: Bucket, has_unreduced: bool) -> None:
        masks, hooked = dict.fromkeys(Pending, 0), 0
        if has_unreduced:
            for param in bucket.params:
                masks[gradients.pending(param)] |= param.bit
            if bucket.kind.in_lockstep and bucket.trainable and not self._targets[bucket.index]:
                self._note_leftovers(bucket, Pending.ALL)  # ranks with other experts may have some
        if bucket.replica_wires and internals.any_needs_autograd(bucket.dtensors):
            hooked = sum(p.bit for p in bucket.params if internals.needs_autograd(p.dtensor))
        _, *unreduced = masks.values()
        if any(irregular := Irregular._make([*unreduced, hooked])):
            self._allow_for(bucket, irregular)
            if bucket.replica_wires:
                self.irregular[bucket.index] = irregular

    def _allow_for(self, bucket: Bucket, irregular: Irregular) -> None:
        """Treat the parameters as those of the rank which `irregular` is from."""
        self._hooked[bucket.index] |= irregular.hooked
        for state, mask in zip([*Pending][1:], irregular, strict=False):
            if mask:
                self._mark_used(bucket, mask)
                self._note_leftovers(bucket, state)
                for param in bucket.params:
                    if mask & param.bit and gradients.pending(param) < state:
                        gradients.hold_as(param, state)

    def _note_leftovers(self, bucket: Bucket, state: Pending) -> None:
        if state > max(self._targets[bucket.index], self._leftovers.get(bucket, Pending.NONE)):
            self._leftovers[bucket] = state

    def _find_unsynced(self) -> dict[Bucket, Pending]:
        """The buckets under `no_sync`, with their targets. See [Note: What no_sync holds]."""
        pairs = zip(self._structure.buckets, unsynced_states(self._structure), strict=True)
        return {b: state for b, state in pairs if not any(each.read(b.units, "sync_gradients"))}

    def _target(self, bucket: Bucket, force_sync: bool) -> Pending:
        """Not syncing only saves messages, so it gives way wherever it would change a result."""
        if bucket.shard_wire is None and not bucket.replica_wires:
            return Pending.NONE
        if self.solo:
            return Pending.ALL
        if force_sync or self._returning:
            return Pending.NONE
        if bucket in self._unsynced:
            target = self._unsynced[bucket]
        elif bucket.shard_wire and (bucket.replica_wires or _has_own_all_reduce(bucket)):
            synced = any(unit.sync_replicas for unit in bucket.units)
            target = Pending.NONE if synced else Pending.REPLICAS
        else:
            return Pending.NONE
        return Pending.NONE if any(map(internals.needs_autograd, bucket.dtensors)) else target

    def _tier_for(self, bucket: Bucket, carried: Pending) -> HostTier | None:
        """A script that neither accumulates nor keeps weights needs no more process groups."""
        is_wanted = bucket in self._unsynced or self._structure.options.keep_gathered
        return bucket.tier if is_wanted or carried >= Pending.HOSTS else None

    def _divisor(self, param: ShardedParam) -> float:
        return divisor_of(param, self._factors)

    def _request(self, bucket: Bucket) -> None:
        self.schedule.request(self._op(bucket))

    def _op(self, bucket: Bucket) -> Op:
        variant = _CARRIES[self._leftovers.get(bucket, Pending.NONE)]
        unit = self._structure.number_of[bucket.units[0]]
        if bucket.is_tail:  # reduced in a turn of its own
            unit += len(self._structure.number_of)
        return Op(REDUCE, bucket.index, unit, variant, self._masks[bucket.index])

    def _take_fresh(self, op: Op) -> tuple[Bucket, Reducer, list[Tensor | None]]:
        bucket = self._structure.buckets[op.bucket]
        reducer, fresh = self._reducer(bucket, op.mask), self._fresh.get(bucket, {})
        return bucket, reducer, list(map(fresh.pop, reducer.params, repeat(None)))

    def _mark_used(self, bucket: Bucket, bits: int) -> None:
        self._used[bucket.index] |= bits
        self._masks[bucket.index] |= bits

    def _is_used(self, bucket: Bucket, param: ShardedParam) -> bool:
        return bool(self._used[bucket.index] >> param.position & 1)

    def _take_leftovers(
        self, reducer: Reducer, up_to: Pending
    ) -> tuple[list[Tensor | None], Earlier]:
        """Those that are whole, and those that join the sum at a later stage."""
        terms: dict[Pending, dict[int, Tensor]] = {state: {} for state in Pending}
        target = self._targets[reducer.bucket.index]
        for index, param in enumerate(() if self._failed else reducer.params):
            if target < (state := gradients.pending(param)) <= up_to:
                terms[state][index] = gradients.take_unreduced(param, state)
        if self._leftovers.get(reducer.bucket, up_to) <= up_to:
            self._leftovers.pop(reducer.bucket, None)
        wholes = list(map(terms[Pending.ALL].get, range(len(reducer.params))))
        return wholes, Earlier(terms[Pending.HOSTS], terms[Pending.REPLICAS])

    def _carry(
        self, param: ShardedParam, fresh: Tensor | None, earlier: Tensor | None
    ) -> Tensor | None:
        divisor = self._divisor(param)
        if fresh is None:
            return earlier
        if earlier is None:
            return fresh.to(param.grad_dtype) / divisor
        return earlier.add_(fresh, alpha=1 / divisor)

    def _goes_to_grad(self, bucket: Bucket, param: ShardedParam) -> bool:
        """Zeros must not become the gradient of a parameter that no rank turns out to have used."""
        hooked = self._hooked[bucket.index] & param.bit or internals.needs_autograd(param.dtensor)
        if self._returning or hooked or param in self._held:
            return False
        return self._is_used(bucket, param) or param.dtensor.grad is not None

    def _send(
        self, bucket: Bucket, gradients: list[Tensor], then: Callable[[list[Tensor]], None]
    ) -> None:
        """Call `then` with `gradients`, once they are where the shards are."""
        if bucket.bus and self._offloaded:
            return self._offloaded.send(bucket, gradients, then)
        then(list(map(Tensor.cpu, gradients)) if bucket.kind.offload else gradients)

    def _deliver(self, reducer: Reducer, shards: list[Tensor]) -> None:
        if self._failed:
            return
        bucket = reducer.bucket
        is_finished = bucket.bus and not self._targets[bucket.index]
        if self._offloaded and is_finished and self._all_go_to_grad(reducer):
            stays = bucket in self._on_device
            if self._offloaded.add_on_device(bucket, reducer.params, shards, stays=stays):
                return
        self._send(bucket, shards, partial(self._take, reducer))

    def _all_go_to_grad(self, reducer: Reducer) -> bool:
        index = reducer.bucket.index
        any_held = self._held and not self._held.keys().isdisjoint(reducer.params)
        holds = self._returning or self._hooked[index] or any_held
        all_used = not reducer.mask & ~self._used[index]
        return all_used and not (holds or internals.any_needs_autograd(reducer.dtensors))

    def _take(self, reducer: Reducer, shards: list[Tensor]) -> None:
        bucket, is_usual = reducer.bucket, self._all_go_to_grad(reducer)
        if bucket.bus and not self._targets[bucket.index]:
            is_added = is_usual and all(grad is not None for grad in grads_of(reducer.params))
            if shards[0].dtype != bucket.kind.gradient and not is_added:
                shards = bucket.bus.cast(shards, bucket.kind.gradient)
        if is_usual:
            return self._add(bucket, reducer.params, shards)
        now = {}
        for param, shard in zip(reducer.params, shards, strict=True):
            if self._goes_to_grad(bucket, param):
                now[param] = shard
            else:
                self._held[param] = self._held[param].add_(shard) if param in self._held else shard
        self._add(bucket, [*now], [*now.values()])

    def _add(self, bucket: Bucket, params: list[ShardedParam], shards: list[Tensor]) -> None:
        if (target := self._targets[bucket.index]) == Pending.NONE:
            gradients.add_reduced(params, shards, bucket.bus)
        elif target == Pending.HOSTS:
            gradients.add_columns(params, shards, park=self._parks)
        else:
            for param, shard in zip(params, shards, strict=True):
                gradients.add(param, shard, Pending.REPLICAS)

    def _add_unreduced(self, params: list[ShardedParam], wholes: list[Tensor]) -> None:
        for param, whole in zip(params, wholes, strict=True):
            gradients.add(param, whole, Pending.ALL, 1 / self._divisor(param))

    def _match_other_ranks(self, bucket: Bucket) -> None:
        """A gradient has the same placements on every rank, also on one that added nothing."""
        if self._targets[bucket.index] == Pending.ALL:
            for param in bucket.params:
                if self._is_used(bucket, param):
                    gradients.hold_as(param, Pending.ALL)


class ReproducibleBackward(Backward):
    """A backward that adds the ranks' gradients in rank order, so that no mesh changes a bit.

    It cannot let a rank send zeros now and its gradient later. So a bucket is reduced once, when
    a vote shows that every rank has its last word on it.
    """

    def __init__(
        self, recomputed: set[Bucket], suspended: Iterable[Backward], *args: Any, **options: Any
    ) -> None:
        """`recomputed` buckets may get more gradients at any time, so they wait for the end."""
        super().__init__(*args, **{**options, "force_sync": True})
        if any(any(earlier._used) for earlier in suspended):
            raise FSDPError(
                f"The backward returns to {self._structure.name} after another sharded model, so "
                "its bits would depend on the mesh. Put both in one parent module, shard that, "
                "and call it."
            )
        self._recomputed, self._ready = recomputed, set[Bucket]()

    def vote(self) -> list[Op]:
        ours = self._fresh if self._done else self._ready
        ballot = (self._done, {self._op(bucket) for bucket in ours if self._fresh.get(bucket)})
        ballots = self.schedule.share("choose what to reduce", ballot).values() or [ballot]
        proposed = set().union(*(ops for _, ops in ballots))
        chosen = [op for op in proposed if all(done or op in ops for done, ops in ballots)]
        return sorted(chosen, reverse=True)

    def reduce(self, op: Op) -> Stages[None]:
        self._ready.discard(self._structure.buckets[op.bucket])
        if op.variant:
            return (yield from super().reduce(op))
        _, reducer, wholes = self._take_fresh(op)
        first, *others = yield from reducer.contributions(wholes)
        totals = [shard.clone() for shard in first]  # it may be a view of autograd's tensor
        if set(divisors := list(map(self._divisor, reducer.params))) == {1}:
            for shards in (totals, *others):
                self._deliver(reducer, shards)
        else:
            for shards in others:
                internals.add_each(totals, shards)
            self._deliver(reducer, list(map(Tensor.div_, totals, divisors)))

    def _tier_for(self, bucket: Bucket, carried: Pending) -> None:
        """Where the ranks lie must change no bit."""

    def _request(self, bucket: Bucket) -> None:
        if bucket in self._leftovers:
            super()._request(bucket)
        elif bucket not in self._recomputed and not self._done:
            self._ready.add(bucket)
            self.schedule.request(Op(VOTE))


# The backwards in progress, by their last callbacks: the device, and how to abandon each.
_backwards: dict[weakref.ref[Any], tuple[torch.device, Callable[[], None]]] = {}


def after_backward(
    device: torch.device, finish: Callable[[], None], abandon: Callable[[], None]
) -> None:
    """Call `finish` when this backward ends, or `abandon` before its caller sees it raise."""

    def last_callback() -> None:
        finish()
        del _backwards[key]

    _backwards[key := weakref.ref(last_callback)] = device, abandon
    internals.after_backward(last_callback)


def abandon_failed_backwards() -> None:
    """Call it when a backward has raised. Autograd has dropped its last callback uncalled."""
    for device in {device for device, _ in list(_backwards.values())}:
        if device.type not in ("cpu", "meta"):
            internals.wait_for_autograd_thread(device)
    for key in list(_backwards):
        if key() is None:
            _backwards.pop(key)[1]()


def divisor_of(param: ShardedParam, factors: dict[Unit, float]) -> float:
    """What the sum of the ranks' gradients is divided by."""
    return 1 if param.unit.storage == "per_rank" else factors.get(param.unit) or param.mesh.size


def take_gradients(bucket: Bucket) -> tuple[list[ShardedParam], list[Tensor]]:
    """Remove what is in the `.grad` of a bucket's weights. Returns it with their parameters."""
    params, found = [], []
    with internals.without_subclass_functions():
        for param in bucket.params:
            weight = param.slot.weight
            if weight is not None and (gradient := internals.grad_of_weight(weight)) is not None:
                internals.set_grad(weight, None)
                params.append(param)
                found.append(gradient)
    return params, found


def _has_own_all_reduce(bucket: Bucket) -> bool:
    """A hook may reach other replicas, even if the mesh has only one."""
    return bucket.kind.collectives is not None and len(bucket.kind.mesh.groups) == 2


def _are_all_taken(params: list[ShardedParam], of_weights: Sequence[Any]) -> bool:
    """Whether each has a dense gradient, and none has been frozen since the forward."""
    with internals.without_subclass_functions():
        return (
            set(map(type, of_weights)) == {Tensor}
            and set(each.read(of_weights, "layout")) == {torch.strided}
            and all(map(internals.requires_grad_of, each.read(params, "dtensor")))
        )


def _refuse_new_collectives(structure: Structure) -> None:
    """Buckets follow from them, and the forward's graph is made of the old ones."""
    for bucket in structure.buckets:
        for unit in bucket.units:
            if unit.collectives is not bucket.kind.collectives:
                raise FSDPError(
                    f"{structure.index.names[unit]} was given a collective or a hook between a "
                    "forward and its backward. Set it before the forward."
                )
