"""Bringing what a model writes to a gathered weight back to the shard."""

from dataclasses import dataclass
from itertools import compress

from torch import Tensor

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.weight import FreedWeight, Weight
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
    audited: bool  # a recomputation only repeats what its forward was audited for
    rows: dict[ShardedParam, Tensor]  # copies to compare with, if the shards are far away

    def is_untouched(self) -> bool:
        """Whether nothing suggests a write to any of them."""
        weights, params, address = self.weights, self.params, Tensor.data_ptr
        wholes = each.pick(self.gathered.wholes, each.read(params, "position"))
        with internals.without_subclass_functions():
            return (
                set(map(type, weights)) <= {Weight, FreedWeight}
                and internals.versions_of(weights) == self.versions
                and list(map(address, weights)) == list(map(address, wholes))
                and each.read(params, "slot.gave_data") == self.gave_data
            )

    def only(self, kept: list[bool]) -> "_Watched | None":
        """Those that `kept` picks, if any."""
        if all(kept) or not any(kept):
            return self if any(kept) else None
        columns = self.params, self.weights, self.versions, self.gave_data
        lists = (list(compress(column, kept)) for column in columns)
        return _Watched(*lists, self.gathered, self.audited, self.rows)  # type: ignore[call-arg,arg-type]


class Writes:
    """Watches the weights of a root's pass, for as long as the model can write to them.

    Each rank copies its own rows to its shard. The audit checks that all ranks wrote the same.
    """

    def __init__(self, audit: Audit, home: HomeStream) -> None:
        self._audit, self._home = audit, home
        self._watched: dict[Bucket, list[_Watched]] = {}
        self._outliving: dict[Bucket, list[_Watched]] = {}  # their bucket has been let go

    def watch(
        self, bucket: Bucket, gathered: Gathered, weights: dict[ShardedParam, Tensor], audited: bool
    ) -> None:
        """Watch `weights`, which are on the memory of `gathered`."""
        given, rows = list(weights.values()), {}
        if bucket.kind.offload and audited and self._audit.looks_at(suspected=False):
            with internals.bookkeeping(), self._home.entered():
                for param in (param for param in weights if type(weights[param]) is Weight):
                    whole = gathered.wholes[param.position]
                    rows[param] = param.layout.shard(whole, param.rank).clone()
        versions = internals.versions_of(given)
        new = _Watched(list(weights), given, versions, [0] * len(given), gathered, audited, rows)
        self._watched.setdefault(bucket, []).append(new)

    def watch_again(self, bucket: Bucket, gathered: Gathered) -> None:
        """Watch in a backward the weights of a bucket that has stayed gathered since the forward.

        A shard may have changed unseen since then, so only a new sign of a write may overwrite it.
        """
        with internals.without_subclass_functions():
            weights: dict[ShardedParam, Tensor] = {
                param: weight
                for param, whole in zip(bucket.params, gathered.wholes, strict=True)
                if type(weight := param.slot.weight) is Weight
                and weight.data_ptr() == whole.data_ptr()
            }
        self.watch(bucket, gathered, weights, audited=False)
        self._watched[bucket][-1].gave_data = each.read(weights, "slot.gave_data")

    def release(self, bucket: Bucket) -> None:
        """Settle the weights of a bucket that is about to be freed."""
        for watched in self._watched.pop(bucket, []):
            self._look_at_all(bucket, watched)
            # A reference from here would make a weight of another class linger.
            plain = watched.only([isinstance(weight, Weight) for weight in watched.weights])
            if plain is not None:
                self._outliving.setdefault(bucket, []).append(plain)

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
        due = watched.audited and self._audit.looks_at(suspected=False)
        if due or not watched.is_untouched():
            for index in range(len(watched.params)):
                with internals.without_subclass_functions():  # a weight that lingers would gather
                    self._look_at(bucket, watched, index)

    def _look_at(self, bucket: Bucket, watched: _Watched, index: int) -> None:
        param, weight, gathered = watched.params[index], watched.weights[index], watched.gathered
        whole, version = gathered.wholes[param.position], internals.version_of(weight)
        writes, watched.versions[index] = version - watched.versions[index], version
        if not isinstance(weight, Weight):
            if watched.audited and weight.requires_grad != param.dtensor.requires_grad:
                param.slot.source.set_trainable(weight.requires_grad)
            if writes and (whole is not param.local or bucket.replica_wires):
                raise written_in_forward(param.name)
            return
        written = bool(writes) or weight.data_ptr() != whole.data_ptr()
        suspected = written or param.slot.gave_data > watched.gave_data[index]
        replaced, param.slot.replaced = param.slot.replaced, False
        if suspected and _can_keep(bucket, param, weight, gathered):
            self._keep(bucket, watched, index, written)
        elif written and not writes and weight.shape == whole.shape:
            # New `.data` may hold the old values. Unmerging an adapter leaves them rounded.
            self._audit.compare_assigned(param, weight, whole, roundings=4 * replaced)
            internals.set_data(weight, whole)
        elif written:
            raise written_in_forward(param.name)
        elif watched.audited and self._audit.looks_at(suspected=suspected):
            rows = watched.rows.get(param)
            self._audit.compare(param, whole, rows, gathered.versions[param.position])

    def _keep(self, bucket: Bucket, watched: _Watched, index: int, written: bool) -> None:
        param, weight = watched.params[index], watched.weights[index]
        whole = watched.gathered.wholes[param.position]
        with internals.bookkeeping(), self._home.entered():
            if weight.data_ptr() != whole.data_ptr():
                internals.data_of(whole).copy_(weight)
            if watched.audited and (bucket.shard_wire or bucket.replica_wires):
                self._audit.compare_between_ranks(param, whole, bucket.gathers, written)
            if whole is not param.local:
                rows = param.layout.shard(whole, param.rank)
                internals.data_of(param.local).copy_(rows, non_blocking=True)
        watched.rows.pop(param, None)
        bucket.write_backs += 1


def _can_keep(bucket: Bucket, param: ShardedParam, weight: Tensor, gathered: Gathered) -> bool:
    """Whether the weight has the shard's precision, and is the only other copy of its values."""
    stored = param.dtensor
    return (
        (weight.dtype, weight.shape) == (stored.dtype, stored.shape)
        and internals.version_of(stored) == gathered.versions[param.position]
        and not (gathered.shown or bucket.near_wire or param.extended)
    )
