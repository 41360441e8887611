"""Compares runs with the first one, by the bounds and causes of `check`."""

import math
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from fsdp_impl.harness.bounds import MARGIN
from fsdp_impl.harness.checking import causes
from fsdp_impl.harness.checking.blame import failure_of
from fsdp_impl.harness.checking.judge import _MOST_NOISE, _Noise
from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.records import BUFFER, CLIPPED, GRADIENT, OUTPUT, STATE, WEIGHT, Record
from fsdp_impl.harness.reports.results import Finding, Measure, Result, nearest_to_bound
from fsdp_impl.harness.scripts import joining
from fsdp_impl.harness.scripts.launching import ScriptRun
from fsdp_impl.harness.scripts.messages import NAMES, START, STRAY
from fsdp_impl.harness.tensors import distance, rounding_of, size_of

_KINDS = (START, OUTPUT, BUFFER, GRADIENT, CLIPPED, STATE, WEIGHT)  # in the order of a step
_MOST_CONTROLS = 6
_BY_ELIMINATION = {
    START: "the last step ended alike, so look at what writes to weights between steps",
    OUTPUT: "the weights match, so look at what the forward reads, writes or caches of them",
    GRADIENT: "the outputs match, so look at the backward pass, its hooks and the reduction",
    CLIPPED: "the gradients match before clipping, so look at how their norm is taken",
    STATE: "the gradients match, so look at what the optimizer keeps, and at its use of shards",
    WEIGHT: "the gradients match, so look at the optimizer's options and its use of shards",
}


class Judge:
    """`control(n)` runs the baseline again. That is done only while a tensor is out of bounds."""

    def __init__(self, baseline: ScriptRun, control: Callable[[int], ScriptRun]) -> None:
        self.baseline, self.groups = baseline, joining.groups_in(baseline)
        self.expected = self.join(baseline)
        self._noise = [_Noise(record, _kinds(n)) for n, record in enumerate(self.expected)]
        self._control, self._controls = control, 0

    def join(self, run: ScriptRun) -> list[Record]:
        """A run's record of each step."""
        return joining.join(run, self.groups)

    def compare(self, run: ScriptRun, other: ScriptRun | None = None) -> Result:
        """`run` against the baseline, or against `other` at the same bounds."""
        seen, expected = self.join(run), self.join(other) if other else self.expected
        if run.updates < self.baseline.updates:  # it may have ended between two optimizers
            seen = seen[: self.baseline.traces[0].updates[run.updates].step]
        steps = list(zip(seen, expected, strict=False))
        apart = [_Noise(theirs, _kinds(n)).apart(ours) for n, (ours, theirs) in enumerate(steps)]
        while True:
            result, wrong = self._measure(run, apart)
            if not wrong or self._is_settled(wrong[0]):
                break
            self._add_control()
        wrong = wrong or self._added_in_bfloat16(result, steps, apart)
        if wrong:
            first = wrong[0]
            compared = sum(kind == first.kind for kind, _ in apart[first.step])
            cause = self._explain(seen, expected, wrong)
            result.verdict, result.finding = "differs", Finding(first, cause, len(wrong), compared)
        elif error := run.error:  # a difference comes before the crash that it may have led to
            failure = failure_of(error, result.mesh, dict(enumerate(t.doing for t in run.traces)))
            result.verdict, result.ranks = failure.verdict, failure.ranks
            result.remark = failure.remark
        elif run.updates < self.baseline.updates:
            result.verdict = "differs"
            result.remark = (
                f"It took {run.updates} of {self.baseline.updates} optimizer steps: "
                f"{run.why_it_ended}."
            )
        else:
            _refuse_loose_bounds(self._noise, apart)
        return result

    def _measure(self, run: ScriptRun, apart: list[Any]) -> tuple[Result, list[Measure]]:
        """Up to the first kind of tensor that differs, and those of it that do."""
        result = Result(str(len(run.traces)))
        for step, (noise, distances) in enumerate(zip(self._noise, apart, strict=False)):
            measures = noise.measures(step, distances, noise.bounds())
            for kind in _kinds(step):
                if group := [measure for measure in measures if measure.kind == kind]:
                    result.tensors += len(group)
                    result.measures.append(nearest_to_bound(group))
                    if wrong := [measure for measure in group if not measure.holds]:
                        return result, wrong
        return result, []

    def _is_settled(self, first: Measure) -> bool:
        """Whether no further control could allow `first`. One shows if the script is repeatable."""
        if first.step == 0 or math.isinf(first.difference):
            return self._controls >= 1
        gross = first.difference > 0.05 and first.share_of_bound > 100
        return self._controls >= (2 if gross else _MOST_CONTROLS)

    def _add_control(self) -> None:
        run, exact = self._control(self._controls), self._controls == 0
        self._controls += 1
        if exact and run.updates < self.baseline.updates:
            how = run.error.first if run.error else run.why_it_ended
            raise self._not_repeatable(f"it took fewer steps ({how})")
        for step, (noise, record) in enumerate(zip(self._noise, self.join(run), strict=False)):
            apart = noise.apart(record)
            for (kind, name), moved in apart.items() if exact else ():
                rounding = rounding_of(noise.expected.get((kind, name)))
                tolerance = math.sqrt(max(rounding, self.baseline.facts.spacing))
                if (kind == OUTPUT or step == 0) and (
                    moved > tolerance * noise.sizes.get((kind, name), 0.0)
                ):
                    when = f"at step {step}" if step else "before the first step"
                    raise self._not_repeatable(f"{kind} {name} changed {when}")
            noise.add(apart)

    def _not_repeatable(self, how: str) -> UsageError:
        return UsageError(
            f"the script is not repeatable: when it ran again on {NAMES[self.baseline.engine]}, "
            f"{how}; it must not seed from the clock or the system, use an unseeded generator of "
            "its own or memory that it never filled, or depend on timing"
        )

    def _added_in_bfloat16(
        self, result: Result, steps: list[tuple[Record, Record]], apart: list[Any]
    ) -> list[Measure]:
        """Such a sum hides within bfloat16's noise, but leaves its low bits empty."""
        if self.baseline.facts.sums_in_half:
            return []
        for step, (seen, expected) in enumerate(steps):
            for name, theirs in expected.get(GRADIENT, {}).items():
                ours, world = seen.get(GRADIENT, {}).get(name), len(self.baseline.traces)
                if size_of(theirs) and causes.rounded_to_bfloat16(ours, theirs, world):
                    difference = apart[step][GRADIENT, name] / size_of(theirs)
                    bound = MARGIN * rounding_of(theirs)
                    result.measures.append(Measure(step, GRADIENT, name, difference, bound))
                    return result.measures[-1:]
        return []

    def _explain(self, seen: list[Record], expected: list[Record], wrong: list[Measure]) -> str:
        step, kind, name = wrong[0].step, wrong[0].kind, wrong[0].name
        earlier = seen[step - 1] if step else {}
        ours, theirs = (record[step].get(kind, {}).get(name) for record in (seen, expected))
        if strays := set(_strays(seen)) - set(_strays(expected)):
            return (
                f"{len(strays)} of the optimizer's parameters are not the model's: build the "
                "optimizer after sharding, and replace no parameter after that"
            )
        if kind == GRADIENT and _is_left_over(ours, theirs, earlier, name):
            return "the last step's gradient is still in it"
        if step == 0 and _is_another_draw(ours, theirs):
            return (
                "it was drawn from other random numbers: ranks that build a model need the same "
                "seed, and FSDP2 draws each shard by itself once a model is sharded"
            )
        before = {**earlier, WEIGHT: seen[step].get(START) or earlier.get(WEIGHT, {})}
        scene = causes.Scene(self._as_replayer(), seen[step], expected[step], None, before)
        return causes.explain(scene, wrong) or (_BY_ELIMINATION.get(kind, "") if step else "")

    def _as_replayer(self) -> Any:
        """What the hypotheses ask of one process when there is no step to replay."""
        weights = {name: tied for tied in self.baseline.facts.ties for name in tied}
        return SimpleNamespace(
            config=SimpleNamespace(world=len(self.baseline.traces)),
            process=SimpleNamespace(parameters=lambda: _ByIdentity(weights)),
            initial={WEIGHT: self.expected[0].get(WEIGHT, {})},
        )


