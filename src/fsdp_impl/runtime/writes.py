"""Bringing what a model writes to a gathered weight back to the shard.

[Note: Signs of a write]
While a model has a weight, one record holds what the weight looked like. Comparing it costs no
kernel. There are three signs:

- The weight's *version* has moved, as after any in-place operator. That is a write.
- It has given out its *`.data`*, which has no version. That counts as a write.
- Its memory has been *touched*: something has asked for its address, as NumPy and custom kernels
  do. Most of those only read, so the audit compares the values, and raises if they have changed.

After a write, each rank copies its own rows to its shard, and the audit checks that all ranks wrote
the same. If the weight is rounded, or not the only copy, the write cannot be kept and raises.
"""

from dataclasses import dataclass
from itertools import compress, filterfalse
from operator import and_

from torch import Tensor

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.weight import WEIGHT_CLASSES, Weight
from fsdp_impl.ops.gather import Gathered
from fsdp_impl.runtime.audit import Audit, written_in_forward
from fsdp_impl.runtime.streams import HomeStream


@dataclass(slots=True)
class _Watched:
    """Weights that the model has been given."""

    params: list[ShardedParam]
    weights: list[Tensor]
    versions: list[int]  # of the weights, when they were last looked at
    gave_data: list[int]  # takings of `.data` that suggest no write
    gathered: Gathered
    sampled: bool  # whether the audit may pick them for a comparison with no sign of a write
    rows: dict[ShardedParam, Tensor]  # copies to compare with, if the shards are far away
    marked: bool = False  # whether a touch will show

    def mark(self, *, again: bool) -> None:
        """Have the next touch show. A write to a shard's own memory needs no finding."""
        wholes = self.gathered.wholes
        if len(self.params) < len(wholes):
            wholes = each.pick(wholes, each.read(self.params, "position"))
        own = all(each.read(self.params, "slot.owns_memory")) and set(map(type, wholes)) == {Tensor}
        unmarked = filterfalse(internals.is_untouched, wholes) if again else wholes
        self.marked = own and not wholes[0].is_meta and internals.mark_untouched(unmarked)

    def shows_no_sign(self) -> bool:
        """Whether nothing suggests a write to any of them."""
        with internals.without_subclass_functions():
            return (
                set(map(type, self.weights)) <= WEIGHT_CLASSES
                and internals.versions_of(self.weights) == self.versions
                and each.read(self.params, "slot.gave_data") == self.gave_data
                and (not self.marked or all(map(internals.is_untouched, self.weights)))
            )

    def only(self, kept: list[bool]) -> "_Watched | None":
        """Those that `kept` picks, if any."""
        if all(kept) or not any(kept):
            return self if any(kept) else None
        columns = self.params, self.weights, self.versions, self.gave_data
        lists = (list(compress(column, kept)) for column in columns)
        return _Watched(*lists, self.gathered, self.sampled, self.rows, self.marked)  # type: ignore[call-arg,arg-type]


