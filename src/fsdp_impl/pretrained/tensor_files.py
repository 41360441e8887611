"""Folders of safetensors files, read slice by slice and written tensor by tensor."""

import json
import math
import os
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdp_impl._torch.engine import as_bytes
from fsdp_impl.boxes import Box, Stored
from fsdp_impl.errors import FSDPError, some
from fsdp_impl.layout import merge_neighbours
from fsdp_impl.state.disk import durable_file, start_writing_back
from fsdp_impl.state.folder import DraftFolder, half_published
from fsdp_impl.state.snapshot import Snapshot

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_NUMBERED = re.compile(r"model-\d+-of-\d+\.safetensors")
_HEADER_LENGTH = struct.Struct("<Q")
_BYTES_AT_A_TIME = 4 << 20
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def read_json(path: Path, files: Snapshot | None = None) -> dict[str, Any]:
    try:
        data = files.read(path, 0, files.add(path)) if files else path.read_bytes()
        value = json.loads(data)  # from bytes, json finds the encoding and any mark
    except (OSError, ValueError) as error:
        raise FSDPError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(value, dict):
        raise FSDPError(f"{path} should hold a JSON object, not a {type(value).__name__}")
    return value


def listed_files(index: Path, snapshot: Snapshot | None = None) -> dict[str, str]:
    files = read_json(index, snapshot).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise FSDPError(f'{index} has no "weight_map" from tensor names to file names')
    return files


def _entries(path: Path) -> list[Path]:
    """The files that lead to all tensors of `path`: indexes, or the tensors' own."""
    if not path.is_dir():
        return [path]
    if usual := [path / name for name in (SINGLE, INDEX) if (path / name).exists()]:
        return usual[:1]
    if rest := half_published(path):
        raise FSDPError(
            f"an export to {path} has not ended, so its files may be of two models. If that job "
            f"is dead, export again, or move in the rest from {rest}"
        )
    for pattern in ("[!.]*.safetensors.index.json", "[!.]*.safetensors"):
        if found := sorted(path.glob(pattern)):
            return found
    raise FSDPError(f"{path} holds no .safetensors file; other formats are not read")


def open_tensors(path: Path, files: Snapshot) -> dict[str, Stored]:
    """The tensors of a file, of the files that an index lists, or of a folder."""
    tensors: dict[str, Stored] = {}
    for file in _entries(path):
        listed = listed_files(file, files) if file.suffix == ".json" else None
        for name in sorted(set(listed.values())) if listed else [file.name]:
            found = _tensors_in(file.parent / name, files)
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


def _tensors_in(path: Path, files: Snapshot) -> dict[str, Stored]:
    """The library only checks the file. Its reader maps it, and so keeps all it has read resident,
    unless it is opened again for each tensor, which parses the whole header each time.
    """
    import safetensors

    files.add(path)
    try:
        with safetensors.safe_open(path, "np"):
            pass
    except safetensors.SafetensorError as error:
        raise FSDPError(f"{path} is cut, corrupted or not safetensors: {error}") from error
    [length] = _HEADER_LENGTH.unpack(files.read(path, 0, _HEADER_LENGTH.size))
    header = json.loads(files.read(path, _HEADER_LENGTH.size, length))
    tensors = {}
    for key in sorted(header.keys() - {"__metadata__"}):
        code, shape = header[key]["dtype"], tuple(header[key]["shape"])
        if code not in _DTYPES:
            raise FSDPError(f"{key!r} in {path} has the unknown dtype {code}")
        start = _HEADER_LENGTH.size + length + header[key]["data_offsets"][0]
        read = partial(_read, partial(files.read_into, path), start, shape, _DTYPES[code])
        tensors[key] = Stored(shape, _DTYPES[code], read)
    return tensors


def _read(
    read_into: Callable[[int, Any], None],
    start: int,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    box: Box,
) -> Tensor:
    """The part `box` of the tensor whose bytes begin at `start`."""

    def fill(part: Tensor, start: int) -> None:
        dim = len(shape) - part.ndim
        row = math.prod(shape[dim + 1 :]) * dtype.itemsize
        start += box.offsets[dim] * row if shape else 0
        if part.shape[1:] == shape[dim + 1 :]:
            read_into(start, as_bytes(part).numpy())
        elif row > _BYTES_AT_A_TIME:
            for number, each in enumerate(part):
                fill(each, start + number * row)
        else:  # whole rows, a few at a time, and the wanted columns out of those
            for block in part.split(_BYTES_AT_A_TIME // row):
                rows = block.new_empty((len(block), *shape[dim + 1 :]))
                read_into(start, as_bytes(rows).numpy())
                block.copy_(rows[(slice(None), *box.index[dim + 1 :])])
                start += rows.nbytes

    result = torch.empty(box.sizes, dtype=dtype, device="cpu")
    if box.numel:
        fill(result, start)
    return result


def split_into_files(outline: Mapping[str, Tensor], limit: int) -> dict[str, list[str]]:
    """The tensors of each file, keeping their order."""
    for name, tensor in outline.items():
        if tensor.dtype not in _CODES:
            raise FSDPError(f"safetensors cannot hold {name!r}, which is {tensor.dtype}")
    names, sizes = list(outline), [tensor.nbytes for tensor in outline.values()]
    files = [names[run.start : run.stop] for run in merge_neighbours(sizes, limit)]
    if len(files) <= 1:
        return {SINGLE: names}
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
        start = file.write(_HEADER_LENGTH.pack(len(text)) + text)
        for name in outline:
            at = file.seek(start + header[name]["data_offsets"][0])
            length = file.write(as_bytes(next(values).contiguous()).numpy().data)
            start_writing_back(file, at, length)


def publish(
    draft: DraftFolder, files: dict[str, list[str]], size: int, texts: dict[str, str]
) -> None:
    """Put the written files and `texts` in place of the weights that the folder had."""
    entry = SINGLE if SINGLE in files else INDEX
    if entry == INDEX:
        weight_map = {name: file for file, names in files.items() for name in names}
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        texts = {**texts, INDEX: json.dumps(index, indent=2) + "\n"}
    for name, text in texts.items():
        with durable_file(draft.path / name) as file:
            file.write(text.encode())
    new, present = [*files, *texts], []
    with suppress(FileNotFoundError):
        present = os.listdir(draft.target)
    old = [name for name in present if name in (SINGLE, INDEX) or _NUMBERED.fullmatch(name)]
    draft.swap(new, [name for name in old if name not in new], indexes=(SINGLE, INDEX))
