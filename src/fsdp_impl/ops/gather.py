"""Turning a bucket's shards into whole tensors."""

from collections.abc import Callable
from functools import partial
from itertools import chain, repeat
from operator import add
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.direct import gather_among
from fsdp_impl.comm.transport import Transport
from fsdp_impl.comm.wire import Stages, Wire
from fsdp_impl.layout import ShardLayout
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.ops.extension import Extension

# Variants of a gather.
STORED = "stored"  # in the stored dtype, into memory that the user may write to
SPLIT = "split"  # leave each group of near ranks a copy between them
NEAR = "near"  # from that copy, if the forward left one


class Gathered(NamedTuple):
    """The result of a gather: a whole tensor for each of a bucket's parameters."""

    wholes: list[Tensor]
    versions: list[int]  # of the parameters that they were made from
    write_backs: int  # the bucket's, at that time
    shown: bool = False  # whether they are on the memory of an unsharded view

    def is_current(self, bucket: Bucket) -> bool:
        """Whether the shards are as they were, as far as can be known."""
        versions = internals.versions_of(bucket.dtensors)
        return (self.versions, self.write_backs) == (versions, bucket.write_backs)


def gather(
    bucket: Bucket, transport: Transport, variant: str, near_pieces: dict[Bucket, list[Tensor]]
) -> Stages[Gathered]:
    """SPLIT leaves this rank's part of the near ranks' copy in `near_pieces`, for NEAR."""
    dtype = bucket.kind.stored if variant == STORED else bucket.kind.compute
    wire, gathering = bucket.shard_wire, _Gathering(bucket)
    extensions = [Extension(param, dtype) for param in bucket.extended]
    if wire is None:
        wholes = [param.local.to(bucket.device, dtype, non_blocking=True) for param in bucket.plain]
    elif variant == NEAR and bucket in near_pieces:
        wholes = _unpack(bucket, (yield from _gather_near(bucket, wire, near_pieces[bucket])))
    else:
        messages = _pack(bucket, wire, dtype)
        yield from transport.gather(wire, [*messages, *(m for e in extensions for m in e.messages)])
        if variant == SPLIT:
            near = bucket.near_group
            rows = (message.view(near, message.numel() // near) for message in messages)
            near_pieces[bucket] = [row[wire.rank % near].clone() for row in rows]
        wholes = _unpack(bucket, messages)
    return gathering.result(wholes, extensions)


def gather_together(
    buckets: list[Bucket], transport: Transport
) -> Stages[list[Callable[[], Gathered]]]:
    """In one trip round the ring. Each is unpacked by a call of its own, which may fail alone."""
    wire = cast(Wire, buckets[0].shard_wire)
    gatherings = list(map(_Gathering, buckets))
    messages = [_pack(bucket, wire, bucket.kind.compute) for bucket in buckets]
    yield from transport.gather(wire, list(chain(*messages)))
    return [partial(one.unpack, own) for one, own in zip(gatherings, messages, strict=True)]


class _Gathering:
    """A gather that has begun. It notes which state of the shards is sent."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket, self._write_backs = bucket, bucket.write_backs
        self._versions = internals.versions_of(bucket.dtensors)
        # Layers cache what they derive from a weight until its version moves.
        writes = each.read(bucket.entire.identities, "writes")
        self._with_writes = tuple(map(add, self._versions, writes))
        bucket.gathers += 1

    def unpack(self, messages: list[Tensor]) -> Gathered:
        return self.result(_unpack(self._bucket, messages), [])

    def result(self, wholes: list[Tensor], extensions: list[Extension]) -> Gathered:
        if self._bucket.has_memory_formats:
            wholes = list(map(_in_memory_format, self._bucket.plain, wholes))
        for extension in extensions:
            wholes.insert(extension.param.position, extension.whole())
        internals.set_versions(tuple(wholes), self._with_writes)
        return Gathered(wholes, self._versions, self._write_backs)


def from_shown(bucket: Bucket, shown: dict[ShardedParam, Tensor]) -> Gathered:
    """The weights that the user is being shown serve a forward too, with no communication."""
    wholes = [param.whole_from(shown[param].detach()) for param in bucket.params]
    versions = internals.versions_of(bucket.dtensors)
    dtype = bucket.kind.compute  # `to` would dequantise an NF4 weight, even to its own dtype
    wholes = [whole if whole.dtype == dtype else whole.to(dtype) for whole in wholes]
    return Gathered(wholes, versions, bucket.write_backs, shown=True)


def _pack(bucket: Bucket, wire: Wire, dtype: torch.dtype) -> list[Tensor]:
    """Room for everyone's pieces, with this rank's in place. The packed message comes last."""
    params, packing = bucket.plain, bucket.packing
    dtensors = each.read(params, "dtensor") if bucket.extended else bucket.dtensors
    shards = list(map(internals.local_of, dtensors))
    if bucket.kind.pinned:  # joined or turned on the host, they would leave pinned memory
        for index in {*packing.packed, *(i for i in packing.alone if params[i].layout.dim)}:
            shards[index] = shards[index].to(bucket.device, non_blocking=True)
    messages = []
    for index in packing.alone:
        layout, size = params[index].layout, params[index].layout.piece_numel
        piece = (layout.to_wire(shards[index]) if layout.dim else shards[index]).reshape(-1)
        messages.append(message := wire.allocate(size * wire.size, dtype, bucket.device))
        message.narrow(0, wire.rank * size, piece.numel()).copy_(piece, non_blocking=True)
    if packing.packed:
        messages.append(wire.allocate(packing.row_numel * wire.size, dtype, bucket.device))
        _fill_row(bucket, shards, wire.piece(messages[-1]), wire.rank)
    return messages


def _fill_row(bucket: Bucket, shards: list[Tensor], row: Tensor, rank: int) -> None:
    packing = bucket.packing
    # The host waits for each copy from memory that is not pinned.
    runs = packing.runs if shards[packing.packed[0]].device == row.device else ()
    for run in runs:
        members, room = each.pick(shards, run.members), run.shards(row, rank)
        if room.dtype == members[0].dtype and room.is_contiguous():
            torch.stack(members, out=room)
        else:  # a GPU would launch a kernel for each member
            room.copy_(torch.stack(members), non_blocking=True)
    if not runs:
        pieces = []
        for index, size in zip(packing.packed, packing.piece_sizes, strict=True):
            layout, shard = bucket.plain[index].layout, shards[index]
            pieces.append(layout.to_wire(shard) if layout.dim else shard)
            if padding := size - shard.numel():
                pieces.append(shard.new_zeros(padding))
        row.copy_(internals.concatenate_flat(pieces), non_blocking=True)


def _unpack(bucket: Bucket, messages: list[Tensor]) -> list[Tensor]:
    """Each whole gets a storage of its own: that is how a saved view of it is recognised."""
    packing, layouts = bucket.packing, bucket.layouts
    padded = dict(zip(packing.alone, messages, strict=False))
    if packing.runs and messages[-1].is_cpu:  # a GPU has one kernel for all the copies below
        rows = messages[-1].view(-1, packing.row_numel)
        wholes = {
            i: layouts[i].from_wire(t.resize_(layouts[i].wire_shape)) for i, t in padded.items()
        }
        for run in packing.runs:
            wholes.update(zip(run.members, run.wholes(rows), strict=True))
        return each.pick(wholes, range(len(layouts)))
    if packing.packed:
        rows = messages[-1].view(-1, packing.row_numel)
        columns = list(map(rows.new_empty, zip(repeat(len(rows)), packing.piece_sizes)))
        torch.split_with_sizes_copy(rows, packing.piece_sizes, dim=1, out=columns)
        padded.update(zip(packing.packed, columns, strict=True))
    # Shrinking drops the padding, and moves nothing.
    in_order = each.pick(padded, range(len(layouts)))
    shrunk = list(map(Tensor.resize_, in_order, each.read(layouts, "wire_shape")))
    turned = any(each.read(layouts, "dim")) or not all(each.read(layouts, "shape"))
    return list(map(ShardLayout.from_wire, layouts, shrunk)) if turned else shrunk


def _gather_near(bucket: Bucket, wire: Wire, pieces: list[Tensor]) -> Stages[list[Tensor]]:
    near = bucket.near_group
    messages = [piece.new_empty(piece.numel() * near) for piece in pieces]
    for message, piece in zip(messages, pieces, strict=True):
        message.view(near, piece.numel())[wire.rank % near].copy_(piece)
    first = wire.rank - wire.rank % near
    yield from gather_among(wire, messages, range(first, first + near))
    return messages


def _in_memory_format(param: ShardedParam, whole: Tensor) -> Tensor:
    if param.stride is None:
        return whole
    return whole.new_empty_strided(whole.shape, param.stride).copy_(whole)
