"""Loss-curve parity: whole runs of an engine, its baselines and one process, side by side."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fsdp_impl.harness import bounds, records
from fsdp_impl.harness.checking.blame import failure_of, try_out
from fsdp_impl.harness.checking.replaying import AgainstOneProcess
from fsdp_impl.harness.engines import Engine, find_engine
from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.launch.server import report
from fsdp_impl.harness.launchers import Launcher
from fsdp_impl.harness.ranks import RankError
from fsdp_impl.harness.records import BUFFER, GRADIENT, OUTPUT, WEIGHT, Record
from fsdp_impl.harness.reports.results import LOSS, Finding, Measure, Parity, Result
from fsdp_impl.harness.training.reference import EXACT, Control, OneProcess, controls_for
from fsdp_impl.harness.training.trainer import JobTrainer, RunConfig, TrainingStep

ONE_PROCESS = EXACT.name
# Is told the run's name, and how many of its steps are done.
OnProgress = Callable[[str, int], None]


@dataclass
class _TrainingLog:
    """What a whole run leaves to be compared. `losses` is by step and microbatch."""

    losses: list[dict[int, float]]
    first_step: Record
    last_weights: Record
    seconds_per_step: float

    @staticmethod
    def join(logs: list[_TrainingLog]) -> _TrainingLog:
        by_step = zip(*(log.losses for log in logs), strict=True)
        return _TrainingLog(
            [{k: v for part in parts for k, v in part.items()} for parts in by_step],
            records.join([log.first_step for log in logs]),
            records.join([log.last_weights for log in logs]),
            max(log.seconds_per_step for log in logs),
        )

    @property
    def curve(self) -> list[float]:
        return [sum(step[index] for index in sorted(step)) / len(step) for step in self.losses]


def _train(trainer: JobTrainer, steps: list[TrainingStep]) -> _TrainingLog:
    losses, seconds = [], []
    for step in steps:
        started = time.perf_counter()
        losses.append(trainer.backward(step, keep_outputs=step.number == 1))
        if step.number == 1:
            first_step = {**trainer.last_passes(), WEIGHT: trainer.weights()}
        trainer.step()
        seconds.append(time.perf_counter() - started)
        report(step.number)
        report(f"step {step.number + 1}")
    last_weights = {WEIGHT: trainer.weights()} if trainer.config.reproducible else {}
    return _TrainingLog(losses, first_step, last_weights, statistics.median(seconds))


def _train_engine(
    job: Job, engine: type[Engine], config: RunConfig, steps: list[TrainingStep]
) -> _TrainingLog:
    report("sharding or step 1")
    return _train(JobTrainer(job, engine, config), steps)


def _train_alone(
    job: Job, control: Control, config: RunConfig, steps: list[TrainingStep]
) -> _TrainingLog | None:
    try:
        process = OneProcess(job, config, control)
        process.nudge()
        return _train(process, steps)
    except Exception:
        if control.float64:  # a job need not run in float64
            return None
        raise


def _judge_tensors(
    job: Job,
    config: RunConfig,
    steps: list[TrainingStep],
    own: _TrainingLog,
    others: dict[str, _TrainingLog],
) -> tuple[dict[str, Result], list[str], float]:
    against, results = AgainstOneProcess(job, config), {}
    for name, other in others.items():
        if config.reproducible:
            result = results[name] = Result(config.mesh_name)
            if against.exactly(
                result, 1, own.first_step, other.first_step, (OUTPUT, BUFFER, GRADIENT)
            ):
                against.exactly(result, len(steps), own.last_weights, other.last_weights, (WEIGHT,))
        else:
            baseline = None if name == ONE_PROCESS else other.first_step
            results[name] = against.first_step(steps[0], own.first_step, baseline)
    return results, list(against.notes), against.process.rounding


def parity(
    job: Job,
    engine: str | type[Engine],
    against: Sequence[str | type[Engine]],
    config: RunConfig,
    *,
    steps: int = 100,
    accumulate: int = 1,
    launcher: Launcher | None = None,
    on_progress: OnProgress = lambda run, done: None,
) -> Parity:
    """Compare first-step tensors and whole loss curves. Raises `RankError` if `engine` fails."""
    name, engine = find_engine(engine)
    baselines = {key: cls for key, cls in map(find_engine, against) if key != name}
    plan = [TrainingStep(n + 1, n * accumulate * config.world, accumulate) for n in range(steps)]
    launcher = launcher or Launcher(config.device)
    last_index = plan[-1].indices(config.world)[-1]
    launcher.timeout = try_out(launcher, job, config, last_index, engine, *baselines.values())
    runner = _Runner(job, config, plan, launcher, on_progress)
    found = Parity(name, config)

    own = runner.on_ranks(name, engine)
    others, skipped = {ONE_PROCESS: runner.reference()}, []
    for key, baseline in baselines.items():
        try:
            others[key] = runner.on_ranks(key, baseline)
        except RankError as error:
            why = failure_of(error, config.mesh_name).remark
            remark = f"{key} cannot run this job. {why}"
            skipped.append(Result(config.mesh_name, f"against {key}", "skipped", remark=remark))
    logs = {name: own, **others}
    found.curves = {key: log.curve for key, log in logs.items()}
    found.seconds_per_step = {key: log.seconds_per_step for key, log in logs.items()}

    results, found.notes, rounding = launcher.alone(_judge_tensors, job, config, plan, own, others)
    found.bound = [0.0] * steps if config.reproducible else runner.measure_bound(found, rounding)
    for key, difference in found.differences().items():
        results[key].comparison = f"against {key}"
        _judge_curve(results[key], difference, found.bound)
        if results[key].failed and not results[ONE_PROCESS].failed:
            results[key].remark = f"{name} matches one process, so it is {key} that is off."
    found.results = [*results.values(), *skipped]
    return found


def _judge_curve(result: Result, difference: np.ndarray, bound: list[float]) -> None:
    parted = bounds.first_excess(difference, bound)
    at = int(difference.argmax()) if parted is None else parted
    measure = Measure(at + 1, LOSS, "curve", float(difference[at]), bound[at])
    result.measures.append(measure)
    if parted is not None and result.verdict == "holds":
        beyond = int(np.greater(difference, bound).sum())
        result.verdict, result.finding = "differs", Finding(measure, "", beyond, len(bound))


@dataclass
class _Runner:
    """Trains the job under each engine and control, and passes on their progress."""

    job: Job
    config: RunConfig
    plan: list[TrainingStep]
    launcher: Launcher
    on_progress: OnProgress

    def _listener(self, run: str) -> Callable[[int, Any], None]:
        def on_report(rank: int, done: int | str) -> None:
            if rank == 0 and isinstance(done, int):
                self.on_progress(run, done)

        self.on_progress(run, 0)
        return on_report

    def on_ranks(self, name: str, engine: type[Engine]) -> _TrainingLog:
        config = self.config
        if config.reduction not in engine.reductions:  # the loss is scaled to make up for it
            config = replace(config, reduction=engine.reductions[0])
        arguments = (_train_engine, self.job, engine, config, self.plan)
        logs = self.launcher.on_ranks(config.world, *arguments, on_report=self._listener(name))
        return _TrainingLog.join(logs)

    def _alone(self, control: Control, name: str) -> Any:
        arguments = (_train_alone, self.job, control, self.config, self.plan)
        return self.launcher.alone(*arguments, on_report=self._listener(name))

    def reference(self) -> _TrainingLog:
        log = self._alone(EXACT, ONE_PROCESS)
        for number, loss in enumerate(log.curve, 1):
            if not math.isfinite(loss):
                raise UsageError(f"in one plain process the job's loss is {loss} at step {number}")
        return log

    def measure_bound(self, found: Parity, rounding: float) -> list[float]:
        """Add controls until all curves are within the bound: more could only widen it."""
        reference = np.array(found.curves[ONE_PROCESS])
        float32 = torch.finfo(torch.float32).eps
        floor = min(rounding, float32) * np.abs(reference)
        least_controls = 1 if rounding > float32 else 2
        curves: list[list[float]] = []
        for control in controls_for(self.config, nudges=3):
            log = self._alone(control, f"control {len(curves) + 1}: {control.name}")
            if control.float64 and not (
                log and math.isclose(log.curve[0], reference[0], rel_tol=math.sqrt(rounding))
            ):
                continue
            curves.append(log.curve)
            found.controls.append(control.name)
            bound = bounds.curve_bound(reference, curves, floor)
            within = all((apart <= bound).all() for apart in found.differences().values())
            if within and len(curves) >= least_controls:
                break
        if bound[-1] > 0.1 * np.ptp(reference) > 0:
            found.notes.append(
                "Rounding alone moves this job's curve a long way, so the curves prove little; "
                "`fsdp-impl check` does not let rounding build up."
            )
        return bound.tolist()
