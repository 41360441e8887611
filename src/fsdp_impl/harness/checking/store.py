"""The files in which ranks hand their records to the judge.

Note: Records reuse their files
-------------------------------
A record is several times the model's size, and memory that is touched for the first time costs far
more than a copy, above all in a virtual machine. So the tensors of each kind lie raw in one file,
which the judge maps. When it drops the last of them, the file becomes a *spare*, and a later record
is written over it. Ranks wait for the judge before they write, so a few files serve all steps.
"""

import io
import math
import os
import pickle
import shutil
import weakref
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_impl.comm.buffers import memory_of
from fsdp_impl.harness.records import Record

_ALIGNMENT = 64
_SHARED_MEMORY = "/dev/shm"
_SPARE, _IN_USE = "spare-", "used-"  # a file is named SIZE.STATE-ID

_Place = tuple[int, torch.dtype, torch.Size]  # a tensor's offset in its file, and its type


class _Writer(pickle.Pickler):
    """Pickles a value without its plain tensors, which it lays end to end."""

    def __init__(self, value: Any) -> None:
        self.pickled = io.BytesIO()
        super().__init__(self.pickled, pickle.HIGHEST_PROTOCOL)
        self.offsets: dict[Tensor, int] = {}
        self.size = 0
        self.dump(value)

    def persistent_id(self, obj: Any) -> _Place | None:
        if not _is_plain(obj):
            return None
        if obj not in self.offsets:
            self.offsets[obj] = self.size
            self.size += obj.nbytes + -obj.nbytes % _ALIGNMENT
        return self.offsets[obj], obj.dtype, obj.shape

    def write_tensors(self, path: Path) -> None:
        with path.open("r+b") as file:
            file.truncate(self.size)
            for tensor, offset in self.offsets.items():
                file.seek(offset)
                file.write(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)


def _is_plain(value: Any) -> bool:
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested:
        return False
    is_lazy = value.is_conj() or value.is_neg()
    return value.is_contiguous() and value.numel() > 0 and not (is_lazy or value.is_quantized)


class _Reader(pickle.Unpickler):
    def __init__(self, pickled: bytes, mapped: Tensor) -> None:
        super().__init__(io.BytesIO(pickled))
        self._mapped = mapped
        self._tensors: dict[int, Tensor] = {}  # so that a tie stays one

    def persistent_load(self, pid: _Place) -> Tensor:
        offset, dtype, shape = pid
        raw = self._mapped[offset : offset + shape.numel() * dtype.itemsize]
        return self._tensors.setdefault(offset, raw.view(dtype).view(shape))


@dataclass(frozen=True)
class Store:
    """Keeps its files in a folder of shared `memory` while there is room, and else on `disk`.

    The kernel would write a file on a disk back each time that it is reused.
    """

    disk: Path
    memory: Path | None = None

    @property
    def folders(self) -> list[Path]:
        """Those that it has."""
        return [folder for folder in (self.memory, self.disk) if folder]

    def write(self, path: Path, record: Record) -> None:
        """`path` gets an index, once all of the record is written."""
        index = {}
        for kind, values in record.items():
            writer = _Writer(values)
            file = self._take_file(writer.size) if writer.size else None
            if file:
                writer.write_tensors(file)
            index[kind] = writer.pickled.getvalue(), file, writer.size
        unfinished = path.with_suffix(".unfinished")
        unfinished.write_bytes(pickle.dumps(index))
        unfinished.rename(path)

    def _take_file(self, size: int) -> Path:
        """The spare that is nearest in size, or a new file."""
        growing = self.memory if self.memory and _has_room(self.memory, size) else self.disk
        misfits = {
            spare: abs(math.log2(int(spare.stem) / size))
            for spare in self._files(_SPARE)
            if spare.parent in (growing, self.disk) or int(spare.stem) >= size
        }
        name = f"0.{_IN_USE}{uuid4().hex}"
        for spare in sorted(misfits, key=misfits.__getitem__):
            if misfits[spare] < 2:
                with suppress(FileNotFoundError):  # another rank was quicker
                    return spare.rename(spare.with_name(name))
        (growing / name).touch()
        return growing / name

    def _files(self, state: str) -> list[Path]:
        return [file for folder in self.folders for file in folder.glob(f"*.{state}*")]

    def read(
        self, path: Path, only: Container[str] | None = None, keep: Container[str] = ()
    ) -> Record:
        """A record, or `only` some kinds of it. Only the kinds in `keep` can be read again."""
        record = {}
        for kind, (pickled, file, size) in pickle.loads(path.read_bytes()).items():
            if only is not None and kind not in only:
                continue
            mapped = torch.empty(0, device="cpu")
            if file:
                mapped = torch.from_file(str(file), False, size, dtype=torch.uint8, device="cpu")
                if kind not in keep:
                    weakref.finalize(mapped.untyped_storage(), _make_spare, file)
            record[kind] = _Reader(pickled, mapped).load()
        return record

    def forget_records(self) -> None:
        """Make spares of all files, when no record will be read any more."""
        for file in self._files(_IN_USE):
            _make_spare(file)

    def drop_spares(self) -> None:
        """Give their room to something else."""
        for spare in self._files(_SPARE):
            spare.unlink(missing_ok=True)


def _make_spare(file: Path) -> None:
    with suppress(FileNotFoundError):
        file.rename(file.with_name(f"{file.stat().st_size or 1}.{_SPARE}{uuid4().hex}"))


def _has_room(folder: Path, size: int) -> bool:
    """Whether every rank can add a file, and leave half the folder and a quarter of memory free."""
    memory, usage = memory_of(torch.device("cpu")), shutil.disk_usage(folder)
    fits = usage.free - size * dist.get_world_size() > usage.total / 2
    return fits and memory.capacity - memory.in_use - size > memory.total / 4


@contextmanager
def temporary_store() -> Iterator[Store]:
    """It uses no shared memory if the user has chosen the temporary folder."""
    with ExitStack() as stack:

        def folder_in(parent: str | None) -> Path:
            return Path(stack.enter_context(TemporaryDirectory("", "fsdp-impl-check-", parent)))

        shares = os.access(_SHARED_MEMORY, os.W_OK) and "TMPDIR" not in os.environ
        yield Store(folder_in(None), folder_in(_SHARED_MEMORY) if shares else None)
