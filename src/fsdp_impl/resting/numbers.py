"""Reading values on the host. That never communicates, since scripts log on one rank alone."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError
from fsdp_impl.resting import scratch, tracing, views
from fsdp_impl.resting.wholes import is_partial, is_whole


def reading(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method like `Tensor.item`, which says so when this rank alone cannot answer."""

    def read(self: DTensor, *args: Any) -> Any:
        with internals.without_subclass_functions():
            if method is Tensor.__format__ and (self.ndim or not args[0]):
                return object.__format__(self, *args)  # DTensor's own text, which says what it is
            if tracing.is_stand_in(self):
                return method(self, *args)
            if scratch.is_own(self):
                return method(scratch.values_of(self), *args)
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
            return method(local, *args)

    return read


def warn_if_stale(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if not views.catch_up(tensor):
            warnings.warn(
                "These rows of a sharded tensor were gathered before it last changed, and keep "
                "their old values. Index the tensor again, or clone() them if you want those.",
                stacklevel=1,
            )
