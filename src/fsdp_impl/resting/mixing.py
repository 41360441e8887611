"""Operations between DTensors and plain tensors."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.resting import outside_transforms, with_subclass_functions
from fsdp_impl.resting.calls import Call, Kind, in_custom_function, is_distributed, is_tracked
from fsdp_impl.resting.gathering import borrow, gather, is_averaged, is_penalty, is_whole_on_fsdp2
from fsdp_impl.resting.views import bring_up_to_date
from fsdp_impl.resting.wholes import is_offloaded, own_part, reduced

_SUMS = {"add", "add_", "sub", "sub_", "__add__", "__radd__", "__iadd__", "__sub__", "__rsub__"}


def mix(call: Call) -> Any:
    """On shards where the plain tensors are like masks, and on wholes where they are data."""
    plain = (each for each in call.tensors if not isinstance(each, DTensor))
    has_data = (
        call.kind is Kind.PRODUCT
        or any(map(is_tracked, plain))
        or in_custom_function()
        or all(map(is_whole_on_fsdp2, filter(is_distributed, call.tensors)))  # type: ignore[arg-type]
    )
    # A sum that begins with a plain tensor, such as an average of weights, stays plain.
    stays_plain = call.name in (*_SUMS, "lerp") and not is_distributed(call.tensors[0])
    if call.kind is Kind.POINTWISE and call.target is None and not (has_data or stays_plain):
        shape = torch.broadcast_shapes(*(each.shape for each in call.tensors))
        like = next(each for each in call.tensors if isinstance(each, DTensor))
        weights = any(is_tracked(each) or isinstance(each, nn.Parameter) for each in call.tensors)
        if like.shape == shape and not weights:
            bring_up_to_date(call.tensors)
            return cut_like(call, like).run()
    call = call.changing(partial(_whole_for, call, has_data), is_distributed)
    with with_subclass_functions():  # a whole may be of a class that has its own kernels
        return call.run()


def cut_like(call: Call, like: DTensor) -> Call:
    """A pointwise call with this rank's part of each plain operand."""
    mesh, placements, plain = like.device_mesh, reduced(like.placements), set(map(id, call.plain))

    def cut(tensor: Tensor) -> DTensor:
        local = own_part(tensor.detach().expand(like.shape), mesh, placements).to(like.device)
        return internals.as_dtensor(local.contiguous(), mesh, placements, like.shape)

    return call.changing(cut, lambda each: id(each) in plain)


def whole_for_a_transform(tensor: DTensor) -> Tensor:
    """For `torch.func`, which would wrap a DTensor out of sight."""
    with outside_transforms(), internals.without_subclass_functions():
        whole = borrow(tensor)
        return gather(tensor) if whole is None else whole


def _whole_for(call: Call, has_data: bool, tensor: DTensor) -> Tensor:
    counts_once = (
        call.name in _SUMS and not call.plain and is_tracked(tensor) and is_penalty(tensor)
    )
    # A borrowed weight's gradient joins the model's, so it would count once for each rank.
    borrows = has_data and (not counts_once or is_averaged(tensor))
    with outside_transforms():
        whole = lent = borrow(tensor) if borrows else None
        if whole is None:
            bring_up_to_date([tensor])
            whole = gather(tensor, counts_once=counts_once)
    if not call.plain:
        return whole
    data = call.plain[0]
    # Products want one dtype, and under mixed precision activations do not have the shards'.
    casts = call.kind is Kind.PRODUCT and (lent is not None or data.itemsize < whole.itemsize)
    if casts and data.is_floating_point() and whole.is_floating_point():
        whole = whole.to(data.dtype)
    return whole.to(data.device) if is_offloaded(tensor) and call.kind is not Kind.VIEW else whole
