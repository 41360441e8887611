"""`optimizer.state` and its state dicts, where each parameter's state is at one owner."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdp_impl._torch.optimizers import is_in_torchs_state_dict
from fsdp_impl.errors import FSDPError
from fsdp_impl.optim import offload
from fsdp_impl.optim.transfer import OwnerGroup
from fsdp_impl.optim.wholes import Assignment, Ranks
from fsdp_impl.resting.wholes import shard_like
from fsdp_impl.state.optimizer_owners import OF_ANOTHER_RANK, OWNED, parameters
from fsdp_impl.state.tree import Path, contains, map_leaves

# One parameter too many, so that an optimizer which knows nothing of owners refuses the dict. It
# would otherwise start the other ranks' parameters with no state.
_INCOMPLETE = -1


class Owners(Protocol):
    """Who owns what. See `sharding.py`."""

    assignments: dict[int, Assignment]

    def groups(self) -> dict[Ranks, OwnerGroup]: ...

    def offloads(self, param: Tensor) -> bool: ...

    def owns(self, optimizer: Optimizer, param: Tensor) -> bool: ...


def _showing_all(method: Callable[..., Any]) -> Callable[..., Any]:
    def show(self: "OwnedState", *args: Any) -> Any:
        params, self.to_share = self.to_share, []
        for param in params:
            self.share(param)
        return method(self, *args)

    return show


class OwnedState(defaultdict[Any, Any]):
    """It holds what this rank owns. `state[param]` works for any parameter if all ranks ask.

    The others then have a copy until the next step, so all make the same changes to it. A rank
    that has found the parameter with `in`, or by iterating, needs no other.
    """

    def __init__(self, owners: Owners, state: dict[Any, Any]) -> None:
        super().__init__(dict, state)
        self._owners = owners
        self.at_hand: set[int] = set()  # the ids of parameters that need no communication
        self.to_share: list[Tensor] = []  # at the first look; see `with_all_state`

    def share(self, param: Any) -> None:
        """Have every rank hold the owner's state of `param`. All of them call this."""
        assignment = self._owners.assignments.get(id(param))
        if assignment is None or assignment.owner is None:
            return
        group, own = self._owners.groups()[assignment.ranks], super().get(param)
        doing = "read the optimizer's state, which works if every rank does"
        position = list(self._owners.assignments).index(id(param))
        group.insist_alike(doing, [f"parameter {position}, sharded: {contains(own, DTensor)}"])
        if not contains(own, DTensor):  # or else all ranks have made it
            state = group.broadcast(own, assignment.owner)
            if state is not None and not assignment.is_mine:
                device = None if self._owners.offloads(param) else assignment.device
                self[param] = offload.to_device(state, device) if device else state
        self.at_hand.add(id(param))

    get, items = _showing_all(dict.get), _showing_all(dict.items)
    values, __len__ = _showing_all(dict.values), _showing_all(dict.__len__)

    def __getitem__(self, param: Any) -> Any:
        if id(param) not in self.at_hand:
            self.share(param)
        return super().__getitem__(param)

    def __delitem__(self, param: Any) -> None:
        self.pop(param, None)

    def __contains__(self, param: Any) -> bool:
        if found := self.get(param) is not None:
            self.at_hand.add(id(param))
        return found

    def __iter__(self) -> Iterator[Any]:
        return iter(self.keys())

    def keys(self) -> Any:
        self.at_hand.update(id(key) for key, _ in self.items())
        return super().keys()

    def __bool__(self) -> bool:
        """torch's `get_state_dict` takes a step to make state, unless it finds some."""
        found = len(self) > 0
        for group in self._owners.groups().values() if is_in_torchs_state_dict() else ():
            found |= bool(group.compare("call torch's get_state_dict", [str(found)]))
        return found

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(self.items())

    def copy(self) -> Any:
        return defaultdict(dict, self.items())

    __copy__ = copy


def with_all_state(function: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    """Run a method or a hook that knows nothing of owners, and that every rank runs."""
    state = optimizer.state  # inside a step, it is a plain dict
    if not isinstance(state, OwnedState):
        return function(optimizer, *args, **kwargs)
    state.to_share = parameters(optimizer)
    try:
        return function(optimizer, *args, **kwargs)
    finally:
        state.to_share = []


def complete_state_dict(owners: Owners, optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """A post-hook. The dict says whose it is, or for torch's checkpoints gets everyone's state."""
    params, state = parameters(optimizer), optimizer.state
    owned = [at for at, param in enumerate(params) if owners.owns(optimizer, param)]
    elsewhere = {
        at: p for at, p in enumerate(params) if owners.assignments[id(p)].owner is not None
    }
    if not (elsewhere and isinstance(state, OwnedState)):
        return
    if not is_in_torchs_state_dict():
        saved[OWNED] = owned
        if len(owned) < len(params):
            saved["param_groups"][-1]["params"].append(_INCOMPLETE)
        return
    for at, param in elsewhere.items():

        def cut(_: Path, leaf: Any, param: Any = param) -> Any:
            is_whole = type(leaf) is Tensor and leaf.shape == param.shape
            return shard_like(leaf, param) if is_whole else leaf

        state.share(param)
        if entries := state.get(param):
            saved["state"][at] = map_leaves(cut, entries)
        if not owners.owns(optimizer, param) and not contains(entries, DTensor):
            state.pop(param, None)
        state.at_hand.discard(id(param))
    # With `full_state_dict`, torch gathers them in this order.
    saved["state"] = dict(sorted(saved["state"].items(), key=lambda item: str(item[0])))


def own_share(owners: Owners, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """What this rank loads of one process's state dict, or of those that the owners have saved."""
    saved, states = dict(saved), dict(saved["state"])
    saved["param_groups"] = [
        {**group, "params": [key for key in group["params"] if key != _INCOMPLETE]}
        for group in saved["param_groups"]
    ]
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    assignments = [owners.assignments[id(param)] for param in parameters(optimizer)]
    pairs = list(zip(keys, assignments, strict=False))
    if OWNED in saved:
        held = {keys[at] for at in saved.pop(OWNED)}
        lacking = {key for key, each in pairs if each.is_mine and key not in held}
        for ranks, group in owners.groups().items():
            # Owners may have been dealt out otherwise, as when a weight was frozen at the time.
            own = [
                str(at)
                for at, (key, each) in enumerate(pairs)
                if each.ranks == ranks and key in lacking
            ]
            notes = group.compare(doing := "load the optimizer's state_dict()", own).values()
            wanted = {keys[int(at)] for note in notes or [own] for at in note if at}
            for rank in ranks if wanted else ():
                theirs = group.broadcast({key: states.get(key) for key in wanted & held}, rank)
                states.update({key: theirs[key] for key in lacking & theirs.keys() if theirs[key]})
                lacking -= theirs.keys()
        is_lacking = bool(lacking)
        for group in owners.groups().values():
            is_lacking |= bool(group.compare(doing, [str(is_lacking)]))
        if is_lacking:
            raise FSDPError(OF_ANOTHER_RANK)
    for key, assignment in pairs:
        if not (assignment.is_mine or contains(states.get(key), DTensor)):  # all join those
            states.pop(key, None)
    return {**saved, "state": states}
