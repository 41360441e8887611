"""Where the gradients of an unsynced backward are added up, and what memory that leaves.

[Note: What no_sync holds]
FSDP2 adds up whole gradients on every rank. Here each bucket takes one of three ways:

- *Shards.* On one host the link is fast, so each microbatch is reduced among the shards. Only the
  all-reduce between replicas waits.
- *Columns.* Across hosts each microbatch is reduced within the host. See [Note: The host tier].
- *Whole.* Nothing is sent. That is for users who have asked for whole weights or given the room,
  and for buckets that could not make up for more reductions by fewer gathers.

The way changes the order of a sum. So it follows from the mesh, the options and the sizes, never
from a measurement, and a run that is resumed keeps its bits. What FSDP2 would have spent beyond
that is the *allowance*, which `keeping.py` spends on weights.
"""

from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.structure import Structure
from fsdp_impl.ops.gradients import Pending

_SHARE = 1 / 4  # of a device, that the engine gives to unreduced gradients without being asked


def unsynced_states(structure: Structure) -> list[Pending]:
    """For each bucket, how far a backward under `no_sync` reduces its gradients."""
    keep, room = structure.options.keep_gathered, int(_SHARE * structure.device_bytes)
    like_ddp = sum(bucket.nbytes + _nbytes(bucket, Pending.ALL) for bucket in structure.sharded)
    has_room = like_ddp <= (room if isinstance(keep, str) else keep or 0)
    retains = structure.retains_weights()
    room += keep if isinstance(keep, int) else 0
    states = []
    for bucket in structure.buckets:
        state = Pending.REPLICAS if bucket.replica_wires else Pending.NONE
        is_whole = retains or (has_room and not bucket.bus)  # or all of it would cross the bus
        if is_whole or bucket.shard_wire is None or bucket.kind.collectives:
            state = Pending.ALL
        elif keep != 0 and (better := _with_fewer_bytes_sent(bucket, structure)):
            if _is_left_whole(bucket) and better == Pending.ALL:
                state = better
            elif _nbytes(bucket, better) <= room:
                state, room = better, room - _nbytes(bucket, better)
        states.append(state)
    return states


def allowance(structure: Structure) -> tuple[int, int]:
    """The bytes that this saves beside FSDP2, and those that columns of gradients take."""
    saved = in_columns = 0
    states = unsynced_states(structure)
    for bucket, state in zip(structure.buckets, states, strict=True):
        if bucket.is_scheduled:
            state = Pending.NONE if structure.options.reproducible else state
            ours = 0 if bucket.bus else _nbytes(bucket, state)
            saved += _trainable_numel(bucket) * bucket.kind.reduce.itemsize - ours
            in_columns += ours * (state == Pending.HOSTS)
    return max(0, saved), in_columns


def _with_fewer_bytes_sent(bucket: Bucket, structure: Structure) -> Pending | None:
    """What to hold in place of shards, if a reduction of each microbatch would be slow."""
    if bucket.tier:
        return Pending.HOSTS
    if bucket.kind.gradient.itemsize > bucket.kind.reduce.itemsize or bucket.kind.offload:
        return None  # whole gradients would cost more than FSDP2's
    cannot_keep = structure.options.static_graph() or bucket.extended
    return Pending.ALL if cannot_keep or bucket.spans_hosts or _is_left_whole(bucket) else None


def _is_left_whole(bucket: Bucket) -> bool:
    return all(unit.reshard_after_forward is False for unit in bucket.units)


def _nbytes(bucket: Bucket, state: Pending) -> int:
    """Of one rank's gradients of a sharded bucket."""
    numel, kind = _trainable_numel(bucket), bucket.kind
    if state == Pending.HOSTS and bucket.tier:
        return numel * bucket.column_dtype.itemsize // bucket.tier.per_host
    return numel * kind.gradient.itemsize // (1 if state == Pending.ALL else kind.mesh.shards)


def _trainable_numel(bucket: Bucket) -> int:
    return sum(param.layout.padded_numel for param in bucket.entire.trainable)
