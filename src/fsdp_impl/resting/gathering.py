"""A weight that a loss reads after the forward: gathered for it, and its gradient reduced."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from fsdp_impl import process
from fsdp_impl._torch import engine as internals
from fsdp_impl.resting import scratch, views
from fsdp_impl.resting.calls import in_custom_function, is_tracked
from fsdp_impl.resting.owners import Memory, memory_of, owner_of, shadow_of
from fsdp_impl.resting.wholes import is_block, is_whole, own_part, reduced, whole_of

CAST = "_fsdp_impl_cast_of"
_LAID_OUT = (__name__, "laid out")
SUMMED = "_fsdp_impl_summed_over"  # on a parameter of `data_parallel`: so many mesh dimensions


def gather(tensor: DTensor, *, counts_once: bool = False) -> Tensor:
    """The whole, for each rank to use on data of its own. Every rank must ask.

    `counts_once` is for a penalty that all ranks add alike: its gradient is always their mean.
    """
    view = views.view_of(tensor)
    if is_tracked(tensor) and view.steps and view.attached and not is_whole(tensor):
        return view.cut(gather(view.base))  # so that the gradient has the base's layout
    whole = whole_of(tensor)
    _note_reader(tensor)
    if not is_tracked(tensor):
        return whole
    return _Gather.apply(tensor, [whole], _Reduction.of(tensor, counts_once=counts_once))


def borrow(tensor: DTensor) -> Tensor | None:
    """The same from the model's own copy, if it is a parameter or a view or cast of one.

    So ranks may read it any number of times, as when their losses have different numbers of chunks.
    """
    view, tracked = views.view_of(tensor), is_tracked(tensor)
    if shadow := shadow_of(tensor):
        return shadow.whole if tracked else shadow.whole.detach()
    base = view.base
    if tracked and not view.attached:
        return None
    with torch.set_grad_enabled(tracked):
        if (cast := vars(base).get(CAST)) and cast.still_holds(base):
            whole = borrow(cast.source)
            return None if whole is None else view.cut(whole.to(base.dtype))
        owner = owner_of(memory_of(base))
        if owner is None or internals.spec_of(base) != internals.spec_of(owner.parameter):
            return None
        owner.keep_at_rest()
        if (whole := owner.lend()) is None:
            return None
        if tracked:
            whole = _Gather.apply(base, [whole], _Reduction.of(base, lent=True))
        return view.cut(whole)


@dataclass(frozen=True, eq=False)
class _Cast:
    source: DTensor
    period: object
    version: int

    def still_holds(self, result: DTensor) -> bool:
        owner = owner_of(memory_of(views.view_of(self.source).base))
        unchanged = internals.version_of(result) == self.version
        return unchanged and owner is not None and owner.period is self.period


def note_cast(source: DTensor, result: Any) -> None:
    """Let `borrow` see through `weight.float()` and the like."""
    if isinstance(result, DTensor) and result is not source and not result.is_inference():
        owner = owner_of(memory_of(views.view_of(source).base))
        if owner and owner.period and result.device == source.device:
            vars(result)[CAST] = _Cast(source, owner.period, internals.version_of(result))


def keep_layout_of_gradient(param: DTensor) -> None:
    """DTensor's own backward gives a parameter with one row a gradient that is not sharded."""
    node: Any = get_gradient_edge(param).node
    if _LAID_OUT not in node.metadata:
        node.metadata[_LAID_OUT] = node.register_prehook(partial(_lay_out, param.placements))


def _lay_out(placements: Sequence[Placement], gradients: Any) -> Any:
    with internals.without_subclass_functions():
        if not isinstance(gradient := gradients[0], DTensor):
            return None
        pairs = zip(gradient.placements, placements, strict=True)
        wanted = [ours if theirs.is_replicate() else theirs for theirs, ours in pairs]
        return (DTensor.redistribute(gradient, placements=wanted),)


def is_for_a_loss(tensor: DTensor) -> bool:
    """Whether it is a weight that is read, with its gradient, after a forward."""
    owner = owner_of(memory_of(views.view_of(tensor).base))
    return bool(owner and owner.period) and (is_tracked(tensor) or in_custom_function())


def is_penalty(tensor: DTensor) -> bool:
    """Whether it is one number that sums up weights, such as their norm."""
    return not tensor.ndim and any(leaf.ndim for leaf in _leaves(tensor))


