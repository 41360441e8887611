"""The three autograd nodes between sharded parameters and the weights that a forward uses.

    parameters -> Collect -> Reduce (one a bucket) -> Use (one a bucket) -> weights

Only empty tokens flow between them: the edges are there so that autograd does the counting.
Going backward, Use takes a bucket's gradients. Reduce runs after the last Use of its bucket and
launches the reduction. Collect runs last of all, ends the pass with the other ranks and hands
gradients to the parameters, also to those of units that only other ranks ran.

A custom Function may return a gradient in a buffer that it fills again for the next layer. So until
a backward has shown that a weight's gradient is not one, it has a Use of its own, which copies it.
A recomputation makes a Use for each unit.
"""

from __future__ import annotations

import weakref
from itertools import chain, compress, repeat
from operator import not_
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import Function
from torch.distributed.tensor import DTensor

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.resting import will_run
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.bucket import Bucket, Part
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.structure import Structure
from fsdp_impl.model.weight import adopt_each
from fsdp_impl.ops.gather import Gathered
from fsdp_impl.runtime import parameter_hooks
from fsdp_impl.runtime.backward import Backward, Finished, accumulate_through_autograd


class Listener(Protocol):
    """Whom the nodes call as autograd runs them: `Passes`."""

    def current_backward(self) -> Backward:
        """Use gives its gradients to this."""

    def finish_with(self, bucket: Bucket) -> None:
        """Reduce calls it."""

    def collect(self) -> Finished:
        """Collect calls it."""


class Graph:
    """Makes the nodes of one root. It holds them weakly: a forward's graph dies with its output."""

    def __init__(self, structure: Structure, listener: Listener) -> None:
        self.listener, self._structure = listener, structure
        self.recomputed: set[Bucket] = set()  # used where a reentrant checkpoint may use them again
        self.keeps_weights_apart = False  # so that autograd can find one's gradient by itself
        self._root: Tensor | None = None  # Collect's token, during a forward
        self._tokens: weakref.WeakValueDictionary[Bucket | None, Tensor]
        self._tokens = weakref.WeakValueDictionary()
        self._grad_enabled = False
        self._copied: dict[ShardedParam, list[weakref.ref[Any]]] = {}  # the originals' storages

    def begin_forward(self, grad_enabled: bool) -> None:
        """Make Collect, unless an earlier forward whose backward is still to come has one."""
        # Sharing Reduce too gives one reduction, as reproducible mode needs, but keeps whole
        # gradients until the first forward's turn.
        root = self._tokens.get(None)
        if not self._structure.options.reproducible:
            self._tokens.clear()
        params = list(chain(*each.read(self._structure.buckets, "entire.trainable")))
        if root is None and params:
            with torch.enable_grad():
                root = _Collect.apply(self, params, *each.read(params, "dtensor"))
        if root is not None:
            self._tokens[None] = root
        self._root, self._grad_enabled = root, grad_enabled

    def end_forward(self) -> Tensor | None:
        """Let go of Collect's token. Returns it if the forward may have a backward."""
        root, self._root = self._root, None
        return root if self._grad_enabled else None

    def forget(self, *, but_root: bool = False) -> None:
        """Give new forwards new nodes, since autograd would run reused ones late."""
        root = self._tokens.get(None)
        self._tokens.clear()
        if but_root and root is not None:
            self._tokens[None] = root
        self.recomputed.clear()

    def awaits(self, bucket: Bucket) -> bool:
        """Whether a Reduce of `bucket` is in a graph that still lives."""
        return bucket in self._tokens

    def is_reached(self) -> bool:
        """Whether the backward call that is running leads to Collect."""
        root = self._tokens.get(None)
        return root is not None and will_run(root.grad_fn)

    def note_use(self, bucket: Bucket, grad_enabled: bool) -> None:
        """Note a use in a forward. One without gradients may be a reentrant checkpoint's."""
        if self._grad_enabled and not grad_enabled:
            self.recomputed.add(bucket)

    def weights(
        self, part: Part, gathered: Gathered, recomputing: bool
    ) -> dict[ShardedParam, Tensor]:
        """The weights of `part`. The trainable ones come out of a new Use."""
        wholes, versions, again = gathered.wholes[part.span], gathered.versions, not recomputing
        plain = part.is_plain and set(map(type, wholes)) == {Tensor}
        if plain and not (
            any(map(internals.requires_grad_of, wholes)) or (again and part.is_held())
        ):
            made = adopt_each(part.identities, wholes, remember=again)
        else:
            pairs = zip(part.params, wholes, strict=True)
            made = [param.weight_for_forward(whole, again=again) for param, whole in pairs]
        weights = dict(zip(part.params, made, strict=True))
        if part.trainable:
            self.attach(part, part.trainable, weights, versions, recomputing)
        return weights

    def attach(
        self,
        part: Part,
        params: list[ShardedParam],
        weights: dict[ShardedParam, Tensor],
        versions: list[int],
        recomputing: bool,
    ) -> None:
        """Give the `weights` of `params` a place in the graph."""
        # A reentrant checkpoint runs a backward of its own, which must stop at Use.
        loose = recomputing or self._root is None
        token = self.new_token().requires_grad_() if loose else self._token_of(part.bucket)
        joins = each.read(params, "identity.owns_gradients")
        joins = [False] * len(params) if self.keeps_weights_apart else joins
        together, apart = list(compress(params, joins)), list(compress(params, map(not_, joins)))
        tokens = [token]

        def use(some: list[ShardedParam], source: Tensor, copies: bool) -> Tensor:
            given = each.pick(weights, some)
            *attached, onward = _Use.apply(source, self, part, some, given, versions, copies)
            weights.update(zip(some, attached, strict=True))
            return onward

        if apart:
            # One Use must be the last. It has no weight, or asking autograd for that weight's
            # gradient would run the others.
            tokens.append(use([], token, False))
            onward = [use([p], tokens[-1], not p.identity.owns_gradients) for p in apart]
            internals.run_when_ready(*onward)
        if together:
            tokens.append(use(together, tokens[-1], False))
        # A tail need not wait for the rest of its unit, unless that may need a frozen weight.
        if part.bucket.is_early and len(params) == len(part.params):
            internals.run_when_ready(*tokens)

    def copy_gradient(self, param: ShardedParam, gradient: Tensor) -> Tensor:
        """A copy of a gradient that may lie in a buffer which the model uses again."""
        if gradient.layout is torch.strided:
            storage = internals.leaves(gradient)[0].untyped_storage()
            self._copied.setdefault(param, []).append(weakref.ref(storage))
        if isinstance(gradient, DTensor):  # whose own `clone` would add up a partial sum
            return internals.wrap(internals.local_of(gradient).clone(), internals.spec_of(gradient))
        return gradient.clone()

    def end_backward(self) -> None:
        """Stop copying the gradients of those parameters whose originals nothing has kept."""
        for param, storages in self._copied.items():
            param.identity.owns_gradients = all(storage() is None for storage in storages)
        self._copied.clear()

    def new_token(self) -> Tensor:
        """An empty tensor on the compute device, so that autograd runs all nodes on one thread."""
        return torch.empty(0, dtype=torch.float32, device=self._structure.device)

    def _token_of(self, bucket: Bucket) -> Tensor:
        token = self._tokens.get(bucket)
        if token is None:
            token = self._tokens[bucket] = _Reduce.apply(self._root, self, bucket)
        return token


