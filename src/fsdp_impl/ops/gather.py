"""Turning a bucket's shards into whole tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.wire import Stages, Wire
from fsdp_impl.layout import ShardLayout
from fsdp_impl.model.bucket import Bucket, Contents
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.ops.extension import Extension

# Variants of a gather.
STORED = "stored"  # in the stored dtype, into memory that the user may write to
SPLIT = "split"  # leave each group of near ranks a copy between them
NEAR = "near"  # from that copy, if the forward left one
COLUMN = "column"  # across hosts and then within them; see `columns.py`

Upload = Callable[[Bucket, torch.dtype], list[Tensor]]  # brings offloaded shards to the device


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
    bucket: Bucket, variant: str, near_pieces: dict[Bucket, list[Tensor]], upload: Upload
) -> Stages[Gathered]:
    """SPLIT leaves this rank's part of the near ranks' copy in `near_pieces`, for NEAR."""
    dtype = bucket.kind.stored if variant == STORED else bucket.kind.compute
    wire, near = bucket.shard_wire, bucket.near_wire
    is_near = near and variant == NEAR and bucket in near_pieces
    shards, gathering = [] if is_near else shards_of(bucket, dtype, upload), Gathering(bucket)
    extensions = [Extension(param, dtype) for param in bucket.extended]
    if wire is None:
        wholes = [shard.to(bucket.device, dtype, non_blocking=True) for shard in shards]
        return gathering.result(wholes, extensions)
    if near and is_near:
        messages = allocate(bucket, bucket.contents, near, wire.size, dtype)
        internals.copy_each(list(map(near.piece, messages)), near_pieces[bucket])
        yield from bucket.transport.gather(near, messages)
    else:
        messages = pack(bucket, bucket.contents, shards, wire, dtype)
        others = (message for extension in extensions for message in extension.messages)
        yield from bucket.transport.gather(wire, [*messages, *others])
        if near and variant == SPLIT:
            near_pieces[bucket] = [near.piece(message).clone() for message in messages]
    return gathering.result(unpack(bucket.contents, messages), extensions)


def shards_of(bucket: Bucket, dtype: torch.dtype, upload: Upload) -> list[Tensor]:
    """Those of its plain parameters, for a gather in `dtype`."""
    if bucket.bus:
        return upload(bucket, dtype)
    return list(map(internals.local_of, bucket.contents.dtensors))


def gather_pair(first: Bucket, second: Bucket, upload: Upload) -> Stages[list[Gathered]]:
    """Two buckets of one kind, as one. That saves a trip round the ring."""
    wire, contents = cast(Wire, first.shard_wire), first.joined_with(second)
    dtype = first.kind.compute
    shards = shards_of(first, dtype, upload) + shards_of(second, dtype, upload)
    one, other, count = Gathering(first), Gathering(second), len(first.plain)
    messages = pack(first, contents, shards, wire, dtype)
    yield from first.transport.gather(wire, messages)
    wholes = unpack(contents, messages)
    return [one.result(wholes[:count], []), other.result(wholes[count:], [])]


class Gathering:
    """A gather that has begun. It notes which state of the shards is sent."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket, self._write_backs = bucket, bucket.write_backs
        self._versions = internals.versions_of(bucket.dtensors)
        bucket.gathers += 1

    def is_current(self) -> bool:
        """Whether the shards are as they were, as far as can be known."""
        return Gathered([], self._versions, self._write_backs).is_current(self._bucket)

    def result(self, wholes: list[Tensor], extensions: list[Extension]) -> Gathered:
        """What has been gathered, given the wholes of the plain parameters."""
        if self._bucket.has_memory_formats:
            wholes = list(map(_in_memory_format, self._bucket.plain, wholes))
        for extension in extensions:
            wholes.insert(extension.param.position, extension.whole())
        return Gathered(wholes, self._versions, self._write_backs)


def from_shown(bucket: Bucket, shown: dict[ShardedParam, Tensor]) -> Gathered:
    """The weights that the user is being shown serve a forward too, with no communication."""
    wholes = [param.whole_from(shown[param].detach()) for param in bucket.params]
    versions = internals.versions_of(bucket.dtensors)
    dtype = bucket.kind.compute  # `to` would dequantise a quantised weight, even to its own dtype
    wholes = [whole if whole.dtype == dtype else whole.to(dtype) for whole in wholes]
    return Gathered(wholes, versions, bucket.write_backs, shown=True)


