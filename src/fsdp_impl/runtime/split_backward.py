"""The backward of zero-bubble pipeline schedules: the inputs' gradients now, the weights' later.

torch finds a stage's weights in the graph by `parameters()`, which are not what a forward here
computes with. This cuts the graph where it leaves the way to the inputs, whatever lies beyond:

    output -> fork -> fork -> input       now
               |       |
             branch  branch -> weights    later
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fsdp_impl._torch import engine as internals
from fsdp_impl.model.weight import WeightSlot, slot_of
from fsdp_impl.runtime.outputs import OUTPUT
from fsdp_impl.runtime.passes import Passes, running_roots

Gradients = Sequence[Tensor | None]

_MOST_BYTES_HELD = 256 << 20  # of whole gradients, before they are handed on


@dataclass
class Deferred:
    """What is left to do for the weights of one microbatch."""

    models: list[Passes]
    on_the_way: set[Any]  # the nodes that lead to an input
    at_forks: dict[Any, Gradients] = field(default_factory=dict)
    at_branches: list[tuple[GradientEdge, Tensor]] = field(default_factory=list)


def backward_to_inputs(
    torchs: Callable[..., Any],
    outputs: Sequence[Any],
    gradients: Gradients | None,
    inputs: Sequence[Any],
    weights: Any,
) -> tuple[Gradients, Any]:
    """Stands in for `torchs` function, to which it leaves stages that are not sharded here."""
    starts = _starts(outputs, gradients)
    parents = _parents([edge.node for edge, _ in starts])
    shards = {id(slot.dtensor) for slot in map(_slot_at, parents) if slot}
    models = [m for m in running_roots if not shards.isdisjoint(m.structure.index.params)]
    if not models:
        return torchs(outputs, gradients, inputs, weights)
    models.sort(key=lambda passes: passes.structure.root.serial)
    needed = [each for each in inputs if isinstance(each, Tensor) and each.requires_grad]
    later = Deferred(models, _ancestors([get_gradient_edge(t).node for t in needed], parents))
    later.at_branches += [each for each in starts if each[0].node not in later.on_the_way]
    starts = [each for each in starts if each[0].node in later.on_the_way]
    hooks = [
        node.register_prehook(partial(later.at_forks.__setitem__, node))
        for node in later.on_the_way
        if _branches(node, later.on_the_way)
    ]
    try:
        found = dict(zip(map(id, needed), _differentiate(starts, needed), strict=True))
    finally:
        for hook in hooks:
            hook.remove()
    # The schedule is about to detach the stage's output, which a loss's own forks may have saved.
    to_weights = _ancestors([node for node in parents if _slot_at(node)], parents)
    for fork in list(later.at_forks):
        reads_output = any(child and OUTPUT in child.metadata for child, _ in fork.next_functions)
        branches = (edge.node for edge in _branches(fork, later.on_the_way))
        if reads_output or to_weights.isdisjoint(branches):
            later.at_branches += _at_branches(fork, later.at_forks.pop(fork), later.on_the_way)
    for tensor in needed:
        if (gradient := found[id(tensor)]) is not None:
            tensor.grad = gradient if tensor.grad is None else tensor.grad + gradient
    for output in outputs:  # the schedule keeps the losses
        if isinstance(output, Tensor) and internals.base_of(output) is output:
            output.detach_()
    return tuple(found.get(id(each)) for each in inputs), later


def backward_to_weights(
    torchs: Callable[..., Any], weights: Any, later: Any, **options: Any
) -> Any:
    """Finishes what `backward_to_inputs` has left, in one pass of each root."""
    if not isinstance(later, Deferred):
        return torchs(weights, later, **options)
    with torch.enable_grad():
        token = _Finish.apply(later.models[0].arrivals.token.detach().requires_grad_(), later)
    token.backward(token.detach())
    return ()


class _Finish(Function):
    """A pass ends with the backward call that began it. This is that call, around all others."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, later: Deferred) -> Tensor:
        ctx.later = later
        return token.clone()

    @staticmethod
    @internals.outside_compiler
    def backward(ctx: Any, _: Tensor) -> Any:
        later: Deferred = ctx.later
        with internals.bookkeeping():
            for passes in later.models:
                passes.current_backward()
        held, nbytes = later.at_branches, 0
        for fork in list(later.at_forks):
            new = _at_branches(fork, later.at_forks.pop(fork), later.on_the_way)
            held += new
            if (nbytes := nbytes + sum(gradient.nbytes for _, gradient in new)) > _MOST_BYTES_HELD:
                nbytes = 0
                _hand_on(held)
        _hand_on(held)
        later.on_the_way.clear()
        return None, None


def _at_branches(fork: Any, given: Gradients, way: set[Any]) -> list[tuple[GradientEdge, Tensor]]:
    """Run `fork` again, for its branches alone."""

    def cut_the_way(results: Gradients, _: Gradients) -> Gradients:
        """A weight that is used twice lies along the way too, where a later fork counts it."""
        pairs = zip(fork.next_functions, results, strict=True)
        return tuple(None if child in way else result for (child, _), result in pairs)

    starts = [(GradientEdge(fork, at), each) for at, each in enumerate(given) if each is not None]
    branches = _branches(fork, way)
    # The gradients have been through the user's hooks once already.
    with fork.register_prehook(lambda _: given), fork.register_hook(cut_the_way):
        found = zip(branches, _differentiate(starts, branches), strict=True)
    return [(edge, gradient) for edge, gradient in found if gradient is not None]


def _differentiate(starts: list[tuple[GradientEdge, Tensor]], targets: list[Any]) -> Gradients:
    if not starts:
        return [None] * len(targets)
    edges, gradients = zip(*starts, strict=True)
    return torch.autograd.grad(edges, targets, gradients, retain_graph=True, allow_unused=True)


def _hand_on(held: list[tuple[GradientEdge, Tensor]]) -> None:
    if held:
        edges, gradients = zip(*held, strict=True)
        held.clear()
        torch.autograd.backward(edges, gradients, retain_graph=True)


def _slot_at(node: Any) -> WeightSlot | None:
    """That of the weight whose gradient `node` accumulates."""
    return slot_of(getattr(node, "variable", None))


def _starts(outputs: Sequence[Any], gradients: Gradients | None) -> list[tuple[Any, Tensor]]:
    starts = []
    for index, output in enumerate(outputs):
        if isinstance(output, GradientEdge) or getattr(output, "requires_grad", False):
            gradient = torch.ones_like(output) if gradients is None else gradients[index]
            edge = get_gradient_edge(output) if isinstance(output, Tensor) else output
            starts += [(edge, gradient)] if gradient is not None else []
    return starts


def _branches(node: Any, way: set[Any]) -> list[GradientEdge]:
    edges = dict.fromkeys(node.next_functions)
    return [GradientEdge(*edge) for edge in edges if edge[0] is not None and edge[0] not in way]


def _parents(roots: list[Any]) -> dict[Any, list[Any]]:
    """Of every node below `roots`."""
    parents: dict[Any, list[Any]] = defaultdict(list, {root: [] for root in roots})
    stack = list(parents)
    while stack:
        node = stack.pop()
        for child, _ in node.next_functions:
            if child is not None:
                stack += [] if child in parents else [child]
                parents[child].append(node)
    return parents


def _ancestors(nodes: list[Any], parents: dict[Any, list[Any]]) -> set[Any]:
    found, stack = set(nodes), list(nodes)
    while stack:
        new = set(parents.get(stack.pop(), ())) - found
        found |= new
        stack += new
    return found
