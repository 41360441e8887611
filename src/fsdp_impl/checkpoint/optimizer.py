"""Optimizer state by parameter name: what its owners agree on, and how it is laid out again.

A rank owns a parameter if its shard is not empty, or if `shard_optimizer` has it keep the whole
state. What other ranks hold for it is ignored.
"""

import copy
import pickle
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.optim import Optimizer

from fsdp_impl._torch.checkpoint import local_tensor
from fsdp_impl._torch.engine import as_bytes, as_dtensor
from fsdp_impl.boxes import box_on, own_box, same_bits, sharded_dim
from fsdp_impl.checkpoint.storage import flatten
from fsdp_impl.comm.team import Team
from fsdp_impl.errors import FSDPError, name_ranks
from fsdp_impl.state.model import clean, unwrap
from fsdp_impl.state.optimizer_owners import OWNED, Held, keeps_whole, sharding_of, split_subclasses
from fsdp_impl.state.shards import plain_copy
from fsdp_impl.state.tree import Path, contains, dotted, leaves, map_leaves

Optimizers = Optimizer | Sequence[Optimizer]

# The forms in which an optimizer keeps a tensor. They are stored, so their values are fixed.
LIKE_PARAMETER = "parameter"  # a DTensor of the parameter's shape and placements
DISTRIBUTED = "dtensor"  # any other DTensor, such as a factor of the second moment
LOCAL = "local"  # a plain tensor of the shape of this rank's shard
PLAIN = "plain"  # a plain tensor, the same on all owners


def as_list(optim: Optimizers) -> list[Optimizer]:
    optimizers = list(optim) if isinstance(optim, Sequence) else [optim]
    for each in optimizers:
        if not hasattr(each, "param_groups"):
            raise FSDPError(f"expected an optimizer or a list of them, got {type(each).__name__}")
    return optimizers


def parameter_names(model: nn.Module, optimizers: list[Optimizer]) -> dict[Tensor, list[str]]:
    """The names of each parameter of the model, once it is sure that the optimizers' are there."""
    names: dict[Tensor, list[str]] = {}
    for name, parameter in unwrap(model).named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(clean(name))
    seen: set[Tensor] = set()
    for optimizer in optimizers:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        for parameter in parameters:
            if parameter not in names:
                raise FSDPError(
                    f"the optimizer holds a parameter of shape {tuple(parameter.shape)} that is "
                    "not in the model. Build the optimizer after sharding, pass a module that "
                    "contains all its parameters, and call this outside unsharded()"
                )
            if parameter in seen:
                raise FSDPError(f"two optimizers hold {names[parameter][0]!r}")
        seen.update(parameters)
    return names


