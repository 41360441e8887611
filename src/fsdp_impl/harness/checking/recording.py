"""A checked run: its steps, the records that its ranks leave in a folder, and their judging."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import torch.distributed as dist

from fsdp_impl.comm.settings import using
from fsdp_impl.harness import records
from fsdp_impl.harness.checking.judge import Judge
from fsdp_impl.harness.engines import Engine
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.launch.server import report
from fsdp_impl.harness.records import BUFFER, GRADIENT, STATE, WEIGHT, Record
from fsdp_impl.harness.reports.results import Result
from fsdp_impl.harness.training.trainer import Recipe, Step, Trainer

_RESUMED = "resumed"


def schedule(world: int, count: int) -> list[Step]:
    """In turn: a plain step, accumulation under `no_sync`, and accumulation with clipping."""
    steps, first = [], 0
    for number in range(1, count + 1):
        turn = (number - 1) % 3
        steps.append(Step(number, first, 2 if turn else 1, turn == 1, 0.01 if turn == 2 else None))
        first = steps[-1].indices(world).stop
    return steps


@dataclass(frozen=True)
class Recording:
    """A run to check, and its record of each moment: 0 is after sharding, `n` after step `n`."""

    engine: type[Engine]
    recipe: Recipe
    steps: list[Step]
    folder: Path
    resumes_before_last_step: bool = False
    gradients_only: bool = False

    def resuming(self) -> Recording:
        """The same, followed by a save, a load and one more step."""
        steps = schedule(self.recipe.world, len(self.steps) + 1)
        return replace(self, steps=steps, resumes_before_last_step=True)

    def variant(self, name: str, engine: type[Engine], reduction: str) -> Recording:
        """The same steps on another engine or reduction, in the folder `name` beside this one."""
        recipe = replace(self.recipe, reduction=reduction)
        return Recording(engine, recipe, self.steps, self.folder.with_name(name))

    def resumes_before(self, step: Step) -> bool:
        """Whether the save and load come just before `step`."""
        return self.resumes_before_last_step and step == self.steps[-1]

    def _files(self, moment: int | str) -> list[Path]:
        return [self.folder / f"{moment}-rank-{rank}.pt" for rank in range(self.recipe.world)]

    def keep_first_step(self) -> None:
        """Delete all but the records of step 1, which later comparisons need."""
        shutil.rmtree(self.folder / "checkpoint", ignore_errors=True)
        for file in set(self.folder.glob("*.pt")) - set(self._files(1)):
            file.unlink()

    def write(self, moment: int | str, record: Record) -> None:
        """Write this rank's record, whole or not at all."""
        unfinished = self._files("unfinished")[dist.get_rank()]
        torch.save(record, unfinished)
        unfinished.rename(self._files(moment)[dist.get_rank()])

    def reached(self, moment: int | str) -> bool:
        """Whether every rank wrote its record."""
        return all(file.exists() for file in self._files(moment))

    def read(self, moment: int | str) -> Record:
        """The ranks' records, joined."""
        files = self._files(moment)
        return records.join([torch.load(file, weights_only=False, mmap=True) for file in files])


@using(audit="always")
def record_run(job: Job, run: Recording) -> None:
    """On each of the engine's ranks."""
    report("sharding")
    trainer = Trainer(job, run.engine, run.recipe)
    if not run.gradients_only:
        run.write(0, trainer.state())
    for step in run.steps:
        if run.resumes_before(step):
            report("saving")
            trainer.engine.save(run.folder / "checkpoint")
            dist.barrier()
            report("loading")
            del trainer
            trainer = Trainer(job, run.engine, run.recipe)
            trainer.engine.load(run.folder / "checkpoint")
            run.write(_RESUMED, trainer.state())
        report(f"step {step.number}, forward and backward")
        record = trainer.passes(step)
        if not run.gradients_only:
            report(f"step {step.number}, clipping and the optimizer")
            record |= trainer.clip(step)
            trainer.step()
            record |= trainer.state()
        run.write(step.number, record)


@dataclass
class Judgement:
    """A result for each part that the run got to."""

    training: Result
    resuming: Result | None = None
    against_baseline: Result | None = None
    notes: list[str] = field(default_factory=list)


def judge_run(job: Job, run: Recording, baseline: Recording | None) -> Judgement:
    """In one process: judge the run as far as it got, or up to its first difference."""
    mesh = run.recipe.mesh_name
    judged = Judgement(Result(mesh))
    if not run.reached(0):
        return judged
    judge, result = Judge(job, run.recipe), judged.training
    earlier, before = None, run.read(0)
    unused = [name for name, weight in judge.process.parameters().items() if weight.requires_grad]
    judge.exactly(result, 0, before, judge.initial, (WEIGHT, BUFFER))
    for step in run.steps:
        if run.resumes_before(step) and not result.failed:
            result = judged.resuming = Result(mesh)
            if not run.reached(_RESUMED):
                break
            saved, before = before, run.read(_RESUMED)
            _judge_resuming(judge, result, step.number - 1, saved, before)
        if result.failed or not run.reached(step.number):
            break
        seen = run.read(step.number)
        if judge.passes(result, step, before, seen, earlier=earlier):
            judge.update(result, step, before, seen)
        unused = [name for name in unused if seen[GRADIENT].get(name) is None]
        earlier, before = before, seen
    if not judged.training.failed and run.reached(1) and baseline and baseline.reached(1):
        # The first step only: after it, two runs have rounded their weights differently.
        judged.against_baseline = judge.first_step(run.steps[0], run.read(1), baseline.read(1))
    if unused and not result.failed and run.reached(len(run.steps)):
        names = ", ".join(unused[:3]) + (f" and {len(unused) - 3} more" if len(unused) > 3 else "")
        judged.notes.append(f"No batch gave a gradient to {names}.")
    judged.notes += judge.notes
    return judged


def _judge_resuming(judge: Judge, result: Result, step: int, saved: Record, loaded: Record) -> None:
    # Of the buffers, a checkpoint holds the first rank's persistent ones.
    kept = [records.buffer_key(name, 0) for name in judge.process.engine.model.state_dict()]
    loaded, saved = (
        {**record, BUFFER: {key: record[BUFFER][key] for key in kept if key in record[BUFFER]}}
        for record in (loaded, saved)
    )
    judge.exactly(result, step, loaded, saved, (WEIGHT, BUFFER, STATE))
