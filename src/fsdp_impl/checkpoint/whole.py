"""State dicts of whole tensors, in and out. They travel a few MiB, or one tensor, at a time."""

import copy
import math
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_impl import quantised
from fsdp_impl._torch.checkpoint import local_tensor
from fsdp_impl.boxes import Box, Stored
from fsdp_impl.checkpoint.optimizer import Optimizers, collect
from fsdp_impl.checkpoint.optimizer_load import OptimizerLoad
from fsdp_impl.comm.team import Team
from fsdp_impl.errors import FSDPError
from fsdp_impl.layout import merge_neighbours
from fsdp_impl.state.entry import assemble, state_call
from fsdp_impl.state.gather import AT_A_TIME, aligned, gather_each
from fsdp_impl.state.model import ModelLoad, agreed_state, clean, unwrap
from fsdp_impl.state.optimizer_owners import fetch, holder_of, join_subclasses, split_subclasses
from fsdp_impl.state.shards import plain_copy
from fsdp_impl.state.tree import Path, dotted, leaves, map_leaves


@state_call
def full_state_dict(model: nn.Module, *, rank0_only: bool = False) -> dict[str, Any]:
    """The state dict that the unsharded model would have, copied to host memory.

    Every rank calls this. Buffers and ignored parameters are the first rank's. With `rank0_only`
    the other ranks get an empty dict.
    """
    team = assemble(model, task := "read the model's state")
    state = agreed_state(team, task, model, filled=True)
    whole: Any = OrderedDict(_collect_whole(team, task, quantised.taken_apart(state), rank0_only))
    whole.update(quantised.put_together(whole, state))
    versions = getattr(unwrap(model).state_dict(keep_vars=True), "_metadata", {})
    whole._metadata = OrderedDict((clean(name), value) for name, value in versions.items())
    return whole


@state_call
def optim_state_dict(
    model: nn.Module, optim: Optimizers, *, rank0_only: bool = False
) -> dict[str, Any]:
    """`{"state": {parameter name: {...}}, "param_groups": [...]}` with whole tensors, on the host.

    Every rank calls this, and nothing is changed by it. A parameter that was never stepped has no
    entry in "state". With `rank0_only` the other ranks get an empty dict.
    """
    team = assemble(model, task := "read the optimizer's state")
    return join_subclasses(
        _collect_whole(team, task, collect(team, task, model, optim), rank0_only)
    )


@state_call
def load_full_state_dict(model: nn.Module, state: Mapping[str, Any] | None) -> None:
    """Load the first rank's `state` of whole tensors; the other ranks may pass None.

    If it does not fit, every rank raises FSDPError and the model stays as it was.
    """
    team = assemble(model, task := "load the model's state", loads=True)
    live = agreed_state(team, task, model, filled=False)
    with team.together(task):
        state = quantised.taken_apart(state) if team.leads and isinstance(state, Mapping) else state
    saved = _offer(team, task, state)
    with team.together(task):
        load = ModelLoad(model, live, saved)
    carry_out(team, task, load, None)


@state_call
def load_optim_state_dict(
    model: nn.Module, optim: Optimizers, state: Mapping[str, Any] | None
) -> None:
    """Load the first rank's `state`, as `optim_state_dict` gave it on any mesh.

    The other ranks may pass None. Weights and pending gradients are not touched.
    """
    team = assemble(model, task := "load the optimizer's state", loads=True)
    saved = _offer(team, task, split_subclasses(state))
    with team.together(task):
        load = OptimizerLoad(model, optim, saved, getattr(saved, "_metadata", None))
    carry_out(team, task, None, load)


def carry_out(team: Team, task: str, model: ModelLoad | None, optim: OptimizerLoad | None) -> None:
    """Read, then make the changes that can be undone, and overwrite weights only after those."""
    loads = [load for load in (model, optim) if load is not None]
    with team.together(task):
        for load in loads:
            load.read()
    try:
        with team.together(task):
            if optim:
                optim.apply()
            if model:
                model.try_objects()
    except FSDPError:
        for load in loads:
            load.undo()
        raise
    if model:
        with team.together(task):
            model.apply()


