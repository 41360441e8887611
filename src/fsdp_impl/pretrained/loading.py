"""Pretrained weights into a sharded model, each rank reading only its own slices."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fsdp_impl import quantised
from fsdp_impl.boxes import Stored, misfit, same_values
from fsdp_impl.comm.team import Team
from fsdp_impl.errors import FSDPError, some
from fsdp_impl.pretrained import fp8, hub
from fsdp_impl.pretrained.tensor_files import open_tensors, read_json
from fsdp_impl.state import adapters, huggingface, unfilled
from fsdp_impl.state.folder import as_folder
from fsdp_impl.state.huggingface import CONFIG, GENERATION_CONFIG
from fsdp_impl.state.model import clean, named_state, tie_groups, unwrap
from fsdp_impl.state.shards import fill
from fsdp_impl.state.snapshot import Snapshot, seen_by_all, steadily

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass
class Weights:
    """Files that are known to fit a model, and values for all that they lack."""

    task: str
    files: Snapshot
    stored: dict[str, Stored]
    rebuilt: dict[unfilled.Slot, Tensor]
    generation_config: Any

    def load_into(self, model: nn.Module, device: torch.device | str) -> None:
        """Fill the model, now sharded."""
        with Team.of(model).together(self.task), closing(self.files):
            model = unwrap(model)
            unfilled.materialise(model, self.rebuilt, device)
            state = named_state(model)
            for name, stored in self.stored.items():
                fill(state[name], quantised.read_own_part(name, stored, state[name]))
            if self.generation_config is not None:
                adapters.body(model).generation_config = self.generation_config


def open_weights(
    model: nn.Module,
    weights: str | os.PathLike[str],
    mesh: DeviceMesh | None = None,
    revision: str | None = None,
) -> Weights:
    """Match `weights` (a folder, a file or a name on the Hub) with a model not yet sharded.

    Nothing is changed. Every rank of `mesh`, or of the world, calls this and gets the same errors.
    """
    team, task = Team.world() if mesh is None else Team.on([mesh]), f"load the weights {weights}"
    seed = team.broadcast(torch.initial_seed())
    model, path = unwrap(model), _locate(team, task, weights, revision)
    body = adapters.body(model)
    files, tensors, configs = _open(team, task, path, with_configs=huggingface.is_model(body))
    config = configs.get(CONFIG, {})
    with team.together(task):
        state = named_state(model)
        names = [name for group in tie_groups(state) for name in group]
        # What each tensor is called in the module that the files describe.
        inner = (
            adapters.original_names(model, names) if body is not model else {n: n for n in names}
        )
        inner_state = {inner[name]: state[name] for name in inner}
        fp8.refuse_unused_scales(tensors, inner_state)
        found = _by_model_names(body, inner_state, tensors)
        unused = [n for n in found if n not in inner_state and not huggingface.may_ignore(body, n)]
        offered = {name: found[inner[name]] for name in inner if inner[name] in found}
        if body is not model:  # a trainable copy of a tied head starts as the embedding
            ties = huggingface.tie_sources(body)
            offered = {
                n: found[ties[i]] for n, i in inner.items() if ties.get(i) in found
            } | offered
        stored, missing = _match(state, offered, compare_ties=team.leads)
        if team.leads:
            fp8.refuse_full_range(stored, state)
        wanted, new = _to_rebuild(model, {n: inner.get(n) for n in missing}, config, unused)
        rebuilt = unfilled.rebuild(model, {**unfilled.unsaved(model), **wanted}, seed)
        generation_config = huggingface.generation_config(body, configs.get(GENERATION_CONFIG))
    outline = [f"{name} {tensor.dtype}" for name, tensor in stored.items()]
    team.insist_alike(task, "the tensors that they find", outline)
    if team.leads and new:
        warnings.warn(f"{weights} lacks {some(new)}, which start untrained.", stacklevel=3)
    if team.leads and unused:
        warnings.warn(f"The model has no use for {some(unused)} in {weights}.", stacklevel=3)
    return Weights(task, files, stored, rebuilt, generation_config)


def _locate(team: Team, task: str, weights: str | os.PathLike[str], revision: str | None) -> Path:
    with team.together(task):
        path = as_folder(weights)
    seen_by_all(team, task, path)
    with team.together(task):
        is_name = isinstance(weights, str) and _HUB_NAME.fullmatch(weights)
        local = path.exists()
        if not local and (not is_name or path.suffix in (".safetensors", ".json")):
            raise FSDPError(f"{path} does not exist")
        if local and revision is not None:
            raise FSDPError(f"revision= is for a name on the Hub, and {path} is on the disk")
    source = "the disk" if local else f"{weights} on the Hub, revision {revision or 'main'}"
    team.insist_alike(task, "where the weights come from", [source])
    return path if local else hub.download(team, task, str(weights), revision)


def _open(
    team: Team, task: str, path: Path, *, with_configs: bool
) -> tuple[Snapshot, dict[str, Stored], dict[str, dict[str, Any]]]:
    """The files, tensors and configs of one export, even if another job is replacing it."""
    folder = path if path.is_dir() else path.parent

    def attempt() -> Any:
        files = Snapshot()
        with team.together(task):
            names = (CONFIG, GENERATION_CONFIG) if with_configs else ()
            configs = {n: read_json(folder / n, files) for n in names if (folder / n).is_file()}
            fp8.refuse_declared(configs.get(CONFIG, {}))
            tensors = open_tensors(path, files)
        with team.together(task):  # so every rank's files were current when the last had opened
            files.check_current()
        return files, tensors, configs

    return steadily(team, task, folder, "*.safetensors*", attempt)


def _by_model_names(
    model: nn.Module, state: Mapping[str, Any], stored: dict[str, Stored]
) -> dict[str, Stored]:
    stored = {clean(name): value for name, value in stored.items()}
    if huggingface.is_model(model):
        return huggingface.as_in_model(model, state, stored)
    if stored.keys() & state.keys():
        return stored
    # One side may be the other with a prefix. That is taken only if just one prefix fits.
    # Few prefixes fit even one name, and trying each on all names would take quadratic time.
    one_stored, one_wanted = next(iter(stored), ""), next(iter(state), "")
    added = [p for p in _prefixes(state) if f"{p}.{one_stored}" in state]
    added += [p for p in _prefixes([one_wanted]) if p not in added]
    removed = [p for p in _prefixes(stored) if f"{p}.{one_wanted}" in stored]
    removed += [p for p in _prefixes([one_stored]) if p not in removed]
    readings = [{f"{p}.{name}": stored[name] for name in stored} for p in added]
    readings += [{n.removeprefix(f"{p}."): stored[n] for n in stored} for p in removed]
    fitting = [r for r in readings if r.keys() <= state.keys() or state.keys() <= r.keys()]
    return fitting[0] if len(fitting) == 1 else stored


def _prefixes(names: Iterable[str]) -> set[str]:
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
    body = adapters.body(model)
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
