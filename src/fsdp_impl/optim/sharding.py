"""`shard_optimizer`, and what an optimizer keeps from it: who owns which parameter."""

import inspect
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import LBFGS, Optimizer

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.optimizers import IS_SHARDED, is_hook_table
from fsdp_impl.errors import FSDPError
from fsdp_impl.optim import known
from fsdp_impl.optim import offload as host
from fsdp_impl.optim.calls import KNOWN, EvaluatedClosure, Traits, shared_state
from fsdp_impl.optim.hooks import refuse_stale, take_over_step, watch_optimizers
from fsdp_impl.optim.owned_state import OwnedState, complete_state_dict, own_share, with_all_state
from fsdp_impl.optim.owners import assign
from fsdp_impl.optim.transfer import OwnerGroup, ranks_of
from fsdp_impl.optim.trial import try_by_tensor
from fsdp_impl.optim.wholes import Assignment, Ranks, WholeStep
from fsdp_impl.resting.wholes import is_whole
from fsdp_impl.state.gather import gather
from fsdp_impl.state.optimizer_owners import OF_ANOTHER_RANK, SHARDING, parameters, sharding_of
from fsdp_impl.state.tree import Path, contains, leaves, map_leaves

O = TypeVar("O", bound=Optimizer)  # noqa: E741

_HOW_TO_VOUCH = (
    "If each tensor's update depends on that tensor alone, call "
    "fsdp_impl.shard_optimizer(optimizer, per_tensor=True)."
)


def shard_optimizer(optimizer: O, *, offload: bool = False, per_tensor: bool | None = None) -> O:
    """Have an optimizer's own code run on whole tensors, as it does in one process.

    Every rank calls this on a new optimizer, which is changed in place and returned. If it works
    tensor by tensor, each parameter gets an owner rank, which keeps its state and updates it. Any
    other runs on all tensors on every rank. torch's element-wise optimizers stay on the shards.

    Args:
        offload: Keep the state in pinned host memory, and bring it to the device for its update.
        per_tensor: True vouches that each tensor's update depends on that tensor alone, so that
            `step` may be called on a few at a time. False runs it on every rank. By default only
            classes that are known to work so get owners, and any other gets a warning.
    """
    if not isinstance(optimizer, Optimizer):
        raise FSDPError(
            f"shard_optimizer takes one torch optimizer, not {type(optimizer).__name__}. For a "
            "list of them, call it on each."
        )
    if not isinstance(offload, bool):
        raise FSDPError(f"offload must be True or False, not {offload!r}.")
    if not isinstance(per_tensor, bool | None):
        raise FSDPError(f"per_tensor must be True, False or None, not {per_tensor!r}.")
    if isinstance(sharding := sharding_of(optimizer), _OptimizerOwnership):
        has_owners = sharding.traits.per_tensor
        if offload != sharding.offload or per_tensor not in (None, has_owners):
            raise FSDPError(
                f"The optimizer is sharded already, with offload={sharding.offload} and "
                f"per_tensor={has_owners}."
            )
        return optimizer
    refuse_stale(params := parameters(optimizer), "shard_optimizer")
    if (body := take_over_step(optimizer)) is None or (why := _objection(optimizer)):
        why = why if body else "does not call Optimizer.__init__. If it wraps another, give that"
        raise FSDPError(f"shard_optimizer cannot take {type(optimizer).__name__}, which {why}.")
    if known.is_elementwise(type(optimizer), body):
        if offload:
            _OptimizerOwnership(KNOWN, offload, keeps_whole=False).attach(optimizer)
        return optimizer
    if known.is_per_tensor(optimizer, body):
        traits = replace(KNOWN, per_tensor=per_tensor is not False)
    else:
        traits = try_by_tensor(optimizer, body) if per_tensor else Traits()
    size = sum(_nbytes(param) for param in params if isinstance(param, DTensor))
    if size and per_tensor is None and not traits.per_tensor:
        warnings.warn(
            f"{type(optimizer).__name__} may couple its parameters, so every rank keeps all of its "
            f"state, and gathers {size / 2**20:,.1f} MiB of weights and as much of gradients for "
            f"each step. {_HOW_TO_VOUCH} per_tensor=False ends this warning.",
            stacklevel=2,
        )
    _OptimizerOwnership(traits, offload).attach(optimizer)
    return optimizer


