"""Which weights stay from one pass to the next: whole, as columns, or as uploaded shards.

Two sums pay for them. The *budget* is `keep_gathered`, and lasts until the optimizer steps. The
*allowance* of [Note: What no_sync holds] lasts until a synced backward. When a forward opens, each
rank makes a `Proposal`, and all go by the least. No result depends on it, so it may be measured.
"""

from collections.abc import Collection, Mapping
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.structure import Structure
from fsdp_impl.ops import gradients, offload
from fsdp_impl.ops.columns import Columns
from fsdp_impl.runtime import accumulation, freshness
from fsdp_impl.runtime.headroom import Headroom
from fsdp_impl.runtime.residency import Residency
from fsdp_impl.runtime.uploads import Uploads

_LEVELS = 32  # of a measured sum. Each has plans of its own, so it must not change with every byte.


class Proposal(NamedTuple):
    """What one rank can keep, and which of its copies hold what its shards hold."""

    budget: int
    allowance: int
    accumulates: bool  # under `no_sync`
    repeats: bool  # whether a step has several backwards, synced or not
    wholes: tuple[int, ...]  # by the indices of buckets
    columns: tuple[int, ...]

    @classmethod
    def least(cls, proposals: Collection["Proposal | None"]) -> "Proposal | None":
        """What holds for all."""
        if None in proposals:
            return None
        budgets, allowances, accumulates, repeats, *copies = zip(*proposals, strict=True)
        wholes, columns = (tuple(sorted(set.intersection(*map(set, c)))) for c in copies)
        return cls(min(budgets), min(allowances), all(accumulates), all(repeats), wholes, columns)


class Kept(NamedTuple):
    """The buckets that stay."""

    wholes: frozenset[Bucket] = frozenset()
    columns: frozenset[Bucket] = frozenset()
    shards: frozenset[Bucket] = frozenset()  # offloaded ones, on the device
    gradients: frozenset[Bucket] = frozenset()  # of such shards

    @property
    def nbytes(self) -> int:
        """What they take."""
        names = "nbytes", "column_nbytes", "shard_nbytes", "gradient_nbytes"
        return sum(sum(each.read(kept, name)) for kept, name in zip(self, names, strict=True))

    def extended(
        self, buckets: Collection[Bucket], nbytes: int, *, repeats: bool, reserve: int = 0
    ) -> "Kept":
        """With so much more of `buckets`. What spares the slowest link comes first.

        Only columns may use the `reserve`.
        """

        def buy(costs: Mapping[Bucket, int], have: Collection[Bucket]) -> frozenset[Bucket]:
            nonlocal nbytes
            chosen = choose(
                {b: cost for b, cost in costs.items() if cost and b not in have}, nbytes
            )
            nbytes -= sum(map(costs.__getitem__, chosen))
            return frozenset(chosen)

        rest = [bucket for bucket in buckets if bucket not in self.wholes]
        columns = buy({b: b.column_nbytes for b in rest}, self.columns)
        nbytes = max(0, nbytes - reserve)
        shards = buy({b: b.shard_nbytes for b in rest}, self.shards | self.columns | columns)
        sums = buy({b: b.gradient_nbytes for b in buckets if b.bus and repeats}, self.gradients)
        paid = {b: b.column_nbytes for b in columns} | {b: b.shard_nbytes for b in shards}
        wholes = frozenset(choose({b: b.nbytes - paid.get(b, 0) for b in rest}, nbytes))
        columns, shards = self.columns | (columns - wholes), self.shards | (shards - wholes)
        return Kept(self.wholes | wholes, columns, shards, self.gradients | sums)


def choose(costs: Mapping[Bucket, int], budget: int) -> set[Bucket]:
    """As many as fit, spread evenly: then the gathers of the others have their compute to hide in.

    The first is preferred, whose gather nothing can hide.
    """
    share = budget / max(1, sum(costs.values()))
    spread, credit = [], 0.0
    for bucket, cost in costs.items():
        if (credit := credit + share * cost) > 0:
            spread.append(bucket)
            credit -= cost
    kept = set()
    for bucket in dict.fromkeys([*spread, *reversed([*costs])]):
        if costs[bucket] <= budget:
            kept.add(bucket)
            budget -= costs[bucket]
    return kept


