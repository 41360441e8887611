"""Safetensors folders that `from_pretrained` loads, from a live model or from a checkpoint."""

from __future__ import annotations

import json
import operator
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_impl import quantised
from fsdp_impl.boxes import Box, Stored, misfit, same_values
from fsdp_impl.checkpoint import branches
from fsdp_impl.checkpoint.background import running_saves
from fsdp_impl.checkpoint.storage import METADATA, Reader, unpickled
from fsdp_impl.comm.team import Team
from fsdp_impl.errors import FSDPError, some
from fsdp_impl.pretrained import casting, tensor_files
from fsdp_impl.state import adapters, huggingface
from fsdp_impl.state.entry import assemble, state_call
from fsdp_impl.state.folder import DraftFolder, as_folder
from fsdp_impl.state.gather import gather_each
from fsdp_impl.state.huggingface import CONFIG, GENERATION_CONFIG, Conversion
from fsdp_impl.state.model import agreed_state, clean, unwrap
from fsdp_impl.state.shards import plain_copy
from fsdp_impl.state.snapshot import Snapshot, steadily

FILE_SIZE = 5 * 10**9


@state_call
def export_safetensors(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    max_file_size: int = FILE_SIZE,
    dtype: torch.dtype | None = None,
) -> None:
    """Write the weights, and a transformers model's config, into the folder `path`.

    Every rank calls this. The first one writes, one tensor at a time; a tied weight is stored once.
    Weights that the folder held are replaced at one instant, and its other files are left alone.

    Args:
        dtype: What floating-point tensors are cast to, and the config then names.
    """
    team = assemble(model, task := f"export to {path}", otherwise=Team.world)
    state = agreed_state(team, task, model, filled=True)
    with ExitStack() as cleanup:
        with team.together(task):
            wait(running_saves)  # one may hold this folder
            adapters.refuse_adapters(unwrap(model), ())
            if team.leads:
                texts = huggingface.config_files(unwrap(model))
                contents = _ExportContents.make(
                    _as_stored(state), texts, max_file_size, dtype, operator.is_
                )
                draft = DraftFolder(as_folder(path))
                cleanup.callback(draft.close)
        order = team.broadcast(contents.order if team.leads else None)
        sharded = [state[name] for name in order if isinstance(state[name], DTensor)]
        wholes = gather_each(team, sharded, keep=team.leads)

        def fetch(name: str) -> Any:
            return next(wholes) if isinstance(state[name], DTensor) else plain_copy(state[name])

        with team.together(task):
            if team.leads:
                contents.write(draft, fetch)
            for _ in wholes:  # the other ranks serve their shards
                pass
            cleanup.close()


def export_checkpoint(
    checkpoint: str | os.PathLike[str],
    path: str | os.PathLike[str],
    config: str | os.PathLike[str] | None = None,
    max_file_size: int = FILE_SIZE,
    dtype: torch.dtype | None = None,
) -> dict[str, Tensor]:
    """As `export_safetensors`, from a checkpoint and in one process. Returns the shapes written.

    `config` is a config.json, or its folder, for a checkpoint that carries none.
    """
    team, task = Team.alone(), f"export {checkpoint}"

    def attempt() -> dict[str, Tensor]:
        with team.together(task), closing(Snapshot()) as files:
            reader = Reader(folder, files)
            return _export_stored(reader, as_folder(path), config, max_file_size, dtype)

    with team.together(task):
        folder = as_folder(checkpoint)
    return steadily(team, task, folder, METADATA, attempt)


def _export_stored(
    reader: Reader,
    target: Path,
    config: str | os.PathLike[str] | None,
    max_file_size: int,
    dtype: torch.dtype | None,
) -> dict[str, Tensor]:
    reader.check_files()
    if left_out := (reader.manifest or {}).get("left_out"):
        raise FSDPError(
            f"it was saved without the frozen weights, such as {some(left_out, 3)}. Load it into "
            "the model, and call export_safetensors"
        )
    saved = reader.tree["model"] if reader.manifest else branches.take_model(reader.tree, None)
    texts = (reader.manifest or {}).get("config_files", {})
    texts = {name: texts[name] for name in (CONFIG, GENERATION_CONFIG) if name in texts}
    if config is not None:
        texts = _read_config(as_folder(config))
    stored = {clean(name): saved[name] for name in saved} if isinstance(saved, dict) else {}
    stored = quantised.as_stored(
        {n: unpickled(v) if isinstance(v, dict) else v for n, v in stored.items()}
    )
    contents = _ExportContents.make(stored, texts, max_file_size, dtype, same_values)
    with closing(DraftFolder(target)) as draft:
        contents.write(draft, lambda name: stored[name].whole())
    return contents.outline


def _read_config(path: Path) -> dict[str, str]:
    files = {CONFIG: path / CONFIG if path.is_dir() else path}
    if (generation := files[CONFIG].with_name(GENERATION_CONFIG)).is_file():
        files[GENERATION_CONFIG] = generation
    return {n: json.dumps(tensor_files.read_json(f), indent=2) + "\n" for n, f in files.items()}


