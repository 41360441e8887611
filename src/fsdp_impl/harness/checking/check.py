"""`check`: record an engine on each mesh, and have the records judged in another process."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fsdp_impl.harness.checking.blame import failure_of, try_out
from fsdp_impl.harness.checking.progress import Progress, work_of
from fsdp_impl.harness.checking.recording import (
    Judgement,
    Recording,
    judge_run,
    record_run,
    schedule,
)
from fsdp_impl.harness.checking.store import temporary_store
from fsdp_impl.harness.engines import DDP, Engine, find_engine
from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.jobs.loading import load_job, names_a_file
from fsdp_impl.harness.launch.heap import compact_heap
from fsdp_impl.harness.launchers import Launcher
from fsdp_impl.harness.ranks import RankError, start_server
from fsdp_impl.harness.reports import files
from fsdp_impl.harness.reports.results import CheckFailed, Report, Result
from fsdp_impl.harness.training import planning
from fsdp_impl.harness.training.trainer import TrainingStep

TRAINING = "against one process"
AGAINST_DDP = "against DDP"
REDUCTIONS = "sum against mean"
RESUMING = "save and resume"
_IN_REPORTS = (TRAINING, AGAINST_DDP, REDUCTIONS, RESUMING)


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
    on_result: Callable[[Result], None] | None = None,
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
        on_progress: Is told what is being done, and how much time is left.
        on_result: Is given each comparison's result as soon as it is known.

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
        if not names_a_file(job):  # a file may set variables that the server must start with
            start_server(device, **compact_heap())  # it imports torch while this one does the rest
        job = load_job(job)
    if not isinstance(job, Job):
        raise UsageError(f"check needs a fsdp_impl.harness.Job, not a {type(job).__name__}")
    name, engine = find_engine(engine)
    configs = []
    for shape in dict.fromkeys(meshes or [(2,), (3,)]):
        planning.require_startable(shape)
        configs.append(
            planning.make_config(name, engine, shape, precision=precision, seed=seed, device=device)
        )
    folder = None if out is None else files.make_folder(out)

    tell = on_progress or (lambda doing: None)
    tell("trying the job in one process")
    largest = max(configs, key=lambda config: config.world)
    last_index = schedule(largest.world, steps + 1)[-1].indices(largest.world)[-1]
    found = Report(job_name, name, precision, device, seed, str(torch.__version__))
    start_server(device, **compact_heap())
    launcher = Launcher(device, timeout)
    with temporary_store() as store, launcher.keeping_processes(store.folders):
        launcher.timeout = try_out(launcher, job, largest, last_index, engine)
        own, patience = store.disk / "mesh" / "engine", launcher.timeout / 2
        runs = [
            Recording(engine, config, schedule(config.world, steps), own, store, patience)
            for config in configs
        ]
        checker = _MeshCheck(job, launcher, Progress(tell), found.notes)
        for number, run in enumerate(runs):
            checker.progress.expect(sum(_MeshRecordings.around(r).work for r in runs[number:]))
            results = []
            for result in checker.check(run):
                results.append(result)
                if on_result is not None:
                    on_result(result)
            found.results += sorted(results, key=lambda each: _IN_REPORTS.index(each.comparison))
            shutil.rmtree(own.parent, ignore_errors=True)
            store.forget_records()
    if folder is not None:
        files.write_check(found, folder)
    if found.failures:
        raise CheckFailed(found)
    return found


@dataclass(frozen=True)
class _MeshRecordings:
    """The runs of one mesh: the engine's, DDP's first step, and the engine's other reduction."""

    own: Recording
    baseline: Recording | None
    other: Recording | None

    @classmethod
    def around(cls, run: Recording) -> "_MeshRecordings":
        ddp = run.variant("ddp", DDP, "mean")
        ddp = replace(ddp, steps=run.steps[:1], gradients_only=True, patience=0)
        other = run.variant("other", run.engine, run.engine.reductions[-1])
        return cls(
            run.resuming() if run.engine.checkpoints else run,
            None if run.engine is DDP else ddp,
            replace(other, gradients_only=True) if len(run.engine.reductions) > 1 else None,
        )

    @property
    def work(self) -> int:
        runs = filter(None, (self.own, self.baseline, self.other))
        return sum(work_of(run, step) for run in runs for step in run.steps)


@dataclass(frozen=True)
class _MeshCheck:
    """Runs the comparisons of one mesh."""

    job: Job
    launcher: Launcher
    progress: Progress
    notes: list[str]

    def check(self, run: Recording) -> Iterator[Result]:
        """Each comparison's result, as soon as it is known."""
        runs = _MeshRecordings.around(run)

        def skipped(comparison: str, why: str) -> Result:
            return Result(run.config.mesh_name, comparison, "skipped", remark=why)

        # DDP goes first, so that the judge can forget the first step as soon as it is past it.
        ddp_failure = self._record(runs.baseline, "DDP") if runs.baseline else None
        judged = self._examine(runs.own, "training", runs.baseline)
        training = replace(judged.training, comparison=TRAINING)
        if training.failed and run.engine is not DDP:
            self._ask_ddp(run.variant("opinion", DDP, "mean"), training)
        yield training
        if training.failed:
            return

        if ddp_failure is not None:
            yield skipped(AGAINST_DDP, f"DDP cannot run this job. {ddp_failure.remark}")
        elif judged.against_baseline is not None:
            yield replace(judged.against_baseline, comparison=AGAINST_DDP)
        if judged.resuming is None:
            yield skipped(RESUMING, "The engine has no checkpoints.")
        else:
            yield replace(judged.resuming, comparison=RESUMING)
        if runs.other is None:
            yield skipped(REDUCTIONS, f"The engine has only {run.config.reduction}.")
        else:
            again = self._examine(runs.other, runs.other.config.reduction, run)
            direct = again.against_baseline
            worse = direct if direct is not None and direct.failed else again.training
            yield replace(worse, comparison=REDUCTIONS)

    def _ask_ddp(self, ddp: Recording, result: Result) -> None:
        """Some jobs change when their batch is split, whatever the engine."""
        self.launcher.end_ranks()  # the engine may have spoilt them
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

    def _tell(self, run: Recording, label: str, doing: str) -> None:
        self.progress.tell(f"mesh {run.config.mesh_name}, {label}", doing)

    def _record(self, run: Recording, label: str) -> Result | None:
        """Returns the verdict if the run hung or crashed."""

        def on_report(rank: int, value: TrainingStep | str | None) -> None:
            if isinstance(value, str):
                self._tell(run, label, value)
            elif rank == 0 and value is not None:
                self.progress.advance(work_of(run, value))

        run.folder.mkdir(parents=True, exist_ok=True)
        try:
            self.launcher.on_ranks(run.config.world, record_run, self.job, run, on_report=on_report)
        except RankError as error:
            return failure_of(error, run.config.mesh_name)
        finally:
            run.end()
        return None

    def _examine(self, run: Recording, label: str, baseline: Recording | None = None) -> Judgement:
        """Record a run, while another process judges it."""
        failure = None

        def record() -> None:
            nonlocal failure
            failure = self._record(run, label)
            self._tell(run, label, "comparing with one process")

        run.folder.mkdir(parents=True)
        judged = self.launcher.alone(judge_run, self.job, run, baseline, meanwhile=record)
        self.notes.extend(note for note in judged.notes if note not in self.notes)
        # A difference comes before the hang or crash that it may have led to.
        last = judged.resuming or judged.training
        if failure is not None and not last.failed:
            last.verdict, last.ranks, last.remark = failure.verdict, failure.ranks, failure.remark
        return judged