class _ByIdentity(dict[str, object]):
    """A name that it lacks is tied to no other."""

    def __missing__(self, name: str) -> object:
        return object()


def _kinds(step: int) -> tuple[str, ...]:
    return _KINDS if step else (WEIGHT, BUFFER)


def _strays(steps: list[Record]) -> Iterator[str]:
    names = (name for record in steps for name in record.get(WEIGHT, {}))
    return (name.split(" on ")[0] for name in names if name.startswith(STRAY))


def _are_alike(*values: Any) -> bool:
    return all(isinstance(v, Tensor) for v in values) and len({v.shape for v in values}) == 1


def _is_left_over(ours: Any, theirs: Any, earlier: Record, name: str) -> bool:
    last = earlier.get(CLIPPED, {}).get(name, earlier.get(GRADIENT, {}).get(name))
    if not _are_alike(ours, theirs, last):
        return False
    return distance(ours, theirs + last) <= 0.05 * distance(ours, theirs) < math.inf


def _is_another_draw(ours: Any, theirs: Any) -> bool:
    """Of the same spread, and unrelated in much of it, but not merely moved by some rows."""
    if not _are_alike(ours, theirs) or not size_of(theirs) or ours.numel() < 16:
        return False
    moved = len(set(ours.flatten().tolist()) - set(theirs.flatten().tolist())) < ours.numel() / 8
    unrelated = 0.5 < distance(ours, theirs) / size_of(theirs) < 2
    return unrelated and not moved and 0.7 < size_of(ours) / size_of(theirs) < 1.4


def _refuse_loose_bounds(noises: list[_Noise], apart: list[Any]) -> None:
    for noise, distances in zip(noises, apart, strict=False):
        moved = math.hypot(*(value for (kind, _), value in distances.items() if kind == GRADIENT))
        size = math.hypot(*(value for (kind, _), value in noise.sizes.items() if kind == GRADIENT))
        if moved > _MOST_NOISE * size > 0:
            raise UsageError(
                f"the script cannot be judged: its gradients move by {moved / size:.0%} with "
                "rounding alone; run it in a higher precision"
            )