def allocate(
    bucket: Bucket, contents: Contents, wire: Wire, ranks: int, dtype: torch.dtype
) -> list[Tensor]:
    """Room for the pieces of so many `ranks`. The packed message comes last."""
    layouts, packing, device = contents.layouts, contents.packing, bucket.device
    messages = [wire.allocate(layouts[i].piece_numel * ranks, dtype, device) for i in packing.alone]
    if packing.packed:
        # The transport copies it if there are messages of extensions to join it with.
        make = wire.allocate if bucket.extended else partial(bucket.transport.gather_buffer, wire)
        messages.append(make(packing.row_numel * ranks, dtype, device))
    return messages


def pack(
    bucket: Bucket, contents: Contents, shards: list[Tensor], wire: Wire, dtype: torch.dtype
) -> list[Tensor]:
    """The messages, with this rank's pieces in place. It empties `shards`, which may be copies."""
    layouts, packing, cuts = contents.layouts, contents.packing, contents.cuts
    if bucket.kind.offload and not bucket.bus and bucket.device.type != "cpu" and packing.packed:
        _bring_to_device(shards, packing.packed, bucket.device)
    messages, copied = allocate(bucket, contents, wire, wire.size, dtype), packing.alone
    given = zip(copied, messages, strict=False)
    rooms = [m.narrow(0, wire.rank * layouts[i].piece_numel, shards[i].numel()) for i, m in given]
    if packing.packed:
        row = wire.piece(messages[-1])
        for run in packing.runs:
            _stack_into(run.shards(row, bucket.params[0].rank), each.pick(shards, run.members))
        if not packing.runs:
            if any(cuts[1::2]):  # a custom collective may compute with the padding
                rooms += row.zero_().unsafe_split_with_sizes(cuts)[::2]
            else:
                rooms += row.unsafe_split_with_sizes(cuts[::2])
            copied += packing.packed
    if rooms:  # one kernel casts and copies them all
        turned = each.pick(shards, copied)
        if contents.is_turned:
            turned = list(map(ShardLayout.to_wire, each.pick(layouts, copied), turned))
        internals.copy_each(rooms, list(map(Tensor.flatten, turned)), non_blocking=True)
    shards.clear()
    return messages


def _bring_to_device(shards: list[Tensor], indices: Sequence[int], device: torch.device) -> None:
    """Replace some that are not pinned. The host waits for each copy, so it makes only one."""
    members = each.pick(shards, indices)
    parts = internals.concatenate_flat(members).to(device).split([t.numel() for t in members])
    for index, part in zip(indices, parts, strict=True):
        shards[index] = part.view(shards[index].shape)


def _stack_into(room: Tensor, members: list[Tensor]) -> None:
    if room.dtype == members[0].dtype and room.is_contiguous():
        torch.stack(members, out=room)
    else:
        room.copy_(torch.stack(members))


def unpack(contents: Contents, messages: list[Tensor]) -> list[Tensor]:
    """Each whole gets a storage of its own: that is how a saved view of it is recognised."""
    packing, layouts = contents.packing, contents.layouts
    padded = dict(zip(packing.alone, messages, strict=False))
    if packing.runs:
        rows = messages[-1].view(-1, packing.row_numel)
        wholes = {
            i: layouts[i].from_wire(t.resize_(layouts[i].wire_shape)) for i, t in padded.items()
        }
        for run in packing.runs:
            wholes.update(zip(run.members, run.wholes(rows), strict=True))
        return each.pick(wholes, range(len(layouts)))
    if packing.packed:
        rows = messages[-1].view(-1, packing.row_numel)
        columns = list(map(rows.new_empty, contents.columns))
        widths = [width for _, width in contents.columns]
        torch.split_with_sizes_copy(rows, widths, dim=1, out=columns)
        padded.update(zip(packing.packed, columns, strict=False))
    # Shrinking drops the padding, and moves nothing.
    in_order = each.pick(padded, range(len(layouts)))
    shrunk = list(map(Tensor.resize_, in_order, contents.wire_shapes))
    return list(map(ShardLayout.from_wire, layouts, shrunk)) if contents.is_turned else shrunk


def _in_memory_format(param: ShardedParam, whole: Tensor) -> Tensor:
    if param.stride is None:
        return whole
    return whole.new_empty_strided(whole.shape, param.stride).copy_(whole)
