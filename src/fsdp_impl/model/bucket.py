"""Buckets: the parameters that travel together."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from operator import methodcaller
from typing import NamedTuple

import torch

from fsdp_impl import each
from fsdp_impl.comm.custom import Collectives
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.comm.settings import Settings, Sizes
from fsdp_impl.comm.wire import Wire
from fsdp_impl.layout import Packing, merge_neighbours, tail_of
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.unit import Unit
from fsdp_impl.model.weight import Identity
from fsdp_impl.precision import reduce_dtype


class Kind(NamedTuple):
    """What the parameters of one message must have in common."""

    mesh: DataMesh
    replicated: bool
    per_rank: bool
    stored: torch.dtype
    compute: torch.dtype
    reduce: torch.dtype
    gradient: torch.dtype  # of `.grad`
    offload: bool
    pinned: bool  # offloaded, into memory that the device copies from and to by itself
    reshard: str
    collectives: Collectives | None  # the user's own
    in_lockstep: bool  # on other ranks than its root; see `runtime/lockstep.py`

    @classmethod
    def of(cls, param: ShardedParam) -> Kind:
        """The kind of `param`."""
        unit, stored, compute = param.unit, param.dtensor.dtype, param.compute_dtype
        reduce = reduce_dtype(unit.precision, param.dtensor) if stored.is_floating_point else None
        return cls(
            mesh=param.mesh,
            replicated=param.replicated,
            per_rank=unit.storage == "per_rank",
            stored=stored,
            compute=compute,
            reduce=reduce or compute,
            gradient=param.grad_dtype,
            offload=unit.offload,
            pinned=unit.pins_shards,
            reshard=str(None if param.replicated else unit.reshard_after_forward),
            collectives=unit.collectives,
            in_lockstep=param.mesh != (root := unit.root.mesh) and param.mesh.ranks != root.ranks,
        )

    @property
    def goes_by_unit(self) -> bool:
        """Whether each unit has one bucket of this kind, whatever its size."""
        return self.in_lockstep or self.collectives is not None


@dataclass(eq=False)
class Part:
    """The parameters of one unit that lie in one bucket, or all of a bucket's."""

    params: list[ShardedParam]
    is_tail: bool = False  # of a large unit: the half whose gradients come first
    trainable: list[ShardedParam] = field(default_factory=list)
    bucket: Bucket = field(init=False)

    def is_held(self) -> bool:
        """Whether the model still holds a weight that an earlier forward gave it."""
        return each.any_given(map(methodcaller("last"), self.identities))

    @cached_property
    def identities(self) -> list[Identity]:
        """Those of its parameters."""
        return each.read(self.params, "identity")

    @cached_property
    def span(self) -> slice:
        """The positions of its parameters in the bucket."""
        return slice(self.params[0].position, self.params[-1].position + 1)

    @cached_property
    def is_plain(self) -> bool:
        """Whether none is split by another parallelism, or holds packed 4-bit values."""
        return not any(param.model_parallel or param.packed for param in self.params)


class Bucket:
    """Parameters that are gathered by one operation, and reduced by one.

    A unit has one for each `Kind` of parameter, or two if large. Small neighbours share.
    """

    def __init__(
        self, index: int, kind: Kind, parts: list[Part], names: dict[Unit, str], settings: Settings
    ) -> None:
        self.index, self.kind, self.parts = index, kind, parts
        self.params = [param for part in parts for param in part.params]
        self.dtensors = [param.dtensor for param in self.params]
        self.units = [part.params[0].unit for part in parts]
        for position, param in enumerate(self.params):
            param.position, param.bit = position, 1 << position
        # A forward makes the weights of small neighbours at once, with one autograd node.
        self.entire = Part(self.params) if parts[1:] else parts[0]
        for part in (*parts, self.entire):
            part.bucket = self
        ends = dict.fromkeys([names[self.units[0]], names[self.units[-1]]])
        self.is_tail = parts[0].is_tail
        self.tail: Bucket | None = None
        self.name = " to ".join(ends) + ", second half" * self.is_tail
        # What a gathered copy takes. A weight with fewer rows than ranks is mostly padding.
        self.nbytes = sum(p.layout.padded_numel for p in self.params) * kind.compute.itemsize
        # Whether it is reduced as soon as its gradients are in, though its unit may not be through.
        large_root = self.units[0].parent is None and self.nbytes > settings.sizes.split
        self.is_early = self.is_tail or large_root
        self.trainable = 0  # a bit for each position
        self.gathers = 0  # launched in this forward
        self.write_backs = 0  # how often a forward has changed shards, which moves no version

        self.device, groups = self.params[0].device, () if kind.per_rank else kind.mesh.groups
        wires = [settings.wire(group, kind.mesh.backend, settings.allocate) for group in groups]
        self.shard_wire = wires.pop() if self.params[0].layout.world > 1 else None
        # Ranks that hold the same values, the innermost mesh dimension first.
        self.replica_wires = [wire for wire in reversed(wires) if wire.size > 1]
        self.alone_numel = settings.sizes.alone // kind.compute.itemsize
        if kind.collectives:  # they expect one call for a unit
            self.alone_numel = sys.maxsize
        is_long = kind.mesh.shards > settings.sizes.short_ring
        self.messages = settings.sizes.messages if is_long else None  # the most in one operation

        self.plain = [param for param in self.params if not param.extended]
        self.has_memory_formats = any(param.stride is not None for param in self.plain)
        self.extended = [param for param in self.params if param.extended]
        self.layouts = [param.layout for param in self.plain]
        self.packing = Packing.of(self.layouts, self.alone_numel, self.messages)

    @property
    def reshard(self) -> bool | None:
        """Whether a forward frees it; None lets the engine choose. A root's are needed first."""
        choices = [unit.reshard_after_forward for unit in self.units]
        if any(choices) and not self.kind.replicated:
            return True
        if False in choices or (self.units[0].parent is None and len(self.units) == 1):
            return False
        return None

    @property
    def reduce_wire(self) -> Wire | None:
        """The `shard_wire`, or on request one whose messages need not queue behind gathers."""
        unit, wire = self.units[0], self.shard_wire
        if wire is None or not unit.separate_reductions:
            return wire
        return unit.settings.wire(self.kind.mesh.second_group, wire.backend, wire.allocate)

    @property
    def near_group(self) -> int:
        """With an integer reshard_after_forward, how many neighbours keep a copy between them."""
        choice = self.units[0].reshard_after_forward
        return choice if type(choice) is int and not self.extended else 0

    def refresh_trainable(self) -> None:
        """Read `requires_grad` again."""
        self.trainable = sum(1 << p.position for p in self.params if p.dtensor.requires_grad)
        for part in {*self.parts, self.entire}:
            part.trainable = [param for param in part.params if param.dtensor.requires_grad]