def shard_if_known(optimizer: Optimizer) -> None:
    """For one that nobody has asked it of. Any other stays on the DTensors, as under FSDP2."""
    is_seen, body = IS_SHARDED in vars(optimizer), take_over_step(optimizer)
    if body is None or sharding_of(optimizer) or known.is_elementwise(type(optimizer), body):
        return
    if known.is_per_tensor(optimizer, body):
        shard_optimizer(optimizer)
    elif not (is_seen or _objection(optimizer)):
        warnings.warn(
            f"{type(optimizer).__name__} may couple its parameters, so it steps on the sharded "
            f"tensors, which communicates for each norm or product. {_HOW_TO_VOUCH}",
            stacklevel=2,
        )


def _objection(optimizer: Optimizer) -> str | None:
    """Why it cannot run on whole tensors, if that shows before a step."""
    own = set(map(id, parameters(optimizer)))
    for (name, *_), value in leaves({**vars(optimizer), "state": shared_state(optimizer)}):
        if isinstance(value, Optimizer):
            return f"wraps another as {name}. Give it that one instead"
        if isinstance(value, DTensor) and id(value) not in own:
            return f"keeps sharded tensors in {name}. Keep them in its state"
    if all(callable(getattr(optimizer, name, None)) for name in ("train", "eval")):
        return "changes weights in train() and eval(). Use it as it is"
    if isinstance(optimizer, LBFGS):
        return "goes by its closure's loss. Choose one that goes by gradients alone"
    return None


