"""Reading values on the host, as `item()` does. They are the whole's, so all ranks must ask."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.resting import with_subclass_dispatch
from fsdp_impl.comm.channel import turns
from fsdp_impl.errors import FSDPError
from fsdp_impl.resting import running, scratch, tracing, views
from fsdp_impl.resting.formulas import Formula
from fsdp_impl.resting.gathering import whole_at_hand
from fsdp_impl.resting.wholes import is_whole, whole_of


def _reading(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method like `Tensor.item`, for tensors at rest."""

    def read(self: DTensor, *args: Any, **kwargs: Any) -> Any:
        with internals.without_subclass_functions():
            if method is Tensor.__format__ and (self.ndim or not args[0]):
                return object.__format__(self, *args)  # DTensor's own text, which says what it is
            if tracing.is_stand_in(self):
                return method(self, *args, **kwargs)
            if method is Tensor.numpy and self.numel() > 1 and not is_whole(self):
                raise FSDPError(
                    "An array shares its tensor's memory, and this rank holds only a part of that. "
                    "Call full_tensor() first, on every rank."
                )
            may_round = torch.is_grad_enabled() and self.numel() == 1
            with torch.no_grad(), with_subclass_dispatch():
                values = _values(self, may_round)
            return method(values, *args, **kwargs)

    return read


_NAMES = "numpy item tolist __bool__ __float__ __int__ __index__ __format__"
READERS = {method: _reading(method) for method in attrgetter(*_NAMES.split())(Tensor)}


def _values(tensor: DTensor, may_round: bool) -> Tensor:
    if scratch.is_own(tensor):
        return scratch.values_of(tensor)
    views.bring_up_to_date([tensor])
    if is_whole(tensor) or (running.in_step and not turns.is_guest):  # where all ranks ask
        return whole_of(tensor)
    may_round = may_round and not Formula(tensor).only_rearranges
    if (whole := whole_at_hand(tensor, may_round=may_round)) is None:
        whole = Formula(tensor).own_value("read a number from a sharded tensor", whole_of)
    return whole_of(tensor) if whole is None else whole
