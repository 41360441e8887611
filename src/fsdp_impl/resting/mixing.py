"""Operations between DTensors and plain tensors."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.resting.calls import Call, Kind, in_custom_function, is_distributed, is_tracked
from fsdp_impl.resting.gathering import borrow, gather, is_penalty
from fsdp_impl.resting.numbers import warn_if_stale
from fsdp_impl.resting.wholes import is_offloaded, own_part, reduced

_SUMS = {"add", "add_", "sub", "sub_", "__add__", "__radd__", "__iadd__", "__sub__", "__rsub__"}


def mix(call: Call) -> Any:
    """On shards where the plain tensors are like masks, and on wholes where they are data."""
    plain = (each for each in call.tensors if not isinstance(each, DTensor))
    is_loss = call.kind is Kind.PRODUCT or any(map(is_tracked, plain)) or in_custom_function()
    if call.kind is Kind.POINTWISE and call.target is None and not is_loss:
        shape = torch.broadcast_shapes(*(each.shape for each in call.tensors))
        like = next(each for each in call.tensors if isinstance(each, DTensor))
        weights = any(is_tracked(each) or isinstance(each, nn.Parameter) for each in call.tensors)
        if like.shape == shape and not weights:
            warn_if_stale(call.tensors)
            return cut_like(call, like).run()
    return call.changing(partial(_whole_for, call, is_loss), is_distributed).run()


def cut_like(call: Call, like: DTensor) -> Call:
    """A pointwise call with this rank's part of each plain operand."""
    mesh, placements, plain = like.device_mesh, reduced(like.placements), set(map(id, call.plain))

    def cut(tensor: Tensor) -> DTensor:
        local = own_part(tensor.detach().expand(like.shape), mesh, placements).to(like.device)
        return internals.as_dtensor(local.contiguous(), mesh, placements, like.shape)

    return call.changing(cut, lambda each: id(each) in plain)


def _whole_for(call: Call, is_loss: bool, tensor: DTensor) -> Tensor:
    whole = lent = borrow(tensor) if is_loss else None
    if whole is None:
        warn_if_stale([tensor])
        is_term = call.name in _SUMS and not call.plain and is_tracked(tensor)
        whole = gather(tensor, counts_once=is_term and is_penalty(tensor))
    if not call.plain:
        return whole
    data = call.plain[0]
    # Products want one dtype, and under mixed precision activations do not have the shards'.
    casts = call.kind is Kind.PRODUCT and (lent is not None or data.itemsize < whole.itemsize)
    if casts and data.is_floating_point() and whole.is_floating_point():
        whole = whole.to(data.dtype)
    return whole.to(data.device) if is_offloaded(tensor) and call.kind is not Kind.VIEW else whole
