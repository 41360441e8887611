"""In-place writes that DTensor would lose or refuse, and random numbers.

Most need no other rank. A rank puts its shard into a blank whole, does to that what one process
would do, and takes its shard back.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from fsdp_impl import quantised
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.resting import lacks_sharding_rule, set_local
from fsdp_impl.boxes import is_box
from fsdp_impl.errors import FSDPError
from fsdp_impl.resting import scratch, views, wholes
from fsdp_impl.resting.calls import Call, Kind, in_custom_function, is_distributed, is_tracked
from fsdp_impl.resting.mixing import cut_like

_NEUTRAL = {"sum": 0, "product": 1}


def write(call: Call, target: DTensor) -> Any:
    """Run a call that writes to `target`."""
    plain = [each for each in call.tensors if not isinstance(each, DTensor)]
    if plain and (any(map(is_tracked, plain)) or (call.plain and in_custom_function())):
        if scratch.claim(target, (call.plain or [target])[0].device):
            return scratch.with_plain_tensors(call).run()
        raise FSDPError(
            f"{call.name} would write this rank's own results to a sharded tensor, of which it "
            "holds only a part. Return a gradient from the backward instead of adding it to .grad. "
            "To set values that all ranks share, write outside any autograd Function, under "
            "torch.no_grad()."
        )
    if call.name == "__setitem__" and (simpler := _simplified_assignment(call, target)):
        write(simpler, simpler.target)
        return None
    for tensor in call.tensors:
        if tensor is not target:
            views.catch_up(tensor, may_gather=True)
    view = views.view_of(target)
    if view.copied or not _write_to_shard(call, target):
        _write_to_whole(call, target)
    if call.kind in (Kind.RANDOM, Kind.SAMPLED) or any(each.numel() > 1 for each in plain):
        wholes.even_out(view.base)
    return None if call.name == "__setitem__" else target


def assign_data(target: Any, value: Any) -> None:
    """`target.data = value`, which torch does to a DTensor's outside alone."""
    if all(map(is_distributed, (target, value))) and value.placements != target.placements:
        value = wholes.whole_of(value)
    if is_distributed(target) and type(value) is Tensor and value.shape == target.shape:
        wholes.even_out(value := wholes.shard_like(value, target))
    if not all(map(is_distributed, (target, value))) or _form(target) != _form(value):
        raise FSDPError(
            "The `.data` of a sharded tensor can become only a tensor of its shape and class, "
            "whole or sharded like it. Use copy_ for one of another class. To change a shape, as "
            "resize_token_embeddings does, do it before sharding."
        )
    views.note_writes([target])
    local = internals.local_of(value).detach().contiguous()
    new = internals.as_dtensor(local, value.device_mesh, value.placements, value.shape)
    internals.set_data(target, new)
    set_local(target, local, internals.spec_of(new))
    vars(target).pop(views.VIEW, None)


def as_gradient_of(param: DTensor, value: Any) -> Any:
    """`value`, cut as `param` is. A sum that is pending stays so, to be reduced with the others."""
    if not isinstance(value, Tensor) or value.shape != param.shape:
        return value  # torch reports it
    if not isinstance(value, DTensor):
        wholes.even_out(value := wholes.shard_like(value, param))
        return value
    if value.placements == param.placements or Partial("sum") in value.placements:
        return value
    return wholes.shard_like(wholes.whole_of(value), param)


