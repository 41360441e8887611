"""`auto_shard`: choosing a model's units, and sharding them all."""

import dataclasses
import inspect
import os
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.modules import stored_parameters
from fsdp_impl._torch.versions import warn_if_untested
from fsdp_impl.api.batchnorm import wrap_batch_norms
from fsdp_impl.api.shard import draft_unit, fully_shard
from fsdp_impl.comm.agreement import describe
from fsdp_impl.comm.handshake import agreeing
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.errors import FSDPError
from fsdp_impl.model import masters
from fsdp_impl.model.unit import unit_of
from fsdp_impl.precision import MixedPrecision
from fsdp_impl.pretrained.casting import DTYPES

M = TypeVar("M", bound=nn.Module)
Policy = type[nn.Module] | Collection[type[nn.Module]] | int | Callable[[nn.Module], bool] | None

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


def auto_shard(
    model: M,
    *,
    mesh: DeviceMesh | None = None,
    policy: Policy = None,
    weights: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    master_dtype: torch.dtype | None = None,
    **fully_shard_options: Any,
) -> M:
    """Shard a whole model in place, and return it. BatchNorm layers go through `auto_wrap_bn`.

    Args:
        model: The root. Units that are in it already stay as they are.
        mesh: As in `fully_shard`.
        policy: Which inner modules become units: those of a class or of several, those with at
            least so many parameters that no inner unit has, or those that a function accepts.
            By default a Hugging Face model's `_no_split_modules`, and other repeated blocks.
        weights: A folder or Hugging Face Hub name with safetensors files, of which each rank
            reads its own part. The model may be on the meta device.
        revision: The branch, tag or commit of a name on the Hub.
        master_dtype: What trainable shards, and so their gradients and the optimizer's state, are
            stored in. The forward still computes in the model's dtype, or in the policy's.
        **fully_shard_options: Given to `fully_shard` for every unit. With no `shard_placement_fn`,
            stacked experts are cut along the dimension that needs the least padding.
    """
    warn_if_untested()
    data_mesh = DataMesh.of(mesh, fully_shard_options.get("dp_mesh_dims"))
    if fully_shard_options.get("ignored_params") is not None:  # it may be a generator
        fully_shard_options["ignored_params"] = list(fully_shard_options["ignored_params"])
    if fully_shard_options.get("shard_placement_fn") is None:
        fully_shard_options["shard_placement_fn"] = partial(_least_padded, data_mesh.shards)
    with agreeing(data_mesh, type(model).__name__) as proposal:
        _check_names(model, fully_shard_options)
        if revision is not None and weights is None:
            raise FSDPError("revision= is for a name on the Hub, which weights= gives.")
        if master_dtype not in (None, *DTYPES.values()):
            raise FSDPError(f"master_dtype must be like torch.float32, not {master_dtype!r}.")
        units = choose_units(model, policy)
        of_unit = {name: v for name, v in fully_shard_options.items() if name != "dp_mesh_dims"}
        draft_unit(model, data_mesh, **of_unit)
        names = {module: name for name, module in model.named_modules()}
        tensors = dict((*model.named_parameters(), *model.named_buffers()))
        proposal.facts = [*describe(tensors), *(f"{names[unit]} is a unit" for unit in units)]
        proposal.facts.append(f"master_dtype is {master_dtype}")
    source = None
    if weights is not None:
        from fsdp_impl.pretrained.loading import open_weights

        source = open_weights(model, weights, data_mesh.device_mesh, revision)

    inner_options = dict(fully_shard_options)
    if isinstance(precision := inner_options.get("mp_policy"), MixedPrecision):
        # The next block would be handed the wrong dtype: inputs are cast at the root only.
        inner_options["mp_policy"] = dataclasses.replace(precision, output_dtype=None)
    wrap_batch_norms(model, data_mesh, "whole", inner_options.get("ignored_params"))
    for unit in units:
        fully_shard(unit, mesh=mesh, **inner_options)
    if unit_of(model) is None:  # a model that is one BatchNorm is a unit by now
        fully_shard(model, mesh=mesh, **fully_shard_options)
    if master_dtype is not None:  # before the load, which may bring more digits than the model has
        masters.convert(model, master_dtype)
    if source is not None:
        source.load_into(model, data_mesh.device)
    return model