def expect_whole_gradient(tensor: DTensor) -> None:
    """A custom Function has been given `tensor`, and may return this rank's whole gradient."""
    if tensor.requires_grad and (tensor.grad_fn or views.VIEW not in vars(tensor)):
        _note_reader(tensor)
        edge: Any = get_gradient_edge(tensor)
        if (key := (__name__, edge.output_nr)) not in edge.node.metadata:
            edge.node.metadata[key] = _Reduction.of(tensor, lent=True)
            process.hook_custom_gradients(_reduce_whole_gradients)


@internals.outside_compiler
def _reduce_whole_gradients(node: Any, gradients: Sequence[Any]) -> Sequence[Any]:
    gradients = list(gradients)
    wanted = (index for index, needed in enumerate(node.needs_input_grad) if needed)
    edges = (edge for edge in node.next_functions if edge[0] is not None)
    for index, (source, number) in zip(wanted, edges, strict=False):
        gradient = gradients[index] if index < len(gradients) else None
        if isinstance(gradient, DTensor):
            gradient = scratch.values_of(gradient) if scratch.is_own(gradient) else None
        if isinstance(gradient, Tensor) and (reduction := source.metadata.get((__name__, number))):
            gradients[index] = reduction.apply(gradient)
    return gradients


def _note_reader(tensor: DTensor) -> None:
    if owner := owner_of(memory_of(views.view_of(tensor).base)):
        owner.keep_at_rest()


def _leaves(tensor: Tensor) -> list[Tensor]:
    """The parameters that `tensor` is computed from."""
    if tensor.grad_fn is None:
        return [tensor]
    nodes: list[Any] = [tensor.grad_fn]
    seen = set(nodes)
    for node in nodes:
        new = dict.fromkeys(each for each, _ in node.next_functions if each and each not in seen)
        nodes += new
        seen.update(new)
    return [node.variable for node in nodes if isinstance(getattr(node, "variable", 0), DTensor)]


@dataclass(frozen=True)
class _Reduction:
    """From each rank's whole gradient to a shard, scaled as the model's own gradients are."""

    spec: internals.Spec
    device: torch.device
    # Numbers only, since a node that held its own leaf would never be freed.
    tensor_id: int
    memories: tuple[Memory, ...]  # of the parameters that it is computed from
    counts_once: bool
    lent: bool
    summed_over: int | None

    @classmethod
    def of(cls, tensor: DTensor, *, counts_once: bool = False, lent: bool = False) -> _Reduction:
        spec, leaves = internals.spec_of(tensor), _leaves(tensor)
        memories, summed = (
            tuple(map(memory_of, leaves)),
            vars(leaves[0]).get(SUMMED) if leaves else None,
        )
        return cls(spec, tensor.device, id(tensor), memories, counts_once, lent, summed)

    def apply(self, gradient: Tensor) -> DTensor | None:
        """None if the model has taken it over."""
        mesh, shape, placements = self.spec.mesh, self.spec.shape, reduced(self.spec.placements)
        owner = next(filter(None, map(owner_of, self.memories)), None)
        differentiable = is_tracked(gradient)
        is_parameter = owner is not None and id(owner.parameter) == self.tensor_id
        if owner and is_parameter and not differentiable and owner.take(gradient, lent=self.lent):
            return None
        axes, divisor = tuple(range(mesh.ndim)), float(mesh.size())
        if owner and not self.counts_once:
            axes, divisor = owner.reduction()
        elif self.summed_over and not self.counts_once:
            axes, divisor = tuple(range(self.summed_over)), 1
        terms: list[Placement] = [Partial() if d in axes else Replicate() for d in range(mesh.ndim)]
        term = (gradient.to_dense().to(self.spec.tensor_meta.dtype) / divisor).contiguous()  # type: ignore[union-attr]
        if differentiable:  # what comes back to a rank's graph is divided when it is reduced again
            term = term.detach() + (gradient - gradient.detach())
            return DTensor.from_local(term, mesh, terms).redistribute(placements=placements)
        total = internals.as_dtensor(term.to(mesh.device_type), mesh, terms, shape)
        strided = any(isinstance(each, internals.StridedShard) for each in placements)
        if strided and is_block(placements):
            local = own_part(total.full_tensor(), mesh, placements).clone()
        else:
            local = internals.local_of(total.redistribute(placements=placements))
        return internals.as_dtensor(local.to(self.device).contiguous(), mesh, placements, shape)


class _Gather(Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, whole: list[Tensor], reduction: _Reduction) -> Tensor:
        ctx.reduction = reduction
        ctx.set_materialize_grads(False)
        return whole[0].detach()

    @staticmethod
    @internals.outside_compiler
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return None if gradient is None else ctx.reduction.apply(gradient), None, None
