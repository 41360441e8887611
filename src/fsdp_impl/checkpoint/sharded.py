"""Checkpoints: the model, the optimizer, each rank's random state and the user's extra."""

import os
import warnings
import zlib
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_impl import quantised
from fsdp_impl._torch.checkpoint import Entry, local_tensor
from fsdp_impl.boxes import Box, own_box, sharded_dim
from fsdp_impl.checkpoint import background, branches, frozen, storage
from fsdp_impl.checkpoint.optimizer import Optimizers, as_list, collect, parameter_names
from fsdp_impl.checkpoint.optimizer_load import OptimizerLoad
from fsdp_impl.checkpoint.storage import METADATA, OURS, Item, Reader, unpickled
from fsdp_impl.checkpoint.whole import carry_out
from fsdp_impl.comm.team import Team
from fsdp_impl.errors import FSDPError, name_ranks
from fsdp_impl.state import huggingface, randomness, tree
from fsdp_impl.state.disk import shows_up
from fsdp_impl.state.entry import assemble, state_call
from fsdp_impl.state.folder import DraftFolder, as_folder
from fsdp_impl.state.model import (
    ModelLoad,
    agreed_state,
    frozen_names,
    read_whole,
    tie_groups,
    unwrap,
)
from fsdp_impl.state.optimizer_owners import holder_of
from fsdp_impl.state.snapshot import MOST_OPEN, Snapshot, seen_by_all, steadily


@state_call
def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optim: Optimizers | None = None,
    *,
    extra: Any = None,
    asynchronous: bool = False,
    ignore_frozen_params: bool = False,
) -> Future[None] | None:
    """Save to the folder `path`, which all ranks share. Every rank calls this.

    Whatever goes wrong, and whenever, `path` holds the checkpoint it held before or the new one.

    Args:
        optim: an optimizer, or a list of them.
        extra: plain data, such as the step and a scheduler's state dict. Other classes are saved
            too, but `load_checkpoint` must be allowed to make them.
        asynchronous: return a future as soon as this rank's shards are copied to host memory,
            and write them while training goes on.
        ignore_frozen_params: leave out the parameters that need no gradient, such as the base
            under LoRA. A load then needs a model that has the same values there.
    """
    team = assemble(model, task := f"save the checkpoint {path}", otherwise=Team.world)
    with team.together(task):
        background.finish()
        folder = as_folder(path)
    arguments = [f"path={folder}", f"optim={optim is not None}", f"asynchronous={asynchronous}"]
    state = agreed_state(team, task, model, filled=True)
    left_out = frozen_names(state) if ignore_frozen_params else []
    team.insist_alike(task, "their arguments", [*arguments, *(f"without {n}" for n in left_out)])

    sketches = frozen.sketches(team, task, state, left_out)
    for name in left_out:
        del state[name]
    state = quantised.taken_apart(state)
    aliases = {("model", n): ("model", names[0]) for names in tie_groups(state) for n in names[1:]}
    saved = {"model": {name: v for name, v in state.items() if ("model", name) not in aliases}}
    optimizer_notes = None
    if optim is not None:
        collected: Any = collect(team, task, model, optim)
        saved["optim"], optimizer_notes = dict(collected), collected._metadata
    shared_extra, own_extra = _split_extra(team, task, extra)

    with ExitStack() as cleanup:
        with team.together(task):
            found = [leaf for key in saved for leaf in storage.flatten(saved[key], (key,))]
            found += [*shared_extra, ((OURS, "optim"), optimizer_notes)]
            items = [item for place, value in found if (item := _item(team, place, value))]
            own = {"random": randomness.capture(), **own_extra}
            entry = Entry((OURS, "ranks", str(team.index)), is_private=True)
            items.append(Item(entry, storage.serialise(own)))
            if asynchronous:
                items = [item.frozen() for item in items]
            draft = _begin(team, folder, cleanup) if team.leads else None
            notes = _notes(team, model) if team.leads else {}
        stem = team.broadcast(draft and draft.path / draft.token)
        notes["left_out"], notes["sketches"] = left_out, sketches
        notes["extra_differs"] = bool(team.largest(bool(own_extra))[0])
        writers = team.in_background() if asynchronous else team
        close = cleanup.pop_all()

    def write() -> None:
        with close:
            with writers.together(task):
                if not shows_up(stem.parent):
                    raise FSDPError("the folder is not on a file system that all ranks share")
                receipt = storage.write_data(Path(f"{stem}-{team.index}.distcp"), items)
            with writers.together(task):
                receipts = writers.gather(receipt)
                if draft:
                    storage.commit(draft, list(receipts.values()), aliases, notes)
                    close.close()

    if asynchronous:
        return background.start(write)
    write()
    return None


