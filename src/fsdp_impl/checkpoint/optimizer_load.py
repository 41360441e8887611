"""Laying whole optimizer state out for the parameters of this rank."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.optim import Optimizer

from fsdp_impl._torch.checkpoint import local_tensor
from fsdp_impl._torch.engine import as_dtensor
from fsdp_impl.boxes import Box, Stored, box_on, sharded_dim
from fsdp_impl.checkpoint.optimizer import (
    DISTRIBUTED,
    LIKE_PARAMETER,
    LOCAL,
    PLAIN,
    Optimizers,
    as_list,
    parameter_names,
)
from fsdp_impl.errors import FSDPError, some
from fsdp_impl.model import masters
from fsdp_impl.resting.tensor import put_to_rest
from fsdp_impl.state.model import clean, read_whole
from fsdp_impl.state.optimizer_owners import (
    join_subclasses,
    keeps_whole,
    sharding_of,
    without_subclasses,
)
from fsdp_impl.state.shards import plain_copy
from fsdp_impl.state.tree import Path, dotted, leaves, map_leaves

# What torch's optimizers keep as plain scalars even for a parameter that is itself a scalar.
_COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
# What they keep for every element of a parameter.
_MOMENTS = frozenset({"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "exp_inf"})
_SET_BY_SCHEDULERS = frozenset(
    {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr", "param_names"}
)
_ELSEWHERE = "elsewhere"  # the layout of whole state on a rank that does not own it


class OptimizerLoad:
    """Loading in steps, as `ModelLoad` does. No optimizer step is taken, no gradient touched."""

    def __init__(self, model: nn.Module, optim: Optimizers, saved: Any, notes: Any) -> None:
        """Check `saved`, whose tensors are `Stored`; `notes` is its `_metadata`, if it has any."""
        if not isinstance(saved, Mapping) or not isinstance(saved.get("param_groups"), list):
            raise FSDPError('expected optimizer state as {"state": ..., "param_groups": [...]}')
        self._optimizers = as_list(optim)
        self._names = parameter_names(model, self._optimizers)
        self._by_name = {name: p for p, names in self._names.items() for name in names}
        self._forms = (notes or {}).get("forms", {})
        self._unnamed = (notes or {}).get("unnamed", [])
        self._extra = dict(enumerate((notes or {}).get("extra", [])))
        self._groups = self._match_groups(saved["param_groups"])
        self._before: list[tuple[Optimizer, Any, Any]] = []
        owner = {p: o for o in self._optimizers for g in o.param_groups for p in g["params"]}
        self._optimizer_of = owner
        masters.restore(owner, only_unfrozen=True)  # state is cast to its parameter's dtype
        self._states: dict[Tensor, tuple[str, Any]] = {}
        self._layouts: dict[Path, tuple[str, tuple[Placement, ...]]] = {}
        for name, state in (saved.get("state") or {}).items():
            parameter = self._parameter(name)
            if parameter not in owner:
                raise FSDPError(f"state was saved for {name!r}, which the optimizer does not hold")
            if not isinstance(state, dict):
                raise FSDPError(f"the state of {name!r} is a {type(state).__name__}, not a dict")
            state = map_leaves(_as_stored, state)
            if isinstance(parameter, DTensor) and not keeps_whole(owner[parameter]):
                state = without_subclasses(state)
            self._states[parameter] = name, state
            present = dict(leaves(owner[parameter].state.get(parameter, {}), (name,)))
            for path, leaf in leaves(state, (name,)):
                if isinstance(leaf, Stored):
                    self._layouts[path] = self._layout(path, leaf, parameter, present.get(path))

    def _parameter(self, name: Any) -> Tensor:
        if not isinstance(name, str):
            raise FSDPError(
                f"the state knows a parameter as {name!r}, not by name. Use optim_state_dict, "
                "not the optimizer's own state_dict"
            )
        if clean(name) not in self._by_name:
            raise FSDPError(f"the saved optimizer holds {name!r}, which the model does not have")
        return self._by_name[clean(name)]

    def _match_groups(self, saved: list[Any]) -> list[list[dict[str, Any]]]:
        """The saved settings of each group, which is known by its parameters in any order."""
        left = [({self._parameter(name) for name in group["params"]}, group) for group in saved]
        matched: list[list[dict[str, Any]]] = []
        for optimizer in self._optimizers:
            matched.append([])
            for index, group in enumerate(optimizer.param_groups):
                mine = set(group["params"])
                if left and left[0][0] != mine:
                    left.sort(key=lambda entry: len(entry[0] ^ mine))
                if not left or left[0][0] != mine:
                    odd = sorted(self._names[p][0] for p in (left[0][0] ^ mine if left else mine))
                    raise FSDPError(
                        f"the optimizer's group {index} differs from every saved group, at least "
                        f"in {some(odd)}. Build the optimizer with the groups it had"
                    )
                settings = left.pop(0)[1]
                lacking = optimizer.defaults.keys() - settings.keys()
                foreign = settings.keys() - group.keys() - _SET_BY_SCHEDULERS
                if lacking and foreign:
                    raise FSDPError(
                        f"the state is from another kind of optimizer than "
                        f"{type(optimizer).__name__}: it has {some(sorted(foreign))} and lacks "
                        f"{some(sorted(lacking))}"
                    )
                matched[-1].append(settings)
        if left:
            names = [name for _, group in left for name in group["params"]]
            raise FSDPError(f"the optimizer lacks the saved group of {some(names)}")
        return matched

    def _layout(
        self, path: Path, saved: Stored, parameter: Tensor, present: Any
    ) -> tuple[str, tuple[Placement, ...]]:
        form, dims, _ = self._forms.get(path, (None, (), False))
        fits = saved.shape == tuple(parameter.shape)
        whole = keeps_whole(self._optimizer_of[parameter])
        # Where state is whole, a moment may have a shape of its own, such as one of low rank.
        is_moment = not (form or (whole and path in self._forms)) and path[-1] in _MOMENTS
        if not fits and (form in (LIKE_PARAMETER, LOCAL) or is_moment):
            raise FSDPError(
                f"the optimizer's {dotted(path)!r} was saved with shape {saved.shape}, but the "
                f"parameter has {tuple(parameter.shape)}"
            )
        if whole or not isinstance(parameter, DTensor):
            return PLAIN if self._is_kept_here(parameter) else _ELSEWHERE, ()
        form = form or _likely_form(path, saved, parameter, present)
        if form != DISTRIBUTED:
            return form, parameter.placements
        return form, tuple(
            p if sharded_dim(p) in dims else Replicate() for p in parameter.placements
        )

    def _is_kept_here(self, parameter: Tensor) -> bool:
        optimizer = self._optimizer_of[parameter]
        return not (sharding := sharding_of(optimizer)) or sharding.owns(optimizer, parameter)

    def read(self) -> None:
        """Bring this rank's parts into host memory. All ranks read in the same order."""
        for parameter, (name, state) in self._states.items():

            def part(path: Path, leaf: Any, parameter: Any = parameter) -> Any:
                if not isinstance(leaf, Stored):
                    return copy.deepcopy(leaf)
                form, placements = self._layouts[path]
                if form == PLAIN:
                    return leaf.whole()
                if form == _ELSEWHERE:
                    return leaf.read(Box.whole([0] * len(leaf.shape)))
                box = box_on(parameter.device_mesh, leaf.shape, placements)
                return _Shard(leaf.read(box), leaf.shape)

            self._states[parameter] = name, map_leaves(part, state, (name,))
        self._groups = read_whole(self._groups)

    def apply(self) -> None:
        """Hand the state that was read to the optimizers."""
        for number, optimizer in enumerate(self._optimizers):
            self._before.append((optimizer, optimizer.state, optimizer.param_groups))
            states: dict[int, Any] = {}
            groups: list[dict[str, Any]] = []
            parameters: list[Tensor] = []
            for group, saved in zip(optimizer.param_groups, self._groups[number], strict=True):
                # Any other key that was not saved, such as a count of steps, has come since.
                lasting = group.keys() & {*optimizer.defaults, *_SET_BY_SCHEDULERS}
                settings = {key: value for key, value in group.items() if key in lasting}
                settings.update({k: v for k, v in saved.items() if k != "param_names"})
                for key, value in group.items():
                    if isinstance(value, Tensor) and isinstance(settings.get(key), Tensor):
                        settings[key] = settings[key].to(value.device)
                settings["params"] = []
                for parameter in group["params"]:
                    if parameter in self._states and self._is_kept_here(parameter):
                        states[len(parameters)] = self._placed(parameter, settings)
                    settings["params"].append(len(parameters))
                    parameters.append(parameter)
                groups.append(settings)
            sharding = sharding_of(optimizer)
            shown = {
                index: _small_part(state) if self._is_offloaded(parameters[index]) else state
                for index, state in states.items()
            }
            extra = copy.deepcopy(self._extra.get(number, {}))
            optimizer.load_state_dict({**extra, "state": shown, "param_groups": groups})
            # That cast every tensor to its parameter's dtype, and took strings for sequences.
            for index, state in states.items():
                loaded = optimizer.state.setdefault(parameters[index], {})
                unwanted = (shown[index].keys() - loaded.keys()) | {"step"}
                loaded.update({key: value for key, value in state.items() if key not in unwanted})
            if sharding:
                sharding.settle(optimizer)
            if number < len(self._unnamed):
                optimizer.state.update(copy.deepcopy(self._unnamed[number]))

    def undo(self) -> None:
        """Give the optimizers their earlier state back."""
        for optimizer, state, groups in self._before:
            optimizer.state, optimizer.param_groups = state, groups

    def _is_offloaded(self, parameter: Tensor) -> bool:
        sharding = sharding_of(self._optimizer_of[parameter])
        return sharding is not None and sharding.offloads(parameter)

    def _placed(self, parameter: Any, settings: dict[str, Any]) -> dict[Any, Any]:
        device: Any = local_tensor(parameter).device
        whole, offloaded = keeps_whole(self._optimizer_of[parameter]), self._is_offloaded(parameter)
        if device.type == "meta":  # loaded together with the model, which gets its memory last
            device = parameter.device_mesh.device_type if isinstance(parameter, DTensor) else "cpu"

        def place(path: Path, leaf: Any) -> Any:
            if path not in self._layouts or (path == (name, "step") and isinstance(leaf, Tensor)):
                return leaf  # torch knows where its optimizers want their step
            tensor: Tensor = leaf.values if isinstance(leaf, _Shard) else leaf
            own_dtype = self._forms.get(path, (whole or path[-1] in _COUNTERS,))[-1]
            cast = tensor.is_floating_point() and parameter.is_floating_point() and not own_dtype
            on_host = path[-1] == "mu_product" and not settings.get("capturable")
            to = "cpu" if on_host or (offloaded and tensor.ndim) else device
            dtype = parameter.dtype if cast else tensor.dtype
            like = local_tensor(parameter)
            if tensor.shape == like.shape and not like.is_contiguous():
                # Fused optimizers need their state in the parameter's memory format.
                tensor = torch.empty_like(like, dtype=dtype, device=to).copy_(tensor)
            tensor = tensor.to(to, dtype)
            form, placements = self._layouts[path]
            if form in (PLAIN, LOCAL):
                return tensor
            if form == LIKE_PARAMETER and not parameter.is_contiguous():
                laid_out = torch.empty_like(parameter, dtype=dtype, device=to)
                local_tensor(laid_out).copy_(tensor)
                return put_to_rest(laid_out)
            return put_to_rest(as_dtensor(tensor, parameter.device_mesh, placements, leaf.shape))

        name, state = self._states.pop(parameter)
        return join_subclasses(map_leaves(place, state, (name,)))


