"""Buckets: the parameters that travel together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from operator import attrgetter
from typing import NamedTuple

import torch

from fsdp_impl import each
from fsdp_impl.comm.custom import Collectives, Custom
from fsdp_impl.comm.hosts import HostTier
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.comm.registered import InGroupMemory, InSymmetricMemory
from fsdp_impl.comm.settings import Settings, Sizes
from fsdp_impl.comm.transport import Transport
from fsdp_impl.comm.wire import Wire
from fsdp_impl.layout import Packing, ShardLayout, merge_neighbours, tail_of
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.unit import Unit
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
    pinned: bool  # offloaded, by way of memory that the device copies from and to by itself
    reshard: str
    collectives: Collectives | None  # the user's own
    registered: str | None  # the memory that its messages must lie in
    in_lockstep: bool  # on other ranks than its root; see `runtime/lockstep.py`
    frozen: bool  # when it first ran, and only where weights may be kept from step to step

    @classmethod
    def of(cls, param: ShardedParam, frozen_apart: bool) -> Kind:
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
            pinned=unit.pin_memory,
            reshard=str(None if param.replicated else unit.reshard_after_forward),
            collectives=unit.collectives,
            registered=unit.registered,
            in_lockstep=param.mesh != (root := unit.root.mesh) and param.mesh.ranks != root.ranks,
            frozen=frozen_apart and param.slot.was_frozen,
        )

    @property
    def goes_by_unit(self) -> bool:
        """Whether each unit has one bucket of this kind, whatever its size."""
        return bool(self.in_lockstep or self.collectives or self.registered)


@dataclass(eq=False)
class Part:
    """The parameters of one unit that lie in one bucket, or all of a bucket's."""

    params: list[ShardedParam]
    is_tail: bool = False  # of a large unit: the half whose gradients come first
    trainable: list[ShardedParam] = field(default_factory=list)
    bucket: Bucket = field(init=False)

    @cached_property
    def span(self) -> slice:
        """The positions of its parameters in the bucket."""
        return slice(self.params[0].position, self.params[-1].position + 1)

    @cached_property
    def is_plain(self) -> bool:
        """Whether none is split by another parallelism, or holds packed 4-bit values."""
        return not any(param.model_parallel or param.packed for param in self.params)


class Contents(NamedTuple):
    """The parameters of a gather, and how they lie in its messages."""

    dtensors: list[torch.Tensor]
    layouts: list[ShardLayout]
    packing: Packing
    cuts: list[int]  # of this rank's row of the packed message
    columns: list[tuple[int, int]]  # the shapes of all ranks' pieces in it, and of its padding
    wire_shapes: list[tuple[int, ...]]
    is_turned: bool  # whether any has another shape on the wire


