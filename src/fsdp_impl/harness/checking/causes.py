"""Reads the likely cause of a difference from its pattern.

Each function here is a hypothesis. It returns a sentence if it explains nearly all of the
difference, and otherwise nothing, which is better than a guess.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fsdp_impl.errors import name_ranks
from fsdp_impl.harness import records
from fsdp_impl.harness.records import (
    BUFFER,
    CLIPPED,
    GRADIENT,
    OUTPUT,
    START,
    STATE,
    WEIGHT,
    Record,
)
from fsdp_impl.harness.reports.results import Measure
from fsdp_impl.harness.tensors import distance, size_of, widen
from fsdp_impl.harness.training.reference import Replayer
from fsdp_impl.harness.training.trainer import TrainingStep

# The share of a difference that a hypothesis may leave unexplained.
_UNEXPLAINED = 0.05
_BY_ELIMINATION = {
    START: "the last step ended alike, so look at what writes to weights between steps",
    OUTPUT: "the weights match, so look at what the forward reads, writes or caches of them",
    GRADIENT: "the outputs match, so look at the backward pass, its hooks and the reduction",
    CLIPPED: "the gradients match before clipping, so look at how their norm is taken",
    STATE: "the gradients match, so look at what the optimizer keeps, and at its use of shards",
    WEIGHT: "the gradients match, so look at the optimizer's options and its use of shards",
}


@dataclass(frozen=True)
class Evidence:
    """What was compared, and what else is known.

    Attributes:
        weights: The reference's weights, for their shapes.
        ties: The groups of names that are one parameter in the reference.
        before, earlier: The states that this step and the last one began with.
        replayer, step: For a job, the process that can repeat this step.
    """

    seen: Record
    expected: Record
    world: int
    weights: dict[str, Any]
    ties: list[list[str]]
    before: Record | None = None
    earlier: Record | None = None
    replayer: Replayer | None = None
    step: TrainingStep | None = None

    def pair(self, kind: str, name: str) -> tuple[Any, Any]:
        """A tensor as it was seen, and as it was expected."""
        return self.seen.get(kind, {}).get(name), self.expected.get(kind, {}).get(name)

    def last_gradient(self, name: str) -> Any:
        """What the optimizer was given in the last step."""
        before = self.before or {}
        return before.get(CLIPPED, {}).get(name, before.get(GRADIENT, {}).get(name))


@dataclass(frozen=True)
class _Suspect:
    """The first tensor that differs."""

    evidence: Evidence
    kind: str
    name: str
    seen: Tensor
    expected: Tensor
    others: list[Measure]  # that differ too

    @cached_property
    def error(self) -> float:
        return distance(self.seen, self.expected)

    def looks_like(self, candidate: Any) -> bool:
        return distance(self.seen, candidate) <= _UNEXPLAINED * self.error

    def previous(self) -> Any:
        return (self.evidence.before or {}).get(self.kind, {}).get(self.name)


def explain(evidence: Evidence, wrong: list[Measure]) -> str:
    """Why the first of `wrong`, which are all of one kind, differs."""
    measure = wrong[0]
    kind, name = measure.kind, measure.name
    seen, expected = evidence.pair(kind, name)
    if isinstance(seen, records.Inconsistent):
        return f"the ranks disagree: {seen.reason}"
    if seen is None and expected is not None:
        return f"the {kind} is missing"
    if expected is None and isinstance(seen, Tensor):
        if kind == GRADIENT and not size_of(seen):
            return "it is zeros where one process has None, so the optimizer will not skip it"
        return f"one process has no such {kind}"
    if not isinstance(seen, Tensor) or not isinstance(expected, Tensor):
        return ""
    if seen.shape != expected.shape:
        return f"its shape is {tuple(seen.shape)}, not {tuple(expected.shape)}"
    suspect = _Suspect(evidence, kind, name, seen.to_dense(), expected.to_dense(), wrong[1:])
    if (~suspect.seen.isfinite() & suspect.expected.isfinite()).any():
        return "it holds NaN or infinity, as when memory is read before it is written"
    if suspect.error == float("inf"):
        return ""
    if measure.step == 0 and _is_another_draw(suspect.seen, suspect.expected):
        return (
            "it was drawn from other random numbers: ranks that build a model need the same "
            "seed, and FSDP2 draws each shard by itself once a model is sharded"
        )
    for hypothesis in _HYPOTHESES:
        if cause := hypothesis(suspect):
            return cause
    return _BY_ELIMINATION.get(kind, "") if evidence.before else ""


def rounded_to_bfloat16(seen: Tensor | None, expected: Tensor | None, world: int) -> bool:
    """Whether all of `seen`, or of the sum that it is the mean of, fits bfloat16 unduly."""

    def misfits(values: Tensor) -> int:
        return int(((values - values.bfloat16()).abs() > 1e-6 * values.abs()).sum())

    if seen is None or expected is None or not size_of(seen):
        return False
    a, b = widen(seen), widen(expected)
    return any(misfits(a * scale) == 0 and misfits(b * scale) >= 16 for scale in (1, world))


def _is_another_draw(seen: Tensor, expected: Tensor) -> bool:
    """Of the same spread, and unrelated in much of it, but not merely moved by some rows."""
    size = size_of(expected)
    if not size or seen.numel() < 16:
        return False
    moved = int(torch.isin(widen(seen), widen(expected), invert=True).sum()) < seen.numel() / 8
    unrelated = 0.5 < distance(seen, expected) / size < 2
    return unrelated and not moved and 0.7 < size_of(seen) / size < 1.4


def _factor(seen: Tensor, expected: Tensor) -> float | None:
    """`c` where `seen` is `c * expected`, if there is one."""
    a, b = widen(seen).flatten(), widen(expected).flatten()
    if not size_of(b):
        return None
    factor = (a @ b / (b @ b)).item()
    return factor if distance(a, factor * b) <= _UNEXPLAINED * distance(a, b) else None


def _unchanged(suspect: _Suspect) -> str | None:
    if suspect.kind in (WEIGHT, STATE, BUFFER) and suspect.looks_like(suspect.previous()):
        return "the step left it unchanged"
    unclipped = suspect.evidence.seen.get(GRADIENT, {}).get(suspect.name)
    if suspect.kind == CLIPPED and suspect.looks_like(unclipped):
        return "it was not clipped"
    return None


def _left_over(suspect: _Suspect) -> str | None:
    last = suspect.evidence.last_gradient(suspect.name)
    fits = suspect.kind == GRADIENT and getattr(last, "shape", None) == suspect.seen.shape
    if fits and suspect.looks_like(suspect.expected + last):
        return "the last step's gradient is still in it"
    return None


def _stale_weights(suspect: _Suspect) -> str | None:
    evidence, replayer = suspect.evidence, suspect.evidence.replayer
    if (
        suspect.kind == OUTPUT
        and replayer
        and evidence.step
        and evidence.before
        and evidence.earlier
    ):
        stale = {**evidence.before, WEIGHT: evidence.earlier[WEIGHT]}
        if suspect.looks_like(replayer.replay_passes(evidence.step, stale)[OUTPUT][suspect.name]):
            return "stale weights: the forward used those from before the last optimizer step"
    return None


def _lost_state(suspect: _Suspect) -> str | None:
    evidence, replayer = suspect.evidence, suspect.evidence.replayer
    if (
        suspect.kind == STATE
        and replayer
        and evidence.step
        and evidence.before
        and evidence.before[STATE]
    ):
        afresh = replayer.replay_update(
            evidence.step, {**evidence.before, STATE: {}}, evidence.seen
        )
        if suspect.looks_like(afresh[STATE].get(suspect.name)):
            return "the optimizer state was lost: the optimizer started afresh"
    return None


def _untied(suspect: _Suspect) -> str | None:
    if suspect.kind != GRADIENT:
        return None
    names = next((tied for tied in suspect.evidence.ties if suspect.name in tied), [])
    if any(distance(suspect.evidence.seen[GRADIENT].get(name), suspect.seen) for name in names):
        return f"a tie came apart: {' and '.join(names)} are one weight, but got unlike gradients"
    return None


def _norm(suspect: _Suspect) -> str | None:
    if suspect.kind != records.NORM:
        return None
    if size_of(suspect.seen) > size_of(suspect.expected):
        return "the norm counts too much, such as padding, or a replica twice"
    return "the norm counts too little, such as only this rank's shards"


def _shared_by_a_larger_tensor(suspect: _Suspect) -> bool:
    for other in suspect.others:
        expected: Any = suspect.evidence.expected.get(other.kind, {}).get(other.name)
        larger = isinstance(expected, Tensor) and expected.numel() > 1
        if larger and math.isfinite(other.difference):
            factor = _factor(suspect.evidence.seen[other.kind][other.name], expected)
            return factor is not None and suspect.looks_like(factor * suspect.expected)
    return False


def _constant_factor(suspect: _Suspect) -> str | None:
    if not size_of(suspect.seen):
        return "it is all zeros"
    factor = _factor(suspect.seen, suspect.expected)
    # Any two numbers are a factor apart.
    if suspect.seen.numel() == 1 and not _shared_by_a_larger_tensor(suspect):
        return None
    if factor is not None:
        world = suspect.evidence.world
        cause = f"a constant factor of {factor:.4g}"
        if suspect.kind == GRADIENT and world > 1 and abs(factor / world - 1) < 0.02:
            return f"{cause}, the number of ranks: a sum where a mean was asked for"
        if suspect.kind == GRADIENT and world > 1 and abs(factor * world - 1) < 0.02:
            return f"{cause}, one over the number of ranks: a mean where a sum was asked for"
        return cause
    start = suspect.previous() if suspect.kind == WEIGHT else None
    if start is not None:
        factor = _factor(suspect.seen - start, suspect.expected - start)
        if factor is not None:
            return f"the update is off by a constant factor of {factor:.4g}"
    return None


def _slices(suspect: _Suspect) -> list[records.Slice]:
    """The shards of the suspect's parameter, if the suspect has that parameter's shape."""
    parameter = records.parameter_of(suspect.name)
    weight = suspect.evidence.weights.get(parameter)
    if weight is None or weight.shape != suspect.seen.shape:
        return []
    return suspect.evidence.seen.get(records.SLICES, {}).get(parameter, [])


def _shifted(suspect: _Suspect) -> str | None:
    if suspect.seen.ndim == 0:
        return None
    whole = records.Slice((), 0, 0, len(suspect.seen))
    for part in whole, *_slices(suspect):
        for shift in 1, -1:
            rolled = suspect.expected.roll(shift, part.dim)
            seen, moved, still = (
                tensor.narrow(part.dim, part.start, part.length).movedim(part.dim, 0)
                for tensor in (suspect.seen, rolled, suspect.expected)
            )
            rows = slice(1, None) if shift == 1 else slice(-1)  # the row that enters is unknown
            error = distance(seen[rows], still[rows])
            if error > _UNEXPLAINED * suspect.error and (
                distance(seen[rows], moved[rows]) <= _UNEXPLAINED * error
            ):
                where = f"the shard of {name_ranks(part.ranks)}" if part.ranks else "it"
                return f"{where} is off by one row"
    return None


def _one_shard(suspect: _Suspect) -> str | None:
    for part in _slices(suspect):
        if part.length in (0, suspect.seen.shape[part.dim]):
            continue
        seen = suspect.seen.narrow(part.dim, part.start, part.length)
        patched = suspect.expected.clone()
        expected = patched.narrow(part.dim, part.start, part.length)
        factor = _factor(seen, expected)
        expected.copy_(seen)
        if suspect.looks_like(patched):
            cause = (
                f"only the shard of {name_ranks(part.ranks)} is wrong "
                f"(rows {part.start} to {part.start + part.length - 1})"
            )
            return cause if factor is None else f"{cause}, by a constant factor of {factor:.4g}"
    return None


def _rounded(suspect: _Suspect) -> str | None:
    evidence = suspect.evidence
    if rounded_to_bfloat16(suspect.seen, suspect.expected, evidence.world):
        verb = "added in" if suspect.kind == GRADIENT else "rounded to"
        return f"it was {verb} bfloat16, where float32 was asked for"
    return None


def _miscounted(suspect: _Suspect) -> str | None:
    """Fit the gradient as a sum of each microbatch's own, and of the last step's."""
    evidence, name = suspect.evidence, suspect.name
    if suspect.kind != GRADIENT or not (evidence.replayer and evidence.step and evidence.before):
        return None
    process, world = evidence.replayer.process, evidence.world
    evidence.replayer.replay_passes(evidence.step, evidence.before)
    process.load_buffers(evidence.before[BUFFER])
    parts = {}
    for index in evidence.step.indices(world):
        process.backward(evidence.step, only=index)
        label = f"microbatch {index} (rank {(index - evidence.step.first) % world})"
        parts[label] = records.snapshot(process.parameters()[name].grad)
    stale = "the last step's gradient"
    parts[stale] = evidence.last_gradient(name)
    parts = {label: widen(part).flatten() for label, part in parts.items() if size_of(part)}
    target = widen(suspect.seen).flatten()
    if not 0 < 2 * len(parts) <= len(target):  # with so few elements, anything would fit
        return None
    basis = torch.stack(list(parts.values()), dim=1)
    counts = torch.linalg.lstsq(basis, target[:, None]).solution[:, 0]
    if distance(basis @ counts, target) > _UNEXPLAINED * suspect.error:
        return None
    wrong = []
    for label, count in zip(parts, counts.tolist(), strict=True):
        if abs(count - (label != stale)) > 0.02:
            how = "is missing" if abs(count) < 0.02 else f"counts {count:.3g} times"
            wrong.append(f"{label} {'is still in it' if label == stale else how}")
    return ", ".join(wrong)


_HYPOTHESES = (
    _left_over,
    _lost_state,
    _unchanged,
    _stale_weights,
    _untied,
    _norm,
    _constant_factor,
    _shifted,
    _one_shard,
    _rounded,
    _miscounted,
)
