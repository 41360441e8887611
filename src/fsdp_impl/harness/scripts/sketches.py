"""Records of a fixed size, and noise, that do not depend on how a tensor is sharded.

A small tensor is recorded whole. A large one is seen as a matrix X and recorded as A'XB, where A
and B have 16 columns of random signs. That keeps norms and distances to within a small factor.
Both are linear, so the ranks' parts add up to the whole's, and recording never communicates.
"""

import math
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_impl.harness._torch.scripts import plain_local

MOST_WHOLE = 1 << 14  # elements
_SIDE = 16
_CHUNK = 1 << 18  # elements that are held in 64 bits at a time, which adds to a run's peak
_NOISE_SPREAD = 74  # of `LocalShard.fill_with_noise`, before it is scaled
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class RankShare:
    """One rank's share of a record.

    Attributes:
        values: They add up, over `peers`, to the tensor or its sketch.
        dtype: The one whose spacing is the least noise to assume.
        sharded: Whether the tensor is a DTensor.
        rows: The dimension, start and length of this rank's cut, if there is one cut.
        head: The first values of a shard that looks drawn at random.
    """

    values: np.ndarray
    dtype: torch.dtype
    peers: tuple[int, ...]
    sharded: bool
    rows: tuple[int, int, int] | None
    head: tuple[float, ...]


