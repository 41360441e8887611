"""Bringing what a forward writes to a gathered weight back to the shard."""

import sys
from dataclasses import dataclass

from torch import Tensor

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
    """A weight that the model has been given."""

    param: ShardedParam
    weight: Tensor
    version: int  # of the weight, when it was last looked at
    gathered: Gathered
    audited: bool  # a recomputation only repeats what its forward was audited for
    rows: Tensor | None = None  # a copy to compare with, if the shard is far away

    def is_held(self) -> bool:
        """Whether the model has the weight still, or a view of it."""
        references_here = 2
        return sys.getrefcount(self.weight) > references_here or internals.is_shared(self.weight)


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
        new = [
            _Watched(param, weight, internals.version_of(weight), gathered, audited)
            for param, weight in weights.items()
        ]
        self._watched.setdefault(bucket, []).extend(new)
        if bucket.kind.offload and audited and self._audit.looks_at(suspected=False):
            with internals.bookkeeping(), self._home.entered():
                for each in (each for each in new if type(each.weight) is Weight):
                    whole = gathered.wholes[each.param.position]
                    each.rows = each.param.layout.shard(whole, each.param.rank).clone()

    def release(self, bucket: Bucket) -> None:
        """Settle the weights of a bucket that the engine is through with."""
        self._settle(bucket, self._watched.pop(bucket, []))

    def before_gather(self, bucket: Bucket) -> None:
        """Settle the weights that the model has kept, and those of `bucket` for the last time."""
        for each in list(self._outliving):
            self._settle(each, self._outliving.pop(each))
        self._outliving.pop(bucket, None)

    def end_pass(self) -> None:
        """Settle all weights for the last time."""
        try:
            for watched in (self._watched, self._outliving):
                for bucket, weights in watched.items():
                    for each in weights:
                        self._look_at(bucket, each)
        finally:
            self.forget()

    def forget(self) -> None:
        """Stop watching."""
        self._watched, self._outliving = {}, {}

    def _settle(self, bucket: Bucket, weights: list[_Watched]) -> None:
        for each in weights:
            self._look_at(bucket, each)
            if each.is_held():
                self._outliving.setdefault(bucket, []).append(each)

    def _look_at(self, bucket: Bucket, watched: _Watched) -> None:
        param, weight, gathered = watched.param, watched.weight, watched.gathered
        whole, writes = gathered.wholes[param.position], internals.version_of(weight)
        writes, watched.version = writes - watched.version, writes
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
        if suspected and _can_keep(bucket, watched):
            self._keep(bucket, watched, written)
            param.identity.writes += writes
        elif written and not writes and weight.shape == whole.shape:
            # New `.data` may hold the old values. Unmerging an adapter leaves them rounded.
            self._audit.compare_assigned(param, weight, whole, roundings=4 * replaced)
            internals.set_data(weight, whole)
        elif written:
            raise written_in_forward(param.name)
        elif watched.audited and self._audit.looks_at(suspected=suspected):
            self._audit.compare(param, whole, watched.rows, gathered.versions[param.position])

    def _keep(self, bucket: Bucket, watched: _Watched, written: bool) -> None:
        param, weight = watched.param, watched.weight
        whole = watched.gathered.wholes[param.position]
        with internals.bookkeeping(), self._home.entered():
            if weight.data_ptr() != whole.data_ptr():
                internals.data_of(whole).copy_(weight)
            if watched.audited and (bucket.shard_wire or bucket.replica_wires):
                self._audit.compare_between_ranks(param, whole, bucket.gathers, written)
            if whole is not param.local:
                rows = param.layout.shard(whole, param.rank)
                internals.data_of(param.local).copy_(rows, non_blocking=True)
        watched.rows = None
        bucket.write_backs += 1


def _can_keep(bucket: Bucket, watched: _Watched) -> bool:
    """Whether the weight has the shard's precision, and is the only other copy of its values."""
    param, weight, gathered = watched.param, watched.weight, watched.gathered
    stored = param.dtensor
    return (
        (weight.dtype, weight.shape) == (stored.dtype, stored.shape)
        and internals.version_of(stored) == gathered.versions[param.position]
        and not (gathered.shown or bucket.near_group or param.extended)
    )
