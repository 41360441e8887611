"""What a job is judged against: one plain process, which replays it one half-step at a time.

That process starts every half-step from the engine's own numbers: forward and backward from its
weights, and the optimizer from its gradients. So rounding never builds up, bounds stay near the
last bit however long the run is, and a difference points at the operation that made it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fsdp_impl.harness.checking.causes import Evidence
from fsdp_impl.harness.checking.judge import Expected, conclude, judge
from fsdp_impl.harness.errors import UsageError, brief
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.launch.server import report
from fsdp_impl.harness.records import BUFFER, CLIPPED, GRADIENT, NORM, OUTPUT, STATE, WEIGHT, Record
from fsdp_impl.harness.reports.results import Measure, Result
from fsdp_impl.harness.tensors import is_finite
from fsdp_impl.harness.training.reference import EXACT, REORDERED, Control, Replayer, controls_for
from fsdp_impl.harness.training.trainer import RunConfig, TrainingStep

PASSES = (OUTPUT, BUFFER, GRADIENT)


class _HalfStep(Expected):
    """What one process gives for a part of a step, and the controls that have been run on it."""

    def __init__(self, step: int, kinds: Sequence[str], replay: Callable[[Control], Record]):
        super().__init__(step, replay(EXACT), kinds)
        self.replay = replay
        self.controls: list[Control] = []
        for (kind, name), value in self.tensors.items():
            matters = kind == GRADIENT or (kind == OUTPUT and name.startswith("loss"))
            if matters and value is not None and not is_finite(value):
                raise UsageError(
                    f"in one plain process the job's {kind} {name} is NaN or infinite at step "
                    f"{step}, so there is nothing to compare with"
                )


class AgainstOneProcess(Replayer):
    """Each comparison adds to a `Result`, and returns whether it holds."""

    def __init__(self, job: Job, config: RunConfig) -> None:
        super().__init__(job, config)
        self.notes: dict[str, None] = {}
        self._controls = controls_for(config, nudges=8)
        self.initial = self.process.state()
        self._first_passes: dict[TrainingStep, _HalfStep] = {}  # each baseline needs them again

    def leave_first_step(self) -> None:
        """Free what only comparisons of the first step need."""
        self.initial, self._first_passes = {}, {}

    def exactly(
        self, result: Result, step: int, seen: Record, expected: Record, kinds: Sequence[str]
    ) -> bool:
        """Compare the tensors of these kinds, with no difference allowed."""
        return judge(result, Expected(step, expected, kinds), self._evidence(seen, expected), None)

    def repeats(self, result: Result, step: TrainingStep, seen: Record, proved: Record) -> bool:
        """Whether the passes are identical to some that hold. If not, `result` is left as it is."""
        expected = Expected(step.number, proved, PASSES)
        apart = expected.distances(seen)
        if any(apart.values()):
            return False
        return conclude(result, expected.measures(apart, {}), self._evidence(seen, proved))

    def passes(
        self,
        result: Result,
        step: TrainingStep,
        before: Record,
        seen: Record,
        *,
        earlier: Record | None = None,
        baseline: Record | None = None,
    ) -> bool:
        """Outputs, buffers and gradients; against `baseline`, if given, at the same bounds."""
        kept = self._first_passes if before is self.initial else {}
        if step not in kept:
            replay = partial(self.replay_passes, step, before)
            kept[step] = _HalfStep(step.number, PASSES, replay)
        half = kept[step]
        evidence = self._evidence(
            seen, baseline or half.record, before=before, earlier=earlier, step=step
        )
        return self._judge(result, half, evidence, self.config.precision == "bf16" and not baseline)

    def first_step(self, step: TrainingStep, seen: Record, baseline: Record | None) -> Result:
        """The first forward and backward, against another engine's or else one process's."""
        result, own = Result(self.config.mesh_name), Result(self.config.mesh_name)
        self.passes(result, step, self.initial, seen, baseline=baseline)
        if result.failed and baseline and not self.passes(own, step, self.initial, baseline):
            remark = f"The baseline itself differs from one process: {own.finding}."
            return Result(result.mesh, verdict="skipped", remark=remark)
        return result

    def update(self, result: Result, step: TrainingStep, before: Record, seen: Record) -> bool:
        """Clipping and the optimizer. Follows `passes` of the same step."""

        def holds(kinds: Sequence[str], replay: Callable[[Control], Record]) -> bool:
            half = _HalfStep(step.number, kinds, replay)
            evidence = self._evidence(seen, half.record, before=before, step=step)
            return self._judge(result, half, evidence)

        clipping = partial(self.replay_clipping, step, seen)
        if step.max_norm is not None and not holds((NORM, CLIPPED), clipping):
            return False
        return holds((STATE, WEIGHT), partial(self.replay_update, step, before, seen))

    def _evidence(self, seen: Record, expected: Record, **history: Any) -> Evidence:
        names: dict[int, list[str]] = {}
        weights = self.process.parameters()
        for name, weight in weights.items():
            names.setdefault(id(weight), []).append(name)
        ties = list(names.values())
        return Evidence(seen, expected, self.config.world, weights, ties, replayer=self, **history)

    def _judge(
        self, result: Result, half: _HalfStep, evidence: Evidence, in_bf16: bool = False
    ) -> bool:
        report(None)
        return judge(
            result, half, evidence, partial(self._add_control, half), sums_in_float32=in_bf16
        )

    def _add_control(self, half: _HalfStep, first: Measure) -> bool:
        report(None)
        control = next((each for each in self._controls if each not in half.controls), None)
        # No bound allows a mismatch, but the first control shows if the job is to blame.
        if control is None or (half.controls and math.isinf(first.difference)):
            return False
        half.controls.append(control)
        try:
            apart = half.distances(half.replay(control))
        except Exception as error:
            if not control.float64:
                raise
            self._give_up_float64(f"The job does not run in float64 ({brief(error)})")
            return True
        tolerance = math.sqrt(self.process.rounding)
        moved = [
            name
            for (kind, name), size in half.sizes.items()
            if kind == OUTPUT and apart[kind, name] > tolerance * size
        ]
        if moved and control is REORDERED:
            raise UsageError(
                f"the job is not repeatable: {moved[0]} changed when one process ran it again; "
                "batch(i) must depend on i alone, random numbers must come from the default "
                "generators, and a model's state must be in its parameters and buffers"
            )
        if moved and control.float64:
            self._give_up_float64(
                "In float64 the job's outputs change by more than rounding, as when it calls randn"
            )
        else:
            half.add_control(apart)
        return True

    def _give_up_float64(self, why: str) -> None:
        self._controls = [control for control in self._controls if not control.float64]
        self._float64 = None
        self.notes[f"{why}, so the bounds come from the other controls."] = None
