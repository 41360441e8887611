"""Judges a recorded run, one half-step at a time, against one plain process.

The reference starts every half-step from the engine's own numbers: forward and backward from its
weights, and the optimizer from its gradients. So rounding never builds up, bounds stay near the
last bit however long the run is, and a difference points at the operation that made it.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from fsdp_impl.harness.bounds import MARGIN
from fsdp_impl.harness.checking import causes
from fsdp_impl.harness.errors import UsageError, brief
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.launch.server import report
from fsdp_impl.harness.records import BUFFER, CLIPPED, GRADIENT, NORM, OUTPUT, STATE, WEIGHT, Record
from fsdp_impl.harness.reports.results import Finding, Measure, Result, nearest_to_bound
from fsdp_impl.harness.tensors import (
    distance,
    is_finite,
    named_tensors,
    rounding_of,
    size_of,
)
from fsdp_impl.harness.training.reference import EXACT, REORDERED, Control, Replayer, controls_for
from fsdp_impl.harness.training.trainer import RunConfig, TrainingStep

# Gradients that are further than this from the reference are not called right, whatever the noise.
_MOST_NOISE = 0.25

Tensors = dict[tuple[str, str], Any]
Distances = dict[tuple[str, str], float]


def _tensors(record: Record, kinds: Sequence[str]) -> Iterator[tuple[tuple[str, str], Any]]:
    """The record's tensors, in the order in which a step computes them."""
    for kind in kinds:
        names = list(record.get(kind, {}))
        for name in reversed(names) if kind == GRADIENT else names:
            value = record[kind][name]
            if isinstance(value, int | float):
                yield (kind, name), torch.tensor(float(value))
            elif isinstance(value, list | tuple | dict):
                yield from (((kind, name + path), v) for path, v in named_tensors(value))
            elif not isinstance(value, str):
                yield (kind, name), value


def _flatten(record: Record, kinds: Sequence[str]) -> Tensors:
    return dict(_tensors(record, kinds))


def _distances(record: Record, kinds: Sequence[str], expected: Tensors) -> Distances:
    missing = {key: distance(None, value) for key, value in expected.items()}
    return missing | {key: distance(v, expected.get(key)) for key, v in _tensors(record, kinds)}


class _Noise:
    """The distance of each tensor of a reference from its controls."""

    def __init__(self, reference: Record, kinds: Sequence[str]) -> None:
        self.kinds, self.expected = kinds, _flatten(reference, kinds)
        self.sizes = {key: size_of(value) for key, value in self.expected.items()}
        self.largest = dict.fromkeys(self.expected, 0.0)

    def apart(self, record: Record) -> Distances:
        return _distances(record, self.kinds, self.expected)

    def add(self, apart: Distances) -> None:
        for key, largest in self.largest.items():
            if math.isfinite(apart[key]):
                self.largest[key] = max(largest, apart[key])

    def bounds(self) -> Distances:
        # Absolute, since a gradient that is truly zero is all noise. A small tensor can match its
        # controls by luck, so none is held tighter than is typical of its kind.
        relative: dict[str, list[float]] = {}
        for key, size in self.sizes.items():
            if size and rounding_of(self.expected[key]):
                relative.setdefault(key[0], []).append(self.largest[key] / size)
        typical = {kind: statistics.median_low(values) for kind, values in relative.items()}
        bounds = {}
        for key, size in self.sizes.items():
            rounding = rounding_of(self.expected[key])
            floor = rounding and max(rounding, typical.get(key[0], 0.0))
            bounds[key] = MARGIN * max(self.largest[key], floor * size)
        return bounds

    def measures(self, step: int, apart: Distances, bounds: Distances) -> list[Measure]:
        scale = {key: self.sizes.get(key) or 1.0 for key in apart}
        return [
            Measure(step, *key, apart[key] / scale[key], bounds.get(key, 0.0) / scale[key])
            for key in apart
        ]


class _HalfStep(_Noise):
    """What one process gives for a part of a step, and the controls that have been run on it."""

    def __init__(
        self, step: TrainingStep, kinds: Sequence[str], replay: Callable[[Control], Record]
    ) -> None:
        self.step, self.replay, self.record = step, replay, replay(EXACT)
        self.controls: list[Control] = []
        super().__init__(self.record, kinds)
        _refuse_non_finite(step, self.expected)


