"""Finding the places where a backward will enter a root's forward."""

from typing import Any

import torch
from torch import Tensor, nn

from fsdp_impl._torch import engine as internals
from fsdp_impl.nested import replace_tensors

OUTPUT = "fsdp_impl output"  # in the metadata of a node that makes a root's output
_OBJECTS_DEEP = 3


def nodes_of(output: Any, depth: int = _OBJECTS_DEEP) -> set[Any]:
    """The autograd nodes of the tensors in `output`, or failing those, in its objects."""
    leaves = internals.flatten(output)
    tensors = [internals.unwrapped(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
    # Writing to a view takes the view's own node out of the graph.
    tensors += [internals.base_of(tensor) for tensor in tensors if tensor.requires_grad]
    nodes = set(map(internals.node_of, tensors)) - {None}
    for leaf in leaves if depth and not nodes else ():
        if hasattr(leaf, "__dict__") and not isinstance(leaf, Tensor | nn.Module | type):
            nodes |= nodes_of(dict(vars(leaf)), depth - 1)
    return nodes


def depending_on(token: Tensor, output: Any) -> Any:
    """The same values, with a backward that reaches `token`."""
    with torch.enable_grad():
        return replace_tensors(output, Tensor.is_floating_point, lambda t: t + token.sum().to(t))
