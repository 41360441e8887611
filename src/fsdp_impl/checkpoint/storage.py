"""The stored format: a `torch.distributed.checkpoint` folder with checksums and a version.

    <save>-<rank>.distcp   records end to end, each one `torch.save` of a shard or an object
    .metadata              torch's pickle | manifest (JSON) | its length | CRC-32 of all that | mark

torch stops reading at the end of its pickle, so one file, replaced by one rename, commits a save
for both readers. No save reuses the name of a data file, so none can damage the one before it.

Version 2 hides the branch `OURS` from torch, whose tools take a checkpoint with one branch for a
model. Its manifest also has the sketches of the frozen weights that were left out.
"""

from __future__ import annotations

import io
import json
import os
import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_impl._torch.checkpoint import Entry, Record, decode_metadata, encode_metadata
from fsdp_impl._torch.pickles import load_compact_tensor, load_object
from fsdp_impl.boxes import Box, Stored
from fsdp_impl.errors import FSDPError
from fsdp_impl.state import tree
from fsdp_impl.state.disk import durable_file, shows_up, start_writing_back
from fsdp_impl.state.folder import DraftFolder, unpublished
from fsdp_impl.state.shards import compact, plain_copy
from fsdp_impl.state.snapshot import Snapshot

FORMAT_VERSION = 2
METADATA = ".metadata"
OURS = "fsdp_impl"  # the branch of the saved tree that only this package reads
_MARK = b"fsdp_impl checkpoint"
_FOOTER = struct.Struct("<QI")
_DATA_FILE = re.compile(r"([0-9a-f]{16}-\d+|__\d+_\d+)\.distcp")


class _Pickler(pickle.Pickler):
    """The pickler of a checkpoint's objects."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, DTensor):
            raise FSDPError(
                "it holds a sharded tensor inside an object. Pass the object's state_dict(), and "
                "keep sharded tensors in lists or in dicts with string keys"
            )
        return NotImplemented


def serialise(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_module=SimpleNamespace(Pickler=_Pickler, __name__="pickle"))
    return buffer.getvalue()


def flatten(value: Any, path: tree.Path) -> Iterator[tuple[tree.Path, Any]]:
    """Split where torch's reader expects it, unless that would lose a container's type."""
    if isinstance(value, dict) and value and all(isinstance(key, str) for key in value):
        split = type(value) is dict or tree.contains(value, DTensor)
        children: Iterable[tuple[Any, Any]] = value.items()
    elif type(value) is list:
        split = tree.contains(value, Tensor) or any(isinstance(item, dict) for item in value)
        children = enumerate(value)
    else:
        split = False
    if not split:
        yield path, value
        return
    for key, child in children:
        yield from flatten(child, (*path, key))


@dataclass
class Item:
    """What one record is made from: a serialised object, or the part `box` of a tensor."""

    entry: Entry
    value: Tensor | bytes
    box: Box = field(default_factory=lambda: Box((), ()))

    def frozen(self) -> Item:
        """The same, safe from further training."""
        return (
            self if isinstance(self.value, bytes) else replace(self, value=plain_copy(self.value))
        )


@dataclass
class Receipt:
    """What one rank wrote."""

    file: str
    size: int = 0
    entries: list[Entry] = field(default_factory=list)
    checksums: dict[int, int] = field(default_factory=dict)


class _RecordWriter:
    """Writes one record. A tensor goes from its own memory to the file, with no copy between."""

    def __init__(self, file: BinaryIO, value: Tensor | bytes) -> None:
        self._file, self.size, self.checksum = file, 0, 0
        self._error: OSError | None = None
        if isinstance(value, bytes):
            self.write(value)
        else:
            torch.save(compact(value), cast(BinaryIO, self))
        if self._error:
            raise self._error

    def write(self, data: Any) -> None:
        """An error is raised later, since torch's writer would hide it behind one of its own."""
        self.size, self.checksum = self.size + len(data), zlib.crc32(data, self.checksum)
        try:
            self._file.write(data)
        except OSError as error:
            self._error = self._error or error

    def flush(self) -> None:
        pass


