"""A checked run: its steps, the records that its ranks leave in a folder, and their judging."""

from __future__ import annotations

import gc
import shutil
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.serialization import config as serialization

from fsdp_impl.comm.settings import using
from fsdp_impl.harness import records
from fsdp_impl.harness.checking.replaying import AgainstOneProcess
from fsdp_impl.harness.engines import Engine
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.launch.server import POLL_SECONDS, report
from fsdp_impl.harness.records import BUFFER, GRADIENT, STATE, WEIGHT, Record
from fsdp_impl.harness.reports.results import Result
from fsdp_impl.harness.reports.wording import listed
from fsdp_impl.harness.training.trainer import JobTrainer, RunConfig, TrainingStep

_RESUMED = "resumed"
_ENDED = "ended"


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
    """

    engine: type[Engine]
    config: RunConfig
    steps: list[TrainingStep]
    folder: Path
    resumes_before_last_step: bool = False
    gradients_only: bool = False

    def resuming(self) -> Recording:
        """The same, followed by a save, a load and one more step."""
        steps = schedule(self.config.world, len(self.steps) + 1)
        return replace(self, steps=steps, resumes_before_last_step=True)

    def variant(self, name: str, engine: type[Engine], reduction: str) -> Recording:
        """The same steps on another engine or reduction, in the folder `name` beside this one."""
        config = replace(self.config, reduction=reduction)
        return Recording(engine, config, self.steps, self.folder.with_name(name))

    def resumes_before(self, step: TrainingStep) -> bool:
        """Whether the save and load come just before `step`."""
        return self.resumes_before_last_step and step == self.steps[-1]

    def _files(self, moment: int | str) -> list[Path]:
        return [self.folder / f"{moment}-rank-{rank}.pt" for rank in range(self.config.world)]

    def keep_first_step(self) -> None:
        """Delete all but the records of step 1, which later comparisons need."""
        shutil.rmtree(self.folder / "checkpoint", ignore_errors=True)
        for file in set(self.folder.glob("*.pt")) - set(self._files(1)):
            file.unlink()

    def write(self, moment: int | str, record: Record) -> None:
        """Write this rank's record, whole or not at all."""
        unfinished = self._files("unfinished")[dist.get_rank()]
        # No load looks at the checksums.
        with serialization.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
            torch.save(record, unfinished)
        unfinished.rename(self._files(moment)[dist.get_rank()])

    def end(self) -> None:
        """Say that no more records will come."""
        (self.folder / _ENDED).touch()

    def reached(self, moment: int | str) -> bool:
        """Whether every rank writes its record. It waits until they have, or the run has ended."""
        while True:
            ended = (self.folder / _ENDED).exists()
            if (written := all(file.exists() for file in self._files(moment))) or ended:
                return written
            time.sleep(2 * POLL_SECONDS)

    def read(self, moment: int | str) -> Record:
        """The ranks' records, joined. Only those of step 1 can be read again."""
        files = self._files(moment)
        parts = [torch.load(file, weights_only=False, mmap=True) for file in files]
        for file in files if moment != 1 else ():
            file.unlink()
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
            trainer.engine.save(run.folder / "checkpoint")
            dist.barrier()
            report("loading")
            del trainer
            gc.collect()  # a sharded model has cycles
            trainer = JobTrainer(job, run.engine, run.config)
            trainer.engine.load(run.folder / "checkpoint")
            run.write(_RESUMED, trainer.state(copy=False))
        run.write(step.number, _take_step(trainer, run, step))
        report(step)


def _take_step(trainer: JobTrainer, run: Recording, step: TrainingStep) -> Record:
    report(f"step {step.number}, forward and backward")
    record = trainer.passes(step)
    if run.gradients_only and step == run.steps[-1]:
        return record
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
    """In one process, while the run goes on: judge it up to its end or its first difference."""
    mesh = run.config.mesh_name
    judged = Judgement(Result(mesh))
    against, result = AgainstOneProcess(job, run.config), judged.training
    earlier, before, last = None, against.initial, None
    unused = [name for name, weight in against.process.parameters().items() if weight.requires_grad]
    if not run.gradients_only and run.reached(0):
        before = run.read(0)
        against.exactly(result, 0, before, against.initial, (WEIGHT, BUFFER))
    for step in run.steps:
        if run.resumes_before(step) and not result.failed:
            result = judged.resuming = Result(mesh)
            if not run.reached(_RESUMED):
                break
            saved, before = before, run.read(_RESUMED)
            _judge_resuming(against, result, step.number - 1, saved, before)
        if result.failed or not run.reached(step.number):
            break
        seen, first = run.read(step.number), step.number == 1
        holds = against.passes(
            result, step, against.initial if first else before, seen, earlier=earlier
        )
        if holds and not run.gradients_only:
            against.update(result, step, before, seen)
        unused = [name for name in unused if seen[GRADIENT].get(name) is None]
        earlier, before, last = before, seen, step
    if last and not judged.training.failed and baseline and baseline.reached(1):
        # The first step only: after it, two runs have rounded their weights differently.
        judged.against_baseline = against.first_step(run.steps[0], run.read(1), baseline.read(1))
    if unused and not result.failed and last == run.steps[-1]:
        judged.notes.append(f"No batch gave a gradient to {listed(unused)}.")
    judged.notes += against.notes
    return judged


def _judge_resuming(
    against: AgainstOneProcess, result: Result, step: int, saved: Record, loaded: Record
) -> None:
    # Of the buffers, a checkpoint holds the first rank's persistent ones.
    kept = [records.buffer_key(name, 0) for name in against.process.engine.model.state_dict()]
    loaded, saved = (
        {**record, BUFFER: {key: record[BUFFER][key] for key in kept if key in record[BUFFER]}}
        for record in (loaded, saved)
    )
    against.exactly(result, step, loaded, saved, (WEIGHT, BUFFER, STATE))
