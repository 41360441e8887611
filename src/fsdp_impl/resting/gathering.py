"""A weight that a loss reads after the forward: gathered for it, and its gradient reduced."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch import patches
from fsdp_impl._torch.resting import outside_transforms
from fsdp_impl.boxes import is_box
from fsdp_impl.protocol.meeting import meet_unless_trusted
from fsdp_impl.resting import running, scratch, views
from fsdp_impl.resting.calls import in_custom_function, is_tracked
from fsdp_impl.resting.formulas import Formula
from fsdp_impl.resting.running import Memory, memory_of, param_in
from fsdp_impl.resting.wholes import is_whole, own_part, reduced, whole_of

_LAID_OUT = (__name__, "laid out")
SUMMED = "_fsdp_impl_summed_over"  # on a parameter of `data_parallel`: so many mesh dimensions


def gather(tensor: DTensor, *, counts_once: bool = False) -> Tensor:
    """The whole, for each rank to use on data of its own. Every rank must ask.

    `counts_once` is for a penalty that all ranks add alike: its gradient is always their mean.
    """
    if not is_tracked(tensor):
        return whole_of(tensor)
    if (own := own_value(tensor)) is not None:
        return own
    view = views.view_of(tensor)
    if view.steps and view.attached and not is_whole(tensor):
        return view.cut(gather(view.base))  # so that the gradient has the base's layout
    if any(model.awaits_backward and model.at_rest for model in running.with_wholes):
        meet_unless_trusted(tensor.device_mesh, "gather a weight for its loss")
    reduction = _Reduction.of(tensor, counts_once=counts_once)
    return _Gather.apply(tensor, [whole_of(tensor)], reduction)


def own_value(tensor: DTensor) -> Tensor | None:
    """The whole, if the ranks have computed it with different numbers. See [Note: Formulas]."""
    formula = Formula(tensor)
    if not formula.has_numbers:
        return None
    return formula.own_value("use a tensor that is computed from sharded weights", gather)


def borrow(tensor: DTensor) -> Tensor | None:
    """The same from the last forward's wholes, so that ranks may ask any number of times.

    That is for a parameter's views and casts, and for all that is made of weights which are there.
    """
    formula = Formula(tensor)
    if (params := formula.params()) is None:
        return None
    if not (formula.only_rearranges or all(param.is_gathered for param in params)):
        return None
    if any(param.whole() is None for param in params):
        return None
    with torch.set_grad_enabled(is_tracked(tensor)), outside_transforms():
        return _from_last_forward(formula)


def whole_at_hand(tensor: DTensor, *, may_round: bool = False) -> Tensor | None:
    """The whole, to be logged, if this rank has all that it is made of, and up to date.

    After an evaluation a rounded copy would spoil edits. It serves only if `may_round`, and only
    for one weight, since the difference of two may be no more than their rounding.
    """
    formula = Formula(tensor)
    params = formula.params() if running.with_wholes else None
    if params is None or not all(param.is_gathered for param in params):
        return None
    is_rounded = any(param.is_rounded and not param.model.awaits_backward for param in params)
    if is_rounded and not (may_round and len({id(param.parameter) for param in params}) == 1):
        return None
    if is_tracked(tensor) and not is_averaged(tensor):
        return None  # its gradient would count once for each rank
    # A loss takes the forward's values in any case, and the host must not wait for a comparison.
    is_for_loss = is_tracked(tensor) and all(param.model.awaits_backward for param in params)
    if any(param.whole() is None if is_for_loss else _has_changed(param) for param in params):
        return None
    with torch.set_grad_enabled(is_tracked(tensor)):
        return _from_last_forward(formula)


def _has_changed(param: running.RunningParam) -> bool:
    """Since the last forward, by its values: not every write to a shard moves a version."""
    shard, whole = cast(DTensor, param.parameter), param.whole()
    if whole is None:
        return True
    rows = own_part(whole, shard.device_mesh, shard.placements)
    return not torch.allclose(rows, internals.local_of(shard).to(rows), 0, 0, equal_nan=True)


def _from_last_forward(formula: Formula) -> Tensor:
    """Views and casts keep the forward's precision. Arithmetic is done in the stored dtype."""

    def read(source: DTensor) -> Tensor:
        view = views.view_of(source)
        param: Any = param_in(memory_of(view.base))
        whole = param.whole()
        if is_tracked(source):
            whole = _Gather.apply(view.base, [whole], _Reduction.of(view.base, lent=True))
        return view.cut(whole if formula.only_rearranges else whole.to(source.dtype))

    return formula.compute(read)


