"""Pretrained weights into a sharded model, each rank reading only its own slices."""

import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fsdp_impl.comm.team import Team
from fsdp_impl.errors import FSDPError, some
from fsdp_impl.state import adapters, huggingface, unfilled
from fsdp_impl.state.folder import as_folder
from fsdp_impl.state.model import clean, named_state, tie_groups, unwrap
from fsdp_impl.state.shards import Stored, fill, misfit, own_box, same_values
from fsdp_impl.state.tensor_files import open_tensors, read_json

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass
class Weights:
    """Files that are known to fit a model, and values for all that they lack."""

    task: str
    stored: dict[str, Stored]
    rebuilt: dict[unfilled.Slot, Tensor]
    generation_config: Any

    def load_into(self, model: nn.Module, device: torch.device | str) -> None:
        """Fill the model, now sharded."""
        with Team.of(model).together(self.task):
            model = unwrap(model)
            unfilled.materialise(model, self.rebuilt, device)
            state = named_state(model)
            for name, stored in self.stored.items():
                fill(state[name], stored.read(own_box(state[name])))
            if self.generation_config is not None:
                _body(model).generation_config = self.generation_config


def open_weights(
    model: nn.Module, weights: str | os.PathLike[str], mesh: DeviceMesh | None = None
) -> Weights:
    """Match `weights` (a folder, a file or a name on the Hub) with a model not yet sharded.

    Nothing is changed. Every rank of `mesh`, or of the world, calls this and gets the same errors.
    """
    team, task = Team.world() if mesh is None else Team.on([mesh]), f"load the weights {weights}"
    seed = team.broadcast(torch.initial_seed())
    with team.together(task):
        model, path = unwrap(model), _locate(weights)
        folder, body = path if path.is_dir() else path.parent, _body(model)
        config = {}
        if huggingface.is_model(body) and (folder / huggingface.CONFIG).is_file():
            config = read_json(folder / huggingface.CONFIG)
        if config.get("quantization_config"):
            raise FSDPError("they are quantised, and only from_pretrained can read those")

        state = named_state(model)
        names = [name for group in tie_groups(state) for name in group]
        # What each tensor is called in the module that the files describe.
        inner = (
            adapters.original_names(model, names) if body is not model else {n: n for n in names}
        )
        inner_state = {inner[name]: state[name] for name in inner}
        found = _by_model_names(body, inner_state, open_tensors(path))
        unused = [n for n in found if n not in inner_state and not huggingface.may_ignore(body, n)]
        offered = {name: found[inner[name]] for name in inner if inner[name] in found}
        if body is not model:  # a trainable copy of a tied head starts as the embedding
            ties = huggingface.tie_sources(body)
            offered = {
                n: found[ties[i]] for n, i in inner.items() if ties.get(i) in found
            } | offered
        stored, missing = _match(state, offered, compare_ties=team.leads)
        wanted, new = _to_rebuild(model, {n: inner.get(n) for n in missing}, config, unused)
        rebuilt = unfilled.rebuild(model, {**unfilled.unsaved(model), **wanted}, seed)
        generation_config = huggingface.generation_config(body, folder)
    outline = [f"{name} {tensor.dtype}" for name, tensor in stored.items()]
    team.insist_alike(task, "the tensors that they find", outline)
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
    return huggingface.download(str(weights))


def _body(model: Any) -> Any:
    return model.get_base_model() if adapters.is_adapted(model) else model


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


def _to_rebuild(
    model: nn.Module, missing: dict[str, str | None], config: dict[str, Any], unused: list[str]
) -> tuple[dict[str, unfilled.Slot], list[str]]:
    """Which of the `missing` tensors to initialise, and which start untrained; others raise."""
    body = _body(model)
    slots = {clean(name): slot for name, slot in unfilled.slots(model).items()}
    partly_meta = any(parameter.is_meta for parameter in model.parameters())
    saved_as = config.get("architectures") or []
    other_task = saved_as and huggingface.architecture(body) not in saved_as
    ties = huggingface.tie_sources(body)
    wanted: dict[str, unfilled.Slot] = {}
    new: list[str] = []
    lost: list[str] = []
    for name, inner in missing.items():
        if name not in slots:
            lost.append(name)
            continue
        tensor = unfilled.tensor_in(slots[name])
        if tensor.is_meta:
            wanted[name] = slots[name]
        if inner is None:
            if tensor.is_meta:
                adapters.check_rebuildable(model, name)
        elif inner in ties and ties[inner] not in missing.values():
            raise FSDPError(f"{name!r} should be tied to {ties[inner]!r}; call model.tie_weights()")
        elif not (huggingface.may_lack(body, inner) or name.endswith(".num_batches_tracked")):
            made_by_user = partly_meta and isinstance(tensor, nn.Parameter) and not tensor.is_meta
            is_new = made_by_user or (other_task and huggingface.is_head(body, inner))
            (new if is_new else lost).append(name)
    if lost:
        instead = f" (they do have {some(unused, 3)}, which the model lacks)" if unused else ""
        raise FSDPError(
            f"the files have no {some(lost)}{instead}. To train a module from scratch, build just "
            "that module outside the meta device"
        )
    return wanted, new