class Bucket:
    """Parameters that are gathered by one operation, and reduced by one.

    A unit has one for each `Kind` of parameter, or two if large. Small neighbours share.
    """

    def __init__(
        self,
        index: int,
        kind: Kind,
        parts: list[Part],
        names: dict[Unit, str],
        settings: Settings,
        transport: Transport,
        keeps: bool,
    ) -> None:
        self.index, self.kind, self.parts, self.base_transport = index, kind, parts, transport
        self.params = [param for part in parts for param in part.params]
        self.dtensors = [param.dtensor for param in self.params]
        self.slots = [param.slot for param in self.params]
        self.units = [part.params[0].unit for part in parts]
        for position, param in enumerate(self.params):
            param.position, param.bit = position, 1 << position
        self.entire = Part(self.params) if parts[1:] else parts[0]
        for part in (*parts, self.entire):
            part.bucket = self
        ends = dict.fromkeys([names[self.units[0]], names[self.units[-1]]])
        self.is_tail = parts[0].is_tail
        self.tail: Bucket | None = None
        self.name = " to ".join(ends) + ", second half" * self.is_tail
        # What a gathered copy takes. A weight with fewer rows than ranks is mostly padding.
        self.nbytes = sum(p.layout.padded_numel for p in self.params) * kind.compute.itemsize
        self.trainable = 0  # a bit for each position
        self.gathers = 0  # launched in this forward
        self.write_backs = 0  # how often shards have changed in a way that moves no version
        self.spans_hosts = False
        self.tier: HostTier | None = None  # if it can be sent in two stages

        self.device, groups = self.params[0].device, () if kind.per_rank else kind.mesh.groups
        wires = [settings.wire(group, kind.mesh.backend, settings.allocate) for group in groups]
        self.shard_wire = wires.pop() if self.params[0].layout.world > 1 else None
        # Ranks that hold the same values, the innermost mesh dimension first.
        self.replica_wires = [wire for wire in reversed(wires) if wire.size > 1]

        self.bus = settings.bus(self.device) if kind.pinned else None
        narrows = kind.compute.itemsize < kind.stored.itemsize
        self.is_staged = bool(self.bus and (narrows or keeps))  # see [Note: Offload]
        # Whether its gathers take long enough to be planned. Other ranks may hold other experts.
        is_uploaded = self.bus and not (kind.per_rank or kind.in_lockstep)
        self.is_scheduled = bool(self.shard_wire or is_uploaded)

        self.plain = [param for param in self.params if not param.extended]
        self.has_memory_formats = any(param.stride is not None for param in self.plain)
        self.extended = [param for param in self.params if param.extended]
        self.contents = self._contents_of(self.plain)
        self._joined: dict[int, Contents] = {}  # by the other bucket's index

    def place_on(self, tier: HostTier | None, *, spans_hosts: bool) -> None:
        """Say where its shards lie. A user's own collectives and memory are for the flat mesh."""
        is_free = self.shard_wire and not (self.kind.collectives or self.kind.registered)
        self.tier, self.spans_hosts = tier if is_free else None, spans_hosts
        each.assign(self.params, "tier", repeat(self.tier))

    @property
    def column_nbytes(self) -> int:
        """What a column of its weights takes. 0 if they are always gathered in one stage."""
        return self.nbytes // self.tier.per_host if self.tier and not self.extended else 0

    @property
    def shard_nbytes(self) -> int:
        """What this rank's shards take on the device. 0 if they are not uploaded."""
        return self.nbytes // self.params[0].layout.world if self.bus and not self.extended else 0

    @property
    def gradient_nbytes(self) -> int:
        """What their gradients take."""
        numel = sum(param.layout.piece_numel for param in self.entire.trainable)
        return numel * self.kind.gradient.itemsize

    @property
    def column_dtype(self) -> torch.dtype:
        """That of `.grad`, if a column of such and one of weights fit in FSDP2's gradients."""
        kind, per_host = self.kind, self.tier.per_host if self.tier else 1
        fits = kind.gradient.itemsize + kind.compute.itemsize <= per_host * kind.reduce.itemsize
        return (
            kind.gradient if fits else min(kind.gradient, kind.reduce, key=attrgetter("itemsize"))
        )

    def joined_with(self, other: Bucket) -> Contents:
        """The contents of one gather of both."""
        if other.index not in self._joined:
            self._joined[other.index] = self._contents_of(self.plain + other.plain)
        return self._joined[other.index]

    def _contents_of(self, params: list[ShardedParam]) -> Contents:
        layouts = each.read(params, "layout")
        packing = self.transport.packing(layouts, self.kind.compute.itemsize, casts=False)
        cuts = packing.cuts(layouts, self.params[0].rank)
        widths = [*packing.piece_sizes, *filter(None, [packing.padding])]
        columns = [(self.params[0].layout.world, width) for width in widths]
        shapes, dtensors = each.read(layouts, "wire_shape"), each.read(params, "dtensor")
        is_turned = any(layout.dim or not layout.shape for layout in layouts)
        return Contents(dtensors, layouts, packing, cuts, columns, shapes, is_turned)

    @property
    def transport(self) -> Transport:
        """That of the model, but for what the user has replaced."""
        kind, base, only_sums = self.kind, self.base_transport, self.units[0].only_sums
        if kind.registered and self.shard_wire and not base.adds_wide:
            symmetric = kind.registered == "symmetric"
            base = InSymmetricMemory(reductions_too=only_sums) if symmetric else InGroupMemory()
        return Custom(base, kind.collectives, only_sums=only_sums) if kind.collectives else base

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
    def stays_whole(self) -> bool:
        """Whether FSDP2 would leave all of it gathered after a forward."""
        return all(each.read(self.units, "stays_whole"))

    @property
    def is_retained(self) -> bool:
        """Whether the user wants it to stay gathered after a backward."""
        return not self.reshard and not all(each.read(self.units, "reshard_after_backward"))

    @property
    def reduce_wire(self) -> Wire | None:
        """The `shard_wire`, or on request one whose messages need not queue behind gathers."""
        unit, wire = self.units[0], self.shard_wire
        if wire is None or not unit.separate_reductions:
            return wire
        return unit.settings.wire(self.kind.mesh.second_group, wire.backend, wire.allocate)

    @cached_property
    def near_wire(self) -> Wire | None:
        """With an integer reshard_after_forward, the neighbours that keep a copy between them."""
        unit, wire = self.units[0], self.shard_wire
        if wire is None or self.extended or (group := unit.near_group(self.kind.mesh)) is None:
            return None
        return unit.settings.wire(group, wire.backend, wire.allocate)

    def weights(self) -> list[torch.Tensor]:
        """Those that have been made, whether they are filled or freed."""
        return [slot.weight for slot in self.slots if slot.weight is not None]

    def refresh_trainable(self) -> None:
        """Read `requires_grad` again."""
        self.trainable = sum(1 << p.position for p in self.params if p.dtensor.requires_grad)
        for part in {*self.parts, self.entire}:
            part.trainable = [param for param in part.params if param.dtensor.requires_grad]