def is_whole_on_fsdp2(tensor: DTensor) -> bool:
    """Whether it is made of the root's weights before their backward, which FSDP2 leaves whole.

    Programs mix those with a rank's own values. A rounded copy will do only for a loss.
    """
    params = Formula(tensor).params() if running.with_wholes else None
    return params is not None and all(
        param.is_gathered
        and param.model.awaits_backward
        and (is_tracked(tensor) or not param.is_rounded)
        for param in params
    )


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
    param = param_in(memory_of(views.view_of(tensor).base))
    return bool(param and param.model.last_forward) and (is_tracked(tensor) or in_custom_function())


def is_averaged(tensor: DTensor) -> bool:
    """Whether the gradients of the weights that it is made of are averaged over the ranks."""
    params = Formula(tensor).params() or []
    return all(param.reduction()[1] == tensor.device_mesh.size() for param in params)


def is_penalty(tensor: DTensor) -> bool:
    """Whether it is one number that sums up weights, such as their norm."""
    return not tensor.ndim and any(leaf.ndim for leaf in _leaves(tensor))


def expect_whole_gradient(tensor: DTensor) -> None:
    """A custom Function has been given `tensor`, and may return this rank's whole gradient."""
    if tensor.requires_grad and (tensor.grad_fn or views.VIEW not in vars(tensor)):
        edge: Any = get_gradient_edge(tensor)
        if (key := (__name__, edge.output_nr)) not in edge.node.metadata:
            edge.node.metadata[key] = _Reduction.of(tensor, lent=True)
            patches.filter_custom_gradients(_reduce_whole_gradients)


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
    made_at_rest: bool = field(default_factory=lambda: all(m.at_rest for m in running.models))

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
        param = next(filter(None, map(param_in, self.memories)), None)
        differentiable = is_tracked(gradient)
        is_parameter = param is not None and id(param.parameter) == self.tensor_id
        if param and is_parameter and not differentiable and param.take(gradient, lent=self.lent):
            return None
        if self.made_at_rest:
            running.make_way()
            meet_unless_trusted(mesh, "reduce the gradient of a sharded tensor")
        axes, divisor = tuple(range(mesh.ndim)), float(mesh.size())
        if param and not self.counts_once:
            axes, divisor = param.reduction()
        elif self.summed_over and not self.counts_once:
            axes, divisor = tuple(range(self.summed_over)), 1
        terms: list[Placement] = [Partial() if d in axes else Replicate() for d in range(mesh.ndim)]
        term = (gradient.to_dense().to(self.spec.tensor_meta.dtype) / divisor).contiguous()  # type: ignore[union-attr]
        if differentiable:  # what comes back to a rank's graph is divided when it is reduced again
            term = term.detach() + (gradient - gradient.detach())
            return DTensor.from_local(term, mesh, terms).redistribute(placements=placements)
        total = internals.as_dtensor(term.to(mesh.device_type), mesh, terms, shape)
        strided = any(isinstance(each, internals.StridedShard) for each in placements)
        if strided and is_box(mesh, placements):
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


class OffloadedShard(Function):
    """`to_local()`, whose own backward would move the gradient to the mesh's device."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> Tensor:
        """The shard."""
        ctx.spec = internals.spec_of(tensor)
        return internals.local_of(tensor).view_as(internals.local_of(tensor))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> DTensor:
        """Its gradient, in host memory too."""
        mesh, placements = ctx.spec.mesh, reduced(ctx.spec.placements)
        return internals.as_dtensor(gradient.contiguous(), mesh, placements, ctx.spec.shape)
