"""What a comparison cannot show, because every run of the script may have it alike."""

import numpy as np

from fsdp_impl.errors import name_ranks
from fsdp_impl.harness.records import GRADIENT, START, WEIGHT
from fsdp_impl.harness.reports.wording import listed
from fsdp_impl.harness.scripts.joining import parts_by_rank
from fsdp_impl.harness.scripts.launching import ScriptRun
from fsdp_impl.harness.scripts.messages import REFERENCE, STRAY
from fsdp_impl.harness.scripts.sketches import RankShare

_Shares = list[RankShare | None]  # by rank


class Inspection:
    """Of one run. `faults` fail the check; `notes` are for what a script may well intend."""

    def __init__(self, run: ScriptRun, baseline: ScriptRun) -> None:
        self.faults: list[str] = []
        self.notes: list[str] = []
        self._run, self._baseline = run, baseline
        self._weights, self._gradients = _by_name(run, START, WEIGHT), _by_name(run, GRADIENT)
        self._equal_shards()
        self._never_filled()
        self._ties()
        self._never_moved()
        self._never_reduced()
        self._shard_statistics()

    def _equal_shards(self) -> None:
        """Where the baseline has the same whole, the script may have built or loaded it so."""
        whole = _by_name(self._baseline, START, WEIGHT)
        found: dict[str, list[int]] = {}
        shared: dict[str, list[int]] = {}
        for name, (parts, *_) in self._weights.items():
            if ranks := _ranks_with_equal_shards(parts):
                alike = name in whole and _is_same_whole(parts, whole[name][0])
                (shared if alike else found)[name] = ranks

        def equal(ranks: dict[str, list[int]]) -> str:
            return (
                f"Equal shards after initialisation: {name_ranks(next(iter(ranks.values())))} hold "
                f"the same values of {listed(list(ranks))}."
            )

        advice = "drew its own shard from the same seed"
        if found:
            self.faults.append(
                f"{equal(found)} Each rank {advice}. Initialise before sharding, or load weights."
            )
        if shared and self._baseline.engine != REFERENCE:
            self.notes.append(f"{equal(shared)} That is a fault if each rank {advice}.")

    def _never_filled(self) -> None:
        unfilled = set().union(*(log.facts.unfilled for log in self._run.logs))
        if names := [name for name in self._weights if name in unfilled]:
            self.notes.append(
                f"The script never fills {listed(names)}, or fills them with NaN. It would train "
                "from whatever their memory holds, so every run got the same noise instead."
            )

    def _ties(self) -> None:
        facts = self._run.facts
        before = {tuple(tied): None for tied in (*facts.earlier_ties, *self._baseline.facts.ties)}
        for tied in before:
            if len(tied) > 1 and not any(set(tied) <= set(now) for now in facts.ties):
                self.faults.append(
                    f"A tie came apart: {' and '.join(tied)} were one weight, and now train apart. "
                    "Tie them after to_empty() and loading, before sharding, and in one unit."
                )

    def _never_moved(self) -> None:
        still = {name for name, moments in self._weights.items() if not _ever_changes(moments)}
        pushed = [
            name
            for name, moments in self._gradients.items()
            if any(part and part.values.any() for parts in moments for part in parts)
        ]
        untrained = [name for name in self._run.facts.untrained if name in still]
        if untrained:
            # A whole model that only passes gradients on, as a critic does, is usual.
            trained = {_model_of(name) for name in pushed}
            suspect = not trained or trained.intersection(map(_model_of, untrained))
            (self.faults if suspect else self.notes).append(
                f"Weights that never move: no optimizer holds {listed(untrained)}, in spite of "
                "a gradient. Build the optimizer from the finished, sharded model, or freeze them."
            )
        if not self._run.facts.learning:
            self.notes.append("The learning rate was zero in every step. Ask for more --steps.")
        elif still.issuperset(self._gradients):
            self.faults.append("Weights that never move: no optimizer step changed any weight.")
        elif stuck := [name for name in pushed if name in still]:
            self.notes.append(
                f"Weights that never move: {listed(stuck)}, in spite of a gradient. An update "
                "that is less than half of a weight's last bit is lost, as is usual in bfloat16."
            )
        if unused := [name for name in self._gradients if name not in pushed]:
            self.notes.append(f"No batch gave a gradient to {listed(unused)}.")

    def _never_reduced(self) -> None:
        def is_copied(parts: _Shares) -> bool:
            return all(part and not part.sharded and _is_same(part, parts[0]) for part in parts)

        drifting = [
            name
            for name, moments in self._gradients.items()
            if name not in self._run.facts.left_alone
            and is_copied(self._weights[name][0])
            and any(any(parts) and not is_copied(parts) for parts in moments)
        ]
        if drifting:
            self.faults.append(
                f"Gradients that are never reduced: each rank trains a copy of its own of "
                f"{listed(drifting)}. Shard the root too, once all its parameters are there."
            )

    def _shard_statistics(self) -> None:
        lines = {line: None for log in self._run.logs for line in log.facts.shard_statistics}
        for line in lines:
            self.faults.append(
                f"A statistic of one shard: {line} reads a number that comes from that rank's "
                "shard alone. Call full_tensor() first, on every rank."
            )


def _by_name(run: ScriptRun, *kinds: str) -> dict[str, list[_Shares]]:
    """Each tensor's records of these kinds, from the earliest."""
    found: dict[str, list[_Shares]] = {}
    for (_, kind, name), parts in parts_by_rank(run).items():
        if kind in kinds:
            found.setdefault(name, []).append(parts)
    return found


def _is_same(a: RankShare | None, b: RankShare | None) -> bool:
    return a is b if a is None or b is None else np.array_equal(a.values, b.values, equal_nan=True)


def _ever_changes(moments: list[_Shares]) -> bool:
    return not all(all(map(_is_same, parts, moments[0])) for parts in moments[1:])


def _ranks_with_equal_shards(parts: _Shares) -> list[int]:
    first = parts[0]
    if first is None or not first.head:
        return []
    ranks = [rank for rank in first.peers if (part := parts[rank]) and part.head == first.head]
    return ranks if len(ranks) > 1 else []


def _is_same_whole(sharded: _Shares, plain: _Shares) -> bool:
    def whole(parts: _Shares) -> np.ndarray:
        peers = parts[0].peers if parts[0] else ()
        return np.sum([part.values for rank in peers if (part := parts[rank])], axis=0)

    ours, theirs = whole(sharded), whole(plain)
    return ours.shape == theirs.shape and np.allclose(ours, theirs)


def _model_of(name: str) -> str:
    label = name.partition(".")[0]
    return label if "#" in label or name.startswith(STRAY) else ""
