"""What `.grad` holds between backwards.

A gradient that is not reduced yet is a `Partial("sum")` DTensor, already divided for a mean. So
it has its true value at all times, and `zero_grad` discards it like any other.
"""

from collections.abc import Iterable
from enum import IntEnum
from typing import cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.optimizers import grad_of
from fsdp_impl.comm.bus import HostBus
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.ops.offload import grads_of
from fsdp_impl.ops.unreduced import ColumnGradient, Place, Unreduced
from fsdp_impl.resting.tensor import Resting, put_to_rest
from fsdp_impl.resting.views import copied_shards, note_writes
from fsdp_impl.resting.wholes import shard_like


class Pending(IntEnum):
    """The ranks over which a gradient has yet to be summed."""

    NONE = 0
    REPLICAS = 1
    HOSTS = 2  # and replicas; see `ColumnGradient`
    ALL = 3


def pending(param: ShardedParam) -> Pending:
    """The state of `.grad`, which it replaces by its shard if that is whole on every rank."""
    grad = param.dtensor.grad
    if grad is None:
        return Pending.NONE
    if type(grad) is ColumnGradient and grad.place.tier is param.tier:
        return Pending.HOSTS
    if isinstance(grad, DTensor):
        spec = internals.spec_of(grad)
        if spec is param.grad_spec or spec.placements == param.spec.placements:
            return Pending.NONE
        for state in (Pending.ALL, Pending.REPLICAS):
            if spec.placements == param.specs[state].placements:
                return state
        if all(place.is_replicate() for place in spec.placements):
            # So torch 2.11 copies a transposed gradient whose shards are uneven.
            param.dtensor.grad = shard_like(internals.local_of(grad), cast(DTensor, param.dtensor))
            return Pending.NONE
    raise FSDPError(
        f"{param.name}.grad was set to a tensor that is not sharded like the parameter. Assign "
        "torch.zeros_like(param) or another DTensor with its placements, or None."
    )


def add_reduced(
    params: list[ShardedParam], shards: list[Tensor], bus: HostBus | None = None
) -> None:
    """The common case of `add`, batched. It takes over the shards, which came over `bus`."""
    dtensors = each.read(params, "dtensor")
    with internals.without_subclass_functions():
        if not each.any_given(map(grad_of, dtensors)):
            cls = Resting if set(map(type, shards)) == {Tensor} else DTensor  # they may be fake
            grads = internals.wrap_each(shards, each.read(params, "grad_spec"), cls)
            return each.call(internals.set_grad, dtensors, grads)
    totals, addends = [], []
    for param, shard in zip(params, shards, strict=True):
        state, grad = pending(param), param.dtensor.grad
        if grad is None:
            param.dtensor.grad = put_to_rest(internals.wrap(shard, param.grad_spec))
        elif state:
            add(param, shard, Pending.NONE)
        else:
            totals.append(internals.local_of(grad))
            addends.append(shard)
            _note_write(grad)
    if bus:
        bus.compute(Tensor.add_, totals, addends)
    elif totals:
        internals.add_each(totals, addends)


def add_columns(params: list[ShardedParam], columns: list[Tensor], *, park: bool) -> None:
    """Add sums within this host. It takes them over. With `park` they wait in host memory."""
    totals, addends = [], []
    for param, column in zip(params, columns, strict=True):
        if param.dtensor.grad is None:
            param.dtensor.grad = ColumnGradient.of(param, column)
        elif pending(param) == Pending.ALL:
            add(param, Place.of(param).whole_around(column), Pending.ALL)
        else:
            totals.append(hold_as(param, Pending.HOSTS))
            addends.append(column)
    if totals:
        internals.add_each(totals, addends)
    if park:
        each.call(ColumnGradient.park, _columns_of(params))


def bytes_in_columns(params: Iterable[ShardedParam]) -> int:
    """What the columns of gradients take on the device."""
    return sum(each.read(_columns_of(params), "device_bytes"))


def _columns_of(params: Iterable[ShardedParam]) -> list[ColumnGradient]:
    return [grad for grad in grads_of(params) if type(grad) is ColumnGradient]


def add(param: ShardedParam, local: Tensor, state: Pending, scale: float = 1) -> None:
    """Add `scale * local`, which is this rank's shard or whole of a gradient in `state`."""
    total_state = max(state, pending(param))
    total = hold_as(param, total_state)
    _add_into(total, total_state, param, local, state, scale)
    if total_state != Pending.HOSTS:  # nothing has read a column, or it would be whole
        _note_write(param.dtensor.grad)


def hold_as(param: ShardedParam, state: Pending) -> Tensor:
    """Give `.grad` the form of `state`, which is no more reduced than its own; zeros if None."""
    current, grad = pending(param), param.dtensor.grad
    if type(grad) is ColumnGradient:
        return grad.column() if state == Pending.HOSTS else internals.local_of(grad)
    if grad is not None and current == state:
        return internals.local_of(grad)
    layout, dtype, device = param.layout, param.grad_dtype, param.dtensor.device
    if state == Pending.HOSTS:
        hosts = Place.of(param).tier.hosts
        total = torch.zeros(hosts, layout.piece_numel, dtype=dtype, device=device)
        held = ColumnGradient.of(param, total)
    else:
        shape = layout.shape if state == Pending.ALL else layout.shard_shape(param.rank)
        total = torch.zeros(shape, dtype=dtype, device=device)
        held = internals.wrap(total, param.specs[state], Unreduced if state else DTensor)
    if grad is not None:
        _add_into(total, state, param, internals.local_of(grad), current, 1)
    param.dtensor.grad = held
    return total


def keep_first_replica(param: ShardedParam) -> None:
    """Make a reduced `.grad`, in place, a sum over the replicas to which only the first adds."""
    grad = param.dtensor.grad
    if isinstance(grad, DTensor) and internals.spec_of(grad).placements == param.spec.placements:
        local = internals.local_of(grad)
        state = Pending.ALL if param.layout.world == 1 else Pending.REPLICAS
        term = local.zero_() if param.is_copy else local
        param.dtensor.grad = internals.wrap(term, param.specs[state], Unreduced)


def take_unreduced(param: ShardedParam, state: Pending) -> Tensor:
    """Remove this rank's term of a gradient in `state`, and bring it to the device."""
    term = hold_as(param, state)
    param.dtensor.grad = None
    pinned = param.unit.pin_memory and param.device.type != "cpu"
    return (term.pin_memory() if pinned else term).to(param.device, non_blocking=pinned)


def _note_write(grad: Tensor | None) -> None:
    if copied_shards:
        note_writes([grad])


def _add_into(
    total: Tensor,
    total_state: Pending,
    param: ShardedParam,
    local: Tensor,
    state: Pending,
    scale: float,
) -> None:
    if state != total_state:
        # Ranks that hold copies of one value would add it once each.
        if state == Pending.NONE and param.is_copy:
            return
        if total_state == Pending.ALL:
            total = param.layout.shard(total, param.rank)
        elif total_state == Pending.HOSTS:
            total = Place.of(param).shard_in(total)
    total.add_(local, alpha=scale)