class _OptimizerOwnership:
    """An `Ownership`. Unless it `keeps_whole`, of an element-wise optimizer that offloads."""

    def __init__(self, traits: Traits, offload: bool, keeps_whole: bool = True) -> None:
        self.traits, self.offload, self.keeps_whole = traits, offload, keeps_whole
        self.assignments: dict[int, Assignment] = {}  # by the parameter's id
        self._groups: dict[Ranks, OwnerGroup] = {}

    def attach(self, optimizer: Optimizer) -> None:
        """Wrap the object's methods. A strong reference to it would delay freeing its state."""
        watch_optimizers()
        take_over_step(optimizer)
        self.settle(optimizer)
        optimizer.register_state_dict_post_hook(partial(complete_state_dict, self))
        reference, cls = weakref.ref(optimizer), type(optimizer)
        wrappers: dict[str, Any] = {"load_state_dict": self._load, "__reduce_ex__": self._reduce}
        if isinstance(optimizer.state, OwnedState):
            for name in ("register_step_pre_hook", "register_step_post_hook"):
                wrappers[name] = partial(_register, getattr(cls, name))
            for name in () if self.traits.is_known else set(dir(cls)) - set(dir(Optimizer)):
                if name[0] != "_" and inspect.isfunction(inspect.getattr_static(cls, name)):
                    wrappers[name] = partial(with_all_state, getattr(cls, name))
        vars(optimizer).update({n: partial(_on, reference, each) for n, each in wrappers.items()})
        vars(optimizer)[SHARDING] = self

    def owns(self, optimizer: Optimizer, param: Tensor) -> bool:
        if id(param) not in self.assignments:
            self._assign_newcomers(optimizer)
        return self.assignments[id(param)].is_mine

    def offloads(self, param: Tensor) -> bool:
        """Where the weights themselves are offloaded, the state must not fill the device either."""
        is_on_host = internals.local_or_plain(param).is_cpu
        return (self.offload or is_on_host) and self.assignments[id(param)].device.type != "cpu"

    def groups(self) -> dict[Ranks, OwnerGroup]:
        """One for each set of ranks that shares parameters. All ranks make them in one order."""
        first = {each.ranks: each for each in reversed(self.assignments.values()) if each.ranks}
        for ranks in sorted(first.keys() - self._groups.keys()):
            self._groups[ranks] = OwnerGroup(first[ranks].param.device_mesh)
        return dict(sorted(self._groups.items()))

    def settle(self, optimizer: Optimizer) -> None:
        self._assign_newcomers(optimizer)
        self._keep_own_wholes(optimizer)
        for param in (params := parameters(optimizer)):
            if (state := optimizer.state.get(param)) and self.offloads(param):
                optimizer.state[param] = host.to_host(state)
        self._wait_for_copies(params)

    def step(self, optimizer: Optimizer, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._assign_newcomers(optimizer)
        assignments = {id(p): self.assignments[id(p)] for p in parameters(optimizer)}
        arguments = {**dict(enumerate(args)), **kwargs}
        step = WholeStep(optimizer, self, self.traits, assignments, self.groups())
        step.insist_alike(arguments)
        self._keep_own_wholes(optimizer)
        closures = (each for each in arguments.values() if isinstance(each, EvaluatedClosure))
        try:
            return step.run(partial(body, optimizer, *args, **kwargs), next(closures, None))
        finally:
            self._wait_for_copies(parameters(optimizer))

    def _keep_own_wholes(self, optimizer: Optimizer) -> None:
        """Join state that was made from sharded parameters, and drop what other ranks own."""
        if not self.keeps_whole:
            return
        if self.traits.per_tensor and not isinstance(optimizer.state, OwnedState):
            optimizer.state = OwnedState(self, optimizer.state)
        for param in parameters(optimizer):
            assignment = self.assignments[id(param)]
            if contains(state := optimizer.state.get(param), DTensor):
                optimizer.state[param] = _joined(state, assignment)
            if not assignment.is_mine:
                optimizer.state.pop(param, None)
        if isinstance(optimizer.state, OwnedState):
            optimizer.state.at_hand.clear()

    def _wait_for_copies(self, params: list[Tensor]) -> None:
        for device in {self.assignments[id(p)].device for p in params if self.offloads(p)}:
            if stream := internals.current_stream(device):
                stream.synchronize()

    def _assign_newcomers(self, optimizer: Optimizer) -> None:
        """Owners never change. Frozen parameters are dealt out apart: most never have state."""
        newcomers: defaultdict[tuple[Ranks, bool], list[Tensor]] = defaultdict(list)
        for param in parameters(optimizer):
            if id(param) not in self.assignments:
                newcomers[self._ranks_sharing(param), param.requires_grad].append(param)
        for (ranks, trained), params in newcomers.items():
            owners: list[Any] = [None] * len(params)
            if ranks and self.traits.per_tensor:
                loads: Counter[Any] = Counter()
                for assignment in self.assignments.values():
                    if (assignment.ranks, assignment.param.requires_grad) == (ranks, trained):
                        loads[assignment.owner] += _nbytes(assignment.param)
                chosen = assign(list(map(_nbytes, params)), [loads[rank] for rank in ranks])
                owners = [ranks[index] for index in chosen]
            for param, owner in zip(params, owners, strict=True):
                is_mine = owner is None or owner == dist.get_rank()
                self.assignments[id(param)] = Assignment(param, ranks, owner, is_mine)

    def _ranks_sharing(self, param: Tensor) -> Ranks:
        """None of them for what each rank updates by itself, as it must a BatchNorm of its own."""
        if not (self.keeps_whole and isinstance(param, DTensor)):
            return ()
        return () if is_whole(param) and param.ndim < 2 else ranks_of(param.device_mesh)

    def _load(self, optimizer: Optimizer, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        """`load_state_dict`. A hook would not do, since some classes call none."""
        self._assign_newcomers(optimizer)
        share = own_share(self, optimizer, state_dict)
        type(optimizer).load_state_dict(optimizer, share, *args, **kwargs)
        self.settle(optimizer)

    def _reduce(self, optimizer: Optimizer, protocol: int) -> Any:
        """A copy or a pickle holds this rank's state alone, and so must have the same owners."""
        contents = {
            name: value
            for name, value in optimizer.__getstate__().items()
            if not (name == SHARDING or is_hook_table(name) or getattr(value, "func", None) is _on)
        }
        contents["state"] = defaultdict(dict, optimizer.state.items())
        assignments = [replace(each, whole=None) for each in self.assignments.values()]
        options = self.traits, self.offload, self.keeps_whole
        return _rebuild, (type(optimizer), contents, options, assignments)


def _rebuild(cls: Any, contents: Any, options: Any, assignments: list[Assignment]) -> Optimizer:
    if any(a.is_mine != (a.owner == dist.get_rank()) for a in assignments if a.owner is not None):
        raise FSDPError(OF_ANOTHER_RANK)
    optimizer, sharding = cls.__new__(cls), _OptimizerOwnership(*options)
    optimizer.__setstate__(contents)
    sharding.assignments = {id(each.param): each for each in assignments}
    sharding.attach(optimizer)
    return optimizer


def _on(reference: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return method(reference(), *args, **kwargs)


def _register(register: Any, optimizer: Optimizer, hook: Any) -> Any:
    return register(optimizer, partial(with_all_state, hook))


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
        if any(placement.is_partial() for placement in leaf.placements):
            return leaf.full_tensor()
        whole = gather(leaf, keep=assignment.is_mine)
        return whole if whole is None else whole.to(assignment.device)

    return map_leaves(join, state)