def make_buckets(
    params: Iterable[ShardedParam], names: dict[Unit, str], settings: Settings
) -> list[Bucket]:
    by_kind: dict[Kind, dict[Unit, list[ShardedParam]]] = {}
    for param in params:
        by_kind.setdefault(Kind.of(param), {}).setdefault(param.unit, []).append(param)
    buckets: list[Bucket] = []
    for kind, by_unit in by_kind.items():
        parts = [
            part for of_unit in by_unit.values() for part in _cut(of_unit, kind, settings.sizes)
        ]
        # A user who asks for resharding gets it unit by unit.
        merges = kind.reshard in ("None", "False") and not kind.goes_by_unit
        limit = settings.sizes.merge if merges else -1
        for run in merge_neighbours([_nbytes(part.params, kind) for part in parts], limit):
            buckets.append(Bucket(len(buckets), kind, parts[run.start : run.stop], names, settings))
            if buckets[-1].is_tail:
                buckets[-2].tail = buckets[-1]
    return buckets


def pairable(buckets: list[Bucket], mesh: DataMesh, limits: Sizes) -> frozenset[int]:
    """Those on `mesh` whose gathers are so much latency that two should share a call.

    That holds a unit more, so a pair must be no larger than a bucket that needs the room anyway.
    """
    buckets = [each for each in buckets if each.kind.mesh == mesh and each.shard_wire]
    largest = max((each.nbytes for each in buckets), default=0)
    return frozenset(
        each.index
        for each in buckets
        if 2 * (len(each.packing.alone) + bool(each.packing.packed)) <= (each.messages or 0)
        and each.nbytes <= min(largest // 2, limits.paired * mesh.shards)
        and not (each.extended or each.kind.goes_by_unit)
    )


def _cut(params: list[ShardedParam], kind: Kind, limits: Sizes) -> list[Part]:
    """Matrices are mostly used in the order of their definition; norms may be defined last."""
    sizes = [_nbytes([param], kind) for param in params]
    wanted = sum(sizes) > _cut_above(params[0].unit, kind, limits) and not kind.goes_by_unit
    tail = [params[index] for index in tail_of(sizes, limits.alone)] if wanted else []
    if not tail:
        return [Part(params)]
    return [Part([param for param in params if param not in tail]), Part(tail, is_tail=True)]


def _cut_above(unit: Unit, kind: Kind, limits: Sizes) -> float:
    """The bytes from which halves are worth a second trip round the ring."""
    if unit.parent is None:  # on any ring, or its head's gradient would wait for the embedding's
        return limits.split
    shards, hops = kind.mesh.shards, max(1, kind.mesh.shards - 1)
    if shards > limits.short_ring:
        return math.inf
    if kind.mesh.size > shards:  # halves keep the network between replicas busy
        return limits.split * hops
    if kind.reduce == kind.compute:
        return limits.split * min(hops, 2)
    # The link is idle while each half is cast.
    return limits.split * hops if shards <= limits.short_ring // 2 else math.inf


def _nbytes(params: Iterable[ShardedParam], kind: Kind) -> int:
    return sum(param.layout.numel for param in params) * kind.compute.itemsize
