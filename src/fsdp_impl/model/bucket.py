"""Buckets: the parameters that travel together."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fsdp_impl.comm import tuning
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.comm.wire import Wire
from fsdp_impl.layout import Packing, merge_neighbours, tail_of
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.unit import Unit


class Kind(NamedTuple):
    """What the parameters of one message must have in common."""

    mesh: DataMesh
    replicated: bool
    local: bool
    stored: torch.dtype
    compute: torch.dtype
    reduce: torch.dtype
    offload: bool
    pinned: bool  # offloaded, into memory that the device copies from and to by itself
    reshard: str

    @classmethod
    def of(cls, slot: ShardedParam) -> Kind:
        unit, stored, compute = slot.unit, slot.param.dtype, slot.compute_dtype
        reduce = unit.precision.reduce_dtype if stored.is_floating_point else None
        return cls(
            mesh=unit.mesh,
            replicated=slot.replicated,
            local=unit.storage == "local",
            stored=stored,
            compute=compute,
            reduce=reduce or compute,
            offload=unit.offload,
            pinned=unit.pins_shards,
            reshard=str(None if slot.replicated else unit.reshard_after_forward),
        )


@dataclass(eq=False)
class Part:
    """The slots of one unit that lie in one bucket. They share an autograd node."""

    slots: list[ShardedParam]
    trainable: list[ShardedParam] = field(default_factory=list)
    is_tail: bool = False  # of a large unit: the half whose gradients come first

    @property
    def bucket(self) -> Bucket:
        return self.slots[0].bucket


class Bucket:
    """A unit has one for each `Kind` of parameter, or two if large. Small neighbours share."""

    def __init__(self, index: int, kind: Kind, parts: list[Part], names: dict[Unit, str]) -> None:
        self.index, self.kind, self.parts = index, kind, parts
        self.slots = [slot for part in parts for slot in part.slots]
        self.params = [slot.param for slot in self.slots]
        self.units = [part.slots[0].unit for part in parts]
        for position, slot in enumerate(self.slots):
            slot.bucket, slot.position = self, position
        for part in parts:
            for slot in part.slots:
                slot.part = part
        ends = dict.fromkeys([names[self.units[0]], names[self.units[-1]]])
        self.is_tail = parts[0].is_tail
        self.tail: Bucket | None = None
        self.name = " to ".join(ends) + ", second half" * self.is_tail
        self.nbytes = _nbytes(self.slots, kind)
        self.trainable = 0  # a bit for each position

        mesh = kind.mesh
        self.device = torch.device("meta") if self.params[0].is_meta else mesh.device
        wires = [] if kind.local else [Wire(group, mesh.backend) for group in mesh.groups]
        self.shard_wire = wires.pop() if self.slots[0].layout.world > 1 else None
        # Ranks that hold the same values, the innermost mesh dimension first.
        self.replica_wires = [wire for wire in reversed(wires) if wire.size > 1]
        self.alone_numel = tuning.ALONE_BYTES // kind.compute.itemsize

        self.plain = [slot for slot in self.slots if not slot.extended]
        self.extended = [slot for slot in self.slots if slot.extended]
        self.packing = Packing.of([slot.layout for slot in self.plain], self.alone_numel)
        self.near_pieces: list[Tensor] | None = None  # see `near_group`

    @property
    def reshard(self) -> bool | None:
        """True, False, or None to let the engine choose. A root's weights are needed first."""
        choices = [unit.reshard_after_forward for unit in self.units]
        if any(choices) and not self.kind.replicated:
            return True
        if False in choices or (self.units[0].parent is None and len(self.units) == 1):
            return False
        return None

    @property
    def near_group(self) -> int:
        """With an integer reshard_after_forward, how many neighbours keep a copy between them."""
        choice = self.units[0].reshard_after_forward
        return choice if type(choice) is int and not self.extended else 0

    def note_trainable(self) -> None:
        self.trainable = sum(1 << s.position for s in self.slots if s.param.requires_grad)
        for part in self.parts:
            part.trainable = [slot for slot in part.slots if slot.param.requires_grad]


def make_buckets(slots: Iterable[ShardedParam], names: dict[Unit, str]) -> list[Bucket]:
    by_kind: dict[Kind, dict[Unit, list[ShardedParam]]] = {}
    for slot in slots:
        by_kind.setdefault(Kind.of(slot), {}).setdefault(slot.unit, []).append(slot)
    buckets: list[Bucket] = []
    for kind, by_unit in by_kind.items():
        parts = [part for of_unit in by_unit.values() for part in _cut(of_unit, kind)]
        # A user who asks for resharding gets it unit by unit.
        limit = tuning.MERGE_BYTES if kind.reshard in ("None", "False") else -1
        for run in merge_neighbours([_nbytes(part.slots, kind) for part in parts], limit):
            buckets.append(Bucket(len(buckets), kind, parts[run.start : run.stop], names))
            if buckets[-1].is_tail:
                buckets[-2].tail = buckets[-1]
    return buckets


def _cut(slots: list[ShardedParam], kind: Kind) -> list[Part]:
    """Matrices are mostly used in the order of their definition; norms may be defined last."""
    sizes = [_nbytes([slot], kind) for slot in slots]
    wanted = sum(sizes) > tuning.SPLIT_BYTES
    tail = [slots[index] for index in tail_of(sizes, tuning.ALONE_BYTES)] if wanted else []
    if not tail:
        return [Part(slots)]
    return [Part([slot for slot in slots if slot not in tail]), Part(tail, is_tail=True)]


def _nbytes(slots: Iterable[ShardedParam], kind: Kind) -> int:
    return sum(slot.layout.numel for slot in slots) * kind.compute.itemsize
