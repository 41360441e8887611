"""The private and version-dependent torch names that saving and loading need."""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import Placement

from fsdp_impl._torch.engine import StridedShard, local_or_plain
from fsdp_impl._torch.pickles import load_metadata

# What torch.compile and activation checkpointing put into the names of what they wrap.
WRAPPER_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module"})
EXTRA_STATE = "_extra_state"
_UNUSED_TAG = 2**31 - 2


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its memory, outside autograd."""
    return local_or_plain(tensor).detach()


def split_factor(placement: Placement) -> int:
    """Into how many parts later mesh dimensions cut a tensor before this placement does."""
    return int(placement.split_factor) if isinstance(placement, StridedShard) else 1


def compiled_original(module: nn.Module) -> nn.Module | None:
    return module._modules.get("_orig_mod")


def detach_tables(twin: nn.Module, copies: dict[nn.Module, nn.Module]) -> None:
    """Give a shallow copy of a module tables of its own, with the `copies` as its children."""
    vars(twin).update(
        _parameters=dict(twin._parameters.items()),
        _buffers=dict(twin._buffers.items()),
        _modules={n: None if m is None else copies[m] for n, m in twin._modules.items()},
    )


def unsaved_buffer_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def probe_connection(group: dist.ProcessGroup, peer: int) -> list[Any]:
    """Ask for a message that never comes, which gloo refuses at once if the peer has ended.

    Returns the work handles to keep. Other backends cannot tell.
    """
    cpu = torch.device("cpu")
    if cpu in group._device_types and type(group._get_backend(cpu)) is dist.ProcessGroupGloo:
        return [group.recv([torch.empty(1, device=cpu)], peer, _UNUSED_TAG)]
    return []


class Record(NamedTuple):
    """One `torch.save` inside a data file: an object, or the part of a tensor at `offsets`."""

    file: str
    start: int
    length: int
    offsets: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()


@dataclass
class Entry:
    """A leaf of the saved tree; an object has no shape and one record."""

    path: tuple[str | int, ...]
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None
    records: list[Record] = field(default_factory=list)
    is_private: bool = False  # of an object that has a place and a path, but that torch never lists

    @property
    def key(self) -> str:
        return ".".join(map(str, self.path))


def encode_metadata(entries: Iterable[Entry]) -> bytes:
    """The `.metadata` file by which `torch.distributed.checkpoint` finds these entries."""
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    kinds: dict[str, Any] = {}
    paths, places = {}, {}
    for entry in entries:
        paths[entry.key] = entry.path
        if entry.shape is None or entry.dtype is None:
            if not entry.is_private:
                kinds[entry.key] = dcp.BytesStorageMetadata()
            places[dcp.MetadataIndex(entry.key)] = _StorageInfo(*entry.records[0][:3])
            continue
        chunks = []
        for index, record in enumerate(entry.records):
            offsets = torch.Size(record.offsets)
            chunks.append(dcp.ChunkStorageMetadata(offsets, torch.Size(record.sizes)))
            places[dcp.MetadataIndex(entry.key, offsets, index)] = _StorageInfo(*record[:3])
        properties = dcp.TensorProperties(entry.dtype)
        kinds[entry.key] = dcp.TensorStorageMetadata(properties, torch.Size(entry.shape), chunks)
    return pickle.dumps(dcp.Metadata(kinds, paths, places, version="1.0.0"), protocol=4)


def decode_metadata(data: bytes) -> list[Entry]:
    metadata = load_metadata(data)
    kinds, paths = metadata.state_dict_metadata, metadata.planner_data or {}
    places = {(at.fqn, vars(at).get("offset")): info for at, info in metadata.storage_data.items()}

    def place(key: str, offsets: torch.Size | None = None) -> tuple[str, int, int]:
        info = places[key, offsets]
        if getattr(info, "transform_descriptors", None):
            raise ValueError(f"{key} was written through {info.transform_descriptors}")
        return info.relative_path, info.offset, info.length

    entries = []
    private = (key for key in paths if key not in kinds and (key, None) in places)
    for key in (*kinds, *private):
        path, kind = tuple(paths.get(key, (key,))), kinds.get(key)
        if hasattr(kind, "chunks"):
            records = [
                Record(*place(key, chunk.offsets), tuple(chunk.offsets), tuple(chunk.sizes))
                for chunk in kind.chunks
                if chunk.sizes.numel()
            ]
            dtype, *_ = vars(kind.properties).get("state") or [kind.properties.dtype]
            entries.append(Entry(path, tuple(kind.size), dtype, records))
        else:
            entries.append(Entry(path, records=[Record(*place(key))]))
    return entries
