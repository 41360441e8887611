"""Finding out whether shards have changed since weights were gathered from them.

[Note: Copies that outlast a pass]
An optimizer, a load or any operation on a parameter moves a version, or is reported by the tensor
at rest. A write through an alias of a shard does neither. Two things find it:

- *Comparing values* finds any write. On a device the host must wait for the answer.
- The *mark* of [Note: Signs of a write] costs no wait. It is put on the shards when a forward ends,
  and goes when anything asks for their address in order to write.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress

import torch
from torch import Tensor

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.ops.offload import shows_writes


class ShardWatch:
    """What the shards of some buckets looked like when the last forward ended."""

    def __init__(self, buckets: Iterable[Bucket] = ()) -> None:
        self._versions: dict[Bucket, list[int]] = {}
        self._marked: set[Bucket] = set()
        for bucket in buckets:
            shards = each.read(bucket.params, "local")
            self._versions[bucket] = internals.versions_of(shards)
            if _mark_suffices(bucket, shards) and internals.mark_untouched(
                filter(Tensor.numel, shards)
            ):
                self._marked.add(bucket)

    def shows_write(self, bucket: Bucket) -> bool:
        """Whether the version of a shard's own tensor has moved, as `to_local()` allows."""
        now = internals.versions_of(each.read(bucket.params, "local"))
        return now != self._versions.get(bucket, now)

    def can_tell(self, bucket: Bucket) -> bool:
        """Whether its shards were given the mark."""
        return bucket in self._marked

    def rules_out_write(self, bucket: Bucket) -> bool:
        """Whether its shards still bear the mark."""
        shards = filter(Tensor.numel, each.read(bucket.params, "local"))
        return bucket in self._marked and all(map(internals.is_untouched, shards))


def _mark_suffices(bucket: Bucket, shards: list[Tensor]) -> bool:
    if bucket.extended or not bucket.kind.offload:
        return not bucket.extended and bucket.device.type not in ("cpu", "meta")
    return bucket.device.type != "cpu" and all(map(shows_writes, filter(Tensor.numel, shards)))


def own_rows(bucket: Bucket, wholes: Sequence[Tensor]) -> list[Tensor]:
    """For each parameter, the view of its whole that was copied from this rank's shard."""
    pairs = zip(bucket.params, wholes, strict=True)
    return [param.layout.shard(whole, param.rank) for param, whole in pairs]


def equal_to_shards(rows: Mapping[Bucket, Sequence[Tensor]]) -> set[Bucket]:
    """The buckets whose `own_rows` still hold the shards' values. The host waits once."""
    flags = [_is_equal(bucket, of_bucket) for bucket, of_bucket in rows.items()]
    return set(compress(rows, torch.stack(flags).tolist() if flags else []))


def _is_equal(bucket: Bucket, rows: Sequence[Tensor]) -> Tensor:
    """NaN equals itself here, or one rank alone could take a copy for stale."""
    pairs = zip(rows, each.read(bucket.params, "local"), strict=True)
    cast = ((ours, shard.to(ours, non_blocking=True)) for ours, shard in pairs)
    if bucket.device.type == "cpu":
        same = all(torch.equal(*pair) or _are_alike(*pair) for pair in cast)
        return torch.tensor(same, device="cpu")
    return torch.stack([_are_alike(*pair) for pair in cast]).all()


def _are_alike(first: Tensor, second: Tensor) -> Tensor:
    return (first.eq(second) | first.ne(first) & second.ne(second)).all()
