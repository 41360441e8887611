"""Bringing what a forward writes to a gathered weight back to the shard."""

import sys
from dataclasses import dataclass
from itertools import compress, repeat
from operator import gt, or_

from torch import Tensor

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.weight import Weight
from fsdp_impl.ops.gather import Gathered
from fsdp_impl.runtime.audit import Audit, written_in_forward
from fsdp_impl.runtime.streams import HomeStream


@dataclass(slots=True)
class _Watched:
    """Weights that the model has been given."""

    params: list[ShardedParam]
    weights: list[Tensor]
    versions: list[int]  # of the weights, when they were last looked at
    gathered: Gathered
    audited: bool  # a recomputation only repeats what its forward was audited for
    rows: dict[ShardedParam, Tensor]  # copies to compare with, if the shards are far away

    def is_untouched(self) -> bool:
        """Whether nothing suggests a write to any of them."""
        weights, params, address = self.weights, self.params, Tensor.data_ptr
        wholes = each.pick(self.gathered.wholes, each.read(params, "position"))
        with internals.without_subclass_functions():
            return (
                set(map(type, weights)) == {Weight}
                and internals.versions_of(weights) == self.versions
                and list(map(address, weights)) == list(map(address, wholes))
                and not any(each.read(params, "identity.gave_data"))
            )

    def still_held(self) -> "_Watched | None":
        """Those that the model has still, or has a view of."""
        references_here = 2
        referred = map(gt, map(sys.getrefcount, self.weights), repeat(references_here))
        shared = map(gt, map(internals.holders_of, self.weights), repeat(1))
        if not any(held := list(map(or_, referred, shared))):
            return None
        lists = (list(compress(all_, held)) for all_ in (self.params, self.weights, self.versions))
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
        new = _Watched(list(weights), given, versions, gathered, audited, rows)
        self._watched.setdefault(bucket, []).append(new)

    def release(self, bucket: Bucket) -> None:
        """Settle the weights of a bucket that the engine is through with."""
        self._settle(bucket, self._watched.pop(bucket, []))

    def before_gather(self, bucket: Bucket) -> None:
        """Settle the weights that the model has kept, and those of `bucket` for the last time."""
        for other in list(self._outliving):
            self._settle(other, self._outliving.pop(other))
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

    def _settle(self, bucket: Bucket, batches: list[_Watched]) -> None:
        for watched in batches:
            self._look_at_all(bucket, watched)
            if held := watched.still_held():
                self._outliving.setdefault(bucket, []).append(held)

    def _look_at_all(self, bucket: Bucket, watched: _Watched) -> None:
        due = watched.audited and self._audit.looks_at(suspected=False)
        if due or not watched.is_untouched():
            for index in range(len(watched.params)):
                self._look_at(bucket, watched, index)

    def _look_at(self, bucket: Bucket, watched: _Watched, index: int) -> None:
        param, weight, gathered = watched.params[index], watched.weights[index], watched.gathered
        whole, version = gathered.wholes[param.position], internals.version_of(weight)
        writes, watched.versions[index] = version - watched.versions[index], version
        if type(weight) is not Weight:
            if weight.requires_grad and weight.grad_fn is None:
                raise FSDPError(
                    f"The forward changed requires_grad of {param.name}, which is a tensor "
                    "subclass. Freeze and unfreeze it between passes, or use weight.detach()."
                )
            if writes and (whole is not param.local or bucket.replica_wires):
                raise written_in_forward(param.name)
            return
        written = bool(writes) or weight.data_ptr() != whole.data_ptr()
        suspected = written or param.identity.gave_data
        replaced, param.identity.replaced = param.identity.replaced, False
        if suspected and _can_keep(bucket, param, weight, gathered):
            self._keep(bucket, watched, index, written)
            param.identity.writes += writes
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
