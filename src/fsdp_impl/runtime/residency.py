"""Which buckets are gathered right now, and when each is let go.

Letting go only drops a reference. Whoever still holds a weight keeps a valid tensor.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.comm import tuning
from fsdp_impl.model.bucket import Bucket, Part
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.ops.gather import Gathered
from fsdp_impl.runtime.audit import WriteWatch
from fsdp_impl.runtime.streams import Shared

if TYPE_CHECKING:
    from fsdp_impl.runtime.passes import Tree


@dataclass(eq=False)
class Copy:
    """A gathered bucket."""

    gathered: Gathered
    since: int  # the clock when a forward first needed it
    shared: Shared | None
    saved_directly: bool = False  # by autograd, which then reads it unseen
    weights: dict[tuple[Part, bool], dict[ShardedParam, Tensor]] = field(default_factory=dict)
    keys: list[int] = field(default_factory=list)
    watch: WriteWatch | None = None


class Residency:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._keep_bytes = tuning.KEEP_BYTES
        self.clock = 0  # counts entries into units; a backward runs it down again
        self.activation_bytes = 0  # saved by this forward so far
        self.crowded = False  # whether they were large on any rank in the last one
        self.in_use: Counter[Bucket] = Counter()
        self.by_storage: dict[int, tuple[ShardedParam, int, Copy]] = {}
        self._has_recomputed = False
        self._copies: dict[Bucket, Copy] = {}
        self._evictable: dict[Bucket, None] = {}  # the least recently used first

    def fits_whole(self) -> bool:
        """Whether a forward would let nothing go."""
        choices = [(bucket.reshard, bucket.nbytes) for bucket in self._tree.buckets]
        free = sum(nbytes for reshard, nbytes in choices if reshard is None)
        return free <= self._keep_bytes and not any(reshard for reshard, _ in choices)

    def weights(self, part: Part, grad_enabled: bool) -> dict[ShardedParam, Tensor]:
        """For a forward, or a recomputation of one."""
        bucket, graph, recomputing = part.bucket, self._tree.graph, self._tree.recomputing
        copy = self._copies.get(bucket)
        if copy is None:
            self._make_room()
            copy = self._fetch(bucket, self.clock)
        elif bucket in self._evictable:
            self._evictable[bucket] = self._evictable.pop(bucket)
        if recomputing:
            self._has_recomputed = True
        else:
            graph.note_use(bucket, grad_enabled)
            copy.watch = copy.watch or WriteWatch(bucket, copy.gathered, self._tree.audit)
        weights = copy.weights.get((part, recomputing))
        if weights is None:
            with torch.enable_grad():
                weights = graph.weights(part, copy.gathered, recomputing)
            copy.weights[part, recomputing] = weights
            if copy.watch:
                copy.watch.add(weights)
        if not copy.keys and (self._tree.saving or internals.current_saved_tensor_hooks()):
            self._index(bucket, copy)
        copy.saved_directly |= grad_enabled and not copy.keys
        if copy.shared:
            copy.shared.use_on_current_stream()
        return weights

    def index_all(self) -> None:
        """Under hooks that begin late, weights of the enclosing units must be recognised too."""
        for bucket, copy in self._copies.items():
            if not copy.keys and self.in_use[bucket]:
                self._index(bucket, copy)

    def whole(self, slot: ShardedParam, since: int, clock: int) -> Tensor:
        """For the backward of something that ran at `clock`, on a copy made at `since`."""
        copy = self._copies.get(slot.bucket)
        if copy is None:
            with internals.bookkeeping():
                for bucket in [b for b in self._evictable if self._copies[b].since > clock]:
                    self.release(bucket)
                copy = self._fetch(slot.bucket, since)
        if copy.shared:
            copy.shared.use_on_current_stream()
        return copy.gathered.wholes[slot.position]

    def release(self, bucket: Bucket) -> None:
        if bucket in self._copies and not self.in_use[bucket]:
            self._evictable.pop(bucket, None)
            self._detach(copy := self._copies.pop(bucket))
            if copy.shared and copy.saved_directly:
                # Its gradient shows when a forked stream is through with a weight, if it has one.
                pairs = zip(bucket.params, copy.gathered.wholes, strict=True)
                self._tree.outlast_backward(w for param, w in pairs if not param.requires_grad)

    def release_after_backward(self, bucket: Bucket) -> None:
        # A recomputation in the first half of a unit would gather the second again.
        if not _is_retained(bucket) and not (bucket.is_tail and self._has_recomputed):
            self.release(bucket)
            if bucket.tail is not None:
                self.release(bucket.tail)

    def end_pass(self, *, keep: bool) -> None:
        """With `keep`, a backward may follow, and it starts where this pass stopped."""
        for bucket, copy in list(self._copies.items()):
            self._detach(copy)
            if not _is_retained(bucket) and (not keep or bucket.reshard):
                self.release(bucket)

    def begin_forward(self) -> None:
        """Not every write to a parameter can be seen, so only on request is a copy used again."""
        self.activation_bytes = 0
        for bucket, copy in list(self._copies.items()):
            versions = map(internals.version_of, bucket.params)
            if not _is_retained(bucket) or list(versions) != copy.gathered.versions:
                self.release(bucket)

    def has_large_activations(self) -> bool:
        """They leave no memory to spare, and their backward takes long enough to hide a gather."""
        return self.activation_bytes > 2 * self._keep_bytes

    def note_crowding(self, crowded: bool) -> None:
        """Ranks on one path must want the same gathers, so this is agreed, not each one's own."""
        self.crowded = crowded
        if crowded and self._evictable:
            last = next(reversed(self._evictable)).units
            for bucket in [each for each in self._evictable if each.units != last]:
                self.release(bucket)

    def clear(self) -> None:
        for bucket, copy in list(self._copies.items()):
            copy.watch = None
            self._detach(copy)
            self.release(bucket)

    def _fetch(self, bucket: Bucket, since: int) -> Copy:
        gathered = self._tree.gather(bucket)
        if gathered.versions != list(map(internals.version_of, bucket.params)):
            gathered = self._tree.gather(bucket)  # written to since it was prefetched
        copy = self._copies[bucket] = Copy(gathered, since, self._tree.home.share(gathered.wholes))
        if bucket.reshard is not False and not _is_retained(bucket):
            self._evictable[bucket] = None
        return copy

    def _make_room(self) -> None:
        spare = 0 if self.crowded else self._keep_bytes
        for bucket in reversed(list(self._evictable)):
            if not self.in_use[bucket] and (bucket.reshard or (spare := spare - bucket.nbytes) < 0):
                self.release(bucket)

    def _index(self, bucket: Bucket, copy: Copy) -> None:
        for slot, whole in zip(bucket.slots, copy.gathered.wholes, strict=True):
            if whole is not slot.local:  # a shard that serves as the weight stays anyway
                for number, leaf in enumerate(internals.leaves(whole)):
                    copy.keys.append(key := internals.storage_key(leaf))
                    self.by_storage[key] = (slot, number, copy)

    def _detach(self, copy: Copy) -> None:
        """Forget what the copy did in this pass."""
        for key in copy.keys:
            self.by_storage.pop(key, None)
        watch, copy.watch, copy.keys, copy.weights = copy.watch, None, [], {}
        if watch:
            watch.check()


def _is_retained(bucket: Bucket) -> bool:
    return not bucket.reshard and not all(unit.reshard_after_backward for unit in bucket.units)