def _form(tensor: DTensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.device_mesh, tensor.placements, type(internals.local_of(tensor))


def draw_like(call: Call, like: DTensor) -> Any:
    """`randn_like` and its kin."""
    view = views.view_of(like)
    whole = call.with_tensor(like, view.cut(wholes.blank_whole(view.base))).run()
    drawn = wholes.shard_like(whole, like, whole.device)
    wholes.even_out(drawn)
    return drawn.requires_grad_(whole.requires_grad)


def sample(call: Call, like: DTensor) -> Any:
    """`dropout`, `bernoulli` and their kin, whose draws may depend on the values."""
    drawn = views.run_as_laid_out(call, like)
    with torch.no_grad():
        wholes.even_out(drawn)
    if drawn.shape != like.shape:
        return drawn
    return drawn.redistribute(placements=wholes.reduced(like.placements))


def _simplified_assignment(call: Call, target: DTensor) -> Call | None:
    """`w[index] = value` in a form that need not gather a sharded `index` or `value`."""
    _, index, value = call.args
    if isinstance(index, Tensor) and (index.dtype, index.shape) == (torch.bool, target.shape):
        if isinstance(value, int | float):
            return Call(Tensor.masked_fill_, (target, index, value), {})
    elif isinstance(value, DTensor) and not wholes.is_whole(value) and views.is_basic_index(index):
        part = views.make_view(Call(Tensor.__getitem__, (target, index), {}), target)
        if value.ndim <= part.ndim:
            return Call(Tensor.copy_, (part, value), {})
    return None


def _write_to_shard(call: Call, target: DTensor) -> bool:
    """Have DTensor do it, if it can."""
    if wholes.is_partial(target) and not _acts_on_each_term(call, target):
        return False
    if quantised.is_wrapped(target) and (call.plain or _quantises_anew(call, target)):
        return False
    if call.kind is Kind.POINTWISE and call.plain:
        call = cut_like(call, target)
    can_run = call.kind in (Kind.POINTWISE, Kind.OTHER, Kind.PRODUCT)
    if not can_run or call.plain or _only_fills(call, target):
        return False
    try:
        call.run()
    except (RuntimeError, ValueError) as error:
        if not lacks_sharding_rule(error):
            raise
        return False
    views.note_writes([target])
    return True


def _quantises_anew(call: Call, target: DTensor) -> bool:
    """Whether it would choose scales that may depend on other ranks' rows."""
    return quantised.keeps_dtype(target) and not all(map(quantised.is_wrapped, call.tensors))


def _acts_on_each_term(call: Call, target: DTensor) -> bool:
    """Whether ranks can do it to their terms of a sum that is pending."""
    if "out" in call.kwargs or "rounding_mode" in call.kwargs:
        return False
    action = call.name.strip("_").removeprefix("i")
    others = [each for each in call.tensors[1:] if isinstance(each, DTensor)]
    if action in ("zero", "neg", "mul", "div", "truediv"):
        return all(map(wholes.is_whole, others))
    if action == "add" and type(target) is not DTensor:  # an unreduced gradient, which knows how
        return bool(others)
    return action in ("add", "sub", "copy") and [t.placements for t in others] == [
        target.placements
    ]


def _only_fills(call: Call, target: DTensor) -> bool:
    """As `torch.eye(n, out=target)` does."""
    return call.kwargs.get("out") is target and sum(map(is_distributed, call.tensors)) == 1


def _write_to_whole(call: Call, target: DTensor) -> None:
    if is_tracked(target) and call.args:  # `nn.init` passes it by name, and turns autograd off
        raise FSDPError(
            f"{call.name} would write in place to a sharded tensor that requires grad. To change a "
            "weight, do it under torch.no_grad(). To differentiate it, write to its full_tensor()."
        )
    view = views.view_of(target)
    with torch.no_grad():
        whole = _whole_to_write(call, target)
        part = view.cut(whole)

        def plain(tensor: Any) -> Tensor:
            if tensor is target:
                return part
            if isinstance(tensor, DTensor):
                return wholes.whole_of(tensor).to(part.device)
            return tensor.to(part.device) if tensor.ndim else tensor  # the shard may be offloaded

        call.changing(plain, lambda _: True).run()
        if part.shape != target.shape:
            raise FSDPError(
                f"{call.name} would resize a sharded tensor from {list(target.shape)} to "
                f"{list(part.shape)}. Give parameters their shapes before sharding."
            )
        _keep_own_part(view.base, whole)
        torch.autograd.graph.increment_version(target)
        views.note_writes([view.base])
        views.share_whole(view, whole)
        views.catch_up(target)


def _whole_to_write(call: Call, target: DTensor) -> Tensor:
    """The whole of the base. Other ranks' parts are blank, if nothing will read them."""
    view = views.view_of(target)
    base = view.base
    if view.copied:  # let go of the whole that it was cut from
        set_local(target, torch.empty(0, dtype=target.dtype, device=target.device))
        view.copied_at = view.copied.whole = view.copied.whole_at = None
    by_position = call.kind in (Kind.POINTWISE, Kind.POSITIONAL, Kind.RANDOM)
    can_be_blank = is_box(base.device_mesh, base.placements) and not quantised.is_wrapped(base)
    alone = can_be_blank and not (view.copied or wholes.is_partial(base))
    if not (alone and (by_position or _only_fills(call, target))):
        return views.gather_base(view)
    whole = wholes.blank_whole(base)
    if not (call.kind is Kind.RANDOM and target is base and len(call.tensors) == 1):  # all is new
        wholes.own_part(whole, base.device_mesh, base.placements).copy_(internals.local_of(base))
    return whole


def _keep_own_part(base: DTensor, whole: Tensor) -> None:
    """Of the ranks whose terms are yet to be summed or multiplied, the first holds the value."""
    if quantised.is_wrapped(base):
        internals.local_of(base).copy_(quantised.own_rows(whole, base))
        return
    mesh, part = base.device_mesh, wholes.own_part(whole, base.device_mesh, base.placements)
    for axis, place in enumerate(base.placements):
        if isinstance(place, Partial):
            if hasattr(place, "norm_type") and (whole < 0).any():
                raise FSDPError(
                    "A norm that is not yet reduced over the ranks cannot become negative in "
                    "place. Use the operation that is not in place."
                )
            if place.reduce_op in _NEUTRAL and mesh.get_local_rank(axis):
                part = part.new_full((), _NEUTRAL[place.reduce_op])
    internals.local_of(base).copy_(part)