@dataclass(frozen=True)
class LocalShard:
    """What this rank holds of a tensor. `index` has, by dimension, its places in the whole."""

    local: Tensor
    shape: tuple[int, ...]
    index: list[Tensor]
    peers: tuple[int, ...]
    sharded: bool
    share: float = 1.0  # of an unreduced mean

    @classmethod
    def of(cls, tensor: Tensor, cut_like: Tensor | None = None) -> "LocalShard | None":
        """None if the values cannot be read. A plain `tensor` may be a shard of `cut_like`."""
        local = plain_local(tensor)
        if local is None or local.is_meta or local.is_nested or local.is_quantized:
            return None
        whole = tensor if cut_like is None else cut_like
        local, shape = local.to_dense(), tuple(whole.shape)
        if local.is_complex():
            local, shape = torch.view_as_real(local.resolve_conj()), (*shape, 2)
        index = [torch.arange(size, device="cpu") for size in shape]
        if not isinstance(whole, DTensor):
            return cls(local, shape, index, (int(os.environ["RANK"]),), False)
        mesh, placements = whole.device_mesh, whole.placements
        place = mesh.get_coordinate()
        if place is None:
            return None
        _cut(index, placements, place, mesh.shape)
        along = [place[i] if p.is_replicate() else slice(None) for i, p in enumerate(placements)]
        peers = tuple(mesh.mesh[tuple(along)].flatten().tolist())
        means = [mesh.size(axis) for axis, p in enumerate(placements) if p.is_partial("avg")]
        if not local.numel():  # an empty shard may have lost its other dimensions
            local = local.new_empty([len(places) for places in index])
        return cls(local, shape, index, peers, True, 1 / math.prod(means))

    @property
    def is_small(self) -> bool:
        """Whether it is recorded whole."""
        return math.prod(self.shape) <= MOST_WHOLE

    def part(self) -> RankShare:
        """This rank's share of the record."""
        dtype = self.local.dtype
        if not dtype.is_floating_point or dtype.itemsize == 1:
            dtype = torch.int64  # which allows no difference
        if self.is_small:
            wide = torch.float32 if dtype.itemsize <= 4 else torch.float64
            values = torch.zeros(self.shape, dtype=wide, device="cpu")
            values[self._grid()] = self.local.to("cpu", wide)
        else:
            values = self._sketch()
            # A sketch can overflow float16, and its sums lose the last bits of float64.
            dtype = {torch.float16: torch.bfloat16, torch.float64: torch.float32}.get(dtype, dtype)
        cuts = [d for d, places in enumerate(self.index) if len(places) < self.shape[d]]
        rows = None
        if self.is_small and len(cuts) == 1 and len(places := self.index[cuts[0]]):
            rows = (cuts[0], int(places[0]), len(places))
        head = self._head() if cuts else ()
        return RankShare((values * self.share).numpy(), dtype, self.peers, self.sharded, rows, head)

    def fill_from(self, whole: Tensor) -> None:
        """Take this rank's places of `whole`."""
        self.local.copy_(whole[self._grid()])

    def fill_with_noise(self, size: float, label: str) -> None:
        """Noise with a norm of about `size`, whose values are exact in every dtype."""
        spread = size / math.sqrt(math.prod(self.shape)) / _NOISE_SPREAD
        scale = 2.0 ** round(math.log2(spread))
        for values, hashes in self._rewriting(label):
            values.copy_(((hashes >> 56).float() + 0.5) * scale)

    def flip_last_bits(self, spacing: float, label: str) -> None:
        """Move half of the values by `spacing`, relatively, or by their last bit if that is more.

        Doing it again with the same arguments undoes it.
        """
        dtype = self.local.dtype
        if not dtype.is_floating_point or dtype.itemsize not in _INTEGERS:
            return
        info, integer = torch.finfo(dtype), _INTEGERS[dtype.itemsize]
        bit = max(1, round(spacing / info.eps))
        for values, hashes in self._rewriting(label):
            chosen = (hashes < 0) & values.isfinite() & (values.abs() >= info.smallest_normal)
            values.view(integer).bitwise_xor_(chosen.to(integer) * bit)

    def _grid(self) -> tuple[Tensor, ...]:
        return torch.meshgrid(*self.index, indexing="ij") if self.index else ()

    def _blocks(self, local: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Blocks of rows of `local` as a matrix, with their rows and columns in the whole."""
        if not local.numel():
            return
        rows = torch.zeros(1, dtype=torch.int64, device="cpu")
        for size, places in zip(self.shape[:-1], self.index[:-1], strict=True):
            rows = (rows[:, None] * size + places).flatten()
        columns = (self.index[-1] if self.index else rows).to(local.device)
        count = max(1, _CHUNK // max(len(columns), _SIDE))
        matrix = local.reshape(len(rows), len(columns))
        for block, places in zip(matrix.split(count), rows.split(count), strict=True):
            yield block, places.to(local.device), columns

    def _rewriting(self, label: str) -> Iterator[tuple[Tensor, Tensor]]:
        """Blocks to write to, each with a hash of `label` and of every element's place."""
        salt, width = zlib.crc32(label.encode(errors="replace")) << 30, math.prod(self.shape[-1:])
        contiguous = self.local.contiguous()
        for block, rows, columns in self._blocks(contiguous):
            yield block, _hashed((rows * width + salt)[:, None] + columns)
        if contiguous is not self.local:
            self.local.copy_(contiguous)

    def _sketch(self) -> Tensor:
        """Of the finite values. Its last element is NaN if there are others."""
        total = torch.zeros(_SIDE, _SIDE, dtype=torch.float64, device=self.local.device)
        finite, right = total.new_ones((), dtype=torch.bool), None
        for block, rows, columns in self._blocks(self.local):
            right = _signs(-1 - columns) if right is None else right
            wide = block.double()
            finite &= wide.sum().isfinite()
            total += _signs(rows).T @ (wide.nan_to_num(0.0, 0.0, 0.0) @ right)
        last = total.new_zeros(1).masked_fill(~finite, math.nan)
        return torch.cat([total.flatten() / _SIDE, last]).cpu()

    def _head(self) -> tuple[float, ...]:
        if self.local.ndim < 2 or len(self.local) < 2 or not self.local.is_floating_point():
            return ()
        first, second = (row.flatten()[:8].tolist() for row in self.local[:2])
        head = (*first, *second)
        return head if len(set(head)) >= max(4, 0.75 * len(head)) else ()


def part_of(tensor: Tensor | None, cut_like: Tensor | None = None) -> RankShare | None:
    shard = None if tensor is None else LocalShard.of(tensor, cut_like)
    return None if shard is None else shard.part()


def _cut(index: list[Tensor], placements: Any, place: Any, sizes: Any) -> None:
    """Narrow `index` to the shard at `place`.

    A strided placement cuts each of several blocks. If the later placements make those blocks, as
    under tensor parallelism, it cuts what they leave.
    """
    cuts = [(p, place[i], sizes[i]) for i, p in enumerate(placements) if hasattr(p, "dim")]
    last: list[tuple[int, int, int]] = []
    for number, (placement, at, count) in enumerate(cuts):
        dim, blocks = placement.dim, int(getattr(placement, "split_factor", 1))
        if 1 < blocks == math.prod(n for p, _, n in cuts[number + 1 :] if p.dim == dim):
            last.insert(0, (dim, at, count))
        else:
            index[dim] = torch.cat([_chunk(block, at, count) for block in index[dim].chunk(blocks)])
    for dim, at, count in last:
        index[dim] = _chunk(index[dim], at, count)


def _chunk(places: Tensor, at: int, count: int) -> Tensor:
    size = math.ceil(len(places) / count)
    return places[at * size : (at + 1) * size]


def _hashed(places: Tensor) -> Tensor:
    """Two rounds of multiplying, with overflow. The high bits are the good ones."""
    mixed = (places + 1).mul_(0x2545F4914F6CDD1D)
    return mixed.bitwise_xor_(mixed >> 31).mul_(0x5851F42D4C957F2D)


def _signs(places: Tensor) -> Tensor:
    bits = torch.arange(64 - _SIDE, 64, device=places.device)
    return ((_hashed(places)[:, None] >> bits) & 1).double() * 2 - 1
