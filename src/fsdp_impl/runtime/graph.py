"""The three autograd nodes between sharded parameters and the weights that a forward uses.

    parameters -> Collect -> Reduce (one a bucket) -> Use (one a unit) -> weights

Only empty tokens flow between them: the edges are there so that autograd does the counting.
Going backward, Use takes a unit's gradients. Reduce runs after the last Use of its bucket and
launches the reduction. Collect runs last of all, ends the pass with the other ranks and hands
gradients to the parameters, also to those of units that only other ranks ran.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import Function

from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.bucket import Bucket, Part
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.runtime.backward import accumulate_through_autograd

if TYPE_CHECKING:
    from fsdp_impl.ops.gather import Gathered
    from fsdp_impl.runtime.passes import Tree


class Graph:
    """Makes the nodes of one tree. It holds them weakly: a forward's graph dies with its output."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.root: Tensor | None = None  # Collect's token, during a forward
        self.recomputed: set[Bucket] = set()  # used where a reentrant checkpoint may use them again
        self._tokens: weakref.WeakValueDictionary[Bucket | None, Tensor]
        self._tokens = weakref.WeakValueDictionary()
        self._grad_enabled = False

    def begin_forward(self, grad_enabled: bool) -> None:
        # Forwards that share a backward share Collect. Sharing Reduce too gives one reduction, as
        # reproducible mode needs, but keeps whole gradients until the first forward's turn.
        root = self._tokens.get(None)
        if not self._tree.options.reproducible:
            self._tokens.clear()
        slots = [slot for part in self._tree.parts for slot in part.trainable]
        if root is None and slots:
            root = _Collect.apply(self._tree, slots, *(slot.param for slot in slots))
        if root is not None:
            self._tokens[None] = root
        self.root, self._grad_enabled = root, grad_enabled

    def forget(self, *, but_root: bool = False) -> None:
        """New forwards get new nodes; autograd would run reused ones late."""
        root = self._tokens.get(None)
        self._tokens.clear()
        if but_root and root is not None:
            self._tokens[None] = root
        self.recomputed.clear()

    def awaits(self, bucket: Bucket) -> bool:
        return bucket in self._tokens

    def note_use(self, bucket: Bucket, grad_enabled: bool) -> None:
        if self._grad_enabled and not grad_enabled:
            self.recomputed.add(bucket)

    def weights(
        self, part: Part, gathered: Gathered, recomputing: bool
    ) -> dict[ShardedParam, Tensor]:
        wholes = gathered.wholes
        weights = {slot: slot.weight_from(wholes[slot.position]) for slot in part.slots}
        if part.trainable:
            # A reentrant checkpoint runs a backward of its own, which must stop at Use.
            loose = recomputing or self.root is None
            token = _token(self._tree).requires_grad_() if loose else self._token_of(part.bucket)
            trained = [weights[slot] for slot in part.trainable]
            attached = _Use.apply(token, self._tree, part, trained, gathered.versions)
            # A tail need not wait for the rest of its unit, unless that may need a frozen weight.
            if part.is_tail and len(trained) == len(weights):
                internals.run_when_ready(attached[0], token)
            weights.update(zip(part.trainable, attached, strict=True))
        return weights

    def _token_of(self, bucket: Bucket) -> Tensor:
        token = self._tokens.get(bucket)
        if token is None:
            token = self._tokens[bucket] = _Reduce.apply(self.root, self._tree, bucket)
        return token


def refuse_stale(slot: ShardedParam, version: int) -> None:
    if internals.version_of(slot.param) != version:
        raise FSDPError(
            f"{slot.name} was modified by an inplace operation, such as an optimizer step, between "
            "a forward and its backward. Run the backward first, or the forward again."
        )


def _token(tree: Tree) -> Tensor:
    """On the compute device, so that autograd runs all the nodes on one thread."""
    return torch.empty(0, dtype=torch.float32, device=tree.device)


class _Use(Function):
    @staticmethod
    def forward(
        ctx: Any, token: Tensor, tree: Tree, part: Part, weights: list[Tensor], versions: list[int]
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.state = token, tree, part, part.trainable, versions
        return tuple(weights)

    @staticmethod
    @internals.outside_compiler
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        token, tree, part, slots, versions = ctx.state
        if torch.is_grad_enabled():
            raise FSDPError(
                f"Gradients of sharded parameters such as {slots[0].name} cannot be "
                "differentiated again. Use create_graph=True only in torch.autograd.grad with "
                "respect to inputs, or keep those parameters in ignored_params."
            )
        bucket = part.bucket
        with internals.bookkeeping():
            backward = tree.backward()
            for slot, gradient in zip(slots, gradients, strict=True):
                if gradient is not None:
                    refuse_stale(slot, versions[slot.position])
            backward.receive(slots, gradients)
            reduce_follows = tree.graph.awaits(bucket) and bucket not in backward.flushed
            if token.is_leaf and not reduce_follows and part is _first_trainable(bucket):
                tree.finish_with(bucket)
        return _token(tree), None, None, None, None


def _first_trainable(bucket: Bucket) -> Part | None:
    return next((part for part in bucket.parts if part.trainable), None)


class _Reduce(Function):
    @staticmethod
    def forward(ctx: Any, root: Tensor, tree: Tree, bucket: Bucket) -> Tensor:
        ctx.state = root, tree, bucket
        return _token(tree)

    @staticmethod
    @internals.outside_compiler
    def backward(ctx: Any, token: Tensor) -> Any:
        _, tree, bucket = ctx.state
        with internals.bookkeeping():
            tree.finish_with(bucket)
        return token, None, None


class _Collect(Function):
    @staticmethod
    def forward(ctx: Any, tree: Tree, slots: list[ShardedParam], *params: Tensor) -> Tensor:
        ctx.state = tree, slots
        return _token(tree)

    @staticmethod
    @internals.outside_compiler
    def backward(ctx: Any, token: Tensor) -> Any:
        tree, slots = ctx.state
        with internals.bookkeeping():
            finished = tree.collect()
        for slot in slots:
            if hooks := internals.gradient_hooks(slot.param):
                hooks.update({key: _SkipNone.around(hook) for key, hook in hooks.items()})
        gradients = [finished.pop(slot, None) for slot in slots]
        accumulate_through_autograd(finished)
        return None, None, *gradients


class _SkipNone:
    """Collect has an edge to every parameter, but an unused one's hook must not be called."""

    def __init__(self, hook: Callable[[Tensor], Any]) -> None:
        self._hook = hook

    @classmethod
    def around(cls, hook: Callable[[Tensor], Any]) -> _SkipNone:
        return hook if isinstance(hook, cls) else cls(hook)

    def __call__(self, gradient: Tensor | None) -> Any:
        return None if gradient is None else self._hook(gradient)
