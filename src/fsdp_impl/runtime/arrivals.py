"""Finding out when autograd is through with a bucket.

[Note: When a bucket is reduced]
Weights are leaves, so autograd accumulates their gradients and the engine adds no node to the
graph. Each weight has one lasting hook, which reports that its gradient has *arrived*. At a
bucket's first arrival, autograd is asked how many of its weights this backward will reach. At the
last, the gradients are taken out of `.grad`, their reduction starts, and the weights are freed.

A bucket *waits* instead where more may be to come:

- The arrivals are of an inner backward. A reentrant checkpoint runs one, and a tiled layer runs
  one for each tile.
- The model has hooks of its own on the weights, which may still look at `.grad`.
- They come from a loss, before the model's backward has begun; see [Note: Weights in a loss].
- Some weights are frozen, and may be needed for the gradient of the unit's input.

It waits until the backward is seen in another unit, or ends. A gradient that comes even later is
reduced too, at the cost of a second reduction.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.structure import Structure
from fsdp_impl.model.unit import Unit
from fsdp_impl.runtime.backward import Backward
from fsdp_impl.runtime.streams import HomeStream

Versions = dict[Bucket, list[int]]  # of the shards that one forward has gathered


class Listener(Protocol):
    """Who acts on the arrivals: `Passes`."""

    def current_backward(self) -> Backward:
        """The open backward, which begins now if there is none."""

    def postpones(self, param: ShardedParam) -> bool:
        """Whether the gradient of `param` opens no backward."""

    def finish_with(self, bucket: Bucket) -> None:
        """Free a bucket and start to reduce its gradients."""


class Arrivals:
    """Counts the gradients of one root's weights. See [Note: When a bucket is reduced]."""

    def __init__(self, structure: Structure, listener: Listener, home: HomeStream) -> None:
        self._structure, self._listener, self._home = structure, listener, home
        self.recomputed: set[Bucket] = set()  # used where a reentrant checkpoint may use them again
        self.versions: Versions = {}  # of the last forward that may have a backward
        self._latest = self.versions  # the same, or those of the forward that is running
        self._grad_enabled = False  # in the forward that is running
        self._expected: set[Bucket] = set()  # used in a graph, and not arrived yet
        self._joined: list[Versions] = []  # of the forwards that this backward has entered
        self._missing: dict[tuple[int | None, Bucket], int] = {}  # by backward call
        self._node: int | None = None  # in which the outermost backward was last seen
        self._waiting: dict[Bucket, int | None] = {}  # with the node whose inner backward it was
        self._stale: set[ShardedParam] = set()

    @cached_property
    def token(self) -> Tensor:
        """What an output depends on if it depends on no weight, so that it has a backward too."""
        with internals.bookkeeping():
            device = self._structure.device
            return torch.empty(0, dtype=torch.float32, device=device, requires_grad=True)

    def begin_forward(self, grad_enabled: bool) -> None:
        """Note whether the forward that begins may have a backward."""
        self._grad_enabled, self._latest = grad_enabled, {}
        if grad_enabled:
            self.versions = self._latest

    def end_forward(self) -> None:
        """From now on a backward is not of the forward's own making."""
        self._latest = self.versions

    def note_use(self, bucket: Bucket, versions: list[int], grad_enabled: bool) -> None:
        """Note a use in a forward. One without gradients may be a reentrant checkpoint's."""
        self._latest[bucket] = versions
        if self._grad_enabled:
            (self._expected if grad_enabled else self.recomputed).add(bucket)

    def join(self, versions: Versions) -> None:
        """The backward has reached the output of the forward that had these `versions`."""
        self._joined.append(versions)

    @property
    def has_joined(self) -> bool:
        """Whether the backward has reached the output of any forward."""
        return bool(self._joined)

    def end_backward(self, *, suspended: bool = False) -> None:
        """Forget the pass. One that is only `suspended` goes on counting when it resumes."""
        self._waiting.clear()
        self.recomputed.clear()
        if not suspended:
            self._expected, self._joined, self._missing, self._stale = set(), [], {}, set()

    def is_reached(self) -> bool:
        """Whether the backward call that is running leads to any weight."""
        buckets = reversed(self._structure.buckets)
        return any(map(_count_reached, buckets)) or internals.count_reached([self.token]) > 0

    def arrive(self, bucket: Bucket, param: ShardedParam) -> None:
        """Count the gradient of `param`, which is in its weight's `.grad` unless there is none."""
        key = internals.graph_task(), bucket
        if self._home.stream is not None:
            self._home.catch_up([internals.grad_of_weight(param.slot.weight)])
        if self._missing.get(key, 0) > 1 and not self._stale:
            self._missing[key] -= 1  # neither the first nor the last, and nothing to look at
            return
        try:
            self._refuse_second_order(param)
            listener = self._listener
            backward = None if listener.postpones(param) else listener.current_backward()
            if key not in self._missing:
                self._missing[key] = _count_reached(bucket)
                self._find_stale(bucket)
            if param in self._stale and param.slot.weight.grad is not None:
                raise modified_before_backward(param)
        except BaseException:
            param.slot.weight.grad = None
            raise
        self._missing[key] -= 1
        if not self._missing[key]:
            del self._missing[key]
            if backward is None:
                self._waiting[bucket] = None
                return
            with internals.bookkeeping():
                self._through(bucket, is_outermost=key[0] == backward.task)

    def move_on(self, unit: Unit, *, is_outermost: bool) -> None:
        """The backward is in `unit` now, so finish with the buckets that wait outside it."""
        around = set(_lineage(unit)) if self._waiting else set()
        if is_outermost:
            self._node = internals.running_node()
        for bucket, node in list(self._waiting.items()):
            if is_outermost:
                more_tiles = node is not None and node == self._node
            else:  # a tiled layer's hooks count on `.grad` from one tile to the next
                more_tiles = _has_users_hooks(bucket)
            if more_tiles or not around.isdisjoint(bucket.units):
                continue
            if bucket not in self._expected or (is_outermost and not _count_reached(bucket)):
                del self._waiting[bucket]
                self._listener.finish_with(bucket)

    def _through(self, bucket: Bucket, *, is_outermost: bool) -> None:
        self.move_on(bucket.units[0], is_outermost=is_outermost)
        if is_outermost:
            self._expected.discard(bucket)
        all_trainable = len(bucket.entire.trainable) == len(bucket.params)
        is_final = is_outermost and all_trainable and bucket not in self.recomputed
        if is_final and not _has_users_hooks(bucket):
            self._waiting.pop(bucket, None)
            self._listener.finish_with(bucket)
        else:
            self._waiting[bucket] = None if is_outermost else self._node

    def _find_stale(self, bucket: Bucket) -> None:
        now = internals.versions_of(bucket.dtensors)
        for versions in self._joined or [self._latest]:
            if (then := versions.get(bucket, now)) != now:
                changes = zip(bucket.params, then, now, strict=True)
                self._stale.update(param for param, old, new in changes if old != new)

    def _refuse_second_order(self, param: ShardedParam) -> None:
        if torch.is_grad_enabled():
            raise FSDPError(
                f"Gradients of sharded parameters such as {param.name} cannot be "
                "differentiated again. Use create_graph=True only in torch.autograd.grad with "
                "respect to inputs, or keep those parameters in ignored_params."
            )


def modified_before_backward(param: ShardedParam) -> FSDPError:
    return FSDPError(
        f"{param.name} was modified by an inplace operation, such as an optimizer step, "
        "between a forward and its backward. Run the backward first, or the forward again."
    )


def _count_reached(bucket: Bucket) -> int:
    return internals.count_reached(bucket.weights())


def _has_users_hooks(bucket: Bucket) -> bool:
    weights: list[Tensor] = bucket.weights()
    after_ours = (len(hooks) > 1 for hooks in internals.accumulation_hooks(weights) if hooks)
    return bool(internals.gradient_hooks(weights)) or any(after_ours)


def _lineage(unit: Unit | None) -> Iterable[Unit]:
    while unit is not None:
        yield unit
        unit = unit.parent
