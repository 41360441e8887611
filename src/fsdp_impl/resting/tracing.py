"""Tensors at rest in a compiled function. What needs more than DTensor's rules runs eagerly."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.resting import graph_break, is_fake, replicates_implicitly
from fsdp_impl.resting.calls import Call, Kind, is_tracked


def is_stand_in(tensor: Tensor) -> bool:
    """Whether the compiler has made it: only a shard with values is ever put to rest."""
    at_rest = type(tensor) is not DTensor and isinstance(tensor, DTensor)
    return at_rest and is_fake(internals.local_of(tensor))


def leave_graph_if(needed: bool, operation: str) -> None:
    if needed:
        raise graph_break(operation)


def trace(call: Call) -> Any:
    """A view or cast of a weight leaves too, or a loss could not tell what it was made from."""
    mixes = any(each.numel() != 1 for each in call.plain) and not replicates_implicitly()
    derives = call.kind in (Kind.VIEW, Kind.CAST) and is_tracked(call.tensors[0])
    leave_graph_if(mixes or derives, call.name)
    return call.run()