@dataclass(frozen=True)
class _Outline:
    """One of the leader's tensors, without its values. `path` is the first place it appears."""

    path: Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    sharded: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _share_outline(team: Team, task: str, tree: Any) -> Any:
    known: dict[Any, _Outline] = {}

    def outline(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf.layout != torch.strided or leaf.is_quantized:
            return plain_copy(leaf)
        described = _Outline(path, tuple(leaf.shape), leaf.dtype, isinstance(leaf, DTensor))
        return known.setdefault(id(leaf), described)

    with team.together(task):
        outlines = map_leaves(outline, tree) if team.leads else None
        if team.groups:
            pickle.dumps(outlines)
    return team.broadcast(outlines)


class _FromLeader:
    """Broadcasts the leader's `tensors` as all ranks ask for them. Neighbours share a message."""

    def __init__(self, team: Team, wanted: list[_Outline], tensors: dict[Path, Any]) -> None:
        self._team, self._tensors = team, tensors
        runs = merge_neighbours([each.nbytes for each in wanted], AT_A_TIME)
        batches = (wanted[run.start : run.stop] for run in runs)
        self._batch_of = {each.path: batch for batch in batches for each in batch}
        self._arrived: dict[Path, Tensor] = {}

    def part(self, path: Path, box: Box) -> Tensor:
        """A part of one of them, in new host memory."""
        if path not in self._arrived:
            self._receive(self._batch_of[path])
        return plain_copy(self._arrived.pop(path)[box.index])

    def _receive(self, batch: list[_Outline]) -> None:
        team, rooms = self._team, [aligned(each.nbytes) for each in batch]
        self._arrived.clear()
        message = torch.empty(sum(rooms), dtype=torch.uint8, device=team.device)
        for each, room in zip(batch, message.split(rooms), strict=True):
            tensor = room[: each.nbytes].view(each.dtype).view(each.shape)
            if team.leads:  # before the wait, since it may be mapped from a slow file
                tensor.copy_(quantised.dequantised(local_tensor(self._tensors[each.path])))
            self._arrived[each.path] = tensor
        team.wait_for_all()
        team.broadcast_tensor(message)


def _first_outlines(tree: Any) -> list[_Outline]:
    return [leaf for path, leaf in leaves(tree) if isinstance(leaf, _Outline) and leaf.path == path]


def _collect_whole(team: Team, task: str, tree: Any, rank0_only: bool) -> Any:
    tensors, keep = dict(leaves(tree)), team.leads or not rank0_only
    done: dict[Path, Tensor | None] = {}

    def whole(_: Path, leaf: Any) -> Any:
        if not isinstance(leaf, _Outline):
            return copy.deepcopy(leaf)
        if leaf.path not in done:
            if holder_of(tensors.get(leaf.path)) is not None:
                done[leaf.path] = fetch(team, tensors[leaf.path], keep=keep)
            elif rank0_only:
                done[leaf.path] = plain_copy(tensors[leaf.path]) if keep else None
            else:
                done[leaf.path] = from_leader.part(leaf.path, Box.whole(leaf.shape))
        return done[leaf.path]

    outlines = _share_outline(team, task, tree)
    with team.together(task):
        first = _first_outlines(outlines)
        sharded = [each.path for each in first if each.sharded]
        plain = [o for o in first if not o.sharded and holder_of(tensors.get(o.path)) is None]
        from_leader = _FromLeader(team, plain, tensors)
        wholes = gather_each(team, map(tensors.__getitem__, sharded), keep=keep)
        done.update(zip(sharded, wholes, strict=True))
        result = map_leaves(whole, outlines)
    return result if keep else {}


def _offer(team: Team, task: str, state: Any) -> Any:
    """The leader's state on every rank, whose tensors are broadcast when all ranks read them."""
    tensors = {}
    with team.together(task):
        if team.leads:
            if not isinstance(state, Mapping):
                raise FSDPError(f"the first rank must pass a dict, not {type(state).__name__}")
            state = state if isinstance(state, dict) else dict(state)
            tensors = dict(leaves(state))
        for path, leaf in tensors.items():
            if isinstance(leaf, DTensor) or (isinstance(leaf, Tensor) and leaf.is_meta):
                kind = "on the meta device" if leaf.is_meta else "sharded"
                raise FSDPError(f"{dotted(path)!r} is {kind}; whole tensors with values are needed")
    first = _first_outlines(outlines := _share_outline(team, task, state))
    read = _FromLeader(team, first, tensors).part
    offered = {
        each.path: Stored(each.shape, each.dtype, partial(read, each.path)) for each in first
    }
    return map_leaves(lambda _, x: offered[x.path] if isinstance(x, _Outline) else x, outlines)