class Keeper:
    """Makes a root's proposals, and has its `Residency` and its columns follow what is settled."""

    def __init__(
        self, structure: Structure, residency: Residency, uploads: Uploads, headroom: Headroom
    ) -> None:
        self._structure, self._residency, self._headroom = structure, residency, headroom
        self._buckets, self._uploads = structure.scheduled, uploads
        self.gradients: frozenset[Bucket] = frozenset()  # offloaded ones that stay on the device
        self.columns: Columns | None = None  # while gathers take two stages
        self.is_active = False  # whether the last forward has settled on a proposal
        self.parks_gradients = False  # whether columns of them must wait in host memory
        self.has_spare = False  # whether the allowance has enough left for one more reduction
        self._lasting = Kept()  # what the budget pays for
        self._watch = freshness.ShardWatch()
        self._reserve, self._early_bytes = _bytes_in_flight(structure.sharded)
        self._gradient_bytes = 0  # of columns on the device
        self._allot = lru_cache(2)(self._allot_anew)

    def propose(
        self, inputs: Any, grad_enabled: bool, *, accumulates: bool, repeats: bool, overlaps: bool
    ) -> Proposal | None:
        """For a forward that is about to open. None if nothing is ever kept."""
        if not self._buckets:
            return None
        structure, keep = self._structure, self._structure.options.keep_gathered
        allowance, in_columns = accumulation.allowance(structure) if accumulates else (0, 0)
        wholes = self._residency.kept_copies()
        columns = self.columns.held if self.columns else {}
        budget = keep if isinstance(keep, int) else 0
        if accumulates or keep == "auto":
            held = Kept(frozenset(wholes), frozenset(columns), self._uploads.on_device()).nbytes
            held += gradients.bytes_in_columns(structure.params) if in_columns else 0
            if structure.has_bus:
                held += sum(each.read(offload.on_device(structure.params), "total.nbytes"))
            batch = sum(t.numel() for t in internals.flatten(inputs) if isinstance(t, Tensor))
            memory = structure.settings.memory(structure.mesh.device)
            room = self._headroom.room(memory, held, batch, grad_enabled, overlaps=overlaps)
            self.parks_gradients = room - budget < in_columns
            self._gradient_bytes = 0 if self.parks_gradients else in_columns
            room -= budget + in_columns
            if keep == "auto":
                offloaded = frozenset(b for b in self._buckets if b.bus)
                most = Kept(frozenset(self._buckets), gradients=offloaded).nbytes
                budget, allowance = _in_levels(room, most), 0
            else:
                allowance = _in_levels(room, allowance)
        repeats &= structure.has_bus
        return Proposal(budget, allowance, accumulates, repeats, *self._intact(wholes))

    def settle(self, proposal: Proposal | None) -> None:
        """Go by what holds for all ranks."""
        self.is_active, held = proposal is not None, self.columns.held if self.columns else {}
        if proposal is None:
            self._lasting, self.columns, self.gradients = Kept(), None, frozenset()
            self.has_spare = False
            self._uploads.keep((), ())
            return self._residency.keep(frozenset(), ())
        # FSDP2 has these whole at its peak of memory too, so the allowance need not pay for them.
        free = (b for b in self._keepable() if b.reshard is False and proposal.accumulates)
        trainable = tuple(each.read(self._buckets, "trainable")) if proposal.repeats else ()
        self._lasting, kept, paid = self._allot(*proposal[:2], (*free,), trainable)
        self.gradients, lasting = kept.gradients, self._lasting
        self._uploads.keep(kept.shards, lasting.wholes | lasting.columns | lasting.shards)
        self._residency.keep(kept.wholes, proposal.wholes)
        if self._structure.has_tier:
            intact = {b: column for b, column in held.items() if b.index in proposal.columns}
            self.columns = Columns(kept.columns, intact)
        self.has_spare = (
            proposal.allowance - (paid - lasting.nbytes) >= self._reserve + self._early_bytes
        )
        self._headroom.note_kept(paid + self._gradient_bytes)

    def end_forward(self) -> None:
        """Watch the shards of what is kept, where their values will not be compared."""
        if not self._compares_values:
            self._watch = freshness.ShardWatch(b for b in self._keepable() if not b.bus)

    def end_allowance(self) -> None:
        """Let the weights that it pays for go as soon as this backward is through with them."""
        self._residency.keep_only(self._lasting.wholes)
        self._uploads.keep_only(self._lasting.shards)

    def drop_columns(self, *, stepping: bool = False) -> None:
        """Drop those that the allowance paid for, and before a step those that it will change."""
        if self.columns:
            held = {b: c for b, c in self.columns.held.items() if not (stepping and b.trainable)}
            self.columns = Columns(self._lasting.columns, held)

    def release(self, bucket: Bucket) -> None:
        """Drop its column and its uploaded shards, until they are needed again."""
        if self.columns:
            held = {other: c for other, c in self.columns.held.items() if other is not bucket}
            self.columns = Columns(self.columns.kept, held)
        if bucket.bus:
            self._uploads.free(bucket)

    def outlasts_step(self, bucket: Bucket) -> bool:
        """Whether a whole stays when the optimizer steps, as frozen ones do within the budget."""
        return bucket in self._lasting.wholes and not bucket.trainable

    def _allot_anew(
        self, budget: int, allowance: int, free: tuple[Bucket, ...], trainable: tuple[int, ...]
    ) -> tuple[Kept, Kept, int]:
        """What the budget pays for, all that is kept, and the bytes that are paid.

        `trainable` is empty unless gradients are to be kept, whose size follows from it.
        """
        lasting = Kept().extended(self._buckets, budget, repeats=bool(trainable))
        kept = lasting._replace(wholes=lasting.wholes.union(free))
        kept = kept.extended(
            self._keepable(), allowance, repeats=bool(trainable), reserve=self._reserve
        )
        return lasting, kept, kept.nbytes - sum(each.read(set(free) - lasting.wholes, "nbytes"))

    def _keepable(self) -> list[Bucket]:
        """Those that the allowance may keep: a write to them is found, and the user keeps none."""
        can_check = (b for b in self._buckets if b.is_staged or not b.bus)
        return [b for b in can_check if not (b.extended or b.is_retained)]

    @property
    def _compares_values(self) -> bool:
        """On a device that makes the host wait, which only `keep_gathered` allows."""
        return bool(self._structure.options.keep_gathered) or self._structure.device.type == "cpu"

    def _intact(self, wholes: Mapping[Bucket, list[Tensor]]) -> list[tuple[int, ...]]:
        """Of the wholes, and of the columns. See [Note: Copies that outlast a pass]."""
        device, held = self._structure.device, self.columns.held if self.columns else {}
        columns = {b: column for b, column in held.items() if column.source.is_current()}
        copies = {b: self._residency.current_copy(b) for b in wholes if b.bus}
        # `Uploads` has counted every write to their shards, and comparing would cross the bus.
        uploaded = [b for b, c in copies.items() if c and c.is_current(b) and not b.extended]
        known = uploaded, [bucket for bucket in columns if bucket.bus]
        wholes = {bucket: whole for bucket, whole in wholes.items() if not bucket.bus}
        columns = {bucket: column for bucket, column in columns.items() if not bucket.bus}
        found: list[Collection[Bucket]]
        if self._structure.settings.allow_meta:  # there are no values
            found = [wholes, columns]
        elif device.type != "cpu" and internals.is_capturing(device):  # a replay checks nothing
            found = [(), ()]
        elif self._compares_values:
            rows = {b: freshness.own_rows(b, w) for b, w in wholes.items() if not b.extended}
            in_columns = {bucket: column.own_rows(bucket) for bucket, column in columns.items()}
            found = list(map(freshness.equal_to_shards, (rows, in_columns)))
        else:
            found = [[*filter(self._watch.rules_out_write, each)] for each in (wholes, columns)]
        pairs = zip(found, known, strict=True)
        return [tuple(sorted(each.read([*some, *others], "index"))) for some, others in pairs]


def _bytes_in_flight(buckets: list[Bucket]) -> tuple[int, int]:
    """What reductions take beyond FSDP2, which has none under `no_sync`; and an early one more.

    That goes by a usual unit. For a larger one, such as a head, FSDP2's own buffers grow as much.
    """
    if not buckets:
        return 0, 0
    usual = sorted(buckets, key=attrgetter("nbytes"))[len(buckets) // 2]
    second_stages = 6 * usual.column_nbytes
    return 2 * usual.nbytes + second_stages, usual.nbytes


def _in_levels(room: int, most: int) -> int:
    """As much of `most` as there is room for, rounded down to one of a few levels."""
    return most * max(0, min(_LEVELS, _LEVELS * room // most)) // _LEVELS if most else 0
