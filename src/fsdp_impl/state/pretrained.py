"""Pretrained weights into a sharded model, each rank reading only its own slices."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_impl.errors import FSDPError
from fsdp_impl.state import huggingface, unfilled
from fsdp_impl.state.folder import as_folder
from fsdp_impl.state.model import clean, named_state, tie_groups, unwrap
from fsdp_impl.state.shards import Box, Stored, fill, misfit, own_box, same_bits
from fsdp_impl.state.team import Team
from fsdp_impl.state.tensor_files import INDEX, SINGLE, open_tensors, read_json
from fsdp_impl.state.tree import some

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_ELEMENTS_AT_A_TIME = 1 << 22


@dataclass
class Weights:
    """Files that are known to fit a model, and values for all that they lack."""

    task: str
    stored: dict[str, Stored]
    rebuilt: dict[unfilled.Slot, Tensor]
    generation_config: Any

    def load_into(
        self,
        model: nn.Module,
        device: torch.device | str,
        parameter_device: torch.device | str | None = None,
    ) -> None:
        """Fill the model, now sharded. `parameter_device` is for parameters that are offloaded."""
        with Team.of(model).together(self.task):
            model = unwrap(model)
            unfilled.materialise(model, self.rebuilt, device, parameter_device)
            state = named_state(model)
            for name, stored in self.stored.items():
                fill(state[name], stored.read(own_box(state[name])))
            if self.generation_config is not None:
                _pretrained_part(model)[0].generation_config = self.generation_config


def open_weights(model: nn.Module, weights: str | os.PathLike[str], mesh: Any = None) -> Weights:
    """Match `weights` (a folder, a file or a name on the Hub) with a model that is not yet sharded.

    Nothing is changed. Every rank of `mesh`, or of the world, calls this and gets the same errors.
    """
    team, task = Team.world() if mesh is None else Team.on([mesh]), f"load the weights {weights}"
    seed = team.broadcast(torch.initial_seed())
    with team.together(task):
        model, path = unwrap(model), _locate(weights)
        folder = path if path.is_dir() else path.parent
        config_path = folder / huggingface.CONFIG
        body, outer_name = _pretrained_part(model)
        config = (
            read_json(config_path) if huggingface.is_model(body) and config_path.is_file() else {}
        )
        if config.get("quantization_config"):
            raise FSDPError("they are quantised, and only from_pretrained can read those")

        state = named_state(model)
        inner = {name: state[outer] for name, outer in outer_name.items()}
        found = _by_model_names(body, inner, open_tensors(path))
        offered = {outer_name[name]: found[name] for name in found if name in inner}
        stored, missing = _match(state, offered, compare_ties=team.leads)
        inner_name = {outer: name for name, outer in outer_name.items()}
        unused = [n for n in found if n not in inner and not huggingface.may_ignore(body, n)]
        wanted, new = _to_rebuild(model, body, missing, inner_name, config, unused)
        rebuilt = unfilled.rebuild(model, {**unfilled.unsaved(model), **wanted}, seed)
        generation_config = huggingface.generation_config(body, folder, read_json)
    if team.leads and new:
        warnings.warn(f"{weights} lacks {some(new)}, which start untrained.", stacklevel=3)
    if team.leads and unused:
        warnings.warn(f"The model has no use for {some(unused)} in {weights}.", stacklevel=3)
    return Weights(task, stored, rebuilt, generation_config)


def _locate(weights: str | os.PathLike[str]) -> Path:
    path = as_folder(weights)
    if path.exists():
        return path
    is_name = isinstance(weights, str) and _HUB_NAME.fullmatch(weights)
    if not is_name or path.suffix in (".safetensors", ".json"):
        raise FSDPError(f"{path} does not exist")

    def pick(fetch: Callable[[str], Path | None]) -> Path:
        entry = fetch(SINGLE) or fetch(INDEX)
        if entry is None:
            raise FSDPError(f"it is no folder, and the Hub has no {SINGLE} or {INDEX} by that name")
        shards = read_json(entry).get("weight_map", {}).values() if entry.name == INDEX else ()
        for name in (*sorted(set(shards)), huggingface.CONFIG, huggingface.GENERATION_CONFIG):
            fetch(name)
        return entry

    return huggingface.download(str(weights), pick)


def _pretrained_part(model: Any) -> tuple[Any, dict[str, str]]:
    """The module that the files describe, and the model's name for each of its tensors."""
    names = [name for names in tie_groups(named_state(model)) for name in names]
    if not huggingface.is_adapted(model):
        return model, {name: name for name in names}
    body = model.get_base_model()
    prefix = next(f"{name}." for name, module in model.named_modules() if module is body)
    return body, {
        re.sub(r"\.(base_layer|original_module)(?=\.)", "", name.removeprefix(prefix)): name
        for name in names
        if name.startswith(prefix) and not huggingface.is_adapter(model, name)
    }