def _split_extra(
    team: Team, task: str, extra: Any
) -> tuple[list[tuple[tree.Path, Any]], dict[str, Any]]:
    """The leaves to store once, and what this rank must store because its extra is another."""
    sharded = [place for place, leaf in tree.leaves(extra) if isinstance(leaf, DTensor)]
    team.insist_alike(task, "the sharded tensors in extra", sharded)
    with team.together(f"{task} with this extra"):
        rest = tree.map_leaves(lambda _, x: None if isinstance(x, DTensor) else x, extra)
        checksum = zlib.crc32(storage.serialise(rest))
    differs = team.broadcast(checksum) != checksum and extra is not None
    shared = list(storage.flatten(extra, ("extra",))) if sharded else [(("extra",), extra)]
    return shared, {"extra": rest, "sharded": sharded} if differs else {}


def _item(team: Team, path: tree.Path, value: Any) -> Item | None:
    """What this rank writes of a leaf. Exactly one rank writes each part."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_quantized:
        if not team.leads:
            return None
        try:
            is_private = path[0] == OURS or (path == ("extra",) and value is None)
            return Item(Entry(path, is_private=is_private), storage.serialise(value))
        except Exception as error:
            raise FSDPError(f"{tree.dotted(path)!r} cannot be stored: {error}") from error
    entry, box = Entry(path, tuple(value.shape), value.dtype), own_box(value)
    if (holder := holder_of(value)) is not None:
        return Item(entry, value, box) if holder == team.rank else None
    if not isinstance(value, DTensor) or not value.numel():
        local = (
            local_tensor(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype)
        )
        return Item(entry, local, Box.whole(value.shape)) if team.leads else None
    mesh = value.device_mesh
    # A mesh without the leader repeats one with it. Replicas take turns, to share the writing.
    turn = zlib.crc32(entry.key.encode())
    places = zip(value.placements, mesh.get_coordinate() or (), mesh.shape, strict=True)
    mine = all(sharded_dim(p) is not None or at == turn % size for p, at, size in places)
    writes = mine and box.numel and (mesh.size() == len(team.ranks) or team.ranks[0] in mesh.mesh)
    return Item(entry, local_tensor(value), box) if writes else None


def _world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def _notes(team: Team, model: nn.Module) -> dict[str, Any]:
    notes: dict[str, Any] = {"ranks": team.ranks, "world_size": _world_size()}
    # Only `fsdp-impl export` needs this, and it can be told; no reason to lose a checkpoint.
    with suppress(Exception):
        notes["config_files"] = huggingface.config_files(unwrap(model))
    return notes


def _begin(team: Team, folder: Path, cleanup: ExitStack) -> DraftFolder:
    draft = DraftFolder(folder)
    cleanup.callback(draft.close)
    before = None
    with suppress(FSDPError):
        before = storage.read_manifest(folder)[1]
    if before and before["version"] <= storage.FORMAT_VERSION:
        if before["world_size"] == _world_size() and not set(before["ranks"]) & set(team.ranks):
            raise FSDPError(
                f"it holds the model of {name_ranks(before['ranks'])}, and this is the model of "
                f"{name_ranks(team.ranks)}; give each its own path"
            )
        storage.remove_unused_files(draft)  # a killed save may have left some
    elif not before and (folder / METADATA).exists() and not any(folder.glob("*.distcp")):
        raise FSDPError(f"{folder / METADATA} is not part of a checkpoint, and would be lost")
    return draft


@state_call
def load_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optim: Optimizers | None = None,
    *,
    ignore_frozen_params: bool = False,
    check_frozen_params: bool = True,
) -> Any:
    """Load what `save_checkpoint`, or torch's own helpers, wrote on any mesh; return its extra.

    Every rank calls this. If the checkpoint is missing, damaged or of another model, every rank
    raises FSDPError and nothing is changed. No code in the checkpoint is run: allow classes of
    your own with `torch.serialization.add_safe_globals`, as for `torch.load`.

    Args:
        ignore_frozen_params: neither load nor miss the parameters that need no gradient. What
            `save_checkpoint` was told to leave out is not missed in any case.
        check_frozen_params: raise if the model has other values for the parameters that
            `save_checkpoint` left out. Turn it off to move adapters to another base.
    """
    team = assemble(model, task := f"load the checkpoint {path}", loads=True)
    state = agreed_state(team, task, model, filled=False)
    with team.together(task):
        background.finish()
        folder = as_folder(path)
    skipped = frozen_names(state) if ignore_frozen_params else []
    team.insist_alike(task, "their arguments", [f"check_frozen_params={check_frozen_params}"])
    seen_by_all(team, task, folder / METADATA)

    def attempt() -> Any:
        with closing(Snapshot()) as files:
            with team.together(task):
                reader = Reader(folder, files)
                # Once open, they outlast another job's save. In a large job a rank needs few.
                if team.leads or len(reader.file_sizes) < MOST_OPEN:
                    reader.check_files()
            team.insist_alike(task, "the checkpoint they see", [f"checksum {reader.fingerprint}"])
            return _load(team, task, reader, state, model, optim, skipped, check_frozen_params)

    return steadily(team, task, folder, METADATA, attempt)


def _load(
    team: Team,
    task: str,
    reader: Reader,
    state: dict[str, Any],
    model: nn.Module,
    optim: Optimizers | None,
    skipped: list[str],
    checks_frozen: bool,
) -> Any:
    with team.together(task):
        find = _our_parts if reader.manifest else _foreign_parts
        saved_model, saved_optim, notes = find(reader.tree, state, model, optim)
        left_out = [*skipped, *(reader.manifest or {}).get("left_out", ())]
        model_load = ModelLoad(model, state, unpickled(saved_model), left_out)
        optim_load = None if optim is None else OptimizerLoad(model, optim, saved_optim, notes)
        if reader.manifest:
            extra, random_state = _own_state(team, reader.tree, reader.manifest)
        else:
            extra, random_state = read_whole(unpickled(reader.tree)) or None, {}
    if checks_frozen and reader.manifest:
        frozen.check(team, task, state, reader.manifest.get("sketches", {}))
    carry_out(team, task, model_load, optim_load)
    randomness.restore(random_state)
    return extra


def _our_parts(saved: dict[str, Any], _: Any, __: Any, optim: Any) -> tuple[Any, Any, Any]:
    if optim is None:
        return saved["model"], None, None
    if "optim" not in saved:
        raise FSDPError("it was saved without an optimizer; pass none to load the model alone")
    return saved["model"], unpickled(saved["optim"]), unpickled(saved[OURS]["optim"])


def _foreign_parts(
    saved: dict[str, Any], state: dict[str, Any], model: nn.Module, optim: Optimizers | None
) -> tuple[Any, Any, Any]:
    """Take the model and the optimizer out of `saved`; what stays there is the extra."""
    groups = None
    if optim is not None:
        names = parameter_names(model, as_list(optim))
        groups = [
            [names[p][0] for p in g["params"]] for o in as_list(optim) for g in o.param_groups
        ]
    return branches.take_model(saved, state), branches.take_optimizer(saved, groups), None


def _own_state(team: Team, saved: dict[str, Any], manifest: Any) -> tuple[Any, dict[str, Any]]:
    """This rank's extra and random state."""
    ranks = [saved[OURS]["ranks"][str(index)] for index in range(len(manifest["ranks"]))]
    extra = read_whole(unpickled(saved["extra"]))
    index, size = team.index, len(team.ranks)
    if size == 1 < _world_size() == len(ranks):  # a whole copy of the model on each rank
        index, size = dist.get_rank(), len(ranks)
    if index >= len(ranks):
        first, last = ranks[0].load()["random"], ranks[-1].load()["random"]
        own = {"random": randomness.common(first, last)}
    else:
        own = ranks[index].load()
    if size == len(ranks) and "extra" in own:
        shared = dict(tree.leaves(extra))
        extra = tree.map_leaves(lambda p, x: shared[p] if p in own["sharded"] else x, own["extra"])
    elif size != len(ranks) and manifest["extra_differs"]:
        warnings.warn(
            f"The {len(ranks)} ranks that saved this checkpoint each had their own extra; all "
            f"{size} ranks now get the first one's.",
            stacklevel=7,
        )
    return extra, own["random"]
