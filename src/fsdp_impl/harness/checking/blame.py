"""Whose fault a failure is: the job is tried in one process first, and the rest is the engine's."""

import math
import time

import cloudpickle

from fsdp_impl.harness.engines import Engine
from fsdp_impl.harness.errors import UsageError, brief, users_line
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.launchers import Launcher
from fsdp_impl.harness.ranks import RankError
from fsdp_impl.harness.reports.results import RankState, Result
from fsdp_impl.harness.training.reference import OneProcess
from fsdp_impl.harness.training.trainer import RunConfig, TrainingStep


def failure_of(error: RankError, mesh: str) -> Result:
    """The verdict on a run that hung or crashed."""
    ranks = [RankState(o.rank, o.status, o.doing, o.summary, o.stack) for o in error.outcomes]
    first = error.first
    if first.status == "stalled":
        remark = (
            f"No rank made progress within the timeout. Rank {first.rank} was in {first.doing}."
        )
        return Result(mesh, verdict="hung", ranks=ranks, remark=remark)
    remark = f"In {first.doing}, rank {first.rank} {first.how}"
    return Result(mesh, verdict="crashed", ranks=ranks, remark=remark.rstrip(".!") + ".")


def try_out(
    launcher: Launcher, job: Job, config: RunConfig, last_index: int, *engines: type[Engine]
) -> float:
    """Take a step in one process, so that no engine is blamed for a broken job.

    Returns the launcher's timeout, or if it has none, one that is generous for this job.
    """
    try:
        cloudpickle.dumps(job)
    except Exception as error:
        raise UsageError(
            f'the job cannot be sent to its ranks ({brief(error)}): name it as "FILE.py:JOB"'
        ) from error
    seconds = launcher.alone(_time_one_step, job, config, last_index)
    return launcher.timeout or 60 + 30 * seconds + max(e.warm_up_seconds for e in engines)


def _time_one_step(job: Job, config: RunConfig, last_index: int) -> float:
    started = time.monotonic()
    doing = "building the model and optimizer"
    try:
        process = OneProcess(job, config)
        doing = f"its first step in {config.precision}"
        losses = process.backward(TrainingStep(1))
        process.step()
        doing = "units()"
        if job.units is not None:
            process.engine.units()
        doing = f"batch({last_index}), the last that this run needs"
        job.batch(last_index)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"the job fails in one plain process, in {doing}: {brief(error)}{users_line(error)}"
        ) from error
    if not all(map(math.isfinite, losses.values())):
        raise UsageError("the job's first loss is NaN or infinite in one plain process")
    return time.monotonic() - started
