"""Which weights stay from one pass to the next: whole, or as columns.

Two sums pay for them. The *budget* is `keep_gathered`, and lasts until the optimizer steps. The
*allowance* of [Note: What no_sync holds] lasts until a synced backward. When a forward opens, each
rank makes a `Proposal`, and all go by the least. No result depends on it, so it may be measured.
"""

from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.structure import Structure
from fsdp_impl.ops import gradients
from fsdp_impl.ops.columns import Columns
from fsdp_impl.runtime import accumulation, freshness
from fsdp_impl.runtime.headroom import Headroom
from fsdp_impl.runtime.residency import Residency

_LEVELS = 32  # of a measured sum. Each has plans of its own, so it must not change with every byte.


class Proposal(NamedTuple):
    """What one rank can keep, and which of its copies hold what its shards hold."""

    budget: int
    allowance: int
    accumulates: bool
    wholes: tuple[int, ...]  # by the indices of buckets
    columns: tuple[int, ...]

    @classmethod
    def least(cls, proposals: Collection["Proposal | None"]) -> "Proposal | None":
        """What holds for all."""
        if None in proposals:
            return None
        budgets, allowances, accumulates, *copies = zip(*proposals, strict=True)
        wholes, columns = (tuple(sorted(set.intersection(*map(set, c)))) for c in copies)
        return cls(min(budgets), min(allowances), all(accumulates), wholes, columns)


class Kept(NamedTuple):
    """The buckets that stay."""

    wholes: frozenset[Bucket] = frozenset()
    columns: frozenset[Bucket] = frozenset()

    @property
    def nbytes(self) -> int:
        """What they take."""
        return sum(each.read(self.wholes, "nbytes") + each.read(self.columns, "column_nbytes"))

    def extended(self, buckets: Collection[Bucket], nbytes: int) -> "Kept":
        """With so much more of `buckets`. Columns come first: they spare the slow network."""
        rest = [bucket for bucket in buckets if bucket not in self.wholes]
        costs = {b: b.column_nbytes for b in rest if b.column_nbytes and b not in self.columns}
        columns = choose(costs, nbytes)
        left = nbytes - sum(map(costs.__getitem__, columns))
        wholes = choose({b: b.nbytes - b.column_nbytes * (b in columns) for b in rest}, left)
        return Kept(self.wholes | wholes, self.columns | (columns - wholes))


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

    def __init__(self, structure: Structure, residency: Residency, headroom: Headroom) -> None:
        self._structure, self._residency, self._headroom = structure, residency, headroom
        self._buckets = structure.sharded
        self.columns: Columns | None = None  # while gathers take two stages
        self.is_active = False  # whether the last forward has settled on a proposal
        self.parks_gradients = False  # whether columns of them must wait in host memory
        self._lasting = Kept()  # what the budget pays for
        self._watch = freshness.ShardWatch()
        self._gradient_bytes = 0  # of columns on the device
        self._allot = lru_cache(2)(self._allot_anew)

    def propose(
        self, inputs: Any, grad_enabled: bool, *, accumulates: bool, overlaps: bool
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
            held = Kept(frozenset(wholes), frozenset(columns)).nbytes
            held += gradients.bytes_in_columns(structure.params) if in_columns else 0
            batch = sum(t.numel() for t in internals.flatten(inputs) if isinstance(t, Tensor))
            memory = structure.settings.memory(structure.mesh.device)
            room = self._headroom.room(memory, held, batch, grad_enabled, overlaps=overlaps)
            self.parks_gradients = room - budget < in_columns
            self._gradient_bytes = 0 if self.parks_gradients else in_columns
            room -= budget + in_columns
            if keep == "auto":
                budget, allowance = _in_levels(room, sum(each.read(self._buckets, "nbytes"))), 0
            else:
                allowance = _in_levels(room, allowance)
        return Proposal(budget, allowance, accumulates, *self._intact(wholes))

    def settle(self, proposal: Proposal | None) -> None:
        """Go by what holds for all ranks."""
        self.is_active, held = proposal is not None, self.columns.held if self.columns else {}
        if proposal is None:
            self._lasting, self.columns = Kept(), None
            return self._residency.keep(frozenset(), ())
        # FSDP2 has these whole at its peak of memory too, so the allowance need not pay for them.
        free = (b for b in self._keepable() if b.reshard is False and proposal.accumulates)
        self._lasting, kept, paid = self._allot(proposal.budget, proposal.allowance, (*free,))
        self._residency.keep(kept.wholes, proposal.wholes)
        if self._structure.has_tier:
            intact = {b: column for b, column in held.items() if b.index in proposal.columns}
            self.columns = Columns(kept.columns, intact)
        self._headroom.note_kept(paid + self._gradient_bytes)

    def end_forward(self) -> None:
        """Watch the shards of what is kept, where their values will not be compared."""
        if not self._compares_values:
            self._watch = freshness.ShardWatch(self._keepable())

    def end_allowance(self) -> None:
        """Let the wholes that it pays for go as soon as this backward is through with them."""
        self._residency.keep_only(self._lasting.wholes)

    def drop_columns(self, *, stepping: bool = False) -> None:
        """Drop those that the allowance paid for, and before a step those that it will change."""
        if self.columns:
            held = {b: c for b, c in self.columns.held.items() if not (stepping and b.trainable)}
            self.columns = Columns(self._lasting.columns, held)

    def outlasts_step(self, bucket: Bucket) -> bool:
        """Whether a whole stays when the optimizer steps, as frozen ones do within the budget."""
        return bucket in self._lasting.wholes and not bucket.trainable

    def _allot_anew(
        self, budget: int, allowance: int, free: tuple[Bucket, ...]
    ) -> tuple[Kept, Kept, int]:
        """What the budget pays for, all that is kept, and the bytes that are paid."""
        lasting = Kept().extended(self._buckets, budget)
        kept = lasting._replace(wholes=lasting.wholes.union(free))
        kept = kept.extended(self._keepable(), allowance)
        return lasting, kept, kept.nbytes - sum(each.read(set(free) - lasting.wholes, "nbytes"))

    def _keepable(self) -> list[Bucket]:
        """Those that the allowance may keep: a write to them is found, and the user keeps none."""
        can_check = (b for b in self._buckets if self._compares_values or not b.kind.pinned)
        return [b for b in can_check if not (b.extended or b.is_retained)]

    @property
    def _compares_values(self) -> bool:
        """On a device that makes the host wait, which only `keep_gathered` allows."""
        return bool(self._structure.options.keep_gathered) or self._structure.device.type == "cpu"

    def _intact(self, wholes: Mapping[Bucket, list[Tensor]]) -> list[tuple[int, ...]]:
        """Of the wholes, and of the columns. See [Note: Copies that outlast a pass]."""
        device, held = self._structure.device, self.columns.held if self.columns else {}
        columns = {b: column for b, column in held.items() if column.source.is_current()}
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
        return [tuple(sorted(bucket.index for bucket in buckets)) for buckets in found]


def _in_levels(room: int, most: int) -> int:
    """As much of `most` as there is room for, rounded down to one of a few levels."""
    return most * max(0, min(_LEVELS, _LEVELS * room // most)) // _LEVELS if most else 0