class Judge(Replayer):
    """Compares records with one process. A comparison adds to a `Result`, and says if it holds."""

    def __init__(self, job: Job, config: RunConfig) -> None:
        super().__init__(job, config)
        self.notes: dict[str, None] = {}
        self._controls = controls_for(config, nudges=8)
        self._first_passes: _HalfStep | None = None

    def exactly(
        self, result: Result, step: int, seen: Record, expected: Record, kinds: Sequence[str]
    ) -> bool:
        """Compare the tensors of these kinds, with no difference allowed."""
        noise = _Noise(expected, kinds)
        measures = noise.measures(step, noise.apart(seen), {})
        return self._conclude(result, measures, causes.Scene(self, seen, expected))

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
        half = self._passes_from(step, before)
        measures = self._measure(half, seen, baseline)
        scene = causes.Scene(self, seen, baseline or half.record, step, before, earlier)
        if not self._conclude(result, measures, scene):
            return False
        self._refuse_loose_bounds(half, measures)
        if self.config.precision == "bf16" and baseline is None:
            return self._added_in_float32(result, step, measures, scene)
        return True

    def _passes_from(self, step: TrainingStep, before: Record) -> _HalfStep:
        """Those from the initial state are kept, since each baseline needs them again."""
        first = before is self.initial
        if first and self._first_passes is not None and self._first_passes.step == step:
            return self._first_passes
        kinds = (OUTPUT, BUFFER, GRADIENT)
        half = _HalfStep(step, kinds, partial(self.replay_passes, step, before))
        if first:
            self._first_passes = half
        return half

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
            half = _HalfStep(step, kinds, replay)
            scene = causes.Scene(self, seen, half.record, step, before)
            return self._conclude(result, self._measure(half, seen), scene)

        clipping = partial(self.replay_clipping, step, seen)
        if step.max_norm is not None and not holds((NORM, CLIPPED), clipping):
            return False
        return holds((STATE, WEIGHT), partial(self.replay_update, step, before, seen))

    def _measure(
        self, half: _HalfStep, seen: Record, baseline: Record | None = None
    ) -> list[Measure]:
        """Add controls while a tensor is outside its bound: they can only widen bounds."""
        expected = half.expected if baseline is None else _flatten(baseline, half.kinds)
        apart = _distances(seen, half.kinds, expected)
        while True:
            report(None)
            measures = half.measures(half.step.number, apart, half.bounds())
            first = next((measure for measure in measures if not measure.holds), None)
            control = next((each for each in self._controls if each not in half.controls), None)
            # No bound allows a mismatch, but the first control shows if the job is to blame.
            if first is None or control is None or (half.controls and math.isinf(first.difference)):
                return measures
            half.controls.append(control)
            self._add_control(half, control, half.replay)

    def _add_control(
        self, noise: _Noise, control: Control, replay: Callable[[Control], Record]
    ) -> None:
        try:
            apart = noise.apart(replay(control))
        except Exception as error:
            if not control.float64:
                raise
            return self._give_up_float64(f"The job does not run in float64 ({brief(error)})")
        tolerance = math.sqrt(self.process.rounding)
        moved = [
            name
            for (kind, name), size in noise.sizes.items()
            if kind == OUTPUT and apart[kind, name] > tolerance * size
        ]
        if moved and control is REORDERED:
            raise UsageError(
                f"the job is not repeatable: {moved[0]} changed when one process ran it again; "
                "batch(i) must depend on i alone, random numbers must come from the default "
                "generators, and a model's state must be in its parameters and buffers"
            )
        if moved and control.float64:
            return self._give_up_float64(
                "In float64 the job's outputs change by more than rounding, as when it calls randn"
            )
        noise.add(apart)

    def _give_up_float64(self, why: str) -> None:
        self._controls = [control for control in self._controls if not control.float64]
        self._float64 = None
        self.notes[f"{why}, so the bounds come from the other controls."] = None

    def _refuse_loose_bounds(self, noise: _Noise, measures: list[Measure]) -> None:
        gradients = [
            (m, noise.sizes.get((m.kind, m.name), 0.0)) for m in measures if m.kind == GRADIENT
        ]
        apart = math.hypot(*(measure.difference * (size or 1.0) for measure, size in gradients))
        size = math.hypot(*(size for _, size in gradients))
        if apart > _MOST_NOISE * size:
            raise UsageError(
                f"the job cannot be judged in {self.config.precision}: its gradients move by "
                f"{apart / size:.0%} with rounding alone; use a higher precision"
            )

    def _added_in_float32(
        self, result: Result, step: TrainingStep, measures: list[Measure], scene: causes.Scene
    ) -> bool:
        """A bfloat16 sum hides within bfloat16's noise, but leaves its low bits empty."""
        for measure in measures:
            name = measure.name
            if measure.kind == GRADIENT and causes.rounded_to_bfloat16(
                scene.seen[GRADIENT][name], scene.expected[GRADIENT][name], self.config.world
            ):
                bound = MARGIN * rounding_of(scene.expected[GRADIENT][name])
                rounded = Measure(step.number, GRADIENT, name, measure.difference, bound)
                return self._conclude(result, [rounded], scene)
        return True

    def _conclude(self, result: Result, measures: list[Measure], scene: causes.Scene) -> bool:
        by_kind: dict[str, list[Measure]] = {}
        for measure in measures:
            by_kind.setdefault(measure.kind, []).append(measure)
        for group in by_kind.values():
            result.tensors += len(group)
            result.measures.append(nearest_to_bound(group))
            if wrong := [measure for measure in group if not measure.holds]:
                cause = causes.explain(scene, wrong)
                result.finding = Finding(wrong[0], cause, len(wrong), len(group))
                result.verdict = "differs"
                return False
        return True


def _refuse_non_finite(step: TrainingStep, expected: Tensors) -> None:
    for (kind, name), value in expected.items():
        matters = kind == GRADIENT or (kind == OUTPUT and name.startswith("loss"))
        if matters and value is not None and not is_finite(value):
            raise UsageError(
                f"in one plain process the job's {kind} {name} is NaN or infinite at step "
                f"{step.number}, so there is nothing to compare with"
            )
