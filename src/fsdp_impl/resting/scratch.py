"""Tensors made like a weight, in which a rank adds up results of its own data.

A fused loss does so with `zeros_like(weight)`. Cutting the sum to this rank's rows would drop most
of it, so at the first such write the tensor becomes this rank's own whole.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.resting import set_local
from fsdp_impl.resting.calls import Call
from fsdp_impl.resting.views import VIEW, view_of
from fsdp_impl.resting.wholes import blank_whole, whole_of

SCRATCH = "_fsdp_impl_scratch"


@dataclass
class _Scratch:
    is_zero: bool  # so that claiming it needs no other rank
    is_own: bool = False


def offer(made_by: str, result: DTensor) -> None:
    vars(result)[SCRATCH] = _Scratch(made_by in ("zeros_like", "empty_like"))


def note_write(tensor: Tensor) -> None:
    """Say that it may be written to in a way that its version does not show."""
    if state := _state_of(tensor):
        state.is_zero = False


def claim(tensor: DTensor, device: torch.device) -> bool:
    """Make it this rank's own, if it was offered."""
    if state := _state_of(tensor):
        base = view_of(tensor).base
        untouched = state.is_zero and not base.is_inference() and not internals.version_of(base)
        whole = blank_whole(base, device).zero_() if untouched else whole_of(base).to(device)
        everywhere = (Replicate(),) * base.device_mesh.ndim
        set_local(
            base, whole, replace(internals.spec_of(base), placements=everywhere, shard_order=())
        )
        state.is_own = True
    return state is not None


def is_own(tensor: Tensor) -> bool:
    return (state := _state_of(tensor)) is not None and state.is_own


def _state_of(tensor: Tensor) -> _Scratch | None:
    attributes = vars(tensor)
    return (vars(view.base) if (view := attributes.get(VIEW)) else attributes).get(SCRATCH)


def values_of(tensor: Tensor) -> Tensor:
    view = view_of(tensor)
    return view.cut(internals.local_of(view.base))


def with_plain_tensors(call: Call) -> Call:
    return call.changing(values_of, is_own)
