"""A checked run: its steps, the records that its ranks leave in a folder, and their judging."""

from __future__ import annotations

import gc
import shutil
import time
from collections.abc import Container
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch.distributed as dist

from fsdp_impl.comm.settings import using
from fsdp_impl.harness import records
from fsdp_impl.harness.checking.replaying import PASSES, AgainstOneProcess
from fsdp_impl.harness.checking.store import Store
from fsdp_impl.harness.engines import Engine
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.launch.server import pause_since, report
from fsdp_impl.harness.records import BUFFER, GRADIENT, STATE, WEIGHT, Record, Snapshots
from fsdp_impl.harness.reports.results import Result
from fsdp_impl.harness.reports.wording import listed
from fsdp_impl.harness.training.trainer import JobTrainer, RunConfig, TrainingStep

_RESUMED = "resumed"
_ENDED, _JUDGED = "ended", "judged"
_STEPS_KEPT = 3  # one of each turn, for the run with the other reduction to be compared with


def schedule(world: int, count: int) -> list[TrainingStep]:
    """In turn: a plain step, accumulation under `no_sync`, and accumulation with clipping."""
    steps, first = [], 0
    for number in range(1, count + 1):
        turn = (number - 1) % 3
        steps.append(
            TrainingStep(number, first, 2 if turn else 1, turn == 1, 0.01 if turn == 2 else None)
        )
        first = steps[-1].indices(world).stop
    return steps


@dataclass(frozen=True)
class Recording:
    """A run to check, and its record of each moment: 0 is after sharding, `n` after step `n`.

    A run for `gradients_only` records its passes, and the weights that the next ones start from.
    Before a rank writes a record, it waits up to `patience` seconds for the judge to want it.
    """

    engine: type[Engine]
    config: RunConfig
    steps: list[TrainingStep]
    folder: Path
    store: Store
    patience: float
    resumes_before_last_step: bool = False
    gradients_only: bool = False

    def resuming(self) -> Recording:
        """The same, followed by a save, a load and one more step."""
        steps = schedule(self.config.world, len(self.steps) + 1)
        return replace(self, steps=steps, resumes_before_last_step=True)

    def variant(self, name: str, engine: type[Engine], reduction: str) -> Recording:
        """The same steps on another engine or reduction, in the folder `name` beside this one."""
        # A sum that is divided afterwards has the mean's very bits in most engines.
        config = replace(self.config, reduction=reduction, divides_gradients=reduction == "sum")
        return replace(self, engine=engine, config=config, folder=self.folder.with_name(name))

    def resumes_before(self, step: TrainingStep) -> bool:
        """Whether the save and load come just before `step`."""
        return self.resumes_before_last_step and step == self.steps[-1]

    def _files(self, moment: int | str) -> list[Path]:
        return [self.folder / f"{moment}-rank-{rank}" for rank in range(self.config.world)]

    def wait_until_wanted(self, moment: int | str) -> None:
        """That only saves room. So a judge that is slow, or dead, is waited for only once."""
        marks = self.folder / f"{moment}-wanted", self.folder / _JUDGED
        report(None)
        start = time.monotonic()
        while not any(mark.exists() for mark in marks):
            if time.monotonic() > start + self.patience:
                self.want_all()
            time.sleep(pause_since(start))
        report(None)

    def want_all(self) -> None:
        """Let the ranks go on without waiting."""
        (self.folder / _JUDGED).touch()

    def write(self, moment: int | str, record: Record) -> None:
        """Write this rank's record, whole or not at all."""
        self.wait_until_wanted(moment)
        self.store.write(self._files(moment)[dist.get_rank()], record)

    def end(self) -> None:
        """Say that no more records will come."""
        (self.folder / _ENDED).touch()

    def reached(self, moment: int | str) -> bool:
        """Whether every rank writes its record. It waits until they have, or the run has ended."""
        (self.folder / f"{moment}-wanted").touch()
        start = time.monotonic()
        while True:
            ended = (self.folder / _ENDED).exists()
            if (written := all(file.exists() for file in self._files(moment))) or ended:
                return written
            time.sleep(pause_since(start))

    def read(
        self, moment: int | str, only: Container[str] | None = None, keep: Container[str] = ()
    ) -> Record:
        """The ranks' records, joined. The options are those of `Store.read`."""
        parts = [self.store.read(file, only, keep) for file in self._files(moment)]
        return records.join_on_demand(parts)


