"""`check`: record an engine on each mesh, and have the records judged in another process."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fsdp_impl.harness.checking.blame import failure_of, try_out
from fsdp_impl.harness.checking.recording import (
    Judgement,
    Recording,
    judge_run,
    record_run,
    schedule,
)
from fsdp_impl.harness.engines import DDP, Engine, find_engine
from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.jobs.loading import load_job
from fsdp_impl.harness.launch.ranks import RankError
from fsdp_impl.harness.launch.spawners import Spawner
from fsdp_impl.harness.reports import files
from fsdp_impl.harness.reports.results import CheckFailed, Report, Result
from fsdp_impl.harness.training import planning

TRAINING = "against one process"
AGAINST_DDP = "against DDP"
REDUCTIONS = "sum against mean"
RESUMING = "save and resume"


def check(
    job: Job | str,
    *,
    world: Any = None,
    mesh: Any = None,
    engine: str | type[Engine] = "fsdp_impl",
    steps: int = 3,
    precision: str = "fp32",
    seed: int = 0,
    device: str = "cpu",
    timeout: float | None = None,
    out: str | Path | None = None,
    on_progress: Callable[[str], None] | None = None,
) -> Report:
    """Assert that `engine` trains `job` as one plain process does, and return the report.

    Args:
        job: A `Job`, "FILE.py:JOB", or a Hugging Face model's name or folder.
        world: A number of ranks, or several. With no `mesh` either, 2 and 3.
        mesh: A 2-D mesh as "2x3" or (2, 3) for two replicas of three shards, or several.
        steps: How many optimizer steps come before the save and resume.
        precision: "fp32" (the model as built), "bf16" (with float32 master weights) or "fp64".
        timeout: Seconds without progress after which the engine counts as hung. By default it
            is scaled from the time that one process takes.
        out: A folder for the JSON, JUnit and HTML reports.
        on_progress: Is told what is being done.

    Raises:
        CheckFailed: An `AssertionError`: the engine differs, hung or crashed.
        UsageError: The job or an option is at fault.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line and the finding
    if isinstance(mesh, tuple | list) and all(isinstance(size, int) for size in mesh):
        mesh = [mesh]
    meshes = [
        m for given in (world, mesh) if given is not None for m in planning.parse_meshes(given)
    ]
    if not meshes and (world, mesh) != (None, None):
        raise UsageError("there is no mesh to check")
    planning.require_positive(steps=steps, timeout=timeout)
    job_name = job if isinstance(job, str) else "the job"
    if isinstance(job, str):
        job = load_job(job)
    if not isinstance(job, Job):
        raise UsageError(f"check needs a fsdp_impl.harness.Job, not a {type(job).__name__}")
    name, engine = find_engine(engine)
    recipes = []
    for shape in dict.fromkeys(meshes or [(2,), (3,)]):
        planning.require_startable(shape)
        recipes.append(
            planning.make_recipe(name, engine, shape, precision=precision, seed=seed, device=device)
        )
    folder = None if out is None else files.make_folder(out)

    tell = on_progress or (lambda doing: None)
    tell("trying the job in one process")
    largest = max(recipes, key=lambda recipe: recipe.world)
    last_index = schedule(largest.world, steps + 1)[-1].indices(largest.world)[-1]
    timeout = try_out(Spawner(device, timeout), job, largest, last_index, engine)
    found = Report(job_name, name, precision, device, seed, str(torch.__version__))
    for recipe in recipes:
        with tempfile.TemporaryDirectory(prefix="fsdp-impl-check-") as scratch:
            run = Recording(engine, recipe, schedule(recipe.world, steps), Path(scratch, "engine"))
            found.results += _Bench(job, Spawner(device, timeout), tell, found.notes).check(run)
    if folder is not None:
        files.write_check(found, folder)
    if found.failures:
        raise CheckFailed(found)
    return found


@dataclass(frozen=True)
class _Bench:
    """Runs the comparisons of one mesh."""

    job: Job
    spawner: Spawner
    tell: Callable[[str], None]
    notes: list[str]

    def check(self, run: Recording) -> list[Result]:
        mesh = run.recipe.mesh_name

        def skipped(comparison: str, why: str) -> Result:
            return Result(mesh, comparison, "skipped", remark=why)

        ddp = run.variant("ddp", DDP, "mean")
        baseline = replace(ddp, steps=run.steps[:1], gradients_only=True)
        ddp_failure = None if run.engine is DDP else self._record(baseline, "DDP")
        judged = self._examine(
            run.resuming() if run.engine.checkpoints else run, "training", baseline
        )
        training = replace(judged.training, comparison=TRAINING)
        if training.failed:
            if run.engine is not DDP:
                self._ask_ddp(ddp, training)
            return [training]

        results = [training]
        if ddp_failure is not None:
            results.append(skipped(AGAINST_DDP, f"DDP cannot run this job. {ddp_failure.remark}"))
        elif judged.against_baseline is not None:
            results.append(replace(judged.against_baseline, comparison=AGAINST_DDP))
        if len(run.engine.reductions) < 2:
            results.append(skipped(REDUCTIONS, f"The engine has only {run.recipe.reduction}."))
        else:
            other = run.variant("other", run.engine, run.engine.reductions[1])
            again = self._examine(other, other.recipe.reduction, run)
            direct = again.against_baseline
            worse = direct if direct is not None and direct.failed else again.training
            results.append(replace(worse, comparison=REDUCTIONS))
        if judged.resuming is None:
            results.append(skipped(RESUMING, "The engine has no checkpoints."))
        else:
            results.append(replace(judged.resuming, comparison=RESUMING))
        return results

    def _ask_ddp(self, ddp: Recording, result: Result) -> None:
        """Some jobs change when their batch is split, whatever the engine."""
        own = self._examine(ddp, "a second opinion from DDP").training
        if own.verdict != result.verdict:
            return
        if own.finding and result.finding:
            if own.finding.measure.step > result.finding.measure.step:
                return
            opinion = (
                f"DDP differs from one process too ({own.finding}), so the job itself changes "
                "when its batch is split: look for collectives, the rank, or writes to weights "
                "in its forward."
            )
        else:
            opinion = f"DDP {own.verdict} too, so the job itself may be at fault."
        result.remark = f"{result.remark} {opinion}".strip()

    def _record(self, run: Recording, label: str) -> Result | None:
        """Returns the verdict if the run hung or crashed."""
        doing: dict[int, str] = {}

        def on_report(rank: int, phase: str) -> None:
            doing[rank] = phase
            self.tell(f"mesh {run.recipe.mesh_name}, {label}: {phase}")

        shutil.rmtree(run.folder, ignore_errors=True)
        run.folder.mkdir()
        try:
            self.spawner.on_ranks(run.recipe.world, record_run, self.job, run, on_report=on_report)
        except RankError as error:
            return failure_of(error, run.recipe.mesh_name, doing)
        return None

    def _examine(self, run: Recording, label: str, baseline: Recording | None = None) -> Judgement:
        failure = self._record(run, label)
        self.tell(f"mesh {run.recipe.mesh_name}, {label}: comparing with one process")
        judged: Judgement = self.spawner.alone(judge_run, self.job, run, baseline)
        run.keep_first_step()
        self.notes.extend(note for note in judged.notes if note not in self.notes)
        # A difference comes before the hang or crash that it may have led to.
        last = judged.resuming or judged.training
        if failure is not None and not last.failed:
            last.verdict, last.ranks, last.remark = failure.verdict, failure.ranks, failure.remark
        return judged
