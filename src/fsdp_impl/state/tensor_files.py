"""Folders of safetensors files, read slice by slice and written tensor by tensor."""

import json
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdp_impl._torch.engine import as_bytes
from fsdp_impl.errors import FSDPError, some
from fsdp_impl.state.folder import Draft, durable_file
from fsdp_impl.state.shards import Box, Stored, plain_copy

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d+)\.safetensors")
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())  # from bytes, json finds the encoding and any mark
    except (OSError, ValueError) as error:
        raise FSDPError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(value, dict):
        raise FSDPError(f"{path} should hold a JSON object, not a {type(value).__name__}")
    return value


def listed_files(index: Path) -> dict[str, str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise FSDPError(f'{index} has no "weight_map" from tensor names to file names')
    return files


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise FSDPError(f"{path} is missing")
    try:
        with safe_open(path, "pt") as file, torch.device("cpu"):
            yield file
    except SafetensorError as error:
        raise FSDPError(f"{path} is cut, corrupted or not safetensors: {error}") from error


def open_tensors(path: Path) -> dict[str, Stored]:
    """The tensors of a file, of the files that an index lists, or of a folder."""
    if path.is_dir():
        indexes = sorted(path.glob("[!.]*.safetensors.index.json"))
        usual = [path / name for name in (SINGLE, INDEX) if (path / name).exists()]
        files = usual[:1] or indexes or sorted(path.glob("[!.]*.safetensors"))
        if not files:
            raise FSDPError(f"{path} holds no .safetensors file; other formats are not read")
    else:
        files = [path]
    tensors: dict[str, Stored] = {}
    for file in files:
        listed = listed_files(file) if file.suffix == ".json" else None
        for name in sorted(set(listed.values())) if listed else [file.name]:
            found = _tensors_in(file.parent / name)
            if listed:
                found = {key: found[key] for key in found if listed.get(key, name) == name}
            if twice := sorted(found.keys() & tensors.keys()):
                raise FSDPError(f"{some(twice)} are in {name} and in another file; name just one")
            tensors.update(found)
        if absent := [
            f"{key} in {listed[key]}" for key in listed or () if listed and key not in tensors
        ]:
            raise FSDPError(f"{file} promises what is not there: {some(absent)}")
    return tensors


def _tensors_in(path: Path) -> dict[str, Stored]:
    tensors = {}
    with _opened(path) as file:
        for key in file.keys():  # noqa: SIM118 (not a dict)
            view = file.get_slice(key)
            if view.get_dtype() not in _DTYPES:
                raise FSDPError(f"{key!r} in {path} has the unknown dtype {view.get_dtype()}")
            dtype = _DTYPES[view.get_dtype()]
            tensors[key] = Stored(tuple(view.get_shape()), dtype, partial(_read, path, key, dtype))
    return tensors


def _read(path: Path, key: str, dtype: torch.dtype, box: Box) -> Tensor:
    if not box.numel:
        return torch.empty(box.sizes, dtype=dtype, device="cpu")
    # Opened for each read, because a mapping keeps every page it has touched resident.
    with _opened(path) as file:
        return plain_copy(file.get_slice(key)[box.index] if box.sizes else file.get_tensor(key))


def split_into_files(outline: Mapping[str, Tensor], limit: int) -> dict[str, list[str]]:
    """The tensors of each file, keeping their order."""
    files: list[list[str]] = [[]]
    size = 0
    for name, tensor in outline.items():
        if tensor.dtype not in _CODES:
            raise FSDPError(f"safetensors cannot hold {name!r}, which is {tensor.dtype}")
        if files[-1] and size + tensor.nbytes > limit:
            files.append([])
            size = 0
        files[-1].append(name)
        size += tensor.nbytes
    if len(files) == 1:
        return {SINGLE: files[0]}
    return {f"model-{n:05}-of-{len(files):05}.safetensors": f for n, f in enumerate(files, 1)}


def write_file(
    path: Path, outline: Mapping[str, Tensor], values: Iterator[Tensor], notes: dict[str, str]
) -> None:
    """Write the next `values` as they come; the library's writer needs them all in memory."""
    header: dict[str, Any] = {"__metadata__": {**notes, "format": "pt"}}
    end = 0
    # The widest first, so that every tensor is aligned for readers that map the file.
    for name, tensor in sorted(outline.items(), key=lambda item: -item[1].element_size()):
        span = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with durable_file(path) as file:
        start = file.write(struct.pack("<Q", len(text)) + text)
        for name in outline:
            file.seek(start + header[name]["data_offsets"][0])
            file.write(as_bytes(next(values).contiguous()).numpy().data)


def publish(draft: Draft, files: dict[str, list[str]], size: int, texts: dict[str, str]) -> None:
    """Put the written files and `texts` in place of the weights that the folder had."""
    entry = SINGLE if SINGLE in files else INDEX
    if entry == INDEX:
        weight_map = {name: file for file, names in files.items() for name in names}
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        texts = {**texts, INDEX: json.dumps(index, indent=2) + "\n"}
    for name, text in texts.items():
        with durable_file(draft.path / name) as file:
            file.write(text.encode())
    # Numbered files replace their namesakes one by one: no index may lead to a mixture.
    if entry == INDEX:
        (draft.target / INDEX).unlink(missing_ok=True)
    draft.publish([name for name in (*files, *texts) if name != entry], entry)
    for path in draft.target.iterdir():
        numbered = _NUMBERED.fullmatch(path.name)
        is_weights = path.name in (SINGLE, INDEX) or (numbered and numbered[1] == "model")
        if is_weights and path.name not in (*files, entry):
            path.unlink()
