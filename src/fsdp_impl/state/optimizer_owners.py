"""Optimizer state that one rank holds whole, as `shard_optimizer` has it, and quantised state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdp_impl._torch.engine import as_bytes, is_wrapper
from fsdp_impl._torch.optimizers import put_together, take_apart
from fsdp_impl.boxes import Box, Stored
from fsdp_impl.comm.team import Team
from fsdp_impl.state.shards import plain_copy
from fsdp_impl.state.tree import Path, map_children, map_leaves

SHARDING = "_fsdp_impl_sharding"  # the attribute of an optimizer that holds its `Ownership`
OWNED = "fsdp_impl_owned"  # in an owner's `state_dict()`, the parameters whose state it can hold
OF_ANOTHER_RANK = (
    "This is the optimizer state of another rank, or of another mesh: with owners, state_dict() "
    "holds only what the rank that calls it owns. Use fsdp_impl.save_checkpoint, or save "
    "fsdp_impl.optim_state_dict(model, optimizer)."
)
_HOLDER = "_fsdp_impl_holder"
_OUTLINE = "__tensor_subclass__"  # stored, so its value is fixed


class Ownership(Protocol):
    """What `shard_optimizer` has given an optimizer. See `optim/sharding.py`."""

    keeps_whole: bool  # whether state is that of whole tensors, and not of shards

    def owns(self, optimizer: Optimizer, param: Tensor) -> bool:
        """Whether this rank keeps state for `param`."""

    def offloads(self, param: Tensor) -> bool:
        """Whether that state rests in host memory."""

    def settle(self, optimizer: Optimizer) -> None:
        """Bring state that is new or was loaded to where it is kept."""

    def step(self, optimizer: Optimizer, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Take a step, of which `body` is the class's own code."""


def sharding_of(optimizer: Optimizer) -> Ownership | None:
    """Also through a wrapper that shows another optimizer's state, as accelerate's does."""
    inner = vars(optimizer).get("optimizer")
    if isinstance(inner, Optimizer) and inner.state is optimizer.state:
        return sharding_of(inner)
    return vars(optimizer).get(SHARDING)


def keeps_whole(optimizer: Optimizer) -> bool:
    return (sharding := sharding_of(optimizer)) is not None and sharding.keeps_whole


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


@dataclass(frozen=True)
class Held:
    """Stands for a tensor that `rank` alone has."""

    rank: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def as_tensor(self, values: Tensor | None) -> Tensor:
        """One that `holder_of` knows. Without `values` it is on the meta device."""
        if values is None:
            values = torch.empty(self.shape, dtype=self.dtype, device="meta")
        tensor = values.detach()
        vars(tensor)[_HOLDER] = self.rank
        return tensor


def holder_of(leaf: Any) -> int | None:
    return vars(leaf).get(_HOLDER) if isinstance(leaf, Tensor) else None


def fetch(team: Team, tensor: Tensor, *, keep: bool) -> Tensor | None:
    """A held tensor in host memory. All of the team call this; the others add zeros to it."""
    if holder_of(tensor) == team.rank:
        whole = plain_copy(tensor, team.device)
    else:
        whole = torch.zeros(tensor.shape, dtype=tensor.dtype, device=team.device)
    team.wait_for_all()
    for group in team.groups:
        dist.all_reduce(as_bytes(whole), group=group)
    return whole.cpu() if keep else None


def split_subclasses(tree: Any) -> Any:
    """With a dict of inner tensors for each tensor subclass, whose codes a copy would lose."""

    def split(_: Path, leaf: Any) -> Any:
        if not (isinstance(leaf, Tensor) and is_wrapper(leaf)) or isinstance(leaf, DTensor):
            return leaf
        inner, outline = take_apart(leaf)
        return {**split_subclasses(inner), _OUTLINE: outline}

    return map_leaves(split, tree)


def join_subclasses(tree: Any) -> Any:
    """The inverse of `split_subclasses`."""
    return _map_split(lambda inner, outline: put_together(join_subclasses(inner), outline), tree)


def without_subclasses(tree: Any) -> Any:
    """With the values that each split subclass of `Stored` tensors stands for, to be sharded."""

    def values(inner: dict[str, Any], outline: tuple[Any, ...]) -> Stored:
        def read(box: Box) -> Tensor:
            whole = map_leaves(lambda _, x: x.whole() if isinstance(x, Stored) else x, inner)
            return plain_copy(plain_copy(put_together(join_subclasses(whole), outline))[box.index])

        return Stored(tuple(outline[2]), outline[-1], read)

    return _map_split(values, tree)


def _map_split(change: Callable[[dict[str, Any], tuple[Any, ...]], Any], tree: Any) -> Any:
    if isinstance(tree, dict) and _OUTLINE in tree:
        return change({k: v for k, v in tree.items() if k != _OUTLINE}, tree[_OUTLINE])
    return map_children(lambda _, child: _map_split(change, child), tree)