def as_weight(saved: Tensor) -> Tensor:
    """A weight in place of its bare values, which autograd has unpacked for a custom Function."""
    if (
        type(saved) is not Tensor
        or (use := saved.grad_fn) is None
        or not hasattr(use, "of_weights")
    ):
        return saved
    identity = use.of_weights[saved.output_nr].identity
    if (held := identity.held()) is not None and held.requires_grad:
        return held
    with torch.enable_grad():
        identity.remember(weight := identity.adopt(saved))
    return weight


def graph_of(node: Any) -> Graph | None:
    """The one that made `node`, if that is a Use."""
    return node.state[1] if hasattr(node, "of_weights") else None


def refuse_stale(param: ShardedParam, version: int) -> None:
    if internals.version_of(param.dtensor) != version:
        raise FSDPError(
            f"{param.name} was modified by an inplace operation, such as an optimizer step, "
            "between a forward and its backward. Run the backward first, or the forward again."
        )


class _Use(Function):
    """Gives a part's weights their place in the graph, and takes their gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        token: Tensor,
        graph: Graph,
        part: Part,
        params: list[ShardedParam],
        weights: list[Tensor],
        versions: list[int],
        copies: bool,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.of_weights, ctx.state = params, (token, graph, part, versions, copies)
        return *weights, graph.new_token()

    @staticmethod
    @internals.outside_compiler
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        params, (token, graph, part, versions, copies) = ctx.of_weights, ctx.state
        if torch.is_grad_enabled():
            name = (part.trainable or part.params)[0].name
            raise FSDPError(
                f"Gradients of sharded parameters such as {name} cannot be "
                "differentiated again. Use create_graph=True only in torch.autograd.grad with "
                "respect to inputs, or keep those parameters in ignored_params."
            )
        bucket, gradients = part.bucket, list(given[:-1])
        with internals.bookkeeping():
            backward = graph.listener.current_backward()
            as_they_are = not (
                copies
                or internals.versions_of(bucket.dtensors[part.span]) != versions[part.span]
                or any(each.read(part.identities, "hooks"))
            )
            for index, param in enumerate(() if as_they_are else params):
                gradient = gradients[index]
                if gradient is not None:
                    refuse_stale(param, versions[param.position])
                    if param.identity.hooks:
                        gradients[index] = gradient = param.identity.run_hooks(gradient)
                    if copies:
                        gradients[index] = graph.copy_gradient(param, gradient)
            backward.receive(bucket, params, gradients)
            reduce_follows = graph.awaits(bucket) and bucket not in backward.flushed
            first = next((some for some in bucket.parts if some.trainable), None)
            if token.is_leaf and not reduce_follows and part is first:
                graph.listener.finish_with(bucket)
        return graph.new_token(), *[None] * 6


class _Reduce(Function):
    """Runs after the last Use of a bucket."""

    @staticmethod
    def forward(ctx: Any, root: Tensor, graph: Graph, bucket: Bucket) -> Tensor:
        ctx.state = root, graph, bucket
        return graph.new_token()

    @staticmethod
    @internals.outside_compiler
    def backward(ctx: Any, token: Tensor) -> Any:
        _, graph, bucket = ctx.state
        with internals.bookkeeping():
            graph.listener.finish_with(bucket)
        return token, None, None


class _Collect(Function):
    """Runs last, and has an edge to every trainable parameter."""

    @staticmethod
    def forward(ctx: Any, graph: Graph, params: list[ShardedParam], *dtensors: Tensor) -> Tensor:
        ctx.state = graph, params
        return graph.new_token()

    @staticmethod
    @internals.outside_compiler
    def backward(ctx: Any, token: Tensor) -> Any:
        graph, params = ctx.state
        with internals.bookkeeping():
            finished = graph.listener.collect()
        parameter_hooks.skip_unused(each.read(params, "dtensor"))
        gradients = list(map(finished.pop, params, repeat(None)))
        accumulate_through_autograd(finished)
        return None, None, *gradients