@using(audit="always")
def record_run(job: Job, run: Recording) -> None:
    """On each of the engine's ranks. It reports each phase as it begins, and each step done."""
    report("sharding")
    trainer = JobTrainer(job, run.engine, run.config)
    if not run.gradients_only:
        run.write(0, trainer.state(copy=False))
    for step in run.steps:
        if run.resumes_before(step):
            report("saving")
            run.wait_until_wanted(_RESUMED)
            run.store.drop_spares()
            trainer.engine.save(run.folder / "checkpoint")
            dist.barrier()
            report("loading")
            del trainer
            gc.collect()  # a sharded model has cycles
            trainer = JobTrainer(job, run.engine, run.config)
            trainer.engine.load(run.folder / "checkpoint")
            dist.barrier()
            _remove(run.folder / "checkpoint")
            run.write(_RESUMED, trainer.state(copy=False))
        run.write(step.number, _take_step(trainer, run, step))
        report(step)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _take_step(trainer: JobTrainer, run: Recording, step: TrainingStep) -> Record:
    report(f"step {step.number}, forward and backward")
    if run.gradients_only and step == run.steps[-1]:
        return trainer.passes(step, copy=False)
    record = trainer.passes(step)
    report(f"step {step.number}, clipping and the optimizer")
    clipped = trainer.clip(step)
    trainer.step()
    if run.gradients_only:
        return record | clipped | {WEIGHT: trainer.weights(copy=False), BUFFER: trainer.buffers()}
    return record | clipped | trainer.state(copy=False)


@dataclass
class Judgement:
    """A result for each part that the run got to."""

    training: Result
    resuming: Result | None = None
    against_baseline: Result | None = None
    notes: list[str] = field(default_factory=list)


def judge_run(job: Job, run: Recording, baseline: Recording | None) -> Judgement:
    """In one process, while the run goes on: judge it up to its end or its first difference.

    `baseline` has ended. For a run of `gradients_only`, it is one that was judged and holds.
    """
    try:
        return _RunJudge(job, run, baseline).judge()
    finally:
        run.want_all()


class _RunJudge:
    """Holds no record longer than it must, since the next ones wait for its files."""

    def __init__(self, job: Job, run: Recording, baseline: Recording | None) -> None:
        self._run, self._baseline = run, baseline
        self._against = AgainstOneProcess(job, run.config)
        self._result = Result(run.config.mesh_name)
        self._judged = Judgement(self._result)
        # What this step starts from, and the weights that the last one did.
        self._before = self._against.initial
        self._earlier: Record | None = None
        weights = self._against.process.parameters()
        self._unused = [name for name, weight in weights.items() if weight.requires_grad]

    def judge(self) -> Judgement:
        run, against, judged = self._run, self._against, self._judged
        if not run.gradients_only and run.reached(0):
            self._before = run.read(0)
            against.exactly(self._result, 0, self._before, against.initial, (WEIGHT, BUFFER))
        for step in run.steps:
            if run.resumes_before(step) and not self._result.failed:
                self._result = judged.resuming = Result(run.config.mesh_name)
                if not run.reached(_RESUMED):
                    break
                self._judge_resuming(step.number - 1)
            if self._result.failed or not run.reached(step.number):
                break
            self._judge_step(step)
        else:
            if self._unused and not self._result.failed:
                judged.notes.append(f"No batch gave a gradient to {listed(self._unused)}.")
        judged.notes += against.notes
        return judged

    def _judge_step(self, step: TrainingStep) -> None:
        run = self._run
        is_kept = step.number <= _STEPS_KEPT and not run.gradients_only
        seen = run.read(step.number, keep=PASSES if is_kept else ())
        holds = self._judge_passes(step, seen)
        self._against.leave_first_step()
        self._earlier = {WEIGHT: self._before[WEIGHT]}
        if holds and not run.gradients_only:
            self._against.update(self._result, step, self._before, seen)
        self._unused = [name for name in self._unused if _lacks(seen[GRADIENT], name)]
        self._before = seen

    def _judge_passes(self, step: TrainingStep, seen: Record) -> bool:
        against, baseline, first = self._against, self._baseline, step.number == 1
        may_repeat = self._run.gradients_only and step.number <= _STEPS_KEPT
        theirs = None
        if baseline and (first or may_repeat) and baseline.reached(step.number):
            theirs = baseline.read(step.number, only=PASSES)
            if may_repeat and against.repeats(self._result, step, seen, theirs):
                return True
        start = against.initial if first else self._before
        holds = against.passes(self._result, step, start, seen, earlier=self._earlier)
        if holds and first and theirs:  # later, two runs have rounded their weights differently
            self._judged.against_baseline = against.first_step(step, seen, theirs)
        return holds

    def _judge_resuming(self, step: int) -> None:
        saved, self._before = self._before, self._run.read(_RESUMED)
        # Of the buffers, a checkpoint holds the first rank's persistent ones.
        persistent = self._against.process.engine.model.state_dict()
        kept = [records.buffer_key(name, 0) for name in persistent]
        loaded, saved = (
            {**record, BUFFER: {key: record[BUFFER][key] for key in kept if key in record[BUFFER]}}
            for record in (self._before, saved)
        )
        self._against.exactly(self._result, step, loaded, saved, (WEIGHT, BUFFER, STATE))


def _lacks(values: Snapshots, name: str) -> bool:
    return name not in values or records.to_measure(values, name) is None