def make_buckets(
    params: Iterable[ShardedParam],
    names: dict[Unit, str],
    settings: Settings,
    transport: Transport,
    *,
    keep_gathered: int | str | None,
) -> list[Bucket]:
    keeps, wants_least = bool(keep_gathered), keep_gathered == 0
    by_kind: dict[Kind, dict[Unit, list[ShardedParam]]] = {}
    for param in params:
        kind = Kind.of(param, frozen_apart=keeps)
        by_kind.setdefault(kind, {}).setdefault(param.unit, []).append(param)
    buckets: list[Bucket] = []
    for kind, by_unit in by_kind.items():
        parts = []
        for unit, of_unit in by_unit.items():
            # On a ring, each half pays for a trip of its own. A root gains more than that: its
            # head's gradient need not wait for the embedding's.
            gains = unit.parent is None or transport.name == "direct" or wants_least
            may_cut = gains and not kind.goes_by_unit
            parts += _cut(of_unit, kind, settings.sizes) if may_cut else [Part(of_unit)]
        # A user who asks for resharding gets it unit by unit.
        merges = kind.reshard in ("None", "False") and not kind.goes_by_unit
        limit = settings.sizes.merge if merges else -1
        for run in merge_neighbours([_nbytes(part.params, kind) for part in parts], limit):
            joined = parts[run.start : run.stop]
            buckets.append(Bucket(len(buckets), kind, joined, names, settings, transport, keeps))
            if buckets[-1].is_tail:
                buckets[-2].tail = buckets[-1]
    return buckets


def pairable(buckets: list[Bucket], mesh: DataMesh, limits: Sizes) -> frozenset[int]:
    """Those on `mesh` whose gathers are so much latency that two should share a message.

    That holds a unit more, so a pair must be no larger than a bucket that needs the room anyway.
    """
    buckets = [bucket for bucket in buckets if bucket.kind.mesh == mesh and bucket.shard_wire]
    largest = max(each.read(buckets, "nbytes"), default=0)
    limit = min(largest // 2, limits.paired * mesh.shards) if mesh.shards > limits.short_ring else 0
    small = [b for b in buckets if b.nbytes <= limit and not (b.extended or b.kind.goes_by_unit)]
    commonest = [kind for kind, _ in Counter(each.read(small, "kind")).most_common(1)]
    return frozenset(bucket.index for bucket in small if bucket.kind in commonest)


def _cut(params: list[ShardedParam], kind: Kind, limits: Sizes) -> list[Part]:
    """Matrices are mostly used in the order of their definition; norms may be defined last."""
    sizes = [_nbytes([param], kind) for param in params]
    wanted = sum(sizes) > limits.split
    tail = [params[index] for index in tail_of(sizes, limits.alone)] if wanted else []
    if not tail:
        return [Part(params)]
    return [Part([param for param in params if param not in tail]), Part(tail, is_tail=True)]


def _nbytes(params: Iterable[ShardedParam], kind: Kind) -> int:
    return sum(param.layout.numel for param in params) * kind.compute.itemsize
