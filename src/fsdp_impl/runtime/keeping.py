"""`keep_gathered`: which buckets stay until the optimizer steps, and whether they are still right.

Each rank makes an `Offer` when a forward opens, and all go by the least of them.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.buffers import Memory
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.structure import Structure
from fsdp_impl.runtime.residency import Residency

_USABLE = 0.9  # of a device's memory. The rest is for fragments, and for the growth below.
_GROWTH = 17 / 16  # of a batch, that needs no new measurement
_LEVELS = 32  # of a budget. Each has plans of its own, so it must not change with every byte.


class Offer(NamedTuple):
    """What one rank can keep, and what it has."""

    budget: int
    intact: tuple[int, ...]  # buckets whose copies hold what this rank's shards hold

    @classmethod
    def least(cls, offers: Collection["Offer"]) -> "Offer":
        """What holds for all."""
        intact = set.intersection(*(set(each.intact) for each in offers))
        return cls(min(each.budget for each in offers), tuple(sorted(intact)))


def choose(buckets: Sequence[Bucket], budget: int) -> set[Bucket]:
    """As many as fit, spread evenly: then the gathers of the others have their compute to hide in.

    The first is preferred, whose gather nothing can hide.
    """
    share = budget / max(1, sum(bucket.nbytes for bucket in buckets))
    spread, credit = [], 0.0
    for bucket in buckets:
        if (credit := credit + share * bucket.nbytes) > 0:
            spread.append(bucket)
            credit -= bucket.nbytes
    kept = set()
    for bucket in dict.fromkeys([*spread, *reversed(buckets)]):
        if bucket.nbytes <= budget:
            kept.add(bucket)
            budget -= bucket.nbytes
    return kept


def intact(copies: Mapping[Bucket, Sequence[Tensor]]) -> tuple[int, ...]:
    """Compare values, since a write through an alias leaves no other trace. The host waits once."""
    flags = [_is_equal(bucket, wholes) for bucket, wholes in copies.items()]
    answers = torch.stack(flags).tolist() if flags else []
    return tuple(sorted(bucket.index for bucket in compress(copies, answers)))


def _is_equal(bucket: Bucket, wholes: Sequence[Tensor]) -> Tensor:
    pairs = [
        (param.layout.shard(whole, param.rank), param.local)
        for param, whole in zip(bucket.params, wholes, strict=True)
    ]
    if bucket.device.type == "cpu":
        same = all(torch.equal(rows, shard.to(rows.dtype)) for rows, shard in pairs)
        return torch.tensor(same, device="cpu")
    each = [rows.eq(shard.to(rows, non_blocking=True)).all() for rows, shard in pairs]
    return torch.stack(each).all()


@dataclass
class _Need:
    """What forwards of one kind, and all until the next, add to the memory in use."""

    batch: int  # the largest that it has been measured for
    nbytes: int | None = None


class Headroom:
    """Finds the budget of "auto". A batch larger than any before keeps nothing, and is measured."""

    def __init__(self) -> None:
        self._needs: dict[bool, _Need] = {}  # by whether gradients are enabled
        self._open: list[_Need] = []  # of the forwards since the last measurement
        self._floor = self._peak = self._spare = 0  # at that time
        self._kept = 0  # the least since

    def budget(
        self, memory: Memory, held: int, most: int, batch: int, grad: bool, *, overlaps: bool
    ) -> int:
        """Up to `most` bytes, of which `held` are in use. A forward `overlaps` one before it."""
        if not overlaps:
            self._measure(memory)
            self._floor, self._kept = memory.in_use - held, most
            self._spare = int(_USABLE * memory.capacity) - self._floor
        need = self._needs.get(grad)
        if need is None or batch > _GROWTH * need.batch:
            need = self._needs[grad] = _Need(batch)
        if all(need is not each for each in self._open):
            self._open.append(need)
        if need.nbytes is None or not most:
            return 0
        return most * max(0, min(_LEVELS, _LEVELS * (self._spare - need.nbytes) // most)) // _LEVELS

    def note_kept(self, nbytes: int) -> None:
        """What the ranks have settled on."""
        self._kept = min(self._kept, nbytes)

    def _measure(self, memory: Memory) -> None:
        """The peak is the process's, so it is only an upper bound unless it has just moved."""
        for need in self._open:
            if need.nbytes is None or memory.peak != self._peak:
                need.nbytes = max(need.nbytes or 0, memory.peak - self._floor - self._kept)
        self._open, self._peak = [], memory.peak


class Keeper:
    """Makes a root's offers, and tells its `Residency` what has been settled."""

    def __init__(self, structure: Structure, residency: Residency, headroom: Headroom) -> None:
        self._structure, self._residency, self._headroom = structure, residency, headroom
        self._buckets = [bucket for bucket in structure.buckets if bucket.shard_wire]
        self._choose = lru_cache(1)(partial(choose, self._buckets))

    def offer(self, inputs: Any, grad_enabled: bool, *, overlaps: bool) -> Offer | None:
        """For a forward that is about to open. None if nothing is ever kept."""
        structure = self._structure
        if not self._buckets:
            return None
        budget, copies = structure.options.keep_gathered, self._residency.kept_copies()
        if isinstance(budget, str):
            held, most = (sum(b.nbytes for b in each) for each in (copies, self._buckets))
            batch = sum(t.numel() for t in internals.flatten(inputs) if isinstance(t, Tensor))
            memory = structure.settings.memory(structure.mesh.device)
            budget = self._headroom.budget(
                memory, held, most, batch, grad_enabled, overlaps=overlaps
            )
        if structure.settings.allow_meta:  # there are no values
            return Offer(budget, tuple(sorted(bucket.index for bucket in copies)))
        # What an extension gathers cannot be compared, and a graph's capture cannot be waited for.
        capturing = structure.device.type != "cpu" and internals.is_capturing(structure.device)
        return Offer(
            budget, intact({b: c for b, c in copies.items() if not (b.extended or capturing)})
        )

    def settle(self, offers: Collection[Offer]) -> None:
        """Go by the offers of all ranks."""
        budget, usable = Offer.least(offers)
        self._residency.keep(kept := self._choose(budget), set(usable))
        self._headroom.note_kept(sum(bucket.nbytes for bucket in kept))