def _by_model_names(
    model: nn.Module, state: Mapping[str, Any], stored: dict[str, Stored]
) -> dict[str, Stored]:
    stored = {clean(name): value for name, value in stored.items()}
    if huggingface.is_model(model):
        return huggingface.as_in_model(model, state, stored)
    if stored.keys() & state.keys():
        return stored
    # One side may be the other with a prefix. That is taken only if just one prefix fits.
    readings = [{f"{p}.{name}": stored[name] for name in stored} for p in _prefixes(state)]
    readings += [{n.removeprefix(f"{p}."): stored[n] for n in stored} for p in _prefixes(stored)]
    fitting = [r for r in readings if r.keys() <= state.keys() or state.keys() <= r.keys()]
    return fitting[0] if len(fitting) == 1 else stored


def _prefixes(names: Mapping[str, Any]) -> set[str]:
    return {name.partition(".")[0] for name in names}


def _match(
    state: dict[str, Any], offered: dict[str, Stored], *, compare_ties: bool
) -> tuple[dict[str, Stored], list[str]]:
    """What to read for each weight of the model, and the weights for which there is nothing."""
    if problems := [p for name in offered if (p := misfit(name, offered[name], state[name]))]:
        raise FSDPError("; ".join(problems[:6]))
    stored, missing = {}, []
    for names in tie_groups(state):
        present = [name for name in names if name in offered]
        if not present:
            missing.append(names[0])
            continue
        stored[present[0]] = first = offered[present[0]]
        if compare_ties and not all(same_values(first, offered[name]) for name in present[1:]):
            raise FSDPError(
                f"{some(present)} are one weight in the model but differ in the files; build the "
                "model untied"
            )
    return stored, missing


def same_values(a: Stored, b: Stored) -> bool:
    if a is b or a.shape != b.shape or not a.shape:
        return a is b or same_bits(a.whole(), b.whole())
    whole = Box.whole(a.shape)
    rows = max(1, _ELEMENTS_AT_A_TIME * a.shape[0] // max(1, whole.numel))
    boxes = (
        Box((start, *whole.offsets[1:]), (rows, *a.shape[1:])).overlap(whole)
        for start in range(0, a.shape[0], rows)
    )
    return all(same_bits(a.read(box), b.read(box)) for box in boxes)


def _to_rebuild(
    model: nn.Module,
    body: Any,
    missing: list[str],
    inner_name: dict[str, str],
    config: dict[str, Any],
    unused: list[str],
) -> tuple[dict[str, unfilled.Slot], list[str]]:
    """Which of the `missing` tensors to initialise, and which start untrained; others raise."""
    slots = {clean(name): slot for name, slot in unfilled.slots(model).items()}
    partly_meta = any(parameter.is_meta for parameter in model.parameters())
    saved_as = config.get("architectures")
    other_task = bool(saved_as) and huggingface.architecture(body) not in saved_as  # type: ignore[operator]
    ties = huggingface.tie_sources(body)
    wanted, new, lost = {}, [], []
    for name in missing:
        inner = inner_name.get(name)
        if name not in slots:
            lost.append(name)
            continue
        tensor = unfilled.tensor_in(slots[name])
        if inner in ties and not huggingface.is_adapted(model):
            raise FSDPError(f"{name!r} should be tied to {ties[inner]!r}; call model.tie_weights()")
        if (
            inner is None
            or huggingface.may_lack(body, inner)
            or name.endswith("num_batches_tracked")
        ):
            pass  # adapters, and what is computed rather than learnt
        elif (other_task and huggingface.is_head(body, inner)) or (
            partly_meta and not tensor.is_meta and isinstance(tensor, nn.Parameter)
        ):
            new.append(name)
        else:
            lost.append(name)
        if tensor.is_meta:
            wanted[name] = slots[name]
    if lost:
        instead = f" (they do have {some(unused, 3)}, which the model lacks)" if unused else ""
        raise FSDPError(
            f"the files have no {some(lost)}{instead}. To train a module from scratch, build just "
            "that module outside the meta device"
        )
    return wanted, new
