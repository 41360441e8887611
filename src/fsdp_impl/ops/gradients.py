"""What `.grad` holds. It is the only place where a gradient outlives a backward.

A gradient that is not reduced yet is a `Partial("sum")` DTensor, already divided for a mean. So
it has its true value at all times, and `zero_grad` discards it like any other.
"""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.ops.unreduced import Unreduced


class Pending(IntEnum):
    """The ranks over which a gradient has yet to be summed."""

    NONE = 0
    REPLICAS = 1
    ALL = 2


def pending(slot: ShardedParam) -> Pending:
    grad = slot.param.grad
    if grad is None:
        return Pending.NONE
    if isinstance(grad, DTensor):
        spec = internals.spec_of(grad)
        if spec is slot.spec or spec.placements == slot.spec.placements:
            return Pending.NONE
        for state in (Pending.ALL, Pending.REPLICAS):
            if spec.placements == slot.specs[state].placements:
                return state
    raise FSDPError(
        f"{slot.name}.grad was set to a tensor that is not sharded like the parameter. Assign "
        "torch.zeros_like(param) or another DTensor with its placements, or None."
    )


def add_reduced(pairs: Iterable[tuple[ShardedParam, Tensor]]) -> None:
    """The common case of `add`, batched. It takes over the shards."""
    totals, addends = [], []
    for slot, shard in pairs:
        grad = slot.param.grad
        if grad is None:
            slot.param.grad = internals.wrap(shard, slot.spec)
        elif pending(slot):
            add(slot, shard, Pending.NONE)
        else:
            totals.append(internals.local_of(grad))
            addends.append(shard)
    if totals:
        internals.add_each(totals, addends)


def add(slot: ShardedParam, local: Tensor, state: Pending, scale: float = 1) -> None:
    """Add `scale * local`, which is this rank's term of a gradient in `state`."""
    total_state = max(state, pending(slot))
    total = hold_as(slot, total_state)
    _add_into(total, total_state, slot, local, state, scale)


def hold_as(slot: ShardedParam, state: Pending) -> Tensor:
    """Give `.grad` the form of `state`, which is no more reduced than its own; zeros if None."""
    grad, current = slot.param.grad, pending(slot)
    if grad is not None and current == state:
        return internals.local_of(grad)
    layout = slot.layout
    shape = layout.shape if state == Pending.ALL else layout.shard_shape(slot.rank)
    total = torch.zeros(shape, dtype=slot.param.dtype, device=slot.param.device)
    if grad is not None:
        _add_into(total, state, slot, internals.local_of(grad), current, 1)
    cls = Unreduced if state else DTensor
    slot.param.grad = internals.wrap(total, slot.specs[state], cls)
    return total


def take_unreduced(slot: ShardedParam) -> Tensor | None:
    """Remove a gradient that is not fully reduced, as this rank's whole term of it."""
    if not pending(slot):
        return None
    whole = hold_as(slot, Pending.ALL)
    slot.param.grad = None
    pinned = slot.bucket.kind.pinned
    return (whole.pin_memory() if pinned else whole).to(slot.bucket.device, non_blocking=pinned)


def _add_into(
    total: Tensor,
    total_state: Pending,
    slot: ShardedParam,
    local: Tensor,
    state: Pending,
    scale: float,
) -> None:
    if state != total_state:
        # Ranks that hold copies of one value would add it once each.
        if state == Pending.NONE and any(wire.rank for wire in slot.bucket.replica_wires):
            return
        if total_state == Pending.ALL:
            total = slot.layout.shard(total, slot.rank)
    total.add_(local, alpha=scale)