def choose_units(model: nn.Module, policy: Policy = None) -> list[nn.Module]:
    """The inner modules that `auto_shard` makes units, inner before outer."""
    candidates = [
        module
        for module in _children_first(model, set())
        if module is not model
        and unit_of(module) is None
        and not isinstance(module, internals.BatchNorm)
        and _has_parameters(module)
    ]
    if policy is None:
        unsplit = {n for m in model.modules() for n in getattr(m, "_no_split_modules", None) or ()}
        named = [module for module in candidates if type(module).__name__ in unsplit]
        chosen = {*named, *_left_out_by(named, model)} if named else set(_repeated(model))
        return [module for module in candidates if module in chosen]
    if type(policy) is int and policy > 0:
        return _by_size(candidates, policy)
    classes = tuple(policy) if isinstance(policy, Collection) else (policy,)
    if classes and all(isinstance(c, type) and issubclass(c, nn.Module) for c in classes):
        if not any(isinstance(module, classes) for module in model.modules()):  # type: ignore[arg-type]
            wanted = " or ".join(cls.__name__ for cls in classes)  # type: ignore[union-attr]
            raise FSDPError(f"The policy asks for {wanted}, but {type(model).__name__} has none.")
        return [module for module in candidates if isinstance(module, classes)]  # type: ignore[arg-type]
    if callable(policy) and not isinstance(policy, type | nn.Module):
        return list(filter(policy, candidates))
    raise FSDPError(
        "policy must be a module class, several of them, a positive number of parameters, or a "
        f"function from a module to a bool, not {policy!r:.80}."
    )


def _least_padded(shards: int, param: nn.Parameter) -> Shard | None:
    """Where to cut a stack of matrices. Eight experts on 64 shards would be padded to 64."""
    if type(param) is not nn.Parameter or param.ndim != 3 or not 1 < len(param) <= min(param.shape):
        return None
    return Shard(min(range(3), key=lambda dim: -param.shape[dim] % shards / param.shape[dim]))


def _check_names(model: object, options: dict[str, Any]) -> None:
    if not isinstance(model, nn.Module):
        raise FSDPError(f"auto_shard takes a module, not {type(model).__name__}.")
    known = list(inspect.signature(fully_shard).parameters)[2:]
    if unknown := options.keys() - known:
        raise FSDPError(f"There is no option {min(unknown)}. fully_shard takes {', '.join(known)}.")


def _children_first(module: nn.Module, seen: set[nn.Module]) -> list[nn.Module]:
    if module in seen:
        return []
    seen.add(module)
    return [*(m for child in module.children() for m in _children_first(child, seen)), module]


def _has_parameters(module: nn.Module) -> bool:
    return any(map(stored_parameters, module.modules()))


def _has_layers(module: nn.Module) -> bool:
    return any(map(_has_parameters, module.children()))


def _repeated(parent: nn.Module) -> list[nn.Module]:
    """Siblings of one class are blocks, unless they are stages made of blocks themselves."""
    children = list(filter(_has_parameters, parent.children()))
    counts = Counter(map(type, children))
    listed = isinstance(parent, _CONTAINERS)
    blocks = []
    for child in children:
        inner = _repeated(child)
        repeats = counts[type(child)] > 1 and (listed or _has_layers(child))
        is_stage = any(map(_has_layers, inner)) and (isinstance(child, _CONTAINERS) or not listed)
        only_lists = isinstance(child, nn.ModuleList | nn.ModuleDict)
        blocks += [child] if repeats and not (is_stage or only_lists) else inner
    return blocks


def _left_out_by(named: list[nn.Module], model: nn.Module) -> list[nn.Module]:
    """The blocks with parameters that would fall to the root, which is gathered all at once.

    `_no_split_modules` may name only embeddings, a part of each block, or one of two towers.
    """
    covered = {module for unit in named for module in unit.modules()}
    return [
        block
        for block in filter(_has_layers, _repeated(model))
        if any(stored_parameters(module) for module in block.modules() if module not in covered)
    ]


def _by_size(candidates: list[nn.Module], least: int) -> list[nn.Module]:
    taken: set[int] = set()
    units = []
    for module in candidates:
        free = {id(p): p.numel() for p in module.parameters() if id(p) not in taken}
        if sum(free.values()) >= least and not isinstance(module, nn.ModuleList | nn.ModuleDict):
            units.append(module)
            taken.update(free)
    return units
