"""Bringing offloaded shards to the device.

[Note: Offload]
The bus is one more slow link, and is treated as the network is in [Note: The host tier]. An upload
is the first stage of a gather, and the schedule launches it ahead. What the `Keeper` has room for
stays on the device.

Under mixed precision a bucket is *staged*: cast into pinned memory, which serves every upload until
its shards change. Those shards are not pinned themselves, since pinned memory cannot bear the mark
of [Note: Copies that outlast a pass]. So `keep_gathered` stages every bucket.
"""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.bus import Transfer
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.structure import Structure
from fsdp_impl.ops.offload import move_to_plain_memory, pin_shards
from fsdp_impl.runtime.freshness import ShardWatch


@dataclass
class _Copies:
    """Those of one state of a bucket's shards."""

    state: tuple[list[int], int]  # the versions and the write-backs
    watch: ShardWatch | None = None  # if it is staged
    on_host: list[Tensor] | None = None
    on_device: list[Tensor] | None = None
    transfer: Transfer | None = None

    def wait(self) -> None:
        if self.transfer is not None:
            self.transfer.wait()
            self.transfer = None


class Uploads:
    """The copies of one root's offloaded shards. No other rank needs to know of them."""

    def __init__(self, structure: Structure) -> None:
        self._copies: dict[Bucket, _Copies] = {}
        self._kept: Collection[Bucket] = ()  # whose shards stay on the device
        self._needed_once: Collection[Bucket] = ()  # in a step, so the staged copy need not stay
        self._has_values = not structure.settings.allow_meta
        offloaded = [bucket for bucket in structure.buckets if bucket.bus]
        for bucket in offloaded if self._has_values else ():
            (move_to_plain_memory if bucket.is_staged else pin_shards)(bucket.dtensors)
        self._reads_shards = any(b.extended or not b.is_staged for b in offloaded)

    def start(self, bucket: Bucket) -> None:
        """Launch the upload of its shards, unless they are on the device or on their way."""
        if bucket.bus is None:
            return
        self._drop_if_changed(bucket)
        copies = self._copies.get(bucket) or _Copies(_state_of(bucket))
        if copies.on_device is None:
            sources = copies.on_host or each.read(bucket.plain, "local")
            if bucket.is_staged and copies.on_host is None:
                sources = bucket.bus.cast(sources, _travel_dtype(bucket))
                copies.watch = copies.watch or ShardWatch([bucket])
                copies.on_host = None if bucket in self._needed_once else sources
            copies.on_device, copies.transfer = bucket.bus.upload(sources)
        self._copies[bucket] = copies

    def shards_of(self, bucket: Bucket, dtype: torch.dtype) -> list[Tensor]:
        """Those of its plain parameters, for a gather in `dtype` on the current stream."""
        if dtype != bucket.kind.compute and bucket.is_staged:
            return [param.local.to(bucket.device) for param in bucket.plain]
        self.start(bucket)
        (copies := self._copies[bucket]).wait()
        shards = cast(list[Tensor], copies.on_device)
        if bucket not in self._kept:
            copies.on_device = None
        return list(shards)

    def begin_pass(self) -> None:
        """Count as a write-back each write to staged shards that cannot be ruled out."""
        for bucket, copies in list(self._copies.items()):
            if copies.watch and self._has_values and not copies.watch.can_tell(bucket):
                bucket.write_backs += 1
                move_to_plain_memory(bucket.dtensors)  # so that the next watch can tell
            self._drop_if_changed(bucket)

    def keep(self, shards: Collection[Bucket], needed_once: Collection[Bucket]) -> None:
        """Leave these `shards` on the device, and no others."""
        self._kept, self._needed_once = shards, needed_once
        self._free_unkept()

    def keep_only(self, shards: Collection[Bucket]) -> None:
        """Keep no others beyond their next use."""
        self._kept = [bucket for bucket in shards if bucket in self._kept]

    def on_device(self) -> frozenset[Bucket]:
        """The buckets whose shards are there."""
        return frozenset(b for b, copies in self._copies.items() if copies.on_device is not None)

    def end_pass(self, stream: torch.Stream | None) -> None:
        """Free what is not to stay. After it the host may change shards that `stream` has read."""
        self._free_unkept()
        if self._reads_shards and stream is not None:
            stream.synchronize()

    def hand_over(self) -> "Uploads":
        """Give all copies to a pass that has raised, which goes on beside the caller's thread."""
        theirs, self._copies = copy.copy(self), {}
        theirs._kept = ()
        return theirs

    def free(self, bucket: Bucket) -> None:
        """Take its shards off the device."""
        if copies := self._copies.get(bucket):
            copies.wait()
            copies.on_device = None

    def free_device(self) -> None:
        """Free all that is there, until the next forward."""
        self.keep((), ())

    def drop(self, spare: Callable[[Bucket], object]) -> None:
        """Let go of the copies on both sides."""
        for bucket in list(self._copies):
            if not spare(bucket):
                self._drop(bucket)

    def _free_unkept(self) -> None:
        for bucket, copies in list(self._copies.items()):
            copies.wait()
            if bucket not in self._kept:
                copies.on_device = None

    def _drop(self, bucket: Bucket) -> None:
        if copies := self._copies.pop(bucket, None):
            copies.wait()

    def _drop_if_changed(self, bucket: Bucket) -> None:
        if (copies := self._copies.get(bucket)) is None:
            return
        if (watch := copies.watch) and (
            watch.shows_write(bucket)
            or (watch.can_tell(bucket) and not watch.rules_out_write(bucket))
        ):
            bucket.write_backs += 1
        if copies.state != _state_of(bucket):
            self._drop(bucket)


def _state_of(bucket: Bucket) -> tuple[list[int], int]:
    return internals.versions_of(bucket.dtensors), bucket.write_backs


def _travel_dtype(bucket: Bucket) -> torch.dtype:
    kind = bucket.kind
    return kind.compute if kind.compute.itemsize <= kind.stored.itemsize else kind.stored
