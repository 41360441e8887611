"""What a run leaves to be judged.

Each rank records only what it holds, and the pieces are joined afterwards, so recording needs no
collective that a broken engine could leave hanging, and replicas that disagree are seen.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from fsdp_impl.errors import name_ranks
from fsdp_impl.harness.tensors import Rows, distance, map_tensors, size_of
from fsdp_impl.quantised import dequantised

Snapshots = dict[str, Any]  # by name
Record = dict[str, Snapshots]  # by kind

OUTPUT = "output"
GRADIENT = "gradient"
NORM = "gradient norm"
CLIPPED = "clipped gradient"
STATE = "optimizer state"
WEIGHT = "weight"
BUFFER = "buffer"
# What the first forward of a script's step finds.
START, START_BUFFER = "starting weight", "starting buffer"
# Not compared: the optimizer's parameter groups, and which ranks own which slice of a weight.
GROUPS = "groups"
SLICES = "slices"
_PER_RANK = (OUTPUT, BUFFER)


def buffer_key(name: str, rank: int) -> str:
    return f"{name} on rank {rank}"


def state_key(parameter: str, key: object) -> str:
    return f"{key} of {parameter}"


def parameter_of(name: str) -> str:
    """The parameter that a weight, gradient or `state_key` is about."""
    return name.split(" of ", 1)[-1]


@dataclass(frozen=True)
class Piece:
    """One rank's part of a tensor. `dims` has, per mesh dimension, the tensor's cut or None."""

    local: Tensor
    shape: tuple[int, ...]
    ranks: Any = None  # the mesh, as nested lists
    dims: tuple[int | None, ...] = ()

    def cut_from(self, whole: np.ndarray, rank: int) -> np.ndarray:
        """The part of `whole` that `rank` should hold."""
        mesh = np.array(self.ranks)
        for axis, dim in enumerate(self.dims):
            if dim is not None:
                size = math.ceil(whole.shape[dim] / mesh.shape[axis])
                start = size * np.argwhere(mesh == rank)[0, axis]
                whole = whole[(slice(None),) * dim + (slice(start, start + size),)]
        return whole

    def __reduce__(self) -> tuple[Any, ...]:
        # Cases record thousands of tiny pieces, and pickling a tensor costs more than computing it.
        local, rest = self.local, (self.shape, self.ranks, self.dims)
        plain = type(local) is Tensor and local.layout == torch.strided
        if not (plain and local.is_floating_point() and local.numel() <= 4096):
            return Piece, (local, *rest)
        return _piece_from_array, (local.double().numpy(), local.dtype, *rest)


def _piece_from_array(values: np.ndarray, dtype: torch.dtype, *rest: Any) -> Piece:
    return Piece(torch.from_numpy(values).to(dtype), *rest)


@dataclass(frozen=True)
class Inconsistent:
    """Stands for a tensor on which the ranks do not agree."""

    reason: str


def only_on(ranks: Iterable[int]) -> Inconsistent:
    return Inconsistent(f"it exists only on {name_ranks(ranks)}")


@dataclass(frozen=True)
class Slice:
    """The rows along `dim` of a weight that `ranks` own."""

    ranks: tuple[int, ...]
    dim: int
    start: int
    length: int


def snapshot(value: Any, copy: bool = True) -> Any:
    """A copy on the CPU, in which DTensors are pieces. A tied tensor is copied once.

    Without `copy` it may share memory with `value`, and must be used before that changes.
    """
    return map_tensors(cache(partial(_snapshot_tensor, copy=copy)), value)


def _snapshot_tensor(tensor: Tensor, copy: bool) -> Any:
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        if all(type(placement) in (Shard, Replicate) for placement in tensor.placements):
            return piece_of(tensor, copy)
        tensor = tensor.full_tensor()
    return _on_cpu(tensor, copy)


def _on_cpu(tensor: Tensor, copy: bool) -> Tensor:
    # A view is saved with all of its storage.
    shareable = type(tensor) is Tensor and tensor.layout == torch.strided
    copy = copy or not shareable or tensor.untyped_storage().nbytes() > 1.1 * tensor.nbytes
    return tensor.to("cpu", copy=copy)


def piece_of(tensor: Tensor, copy: bool = True) -> Piece | str:
    """A copy of what this rank holds, or what the tensor is instead. It never communicates."""
    local, ranks, dims = tensor.detach(), None, []
    if isinstance(local, DTensor):
        if any(placement.is_partial() for placement in local.placements):
            return "an unreduced tensor"
        dims = [getattr(placement, "dim", None) for placement in local.placements]
        ranks, local = local.device_mesh.mesh.tolist(), local.to_local()
    local = dequantised(local)
    if local.layout == torch.strided and local.numel() and not local.untyped_storage().nbytes():
        return "a tensor whose memory was freed"
    return Piece(_on_cpu(local, copy), tuple(tensor.shape), ranks, tuple(dims))


class _OnDemand(Mapping[str, Any]):
    """Joins the ranks' values of a name each time that it is read, and keeps none."""

    def __init__(self, by_rank: list[Snapshots]) -> None:
        names = dict.fromkeys(name for values in by_rank for name in values)
        self.parts: dict[str, list[Any]] = {
            name: [values.get(name) for values in by_rank] for name in names
        }

    def __getitem__(self, name: str) -> Any:
        return _join(self.parts[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.parts)

    def __len__(self) -> int:
        return len(self.parts)


def to_measure(values: Mapping[str, Any], name: str) -> Any:
    """`values[name]`, but shards that only need laying end to end are left as `Rows`."""
    if not isinstance(values, _OnDemand):
        return values[name]
    pieces = values.parts[name]
    first, in_order = pieces[0], list(range(len(pieces)))
    fit = all(
        isinstance(piece, Piece)
        and (piece.ranks, piece.dims, piece.local.layout) == (in_order, (0,), torch.strided)
        and piece.local.ndim
        and (piece.local.shape[1:], piece.local.dtype) == (first.shape[1:], first.local.dtype)
        for piece in pieces
    )
    if fit and (sum(len(piece.local) for piece in pieces),) == first.shape[:1]:
        return Rows(tuple(piece.local for piece in pieces))
    return values[name]


def join(records: Sequence[Record]) -> Record:
    """One record of whole tensors, from each rank's."""
    return {kind: dict(values) for kind, values in join_on_demand(records).items()}


def join_on_demand(records: Sequence[Record]) -> Record:
    """As `join`, but a tensor takes memory only while its reader holds it."""
    whole: dict[str, Any] = {}
    for kind in records[0]:
        if kind in _PER_RANK:
            held = {name: value for record in records for name, value in record[kind].items()}
            whole[kind] = {k: v.local if isinstance(v, Piece) else v for k, v in held.items()}
        else:
            whole[kind] = _OnDemand([record[kind] for record in records])
    cut = whole.get(WEIGHT, whole.get(GRADIENT, _OnDemand([])))
    whole[SLICES] = {name: _slices(parts) for name, parts in cut.parts.items()}
    return whole


def _join(values: list[Any]) -> Any:
    first = values[0]
    if len({type(value) for value in values}) > 1:
        held = [rank for rank, value in enumerate(values) if value is not None]
        if len(held) < len(values):
            return only_on(held)
        return Inconsistent("it is sharded on some ranks and whole on others")
    if isinstance(first, Piece):
        # Ranks on different meshes each hold the whole between them, so they are replicas too.
        meshes = {str(piece.ranks): piece for piece in values}.values()
        whole = agreed([(p.ranks, _assemble(values, p.ranks, p.dims)) for p in meshes])
        if isinstance(whole, Tensor) and whole.shape != first.shape:
            return Inconsistent(f"its shards add up to {tuple(whole.shape)}, not {first.shape}")
        return whole
    if isinstance(first, Tensor):
        return agreed(list(enumerate(values)))
    if isinstance(first, list | tuple) and all(len(value) == len(first) for value in values):
        parts = [_join(list(column)) for column in zip(*values, strict=True)]
        return tuple(parts) if isinstance(first, tuple) else parts
    return first


def _assemble(pieces: list[Piece], ranks: Any, dims: tuple[int | None, ...]) -> Any:
    if not dims:
        return pieces[ranks].local
    parts = [_assemble(pieces, row, dims[1:]) for row in ranks]
    if dims[0] is None or any(isinstance(part, Inconsistent) for part in parts):
        return agreed(list(zip(ranks, parts, strict=True)))
    try:
        return torch.cat([part for part in parts if part.numel()] or parts, dims[0])
    except RuntimeError:
        return Inconsistent(f"its shards do not fit: {[tuple(part.shape) for part in parts]}")


def agreed(replicas: list[tuple[Any, Any]]) -> Any:
    """The value of all replicas, each given with the ranks that hold it, if they are equal."""
    for _, value in replicas:
        if isinstance(value, Inconsistent):
            return value
    holders, first = replicas[0]
    for others, value in replicas[1:]:
        if value is not first and (apart := distance(value, first)):
            relative = apart / max(size_of(first), size_of(value), 1e-300)
            one, other = (name_ranks(np.ravel(ranks)) for ranks in (holders, others))
            return Inconsistent(
                f"the copies on {one} and on {other} are {relative:.1e} apart, so they were not "
                "reduced or kept in step"
            )
    return first


def _slices(pieces: list[Any]) -> list[Slice]:
    first = pieces[0]
    if not all(isinstance(p, Piece) and p.local.ndim == first.local.ndim for p in pieces):
        return []
    cuts = [(axis, dim) for axis, dim in enumerate(first.dims) if dim is not None]
    if len(cuts) != 1:
        return []
    [(axis, dim)] = cuts
    owners = [row.flatten().tolist() for row in torch.tensor(first.ranks).unbind(axis)]
    lengths = [pieces[r[0]].local.shape[dim] if pieces[r[0]].local.numel() else 0 for r in owners]
    starts = itertools.accumulate(lengths, initial=0)
    return [Slice(tuple(r), dim, a, n) for r, a, n in zip(owners, starts, lengths, strict=False)]