class Writes:
    """Watches a root's weights while they can be written to. See [Note: Signs of a write]."""

    def __init__(self, audit: Audit, home: HomeStream) -> None:
        self._audit, self._home = audit, home
        self._watched: dict[Bucket, list[_Watched]] = {}
        self._outliving: dict[Bucket, list[_Watched]] = {}  # their bucket has been let go
        self._ever_touched: set[Bucket] = set()

    def watch(
        self, bucket: Bucket, gathered: Gathered, weights: dict[ShardedParam, Tensor], sampled: bool
    ) -> _Watched:
        """Watch `weights`, which are on the memory of `gathered`."""
        given, rows = list(weights.values()), {}
        due = sampled and self._audit.looks_at(suspected=False)
        if bucket.kind.offload and (due or bucket in self._ever_touched):
            with internals.bookkeeping(), self._home.entered():
                for param in (param for param in weights if type(weights[param]) is Weight):
                    whole = gathered.wholes[param.position]
                    rows[param] = param.layout.shard(whole, param.rank).clone()
        versions = internals.versions_of(given)
        new = _Watched(list(weights), given, versions, [0] * len(given), gathered, sampled, rows)
        new.mark(again=not sampled)
        self._watched.setdefault(bucket, []).append(new)
        return new

    def watch_again(self, bucket: Bucket, gathered: Gathered) -> None:
        """Watch the weights of a bucket that has stayed gathered since the forward.

        A shard may have changed unseen since then, so only a new sign of a write may overwrite it.
        """
        if bucket not in self._watched:
            weights = {p: p.slot.weight for p in bucket.params if type(p.slot.weight) is Weight}
            watched = self.watch(bucket, gathered, weights, sampled=False)  # type: ignore[arg-type]
            watched.gave_data = each.read(weights, "slot.gave_data")

    def release(self, bucket: Bucket) -> None:
        """Settle the weights of a bucket that is about to be freed."""
        for watched in self._watched.pop(bucket, []):
            self._look_at_all(bucket, watched)
            # A reference from here would make a weight of another class linger.
            plain = watched.only([type(weight) in WEIGHT_CLASSES for weight in watched.weights])
            if plain is not None:
                self._outliving.setdefault(bucket, []).append(plain)

    def stop_watching(self, bucket: Bucket, param: ShardedParam) -> None:
        """Its shard has changed, so its weight is no longer expected to equal that."""
        for records in self._watched, self._outliving:
            if bucket in records:
                rest = (w.only([each is not param for each in w.params]) for w in records[bucket])
                records[bucket] = list(filter(None, rest))

    def note_freed(self, bucket: Bucket) -> None:
        """Go on watching only those of its weights that linger."""
        batches = self._outliving.pop(bucket, ())
        lingering = (watched.only(each.read(watched.params, "slot.lingers")) for watched in batches)
        if rest := list(filter(None, lingering)):
            self._outliving[bucket] = rest

    def before_gather(self, bucket: Bucket) -> None:
        """Settle the weights that the model has kept, and those of `bucket` for the last time."""
        for other, batches in list(self._outliving.items()):
            for watched in batches:
                self._look_at_all(other, watched)
        self._outliving.pop(bucket, None)

    def settle(self) -> None:
        """Settle the weights between passes. Each sign counts once: the shards may change next."""
        for bucket, batches in self._watched.items():
            for watched in batches:
                self._look_at_all(bucket, watched)
                watched.gave_data = each.read(watched.params, "slot.gave_data")

    def end_pass(self) -> None:
        """Settle all weights for the last time."""
        try:
            for bucket, batches in (*self._watched.items(), *self._outliving.items()):
                for watched in batches:
                    self._look_at_all(bucket, watched)
        finally:
            self.forget()

    def forget(self) -> None:
        """Stop watching."""
        self._watched, self._outliving = {}, {}

    def _look_at_all(self, bucket: Bucket, watched: _Watched) -> None:
        due = watched.sampled and self._audit.looks_at(suspected=False)
        if not due and watched.shows_no_sign():
            return
        with internals.without_subclass_functions():  # a weight that lingers would gather
            touched = [watched.marked and not _is_untouched(w) for w in watched.weights]
            unwritten = [self._look_at(bucket, watched, at) for at in range(len(touched))]
            if any(touched):
                self._ever_touched.add(bucket)
            signs = zip(watched.params, touched, watched.gave_data, strict=True)
            suspects = [due or was or param.slot.gave_data > gave for param, was, gave in signs]
            if self._audit.looks_at(suspected=True):
                params = list(compress(watched.params, map(and_, suspects, unwritten)))
                self._audit.compare(params, watched.gathered, watched.rows, exactly=due)
            watched.mark(again=True)

    def _look_at(self, bucket: Bucket, watched: _Watched, index: int) -> bool:
        """Keep or refuse a write that shows. True if the weight should still equal its shard."""
        param, weight, gathered = watched.params[index], watched.weights[index], watched.gathered
        whole, version = gathered.wholes[param.position], internals.version_of(weight)
        writes, watched.versions[index] = version - watched.versions[index], version
        if not isinstance(weight, Weight):
            if watched.sampled and weight.requires_grad != param.dtensor.requires_grad:
                param.slot.source.set_trainable(weight.requires_grad)
            if writes and (whole is not param.local or bucket.replica_wires):
                raise written_in_forward(param.name)
            return False
        written = bool(writes) or weight.data_ptr() != whole.data_ptr()
        suspected = written or param.slot.gave_data > watched.gave_data[index]
        replaced, param.slot.replaced = param.slot.replaced, False
        if suspected and _can_keep(bucket, param, weight, gathered):
            self._keep(bucket, watched, index, written)
            return False
        if written and (writes or weight.shape != whole.shape):
            raise written_in_forward(param.name)
        if written:  # new `.data` may hold the old values; unmerging an adapter leaves them rounded
            self._audit.compare_assigned(param, weight, whole, roundings=4 * replaced)
            internals.set_data(weight, whole)
        return not written

    def _keep(self, bucket: Bucket, watched: _Watched, index: int, written: bool) -> None:
        param, weight = watched.params[index], watched.weights[index]
        whole = watched.gathered.wholes[param.position]
        with internals.bookkeeping(), self._home.entered():
            if weight.data_ptr() != whole.data_ptr():
                internals.data_of(whole).copy_(weight)
            if bucket.shard_wire or bucket.replica_wires:
                self._audit.compare_between_ranks(param, whole, bucket.gathers, written)
            if bucket.bus:  # an upload may be reading the shard, or the host be about to cast it
                bucket.bus.drain()
            if whole is not param.local:
                rows = param.layout.shard(whole, param.rank)
                internals.data_of(param.local).copy_(rows, non_blocking=not bucket.bus)
        watched.rows.pop(param, None)
        bucket.write_backs += 1


def _is_untouched(weight: Tensor) -> bool:
    """A weight of another class cannot tell, and from torch 2.16 raises if it is asked."""
    return isinstance(weight, Weight) and internals.is_untouched(weight)


def _can_keep(bucket: Bucket, param: ShardedParam, weight: Tensor, gathered: Gathered) -> bool:
    """Whether the weight has the shard's precision, and is the only other copy of its values."""
    stored = param.dtensor
    return (
        (weight.dtype, weight.shape) == (stored.dtype, stored.shape)
        and internals.version_of(stored) == gathered.versions[param.position]
        and not (gathered.shown or bucket.near_wire or param.extended)
    )
