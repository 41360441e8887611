"""Which buckets are gathered right now, and when each is let go.

Letting go only drops a reference. Whoever still holds a weight keeps a valid tensor.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.model.bucket import Bucket, Part
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.structure import Structure
from fsdp_impl.model.weight import Weight
from fsdp_impl.ops.gather import Gathered
from fsdp_impl.runtime.audit import Audit
from fsdp_impl.runtime.graph import Graph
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
    weights: dict[tuple[Part, bool], dict[ShardedParam, Tensor]] = field(default_factory=dict)
    keys: list[int] = field(default_factory=list)

    def is_stale(self, span: slice = slice(None)) -> bool:
        """Whether a shard at these positions has been written to since."""
        return internals.versions_of(self.bucket.dtensors[span]) != self.gathered.versions[span]


class Residency:
    """The gathered copies of one root's buckets."""

    def __init__(
        self, structure: Structure, source: Source, graph: Graph, audit: Audit, home: HomeStream
    ) -> None:
        self._source, self._graph, self._home = source, graph, home
        self._writes = Writes(audit, home)
        self._buckets, self._keep_bytes = structure.buckets, structure.settings.sizes.keep
        self.clock = 0  # counts entries into units; a backward runs it down again
        self.saving = False  # whether autograd is given handles to save, in place of weights
        self.large_activations = self.large_output = False  # on any rank, in the last forward
        self.by_storage: dict[int, tuple[ShardedParam, int, Copy]] = {}
        self.near_pieces: dict[Bucket, list[Tensor]] = {}  # see `Bucket.near_wire`
        self._activation_bytes = 0  # saved by this forward so far
        self._in_use: Counter[Bucket] = Counter()
        self._ever_recomputed: set[Bucket] = set()
        self._recomputed: WeakValueDictionary[ShardedParam, Tensor] = WeakValueDictionary()
        self._copies: dict[Bucket, Copy] = {}
        self._kept: set[Bucket] = set()  # by `keep_gathered`
        self._evictable: dict[Bucket, None] = {}  # the least recently used first

    def enter(self, buckets: list[Bucket]) -> None:
        """Keep the buckets of a unit that is called, until `leave`."""
        self.clock += 1
        for bucket in buckets:
            self._in_use[bucket] += 1

    def leave(self, buckets: list[Bucket]) -> None:
        """Allow the buckets of a unit that returns to be let go."""
        for bucket in buckets:
            self._in_use[bucket] -= 1

    def weights(
        self, part: Part, grad_enabled: bool, needed: ShardedParam | None = None
    ) -> dict[ShardedParam, Tensor]:
        """The weights of `part` for a forward, or a recomputation of one. It gathers if need be.

        The one that is `needed`, by default each, is as its shard is now. Those of the bucket's
        other parts may be among them.
        """
        bucket, graph, recomputing = part.bucket, self._graph, self._source.recomputing
        copy = self._copies.get(bucket)
        if copy is None or copy.is_stale(_span_of(needed) if needed else part.span):
            self._drop(bucket)
            self._make_room()
            copy = self._fetch(bucket, self.clock)
        elif bucket in self._evictable:
            self._evictable[bucket] = self._evictable.pop(bucket)
        if recomputing:
            self._ever_recomputed.add(bucket)
        else:
            graph.note_use(bucket, grad_enabled)
            part = bucket.entire
        weights = copy.weights.get((part, recomputing))
        if weights is None:
            with torch.enable_grad():
                weights = graph.weights(part, copy.gathered, recomputing)
            if recomputing:
                weights = {p: self._as_given_before(p, weight) for p, weight in weights.items()}
            copy.weights[part, recomputing] = weights
            self._writes.watch(bucket, copy.gathered, weights, audited=not recomputing)
        if recomputing and internals.in_custom_function():
            # It may ask for gradients with respect to the weights that its forward was given.
            for param in part.trainable:
                held = param.held_weight(copy.gathered.wholes[param.position])
                weights = weights if held is None else {**weights, param: held}
        if not copy.keys and (self.saving or internals.current_saved_tensor_hooks()):
            self._index(bucket, copy)
        copy.saved_directly |= grad_enabled and not copy.keys
        if copy.shared:
            copy.shared.use_on_current_stream()
        return weights

    def _as_given_before(self, param: ShardedParam, weight: Tensor) -> Tensor:
        """The weight that a recomputation still holds, though its bucket was let go meanwhile."""
        if type(weight) is not Weight:
            return weight
        earlier = self._recomputed.get(param)
        if earlier is None or _state_of(earlier) != _state_of(weight):
            earlier = self._recomputed[param] = weight
        else:
            internals.set_data(earlier, weight)
        return earlier

    def renew_held_weights(self, grad_enabled: bool) -> None:
        """Gather the weights that the model has kept from earlier, since it may read them now."""
        for part in [bucket.entire for bucket in self._buckets if bucket.entire.is_held()]:
            self.weights(part, grad_enabled)

    def index_all(self) -> None:
        """Make the weights of running units recognisable, for hooks that begin inside them."""
        for bucket, copy in self._copies.items():
            if not copy.keys and self._in_use[bucket]:
                self._index(bucket, copy)

    def gathered_again(self, bucket: Bucket, since: int, clock: int) -> Gathered:
        """A bucket for the backward of what ran at `clock`, on a copy made at `since`."""
        copy = self._copies.get(bucket)
        if copy is None:
            with internals.bookkeeping():
                for later in [b for b in self._evictable if self._copies[b].since > clock]:
                    self.release(later)
                copy = self._fetch(bucket, since)
        if copy.shared:
            copy.shared.use_on_current_stream()
        return copy.gathered

    def has(self, bucket: Bucket, param: ShardedParam) -> bool:
        """Whether `param` is gathered, and its shard has not changed since."""
        return bucket in self._copies and not self._copies[bucket].is_stale(_span_of(param))

    def release(self, bucket: Bucket) -> None:
        """Let a bucket go, unless a running unit uses it."""
        if not self._in_use[bucket]:
            self._drop(bucket)

    def _drop(self, bucket: Bucket) -> None:
        if bucket in self._copies:
            self._evictable.pop(bucket, None)
            self._detach(copy := self._copies.pop(bucket))
            if copy.shared and copy.saved_directly:
                # Its gradient shows when a forked stream is through with a weight, if it has one.
                pairs = zip(bucket.dtensors, copy.gathered.wholes, strict=True)
                self._source.outlast_backward(w for param, w in pairs if not param.requires_grad)

    def release_after_backward(self, bucket: Bucket) -> None:
        """Let go of a bucket whose gradients are in, unless the user wants it kept."""
        # A recomputation in the first half of a unit would gather the second again.
        needed_again = bucket.is_tail and bucket in self._ever_recomputed
        if not (self._is_retained(bucket) or needed_again):
            self.release(bucket)
            if bucket.tail is not None and bucket.tail not in self._kept:
                self.release(bucket.tail)

    def end_pass(self, *, keep: bool) -> None:
        """Let copies go. With `keep`, a backward may follow, which starts with the last used."""
        self._writes.end_pass()
        self._recomputed.clear()
        for bucket, copy in list(self._copies.items()):
            self._detach(copy)
            if not self._is_retained(bucket) and (not keep or bucket.reshard):
                self.release(bucket)

    def kept_copies(self) -> dict[Bucket, list[Tensor]]:
        """The wholes that `keep_gathered` has left, where nothing is known to have changed them."""
        return {
            bucket: copy.gathered.wholes
            for bucket, copy in self._copies.items()
            if bucket in self._kept and not (copy.gathered.shown or copy.is_stale())
        }

    def keep(self, buckets: set[Bucket], intact: set[int]) -> None:
        """Keep `buckets` from now on. Only `intact` copies of earlier passes are used again."""
        for bucket in self._kept | buckets:
            if bucket.index not in intact or bucket not in buckets:
                self.release(bucket)
        self._kept = buckets

    def reshard_after_forward(self, bucket: Bucket) -> None:
        """Let a bucket go if its units ask for that."""
        if bucket.reshard and bucket not in self._kept:
            self.release(bucket)

    def begin_forward(self, grad_enabled: bool, *, graphs_alive: bool) -> None:
        """Let old copies go, but for those kept on request: not every write to a shard shows."""
        self._activation_bytes = 0
        self._recomputed.clear()
        for bucket, copy in list(self._copies.items()):
            if not self._is_retained(bucket) or copy.is_stale():
                self.release(bucket)
        for bucket in self._buckets:
            bucket.gathers = 0
        # Without handles each graph holds its own weights: only one small model's are harmless.
        self.saving = grad_enabled and (graphs_alive or not self._fits_whole())

    def begin_backward(self) -> None:
        """Have recomputations save handles."""
        self.saving = True

    def count_activation(self, tensor: Tensor) -> None:
        """Count a tensor that the forward saves."""
        self._activation_bytes += tensor.numel() * tensor.element_size()

    def has_large_activations(self) -> bool:
        """Whether this rank's leave no memory to spare. Their backward can hide a gather, too."""
        return self._activation_bytes > 2 * self._keep_bytes

    def is_large_output(self, output: object) -> bool:
        """Whether a loss on it, which makes two more like it, will set the peak. Logits are so."""
        if not (self._evictable and self.has_large_activations()):
            return False
        units = next(reversed(self._evictable)).units
        last = sum(each.nbytes for each in self._evictable if each.units == units)
        tensors = (each for each in internals.flatten(output) if isinstance(each, Tensor))
        return sum(t.numel() * t.element_size() for t in tensors) > max(last // 2, self._keep_bytes)

    def adapt(self, large_activations: bool, large_output: bool) -> None:
        """Keep less if any rank's activations are large: all must want the same gathers."""
        if self.saving:
            self.large_activations, self.large_output = large_activations, large_output
            if large_activations and self._evictable:
                last = None if large_output else next(reversed(self._evictable)).units
                for bucket in [each for each in self._evictable if each.units != last]:
                    if bucket.units[0].parent is not None:  # a loss may read the root's
                        self.release(bucket)

    def drop_near_copies(self) -> None:
        """Let go of what a forward left for its backward under an integer reshard_after_forward."""
        self.near_pieces.clear()

    def invalidate(self) -> list[Copy]:
        """Let every copy go, because the shards may change or the pass has failed. Returns them."""
        self._writes.forget()
        for copy in (copies := list(self._copies.values())):
            self._detach(copy)
            self.release(copy.bucket)
        return copies

    def _is_retained(self, bucket: Bucket) -> bool:
        if bucket in self._kept:
            return True
        return not bucket.reshard and not all(u.reshard_after_backward for u in bucket.units)

    def _fits_whole(self) -> bool:
        choices = [(each.reshard, each.nbytes) for each in self._buckets if each not in self._kept]
        free = sum(nbytes for reshard, nbytes in choices if reshard is None)
        return free <= self._keep_bytes and not any(reshard for reshard, _ in choices)

    def _fetch(self, bucket: Bucket, since: int) -> Copy:
        self._writes.before_gather(bucket)
        gathered = self._source.gather(bucket)
        while not gathered.is_current(bucket):  # written to since it was prefetched
            gathered = self._source.gather(bucket)
        if not gathered.shown and bucket.entire.is_held():
            with self._home.entered():
                pairs = zip(bucket.params, gathered.wholes, strict=True)
                gathered.wholes[:] = [param.move_under_held_weight(whole) for param, whole in pairs]
            self._home.adopt(gathered.wholes)
        shared = self._home.share(gathered.wholes)
        copy = self._copies[bucket] = Copy(bucket, gathered, since, shared)
        if bucket.reshard is not False and not self._is_retained(bucket):
            self._evictable[bucket] = None
        return copy

    def _make_room(self) -> None:
        spare = 0 if self.large_activations else self._keep_bytes
        for bucket in reversed(list(self._evictable)):
            if not self._in_use[bucket] and (
                bucket.reshard or (spare := spare - bucket.nbytes) < 0
            ):
                self.release(bucket)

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


def _span_of(param: ShardedParam) -> slice:
    return slice(param.position, param.position + 1)


def _state_of(weight: Tensor) -> tuple[bool, int]:
    return weight.requires_grad, internals.version_of(weight)