@dataclass(frozen=True)
class _Part:
    """Stands for a tensor that stays on its ranks while they compare their state."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    placements: tuple[Placement, ...]
    digest: int = field(compare=False)


@dataclass(frozen=True)
class _Values:
    """A tensor that travels with a report, such as a step. A tensor itself is slow to pickle."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    data: bytes

    @staticmethod
    def of(tensor: Tensor) -> "_Values | Tensor":
        if (own := plain_copy(tensor)).layout != torch.strided or own.is_quantized:
            return own
        return _Values(tuple(own.shape), own.dtype, as_bytes(own).numpy().tobytes())

    def as_tensor(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        as_bytes(tensor).numpy().data[:] = self.data
        return tensor


@dataclass
class _Report:
    """One owner's state of one parameter."""

    state: dict[Any, Any]
    forms: dict[Path, tuple[Any, ...]]
    offsets: tuple[int, ...] | None  # of its shard; None if it has the whole state


def collect(team: Team, task: str, model: nn.Module, optim: Optimizers) -> dict[str, Any]:
    """The state by name. Its DTensors are live; of all else, the leader's counts.

    How each tensor was kept goes into the attribute `_metadata`, as in a module's state dict.
    """
    with team.together(task):
        optimizers = as_list(optim)
        names = {p: found[0] for p, found in parameter_names(model, optimizers).items()}
        groups = [
            {**group, "params": [names[p] for p in group["params"]]}
            for optimizer in optimizers
            for group in optimizer.param_groups
        ]
        held = {
            names[p]: (p, optimizer)
            for optimizer in optimizers
            for group in optimizer.param_groups
            for p in group["params"]
        }
    membership = [f"{name} in group {i}" for i, g in enumerate(groups) for name in g["params"]]
    to_join = [
        n for n, (p, o) in held.items() if keeps_whole(o) and contains(o.state.get(p), DTensor)
    ]
    membership += [f"{name} has sharded state" for name in to_join]
    team.insist_alike(task, "the optimizer's parameters", membership)
    for optimizer in optimizers if to_join else ():  # which a method other than `step` has made
        if sharding := sharding_of(optimizer):
            sharding.settle(optimizer)

    parts: dict[Path, Any] = {}
    with team.together(task):
        reports = {
            name: report
            for name, (parameter, optimizer) in held.items()
            if (report := _report(team, name, parameter, optimizer, parts))
        }
        settings = map_leaves(_on_host, [{**group, "params": None} for group in groups])
        pickle.dumps((settings, reports))
    with team.together(task):
        gathered = team.gather((settings, reports))
        agreed = _agree(gathered, groups, held) if team.leads else None
    agreed = team.broadcast(agreed)

    result: Any = OrderedDict(state={}, param_groups=groups)
    forms = {}
    with team.together(task):
        for name, (parameter, optimizer) in held.items():
            if isinstance(parameter, DTensor):
                state = _with_parts(team, name, parameter, agreed[name].state, parts)
                forms.update(agreed[name].forms)
            else:
                state = split_subclasses(optimizer.state.get(parameter) or {})
                tensors = [(p, t) for p, t in leaves(state, (name,)) if isinstance(t, Tensor)]
                forms.update({p: (None, (), t.dtype != parameter.dtype) for p, t in tensors})
            if state:
                result["state"][name] = state
        extra = list(map(_extra_entries, optimizers))
    unnamed = [{k: v for k, v in o.state.items() if not isinstance(k, Tensor)} for o in optimizers]
    result._metadata = {"forms": forms, "unnamed": map_leaves(_on_host, unnamed), "extra": extra}
    return result


def _extra_entries(optimizer: Optimizer) -> dict[str, Any]:
    """What its class or its hooks add to a state dict, such as a count that is an attribute."""
    usual, saved = ("state", "param_groups", OWNED), optimizer.state_dict()
    extra = {key: value for key, value in saved.items() if key not in usual and "state" in saved}
    if contains(extra, DTensor):
        raise FSDPError(
            f"{type(optimizer).__name__} has sharded tensors in its state dict that are outside "
            "its state. Keep them in optimizer.state, under their parameters"
        )
    return map_leaves(_on_host, extra)


def _on_host(_: Path, leaf: Any) -> Any:
    return plain_copy(leaf) if isinstance(leaf, Tensor) else copy.deepcopy(leaf)


def _report(
    team: Team, name: str, parameter: Tensor, optimizer: Optimizer, parts: dict[Path, Any]
) -> _Report | None:
    """Describe this rank's state if it is an owner, and put the tensors that stay into `parts`."""
    if not isinstance(parameter, DTensor):
        return None
    state, sharding = optimizer.state.get(parameter) or {}, sharding_of(optimizer)
    if not (sharding and keeps_whole(optimizer)):
        return _report_shards(name, parameter, state, parts)
    if not sharding.owns(optimizer, parameter):
        return None
    return _report_whole(team.rank, name, parameter, split_subclasses(state), parts)


def _report_whole(
    rank: int, name: str, parameter: Tensor, state: dict[Any, Any], parts: dict[Path, Any]
) -> _Report:
    """A tensor that a checkpoint stores inside an object, such as a tuple, goes with the report."""
    forms: dict[Path, tuple[Any, ...]] = {}
    alone = {path for path, _ in flatten(state, (name,))}

    def describe(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        form = LIKE_PARAMETER if leaf.ndim and leaf.shape == parameter.shape else None
        forms[path] = (form, (), leaf.dtype != parameter.dtype)
        if path not in alone or leaf.numel() <= 1 or leaf.layout != torch.strided:
            return _Values.of(leaf)
        parts[path] = leaf
        return Held(rank, tuple(leaf.shape), leaf.dtype)

    return _Report(map_leaves(describe, state, (name,)), forms, None)


def _report_shards(
    name: str, parameter: DTensor, state: dict[Any, Any], parts: dict[Path, DTensor]
) -> _Report | None:
    box, mesh = own_box(parameter), parameter.device_mesh
    forms: dict[Path, tuple[Any, ...]] = {}

    def describe(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if isinstance(leaf, DTensor):
            if any(placement.is_partial() for placement in leaf.placements):
                reduced = [Replicate() if p.is_partial() else p for p in leaf.placements]
                leaf = leaf.redistribute(placements=reduced)
            alike = (leaf.shape, leaf.placements) == (parameter.shape, parameter.placements)
            form = LIKE_PARAMETER if alike else DISTRIBUTED
        elif leaf.ndim and leaf.shape == box.sizes:
            form, leaf = LOCAL, as_dtensor(leaf, mesh, parameter.placements, parameter.shape)
        else:
            form = PLAIN
        placements = getattr(leaf, "placements", ())
        dims = tuple(dim for dim in map(sharded_dim, placements) if dim is not None)
        forms[path] = (form, dims, leaf.dtype != parameter.dtype)
        if form == PLAIN or (form == DISTRIBUTED and not dims):
            return _Values.of(leaf)
        parts[path] = leaf
        replicated = form != DISTRIBUTED and len(dims) < mesh.ndim
        return _Part(tuple(leaf.shape), leaf.dtype, placements, _digest(leaf) if replicated else 0)

    described = map_leaves(describe, state, (name,))
    owns = box.numel > 0 or parameter.numel() == 0
    return _Report(described, forms, box.offsets) if owns else None


def _digest(tensor: Tensor) -> int:
    """A sum of the shard's bits, which wraps around and so is the same in any order."""
    local = local_tensor(tensor)
    data = as_bytes(plain_copy(local, local.device))
    word = {1: torch.int8, 2: torch.int16}.get(local.element_size(), torch.int32)
    return int(data.view(word).sum(dtype=word)) if local.numel() else 0


def _agree(
    gathered: dict[int, Any], groups: list[dict[str, Any]], held: dict[str, Any]
) -> dict[str, _Report]:
    for index, group in enumerate(groups):
        settings = {rank: each[index] for rank, (each, _) in gathered.items()}
        _insist_equal(f"the settings of group {index}, which holds {group['params'][:1]}", settings)
    agreed = {}
    for name in held:
        owners = {rank: each[name] for rank, (_, each) in gathered.items() if name in each}
        if not owners:
            continue
        agreed[name] = next(iter(owners.values()))
        if agreed[name].offsets is None:
            continue
        _insist_equal(f"the state of {name!r}", {r: owner.state for r, owner in owners.items()})
        replicas: dict[Any, dict[int, Any]] = {}
        for rank, owner in owners.items():
            digests = {p: x.digest for p, x in leaves(owner.state) if isinstance(x, _Part)}
            replicas.setdefault(owner.offsets, {})[rank] = {
                dotted(path): f"values with checksum {digest}" for path, digest in digests.items()
            }
        for replica in replicas.values():
            _insist_equal(f"the state of {name!r}", replica)
    return agreed


def _insist_equal(what: str, trees: dict[int, Any]) -> None:
    flat = {rank: dict(leaves(tree)) for rank, tree in trees.items()}
    for path in dict.fromkeys(path for each in flat.values() for path in each):
        camps: list[tuple[Any, list[int]]] = []
        for rank, each in flat.items():
            value = each.get(path, ...)
            camp = next((ranks for seen, ranks in camps if _equal(seen, value)), None)
            if camp is None:
                camps.append((value, [rank]))
            else:
                camp.append(rank)
        if len(camps) > 1:
            views = "; ".join(
                f"{_show(value)} on {name_ranks(ranks)}" for value, ranks in camps[:4]
            )
            raise FSDPError(
                f"ranks disagree about {dotted(path)!r} in {what}: {views}. Every rank that owns "
                "part of a parameter must take the same optimizer steps"
            )


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and same_bits(a, b)
    if isinstance(a, _Part | _Values):
        return a == b
    return pickle.dumps(a) == pickle.dumps(b) or (type(a) is type(b) and (a == b) is True)


def _show(value: Any) -> str:
    if isinstance(value, _Part):
        return f"shards of a {value.dtype} tensor of shape {value.shape}"
    value = value.as_tensor() if isinstance(value, _Values) else value
    if isinstance(value, Tensor):
        return str(value.tolist() if value.numel() <= 4 else f"{value.flatten()[:3].tolist()}...")
    return "nothing" if value is ... else str(value)


def _with_parts(team: Team, name: str, parameter: Any, state: Any, parts: dict[Path, Any]) -> Any:
    """The agreed state with this rank's shards in it, or empty ones where it owns nothing."""

    def restore(path: Path, leaf: Any) -> Any:
        if isinstance(leaf, Held):
            return leaf.as_tensor(parts[path] if leaf.rank == team.rank else None)
        if not isinstance(leaf, _Part):
            return leaf.as_tensor() if isinstance(leaf, _Values) else leaf
        box = box_on(parameter.device_mesh, leaf.shape, leaf.placements)
        if box.numel and path not in parts:
            raise FSDPError(f"a shard of the optimizer's {dotted(path)!r} is missing")
        if box.numel:
            return parts[path]
        empty = torch.empty(box.sizes, dtype=leaf.dtype, device="cpu")
        return as_dtensor(empty, parameter.device_mesh, leaf.placements, leaf.shape)

    return map_leaves(restore, state, (name,))
