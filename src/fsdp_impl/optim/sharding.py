"""`shard_optimizer`, and what an optimizer keeps from it: who owns which parameter."""

import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError
from fsdp_impl.optim import offload as host
from fsdp_impl.optim.hooks import refuse_stale, take_over_step, watch_optimizers
from fsdp_impl.optim.owners import assign
from fsdp_impl.optim.shards import is_elementwise
from fsdp_impl.optim.transfer import OwnerGroup, ranks_of
from fsdp_impl.optim.trial import OptimizerTraits, Unsuited, find_traits
from fsdp_impl.optim.wholes import Assignment, OwnerStep, Ranks
from fsdp_impl.resting.wholes import is_whole
from fsdp_impl.state.optimizer_owners import SHARDING, parameters, sharding_of
from fsdp_impl.state.shards import gather
from fsdp_impl.state.tree import Path, contains, map_leaves

O = TypeVar("O", bound=Optimizer)  # noqa: E741

_OWNED = "fsdp_impl_owned"  # in a rank's `state_dict()`, the parameters whose state it can hold


def shard_optimizer(optimizer: O, *, offload: bool = False) -> O:
    """Have any optimizer give, on sharded parameters, what it gives in one process.

    Every rank calls this on a new optimizer, which is changed in place and returned. Each
    parameter gets an owner rank, which keeps its state and runs the optimizer's own code on the
    whole tensor. torch's element-wise optimizers need none, and stay on the shards. One that
    couples its parameters runs whole on every rank, with a warning.

    Args:
        offload: Keep the state in pinned host memory, and bring it to the device for its update,
            a few tensors at a time.
    """
    if not isinstance(optimizer, Optimizer):
        raise FSDPError(
            f"shard_optimizer takes one torch optimizer, not {type(optimizer).__name__}. For a "
            "list of them, call it on each."
        )
    if not isinstance(offload, bool):
        raise FSDPError(f"offload must be True or False, not {offload!r}.")
    if isinstance(sharding := sharding_of(optimizer), _Ownership):
        if offload != sharding.offload:
            raise FSDPError(f"The optimizer is sharded already, with offload={sharding.offload}.")
    else:
        _apply(optimizer, _traits_for(optimizer), offload)
    return optimizer


def shard_if_suited(optimizer: Optimizer) -> None:
    """For one that nobody has asked it of. What is not known to gain stays on the DTensors."""
    try:
        traits = None if sharding_of(optimizer) else _traits_for(optimizer)
    except Unsuited:
        return
    if traits and not traits.failure:
        _apply(optimizer, traits, False)


def _traits_for(optimizer: Optimizer) -> OptimizerTraits | None:
    """None for one that needs no whole tensors, or has them."""
    refuse_stale(params := parameters(optimizer), "shard_optimizer")
    if (body := take_over_step(optimizer)) is None:
        raise Unsuited(
            f"shard_optimizer cannot take {type(optimizer).__name__}, which does not call "
            "Optimizer.__init__. If it wraps another optimizer, give it that one instead."
        )
    return (
        None
        if is_elementwise(type(optimizer), body) or not params
        else find_traits(optimizer, body)
    )


def _apply(optimizer: Optimizer, traits: OptimizerTraits | None, offload: bool) -> None:
    if traits is None and not offload:
        return
    if traits and not traits.separable:
        why = (
            f"failed on small tensors ({traits.failure})"
            if traits.failure
            else "couples its parameters"
        )
        size = sum(map(_nbytes, parameters(optimizer))) / 2**20
        warnings.warn(
            f"{type(optimizer).__name__} {why}, so every rank keeps all of its state, and gathers "
            f"{size:,.1f} MiB of weights and as much of gradients for each step.",
            stacklevel=3,
        )
    watch_optimizers()
    sharding = _Ownership(traits, offload)
    sharding.settle(optimizer)
    optimizer.register_state_dict_post_hook(_note_owned)
    # Some classes load without calling hooks. A strong reference would delay freeing the state.
    load = partial(_load_state_dict, weakref.ref(optimizer))
    vars(optimizer).update({SHARDING: sharding, "load_state_dict": load})


