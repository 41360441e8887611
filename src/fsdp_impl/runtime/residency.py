"""Which buckets are gathered right now, and when each is freed. See [Note: Freeing a weight]."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl.model.bucket import Bucket, Part
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.structure import Structure
from fsdp_impl.model.unit import Unit
from fsdp_impl.model.weight import WeightSlot, are_held
from fsdp_impl.ops.gather import Gathered
from fsdp_impl.runtime.arrivals import Arrivals
from fsdp_impl.runtime.audit import Audit
from fsdp_impl.runtime.streams import HomeStream, Shared
from fsdp_impl.runtime.writes import Writes


class Source(Protocol):
    """Where gathered buckets come from: `Passes`."""

    @property
    def recomputing(self) -> bool:
        """Whether the caller is inside a backward."""

    def gather(self, bucket: Bucket) -> Gathered:
        """A bucket's whole tensors."""

    def outlast_backward(self, weights: Iterable[Tensor]) -> None:
        """Hold `weights` until the backward has ended."""


@dataclass(eq=False)
class Copy:
    """A gathered bucket."""

    bucket: Bucket
    gathered: Gathered
    since: int  # the clock when a forward first needed it
    shared: Shared | None
    saved_directly: bool = False  # by autograd, which then reads it unseen
    filled: bool = False  # whether the weights have its memory. Saved handles need no weights.
    weights: dict[ShardedParam, Tensor] = field(default_factory=dict)  # once used in this pass
    keys: list[int] = field(default_factory=list)
    overwritten: set[int] = field(default_factory=set)  # positions of shards, unseen by versions

    def is_stale(self, span: slice = slice(None)) -> bool:
        """Whether a shard at these positions has been written to since."""
        bucket = self.bucket
        if self.overwritten and not self.overwritten.isdisjoint(range(len(bucket.params))[span]):
            return True
        return internals.versions_of(bucket.dtensors[span]) != self.gathered.versions[span]


