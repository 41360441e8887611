"""What a script is judged against: its first run. Further runs of it are the controls."""

import math
from collections.abc import Callable
from dataclasses import replace

from fsdp_impl.harness.checking.blame import failure_of
from fsdp_impl.harness.checking.causes import Evidence
from fsdp_impl.harness.checking.judge import Expected, judge
from fsdp_impl.harness.errors import UsageError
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
from fsdp_impl.harness.reports.results import Measure, Result
from fsdp_impl.harness.scripts import joining
from fsdp_impl.harness.scripts.launching import ScriptRun
from fsdp_impl.harness.scripts.messages import NAMES, STRAY
from fsdp_impl.harness.tensors import rounding_of

_KINDS = (START, OUTPUT, BUFFER, GRADIENT, CLIPPED, STATE, WEIGHT)  # in the order of a step
_MOST_CONTROLS = 6


class AgainstFirstRun:
    """`control(n)` runs the baseline again. That is done only while a tensor is out of bounds."""

    def __init__(self, baseline: ScriptRun, control: Callable[[int], ScriptRun]) -> None:
        self.baseline, self._groups = baseline, joining.groups_in(baseline)
        self._steps = [
            Expected(step, record, _KINDS if step else (WEIGHT, BUFFER))
            for step, record in enumerate(joining.join(baseline, self._groups))
        ]
        self._control, self._controls = control, 0

    def compare(self, run: ScriptRun, other: ScriptRun | None = None) -> Result:
        """`run` against the baseline, or against `other` at the same bounds."""
        result, seen = Result(str(len(run.logs))), joining.join(run, self._groups)
        theirs = joining.join(other, self._groups) if other else [e.record for e in self._steps]
        if run.updates < self.baseline.updates:  # it may have ended between two optimizers
            seen = seen[: self.baseline.logs[0].updates[run.updates].step]
        in_float32 = not self.baseline.facts.sums_in_half
        for expected in self._steps[: min(len(seen), len(theirs))]:
            evidence = self._evidence(expected.step, seen, theirs)
            if not judge(result, expected, evidence, self._add_control, sums_in_float32=in_float32):
                break
        if result.finding and (strays := _strays(seen) - _strays(theirs)):
            cause = (
                f"{len(strays)} of the optimizer's parameters are not the model's: build the "
                "optimizer after sharding, and replace no parameter after that"
            )
            result.finding = replace(result.finding, cause=cause)
        if result.finding:  # a difference comes before the crash that it may have led to
            return result
        if error := run.error:
            failure = failure_of(error, result.mesh)
            return replace(failure, tensors=result.tensors, measures=result.measures)
        if run.updates < self.baseline.updates:
            result.verdict = "differs"
            result.remark = (
                f"It took {run.updates} of {self.baseline.updates} optimizer steps: "
                f"{run.why_it_ended}."
            )
        return result

    def unlike_starts(self, run: ScriptRun) -> set[str]:
        """The weights with which `run` does not start as the baseline does."""
        seen = joining.join(run, self._groups)
        apart = self._steps[0].distances(seen[0]) if seen else {}
        return {
            name.split(" on ")[0] for (kind, name), far in apart.items() if far and kind == WEIGHT
        }

    def _evidence(self, step: int, seen: list[Record], theirs: list[Record]) -> Evidence:
        before = None
        if step:
            start = seen[step].get(START) or seen[step - 1].get(WEIGHT, {})
            before = {**seen[step - 1], WEIGHT: start}
        world, weights = len(self.baseline.logs), self._steps[0].record.get(WEIGHT, {})
        return Evidence(seen[step], theirs[step], world, weights, self.baseline.facts.ties, before)

    def _add_control(self, first: Measure) -> bool:
        if self._controls >= _controls_worth_running(first):
            return False
        run, exact = self._control(self._controls), self._controls == 0
        self._controls += 1
        if exact and run.updates < self.baseline.updates:
            how = run.error.first if run.error else run.why_it_ended
            raise self._not_repeatable(f"it took fewer steps ({how})")
        for expected, record in zip(self._steps, joining.join(run, self._groups), strict=False):
            apart = expected.distances(record)
            if exact:
                self._require_repeatable(expected, apart)
            expected.add_control(apart)
        return True

    def _require_repeatable(self, expected: Expected, apart: dict[tuple[str, str], float]) -> None:
        for (kind, name), moved in apart.items():
            rounding = rounding_of(expected.tensors.get((kind, name)))
            tolerance = math.sqrt(max(rounding, self.baseline.facts.spacing))
            if (kind == OUTPUT or expected.step == 0) and (
                moved > tolerance * expected.sizes.get((kind, name), 0.0)
            ):
                when = f"at step {expected.step}" if expected.step else "before the first step"
                raise self._not_repeatable(f"{kind} {name} changed {when}")

    def _not_repeatable(self, how: str) -> UsageError:
        return UsageError(
            f"the script is not repeatable: when it ran again on {NAMES[self.baseline.engine]}, "
            f"{how}; it must not seed from the clock or the system, use an unseeded generator of "
            "its own or memory that it never filled, or depend on timing"
        )


def _controls_worth_running(first: Measure) -> int:
    """Where no control could allow `first`, one still shows if the script is repeatable."""
    if first.step == 0 or math.isinf(first.difference):
        return 1
    gross = first.difference > 0.05 and first.share_of_bound > 100
    return 2 if gross else _MOST_CONTROLS


def _strays(steps: list[Record]) -> set[str]:
    names = (name for record in steps for name in record.get(WEIGHT, {}))
    return {name.split(" on ")[0] for name in names if name.startswith(STRAY)}