class _Ownership:
    """An `Ownership`. Without traits, an element-wise optimizer whose state is offloaded."""

    def __init__(self, traits: OptimizerTraits | None, offload: bool) -> None:
        self.offload, self.keeps_whole = offload, traits is not None
        self._traits = traits or OptimizerTraits(drops_empty_groups=True)
        self._assignments: dict[int, Assignment] = {}  # by the parameter's id
        self._settled: list[int] = []
        self._owner_groups: dict[Ranks, OwnerGroup] = {}

    def owns(self, optimizer: Optimizer, param: Tensor) -> bool:
        if id(param) not in self._assignments:
            self._assign_newcomers(optimizer)
        return self._assignments[id(param)].is_mine

    def offloads(self, param: Tensor) -> bool:
        """Where the weights themselves are offloaded, the state must not fill the device either."""
        assignment = self._assignments[id(param)]
        is_on_host = internals.local_or_plain(param).is_cpu
        return (self.offload or is_on_host) and assignment.device.type != "cpu"

    def settle(self, optimizer: Optimizer) -> None:
        for param in (params := parameters(optimizer)):
            is_mine = self.owns(optimizer, param)
            if state := optimizer.state.pop(param, None):
                if self.keeps_whole:
                    state = _joined(state, self._assignments[id(param)])
                if is_mine:
                    optimizer.state[param] = host.to_host(state) if self.offloads(param) else state
        self._settled = list(map(id, params))
        self._wait_for_copies(params)

    def step(self, optimizer: Optimizer, body: Callable[[Optimizer], Any]) -> Any:
        if list(map(id, params := parameters(optimizer))) != self._settled:
            self.settle(optimizer)
        assignments = [self._assignments[id(param)] for param in params]
        meshes = {
            assignment.ranks: assignment.param.device_mesh
            for assignment in reversed(assignments)
            if assignment.ranks
        }
        for ranks in sorted(meshes.keys() - self._owner_groups.keys()):
            self._owner_groups[ranks] = OwnerGroup(meshes[ranks])
        owner_groups = {ranks: self._owner_groups[ranks] for ranks in sorted(meshes)}
        try:
            return OwnerStep(optimizer, self, self._traits, body).run(assignments, owner_groups)
        finally:
            self._wait_for_copies(params)

    def _wait_for_copies(self, params: list[Tensor]) -> None:
        for device in {self._assignments[id(p)].device for p in params if self.offloads(p)}:
            if stream := internals.current_stream(device):
                stream.synchronize()

    def _assign_newcomers(self, optimizer: Optimizer) -> None:
        """Owners never change. Frozen parameters are dealt out apart: most never have state."""
        newcomers: defaultdict[tuple[Ranks, bool], list[Tensor]] = defaultdict(list)
        for param in parameters(optimizer):
            if id(param) not in self._assignments:
                newcomers[self._ranks_sharing(param), param.requires_grad].append(param)
        for (ranks, trained), params in newcomers.items():
            owners: list[Any] = [None] * len(params)
            if ranks and self._traits.separable:
                loads: Counter[Any] = Counter()
                for assignment in self._assignments.values():
                    if (assignment.ranks, assignment.param.requires_grad) == (ranks, trained):
                        loads[assignment.owner] += _nbytes(assignment.param)
                chosen = assign(list(map(_nbytes, params)), [loads[rank] for rank in ranks])
                owners = [ranks[index] for index in chosen]
            for param, owner in zip(params, owners, strict=True):
                is_mine = owner is None or owner == dist.get_rank()
                self._assignments[id(param)] = Assignment(param, ranks, owner, is_mine)

    def _ranks_sharing(self, param: Tensor) -> Ranks:
        """None of them for what each rank updates by itself, as it must a BatchNorm of its own."""
        if not (self.keeps_whole and isinstance(param, DTensor)):
            return ()
        return () if is_whole(param) and param.ndim < 2 else ranks_of(param.device_mesh)


def _nbytes(param: Tensor) -> int:
    return param.numel() * param.dtype.itemsize


def _joined(state: Any, assignment: Assignment) -> Any:
    """With wholes for DTensors, such as those that an optimizer makes as it is built."""

    def join(_: Path, leaf: Any) -> Any:
        if not isinstance(leaf, DTensor):
            return leaf
        if leaf.is_meta:
            raise FSDPError(
                "The optimizer has state on the meta device. Give the model its memory first, and "
                "then build the optimizer."
            )
        whole = gather(leaf, keep=assignment.is_mine)
        return whole if whole is None else whole.to(assignment.device)

    return map_leaves(join, state)


def _owned(optimizer: Optimizer) -> list[int]:
    sharding = vars(optimizer)[SHARDING]
    return [at for at, p in enumerate(parameters(optimizer)) if sharding.owns(optimizer, p)]


def _note_owned(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    if len(owned := _owned(optimizer)) < len(parameters(optimizer)):
        state_dict[_OWNED] = owned


def _load_state_dict(reference: Any, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    """Takes one process's state, of which each rank keeps its share, or this rank's own."""
    optimizer = reference()
    owned, saved = _owned(optimizer), dict(state_dict)
    if not set(saved.pop(_OWNED, owned)).issuperset(owned):
        raise FSDPError(
            "This is the optimizer state of another rank, or of another mesh: state_dict() holds "
            "only what the rank that calls it owns. Use fsdp_impl.save_checkpoint, or save "
            "fsdp_impl.optim_state_dict(model, optimizer)."
        )
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    others = set(keys) - {keys[at] for at in owned if at < len(keys)}
    saved["state"] = {
        key: state
        for key, state in saved["state"].items()
        if key not in others or contains(state, DTensor)  # all ranks take part in joining those
    }
    type(optimizer).load_state_dict(optimizer, saved, *args, **kwargs)
    vars(optimizer)[SHARDING].settle(optimizer)