class Residency:
    """The gathered copies of one root's buckets."""

    def __init__(
        self,
        structure: Structure,
        source: Source,
        arrivals: Arrivals,
        audit: Audit,
        home: HomeStream,
    ) -> None:
        self._source, self._arrivals, self._home = source, arrivals, home
        self._writes = Writes(audit, home)
        self._buckets, self._keep_bytes = structure.buckets, structure.settings.sizes.keep
        self.clock = 0  # counts entries into units; a backward runs it down again
        self.saving = False  # whether autograd is given handles to save, in place of weights
        self.large_activations = self.large_output = False  # on any rank, in the last forward
        self.by_storage: dict[int, tuple[ShardedParam, int, Copy]] = {}
        self.near_pieces: dict[Bucket, list[Tensor]] = {}  # see `Bucket.near_wire`
        self._activation_bytes = 0  # saved by this forward so far
        self._bytes_before_head = 0  # the part of them until an inner unit last returned
        self._in_use: Counter[Bucket] = Counter()
        self._ever_recomputed: set[Bucket] = set()
        # The unit that the backward is in. Its code may run again there, as a tiled layer's does.
        self.unit_in_backward: Unit | None = None
        self._lingering = {b: None for b in self._buckets if any(each.read(b.slots, "lingers"))}
        self._copies: dict[Bucket, Copy] = {}
        self._in_graph: set[Bucket] = set()  # whose memory autograd has saved, with no handle
        self.outdated: set[Bucket] = set()  # since a forward whose backward is still to come
        self.kept: frozenset[Bucket] = frozenset()  # see `keeping.py`
        self._evictable: dict[Bucket, None] = {}  # the least recently used first

    def enter(self, buckets: list[Bucket]) -> None:
        """Keep the buckets of a unit that is called, until `leave`."""
        self.clock += 1
        for bucket in buckets:
            self._in_use[bucket] += 1
        if self._source.recomputing:
            self._ever_recomputed.update(buckets)

    def leave(self, buckets: list[Bucket]) -> None:
        """Allow the buckets of a unit that returns to be let go."""
        for bucket in buckets:
            self._in_use[bucket] -= 1
            if _is_inner(bucket):
                self._bytes_before_head = self._activation_bytes

    def weights(
        self, part: Part, grad_enabled: bool, needed: ShardedParam | None = None
    ) -> dict[ShardedParam, Tensor]:
        """The weights of `part` for a forward, or a recomputation of one. It gathers if need be.

        The one that is `needed`, by default each, is as its shard is now. Those of the bucket's
        other parts are among them.
        """
        bucket, recomputing = part.bucket, self._source.recomputing
        copy = self._copies.get(bucket)
        if copy is None or copy.is_stale(_span_of(needed) if needed else part.span):
            self._drop(bucket)
            self._make_room()
            copy = self._fetch(bucket, self.clock)
        elif bucket in self._evictable:
            self._evictable[bucket] = self._evictable.pop(bucket)
        if not recomputing:
            self._arrivals.note_use(bucket, copy.gathered.versions, grad_enabled)
        if not copy.weights:
            self._fill(copy)
            copy.weights = dict(zip(bucket.params, bucket.weights(), strict=True))
            self._writes.watch(bucket, copy.gathered, copy.weights, sampled=not recomputing)
        if not copy.keys and (self.saving or internals.current_saved_tensor_hooks()):
            self._index(bucket, copy)
        if grad_enabled and not copy.keys:
            copy.saved_directly = True
            self._in_graph.add(bucket)
        if copy.shared:
            copy.shared.use_on_current_stream()
        return copy.weights

    def renew_lingering(self, grad_enabled: bool) -> None:
        """Gather the weights of which the model has kept aliases, since it may read those now."""
        for bucket in [bucket for bucket in self._buckets if bucket in self._lingering]:
            if any(slot.lingers and slot.owns_memory for slot in bucket.slots):
                self.weights(bucket.entire, grad_enabled)

    def note_write(self, bucket: Bucket, param: ShardedParam) -> None:
        """A forward has written to the shard of a unit that is not running."""
        if copy := self._copies.get(bucket):
            copy.overwritten.add(param.position)
            self._writes.stop_watching(bucket, param)

    def outdate_retained_graph(self) -> None:
        """After a backward: the shards may change unseen before the graph has another."""
        self.outdated |= self._in_graph - self._copies.keys()

    def renew_outdated(self) -> None:
        """Have the backward compute with the shards as they are now, as one process would."""
        outdated, self.outdated = self.outdated, set()
        for bucket in filter(outdated.__contains__, reversed(self._buckets)):
            self.release(bucket)
            if bucket in self._in_graph:
                self.gathered_again(bucket, 0, self.clock)

    def fill_held(self, buckets: list[Bucket], since: int, clock: int) -> None:
        """Gather those of which Python holds a weight, which it may hand straight to C++."""
        for bucket in buckets:
            if (copy := self._copies.get(bucket)) is not None and copy.since > clock:
                copy.since = since  # or it would be freed as one that the backward has passed
            if not (copy and copy.filled) and are_held(bucket.slots):
                self.gathered_again(bucket, since, clock)
                self.weights(bucket.entire, grad_enabled=False)

    def is_lingering(self, tensor: Tensor) -> bool:
        """Whether it is on the memory of a weight that lingers."""
        if not (self._lingering and internals.has_storage(tensor)):
            return False
        slots = (slot for bucket in self._lingering for slot in bucket.slots if slot.lingers)
        with internals.without_subclass_functions():
            keys = {internals.storage_key(slot.weight) for slot in slots}
        return internals.storage_key(tensor) in keys

    def index_all(self) -> None:
        """Make every gathered weight recognisable. A checkpoint must be spared the same twice."""
        for bucket, copy in self._copies.items():
            if not copy.keys:
                self._index(bucket, copy)

    def gathered_again(self, bucket: Bucket, since: int, clock: int) -> Gathered:
        """A bucket for the backward of what ran at `clock`, on a copy made at `since`."""
        copy = self._copies.get(bucket)
        if copy is None:
            with internals.bookkeeping():
                for later in [b for b in self._idle() if self._copies[b].since > clock]:
                    self.release(later)
                copy = self._fetch(bucket, since)
        if copy.shared:
            copy.shared.use_on_current_stream()
        return copy.gathered

    def gather_rest(self) -> None:
        """Gather the sharded buckets that this forward has not used."""
        for bucket in self._buckets:
            if bucket.shard_wire and bucket not in self._copies:
                self._fetch(bucket, self.clock)

    def has(self, bucket: Bucket, param: ShardedParam) -> bool:
        """Whether `param` is gathered, and its shard has not changed since."""
        return bucket in self._copies and not self._copies[bucket].is_stale(_span_of(param))

    def current_copy(self, bucket: Bucket) -> Gathered | None:
        """Its gathered copy, unless the shards are known to have changed since."""
        copy = self._copies.get(bucket)
        return copy.gathered if copy and not copy.is_stale() else None

    def has_copies(self) -> bool:
        """Whether any bucket is gathered."""
        return bool(self._copies)

    def weight_for_loss(self, bucket: Bucket, param: ShardedParam) -> Tensor:
        """The weight of `param`, which is gathered, for use between passes."""
        copy = self._copies[bucket]
        if not copy.filled:
            self._fill(copy)
        self._writes.watch_again(bucket, copy.gathered)
        if copy.shared:
            copy.saved_directly = True
            copy.shared.use_on_current_stream()
        return param.slot.weight

    def settle_writes(self) -> None:
        """Bring to the shards what has been written to the weights so far."""
        self._writes.settle()

    def release(self, bucket: Bucket) -> None:
        """Let a bucket go, unless a running unit uses it."""
        if not self._in_use[bucket]:
            self._drop(bucket)

    def _drop(self, bucket: Bucket) -> None:
        if bucket in self._copies:
            self._evictable.pop(bucket, None)
            copy = self._copies.pop(bucket)
            try:
                self._detach(copy)
            finally:
                self._free(copy)
            if copy.shared and copy.saved_directly:
                # Its gradient shows when a forked stream is through with a weight, if it has one.
                pairs = zip(bucket.dtensors, copy.gathered.wholes, strict=True)
                self._source.outlast_backward(w for param, w in pairs if not param.requires_grad)

    def _fill(self, copy: Copy) -> None:
        """Give the weights the copy's memory. One that has it only takes on the shard's flags."""
        bucket, (wholes, versions, _, shown) = copy.bucket, copy.gathered
        with internals.without_subclass_functions():
            for param, whole, version in zip(bucket.params, wholes, versions, strict=True):
                if type(whole) is Tensor and whole._base is not None:  # the base is an alias
                    whole = wholes[param.position] = internals.data_of(whole)
                param.slot.owns_memory = not shown and whole is not param.local
                is_plain = type(whole) is Tensor and bucket.entire.is_plain
                param.slot.fill(whole if is_plain else param.values_for_weight(whole), version)
        copy.filled = True
        self._lingering.pop(bucket, None)

    def _free(self, copy: Copy) -> None:
        if copy.filled:
            bucket = copy.bucket
            with internals.bookkeeping(), internals.without_subclass_functions():
                each.call(WeightSlot.free, bucket.slots, copy.gathered.wholes)
            if any(each.read(bucket.slots, "lingers")):
                self._lingering[bucket] = None
            self._writes.note_freed(bucket)
            torch.clear_autocast_cache()  # it would keep a cast of each leaf

    def _free_lingering(self) -> None:
        """Free the weights whose aliases are gone by now."""
        for bucket in list(self._lingering):
            with internals.bookkeeping(), internals.without_subclass_functions():
                each.call(WeightSlot.free, [slot for slot in bucket.slots if slot.lingers])
            if not any(each.read(bucket.slots, "lingers")):
                del self._lingering[bucket]

    def release_after_backward(self, bucket: Bucket) -> None:
        """Let go of a bucket whose gradients are in, unless the user wants it kept."""
        if self._lingering:  # autograd still held the last bucket's last weight, in its hook
            self._free_lingering()
        # A recomputation in the first half of a unit would gather the second again. What a root
        # with inner units recomputes is its head, in a chunked loss, and that is over by now.
        needed_again = bucket.is_tail and bucket in self._ever_recomputed
        if needed_again and not _is_inner(bucket):
            needed_again = not any(map(_is_inner, self._buckets))
        if not (self._is_retained(bucket) or needed_again):
            self.release(bucket)
            if bucket.tail is not None and bucket.tail not in self.kept:
                self.release(bucket.tail)

    def end_pass(self, *, keep: bool, for_loss: bool = False) -> None:
        """Let copies go. With `keep` a backward may follow, and with `for_loss` a loss."""
        self.unit_in_backward = None
        self._writes.end_pass()
        for bucket, copy in list(self._copies.items()):
            self._detach(copy)
            is_wanted = keep or (for_loss and any(unit.stays_whole for unit in bucket.units))
            if not self._is_retained(bucket) and (not is_wanted or bucket.reshard):
                self.release(bucket)
        self._free_lingering()

    def kept_copies(self) -> dict[Bucket, list[Tensor]]:
        """The wholes that have been kept, where nothing is known to have changed them."""
        return {
            bucket: copy.gathered.wholes
            for bucket, copy in self._copies.items()
            if bucket in self.kept and not (copy.gathered.shown or copy.is_stale())
        }

    def keep(self, buckets: frozenset[Bucket], intact: Collection[int]) -> None:
        """Keep `buckets` from now on. Only `intact` copies of earlier passes are used again."""
        for bucket in self.kept | buckets:
            if bucket.index not in intact or bucket not in buckets:
                self.release(bucket)
        self.kept = buckets

    def keep_only(self, buckets: frozenset[Bucket]) -> None:
        """Keep no others beyond their next use."""
        self.kept &= buckets

    def reshard_after_forward(self, bucket: Bucket) -> None:
        """Let a bucket go if its units ask for that."""
        if bucket.reshard and bucket not in self.kept:
            self.release(bucket)

    def begin_forward(self, grad_enabled: bool, *, graphs_alive: bool, checked: bool) -> None:
        """Let old copies go unless they are kept or `checked`: not every write to a shard shows."""
        self._activation_bytes = self._bytes_before_head = 0
        if not graphs_alive:
            self._in_graph, self.outdated = set(), set()
        for bucket, copy in list(self._copies.items()):
            if (
                not (self._is_retained(bucket) or (checked and bucket.shard_wire))
                or copy.is_stale()
            ):
                self.release(bucket)
        self._free_lingering()
        for bucket in self._buckets:
            bucket.gathers = 0
        # Without handles each graph holds its own weights: only one small model's are harmless.
        self.saving = grad_enabled and (graphs_alive or not self._fits_whole())

    def begin_backward(self) -> None:
        """Have recomputations save handles, and watch the weights that the forward has left."""
        self.saving = True
        for bucket, copy in self._copies.items():
            if copy.filled and not copy.weights:
                self._writes.watch_again(bucket, copy.gathered)

    def count_activation(self, tensor: Tensor) -> None:
        """Count a tensor that the forward saves."""
        self._activation_bytes += tensor.numel() * tensor.element_size()

    def has_large_activations(self) -> bool:
        """Whether this rank's leave no memory to spare. Their backward can hide a gather, too."""
        return self._activation_bytes > 2 * self._keep_bytes

    def is_large_output(self, output: object) -> bool:
        """Whether the loss will set the peak, as one on logits does: it makes two more like them.

        A loss inside the model shows in what was saved after the last inner unit.
        """
        if not (self._evictable and self.has_large_activations()):
            return False
        units = next(reversed(self._evictable)).units
        last = sum(each.nbytes for each in self._evictable if each.units == units)
        tensors = (each for each in internals.flatten(output) if isinstance(each, Tensor))
        returned = sum(t.numel() * t.element_size() for t in tensors)
        saved = self._activation_bytes - self._bytes_before_head
        return max(returned, saved) > max(last // 2, self._keep_bytes)

    def adapt(self, large_activations: bool, large_output: bool) -> None:
        """Keep less if any rank's activations are large: all must want the same gathers."""
        if self.saving:
            self.large_activations, self.large_output = large_activations, large_output
            if large_activations and self._evictable:
                last = None if large_output else next(reversed(self._evictable)).units
                for bucket in [b for b in self._evictable if b.units != last]:
                    if _is_inner(bucket):  # a loss may read the root's
                        self.release(bucket)

    def drop_near_copies(self) -> None:
        """Let go of what a forward left for its backward under an integer reshard_after_forward."""
        self.near_pieces.clear()

    def invalidate(self, spare: Callable[[Bucket], object] | None = None) -> list[Copy]:
        """Let every copy go, because the shards may change or the pass has failed. Returns them.

        Those that it is to `spare` will be checked before they are used again.
        """
        self.unit_in_backward = None
        self._writes.forget()
        for copy in (copies := list(self._copies.values())):
            self._detach(copy)
            if not (spare and spare(copy.bucket)):
                self.release(copy.bucket)
        self._free_lingering()
        return copies

    def _is_retained(self, bucket: Bucket) -> bool:
        return bucket in self.kept or bucket.is_retained

    def _fits_whole(self) -> bool:
        choices = [(each.reshard, each.nbytes) for each in self._buckets if each not in self.kept]
        free = sum(nbytes for reshard, nbytes in choices if reshard is None)
        return free <= self._keep_bytes and not any(reshard for reshard, _ in choices)

    def _fetch(self, bucket: Bucket, since: int) -> Copy:
        self._writes.before_gather(bucket)
        gathered = self._source.gather(bucket)
        while not gathered.is_current(bucket):  # written to since it was prefetched
            gathered = self._source.gather(bucket)
        if bucket in self._lingering and not gathered.shown:
            with self._home.entered(), internals.without_subclass_functions():
                for param, whole in zip(bucket.params, gathered.wholes, strict=True):
                    if param.slot.lingers and whole is not param.local:
                        gathered.wholes[param.position] = param.slot.copy_into_lingering(whole)
            self._home.adopt(gathered.wholes)
        shared = self._home.share(gathered.wholes)
        copy = self._copies[bucket] = Copy(bucket, gathered, since, shared)
        if bucket.reshard is not False and not self._is_retained(bucket):
            self._evictable[bucket] = None
        return copy

    def _make_room(self) -> None:
        spare = 0 if self.large_activations else self._keep_bytes
        for bucket in reversed(self._idle()):
            if bucket.reshard or (spare := spare - bucket.nbytes) < 0:
                self.release(bucket)

    def _idle(self) -> list[Bucket]:
        """Those that may make room for another, the least recently used first."""
        busy = self.unit_in_backward
        return [b for b in self._evictable if not (self._in_use[b] or busy in b.units)]

    def _index(self, bucket: Bucket, copy: Copy) -> None:
        for param, whole in zip(bucket.params, copy.gathered.wholes, strict=True):
            if whole is not param.local:  # a shard that serves as the weight stays anyway
                for number, leaf in enumerate(internals.leaves(whole)):
                    copy.keys.append(key := internals.storage_key(leaf))
                    self.by_storage[key] = (param, number, copy)

    def _detach(self, copy: Copy) -> None:
        """Forget what the copy did in this pass."""
        for key in copy.keys:
            self.by_storage.pop(key, None)
        copy.keys, copy.weights = [], {}
        self._writes.release(copy.bucket)


def _is_inner(bucket: Bucket) -> bool:
    return bucket.units[0].parent is not None


def _span_of(param: ShardedParam) -> slice:
    return slice(param.position, param.position + 1)