def _as_stored(state: Mapping[str, Any]) -> dict[str, Any]:
    """The shapes and ties of live state; its values come through the collectives instead."""

    def unread(_: Box) -> Tensor:
        raise AssertionError("live tensors are gathered, not read")

    tensors = {
        id(t): Stored(tuple(t.shape), t.dtype, unread)
        for t in state.values()
        if isinstance(t, Tensor)
    }
    return {name: tensors.get(id(value), value) for name, value in state.items()}


@dataclass
class _ExportContents:
    """What an export will write, worked out before any value is read."""

    conversions: list[Conversion]
    outline: dict[str, Tensor]  # the tensors of the files, on the meta device
    files: dict[str, list[str]]
    texts: dict[str, str]
    aliases: dict[str, str]
    dtypes: dict[str, torch.dtype]  # by the names in the model

    @staticmethod
    def make(
        stored: dict[str, Any],
        texts: dict[str, str],
        limit: int,
        dtype: torch.dtype | None,
        equal: Callable[[Stored, Stored], bool],
    ) -> _ExportContents:
        if objects := [name for name, value in stored.items() if not isinstance(value, Stored)]:
            raise FSDPError(f"safetensors holds only tensors, which {some(objects)} are not")
        if not isinstance(limit, int) or limit <= 0:
            raise FSDPError(f"the size of a file must be a positive number of bytes, not {limit!r}")
        adapters.refuse_adapters(None, stored)
        casting.check_dtype(dtype)
        fresh = huggingface.build_on_meta(texts[CONFIG]) if CONFIG in texts else None
        dtypes = casting.dtypes_for({n: each.dtype for n, each in stored.items()}, dtype, fresh)
        if dtype is not None and CONFIG in texts:
            texts = {**texts, CONFIG: huggingface.with_dtype(texts[CONFIG], dtype)}
        if fresh is None:
            first = {value: name for name, value in reversed(stored.items())}
            aliases = {name: first[value] for name, value in stored.items() if first[value] != name}
            conversions = [Conversion(n, [(n, None)]) for n in stored if n not in aliases]
        else:
            # A tie that the config does not make is stored twice, or loading would lose a side.
            aliases = {
                name: source
                for name, source in huggingface.tie_sources(fresh).items()
                if {name, source} <= stored.keys() and equal(stored[name], stored[source])
            }
            conversions = huggingface.conversions_to_disk(fresh, stored.keys() - aliases.keys())
        outline: dict[str, Tensor] = {}
        for conversion in conversions:
            outline.update(conversion.run(lambda name: stored[name].on_meta().to(dtypes[name])))
        if fresh is not None:
            _check_loadable(fresh, outline)
        files = tensor_files.split_into_files(outline, limit)
        return _ExportContents(conversions, outline, files, texts, aliases, dtypes)

    @property
    def order(self) -> list[str]:
        """The model's tensors in the order in which `write` asks for them."""
        return [name for conversion in self.conversions for name in conversion.order]

    def write(self, draft: DraftFolder, fetch: Callable[[str], Tensor]) -> None:
        def values() -> Iterator[Tensor]:
            for conversion in self.conversions:
                made = conversion.run(lambda name: _cast(name, fetch(name), self.dtypes[name]))
                for name in list(made):
                    yield made.pop(name)

        stream = values()
        for file, names in self.files.items():
            outline = {name: self.outline[name] for name in names}
            tensor_files.write_file(draft.path / file, outline, stream, self.aliases)
        size = sum(tensor.nbytes for tensor in self.outline.values())
        tensor_files.publish(draft, self.files, size, self.texts)


def _cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    cast = tensor.to(dtype)
    if cast is not tensor and cast.isinf().count_nonzero() > tensor.isinf().count_nonzero():
        raise FSDPError(f"{name!r} has values that are too large for {dtype}")
    return cast


def _check_loadable(fresh: nn.Module, outline: dict[str, Tensor]) -> None:
    """`from_pretrained` initialises at random what it does not find, so that must be nothing."""
    state = fresh.state_dict()
    found = huggingface.as_in_model(fresh, state, _as_stored(outline))
    ties = huggingface.tie_sources(fresh)
    unpacked = found.keys() - map(quantised.weight_of_scale, found)
    problems = [
        p for name in state if name in unpacked and (p := misfit(name, found[name], state[name]))
    ]
    absent = [
        n for n in state if n not in found and n not in ties and not huggingface.may_lack(fresh, n)
    ]
    if absent:
        problems.append(f"there is no {some(absent)}")
    if problems:
        raise FSDPError(
            f"the weights do not fit the {type(fresh).__name__} that their config describes, so "
            f"from_pretrained could not load them: {'; '.join(problems[:6])}"
        )