def write_data(path: Path, items: list[Item]) -> Receipt:
    """Write one rank's file, letting go of each item on the way."""
    receipt = Receipt(path.name)
    items.reverse()
    with durable_file(path) as file:
        while items:
            item = items.pop()
            written, box = _RecordWriter(file, item.value), item.box
            record = Record(path.name, receipt.size, written.size, box.offsets, box.sizes)
            receipt.entries.append(replace(item.entry, records=[record]))
            receipt.checksums[receipt.size] = written.checksum
            start_writing_back(file, receipt.size, written.size)
            receipt.size += written.size
    return receipt


def commit(
    draft: DraftFolder,
    receipts: list[Receipt],
    aliases: dict[tree.Path, tree.Path],
    notes: dict[str, Any],
) -> None:
    """Make the written files the checkpoint, and remove those of the one before."""
    entries: dict[tree.Path, Entry] = {}
    for receipt in receipts:
        if not shows_up(draft.path / receipt.file):
            raise FSDPError(f"the first rank does not see {receipt.file}: the folder is not shared")
        for entry in receipt.entries:
            entries.setdefault(entry.path, replace(entry, records=[])).records += entry.records
    entries.update({alias: replace(entries[path], path=alias) for alias, path in aliases.items()})
    if len({entry.key for entry in entries.values()}) < len(entries):
        raise FSDPError("two entries have the same name once their keys are joined with dots")
    for entry in entries.values():
        _check_covered(entry)

    files = {r.file: {"size": r.size, "crc32": r.checksums} for r in receipts}
    manifest = json.dumps({"version": FORMAT_VERSION, **notes, "files": files}).encode()
    body = encode_metadata(entries.values()) + manifest
    with durable_file(draft.path / METADATA) as file:
        file.write(body + _FOOTER.pack(len(manifest), zlib.crc32(body)) + _MARK)
    draft.add(list(files), METADATA)
    remove_unused_files(draft)


def remove_unused_files(draft: DraftFolder) -> None:
    """Remove data files that the checkpoint does not name, and that no other writer's will."""
    with suppress(OSError, FSDPError):
        # In this order: a writer whose file is listed is still at work, or has committed.
        names = list(filter(_DATA_FILE.fullmatch, os.listdir(draft.target)))
        at_work = draft.other_tokens()
        _, manifest = read_manifest(draft.target)
        for name in names:
            if manifest and name not in manifest["files"] and name.split("-")[0] not in at_work:
                (draft.target / name).unlink(missing_ok=True)


def _check_covered(entry: Entry) -> None:
    if entry.shape is not None:
        covered = sum(Box(record.offsets, record.sizes).numel for record in entry.records)
        if covered != Box.whole(entry.shape).numel:
            raise FSDPError(f"the shards of {entry.key!r} do not add up to shape {entry.shape}")


def read_manifest(folder: Path) -> tuple[bytes, dict[str, Any] | None]:
    """torch's pickle, not yet opened, and our manifest unless torch wrote the checkpoint."""
    path = folder / METADATA
    if not path.is_file():
        state = f"has no {METADATA} file" if folder.is_dir() else "is not a folder"
        state = state if folder.exists() else "does not exist"
        raise FSDPError(f"there is no checkpoint: {folder} {state}")
    data = path.read_bytes()
    if not data.endswith(_MARK):
        if f"{OURS}.ranks.0".encode() in data:
            raise FSDPError(f"{path} is cut or corrupted")
        return data, None
    body, footer = data[: -len(_MARK) - _FOOTER.size], data[-len(_MARK) - _FOOTER.size :]
    length, checksum = _FOOTER.unpack_from(footer.rjust(_FOOTER.size))
    if zlib.crc32(body) != checksum or not 0 < length < len(body):
        raise FSDPError(f"{path} is corrupted: its checksum does not match")
    try:
        return body[:-length], json.loads(body[-length:])
    except ValueError as error:
        raise FSDPError(f"{path} is corrupted: {error}") from error