@dataclass
class _Shard:
    """This rank's part of a state tensor."""

    values: Tensor
    shape: tuple[int, ...]  # of the whole


def _small_part(state: dict[Any, Any]) -> dict[Any, Any]:
    """What may be shown to `load_state_dict`, which moves all that it sees to the device."""
    return {
        key: value
        for key, value in state.items()
        if not any(isinstance(leaf, Tensor) and leaf.ndim for _, leaf in leaves(value))
    }


def _as_stored(_: Path, leaf: Any) -> Any:
    """A tensor in a tuple comes out of a checkpoint with the tuple, already read."""
    if not isinstance(leaf, Tensor) or leaf.layout != torch.strided:
        return leaf
    return Stored(tuple(leaf.shape), leaf.dtype, lambda box: plain_copy(leaf[box.index]))


def _likely_form(path: Path, saved: Stored, parameter: DTensor, present: Any) -> str:
    """For state that does not say how it was kept: as this optimizer, or else torch's, keeps it."""
    fits = saved.shape == tuple(parameter.shape)
    if isinstance(present, Tensor) and not isinstance(present, DTensor):
        is_shard = fits and present.ndim and present.shape == local_tensor(parameter).shape
        return LOCAL if is_shard else PLAIN
    if fits and (saved.shape or path[-1] not in _COUNTERS):
        return LIKE_PARAMETER
    is_factor = len(saved.shape) == parameter.ndim > 0 and all(
        size in (1, full) for size, full in zip(saved.shape, parameter.shape, strict=True)
    )
    return DISTRIBUTED if is_factor or isinstance(present, DTensor) else PLAIN
