"""Reading values on the host. Scripts log on one rank alone, so that must not communicate."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_impl import process
from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError
from fsdp_impl.resting import scratch, shadows, tracing, views
from fsdp_impl.resting.owners import shadow_of
from fsdp_impl.resting.wholes import is_partial, is_whole, whole_of


def reading(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method like `Tensor.item`, which says so when this rank alone cannot answer."""

    def read(self: DTensor, *args: Any, **kwargs: Any) -> Any:
        with internals.without_subclass_functions():
            if method is Tensor.__format__ and (self.ndim or not args[0]):
                return object.__format__(self, *args)  # DTensor's own text, which says what it is
            if tracing.is_stand_in(self):
                return method(self, *args, **kwargs)
            if scratch.is_own(self):
                return method(scratch.values_of(self), *args, **kwargs)
            if (whole := _whole_without_waiting(self)) is not None:
                return method(whole, *args, **kwargs)
            warn_if_stale([self])
            local = internals.local_of(self)
            if local.shape != self.shape or not (is_whole(self) or self.numel() == 1):
                raise FSDPError(
                    "This rank holds only a part of the tensor's values. Call full_tensor() first, "
                    "on every rank."
                )
            if is_partial(self):
                warnings.warn(
                    "This number comes from this rank's shard alone, not from the whole tensor. "
                    "For the whole's, call full_tensor() first, on every rank, as in "
                    "grad.norm().full_tensor().item().",
                    stacklevel=2,
                )
            return method(local, *args, **kwargs)

    return read


def _whole_without_waiting(tensor: DTensor) -> Tensor | None:
    """From the forward's weights, or in an optimizer's step, where all ranks are known to ask."""
    if is_whole(tensor) and not shadow_of(tensor):
        return None
    with torch.no_grad():
        whole = shadows.at_hand(tensor)
    if whole is None and process.in_step:
        return whole_of(tensor)
    return whole


def warn_if_stale(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if not views.catch_up(tensor):
            warnings.warn(
                "These rows of a sharded tensor were gathered before it last changed, and keep "
                "their old values. Index the tensor again, or clone() them if you want those.",
                stacklevel=1,
            )