@dataclass(frozen=True)
class Pickled:
    """An object in a checkpoint, which is unpickled only if someone needs it."""

    reader: Reader
    entry: Entry

    def load(self) -> Any:
        """Read and unpickle it."""
        return self.reader.load(self.entry, self.entry.records[0])


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, pickle.UnpicklingError) else repr(error)


def unpickled(branch: Any) -> Any:
    return tree.map_leaves(lambda _, x: x.load() if isinstance(x, Pickled) else x, branch)


class Reader:
    """A checkpoint as a tree of `Stored` and `Pickled`; every record is checked as it is read."""

    def __init__(self, folder: Path, files: Snapshot) -> None:
        self.folder, self._files = folder, files
        # Where renames fail, a first save may be whole and still lie in its draft, or partly so.
        self._draft = None if (folder / METADATA).exists() else unpublished(folder, METADATA)
        pickled, self.manifest = read_manifest(self._draft or folder)
        self.fingerprint = zlib.crc32(pickled)
        if self.manifest and self.manifest["version"] > FORMAT_VERSION:
            raise FSDPError(
                f"it has format version {self.manifest['version']}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade fsdp-impl"
            )
        try:
            entries = decode_metadata(pickled)
        except Exception as error:
            raise FSDPError(f"{folder / METADATA} cannot be read: {_reason(error)}") from error
        self._entries = entries
        self.file_sizes: dict[str, int] = {}
        for name, start, length, _, _ in (record for entry in entries for record in entry.records):
            self.file_sizes[name] = max(self.file_sizes.get(name, 0), start + length)
        tensors: dict[Any, Stored] = {}  # tied weights share their records

        def leaf(entry: Entry) -> Stored | Pickled:
            if entry.shape is None or entry.dtype is None:
                return Pickled(self, entry)
            stored = Stored(entry.shape, entry.dtype, partial(self._read, entry))
            return tensors.setdefault(entry.records[0], stored) if entry.records else stored

        self.tree = tree.grow((entry.path, leaf(entry)) for entry in entries)

    def check_files(self) -> None:
        """That no file is missing or cut, including those that this load has no use for."""
        for name, size in self.file_sizes.items():
            self._files.add(self._path(name), at_least=size)
        for entry in self._entries:
            _check_covered(entry)

    def load(self, entry: Entry, record: Record) -> Any:
        """The object in one record, once its checksum has matched."""
        path = self._path(record.file)
        data = self._files.read(path, record.start, record.length)
        if not self._intact(record, data):
            raise FSDPError(f"{path} is corrupted: the checksum of {entry.key!r} does not match")
        try:
            if entry.shape is None:
                return load_object(data)
            if self.manifest and entry.dtype:
                return load_compact_tensor(data, record.sizes, entry.dtype)
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except Exception as error:
            raise FSDPError(f"{entry.key!r} in {path} cannot be read: {_reason(error)}") from error

    def _path(self, name: str) -> Path:
        return (
            self._draft if self._draft and (self._draft / name).exists() else self.folder
        ) / name

    def _intact(self, record: Record, data: bytes) -> bool:
        if self.manifest:
            return (
                zlib.crc32(data) == self.manifest["files"][record.file]["crc32"][str(record.start)]
            )
        # A `torch.save` is a zip archive, whose checksums `torch.load` does not look at.
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                return not any(m.CRC for m in archive.infolist()) or archive.testzip() is None
        except Exception:
            return False

    def _read(self, entry: Entry, box: Box) -> Tensor:
        for record in entry.records if self.manifest else ():
            if (record.offsets, record.sizes) == (box.offsets, box.sizes):
                return self.load(entry, record)
        result = torch.empty(box.sizes, dtype=entry.dtype, device="cpu")
        for record in entry.records:
            held = Box(record.offsets, record.sizes)
            if (common := held.overlap(box)).numel:
                part = self.load(entry, record)[common.within(held).index]
                result[common.within(box).index].copy_(part.detach())
        return result
