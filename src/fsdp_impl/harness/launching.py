"""Where the harness's work runs: on ranks that it starts, or on those that torchrun started."""

from __future__ import annotations

import faulthandler
import logging
import math
import os
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import cloudpickle
import torch.distributed as dist

from fsdp_impl.harness import devices
from fsdp_impl.harness.engines import Engine
from fsdp_impl.harness.errors import UsageError, brief, users_line
from fsdp_impl.harness.job import Job
from fsdp_impl.harness.rank_server import set_listener
from fsdp_impl.harness.ranks import RankError, run_ranks
from fsdp_impl.harness.reference import OneProcess
from fsdp_impl.harness.results import RankState, Result
from fsdp_impl.harness.trainer import Recipe, Step

OnReport = Callable[[int, Any], None]
# Before a job has been timed, it may be downloading its weights.
_FIRST_TIMEOUT = 900.0


def _prepared(device: str, function: Callable[..., Any], *args: Any) -> Any:
    # Every rank of every run would repeat the same warnings over the verdict.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    devices.make_deterministic(device)
    return function(*args)


@dataclass
class Spawner:
    """Starts fresh ranks for each piece of work. `timeout` is in seconds without progress."""

    device: str
    timeout: float | None = None

    def on_ranks(
        self, world: int, function: Callable[..., Any], *args: Any, on_report: OnReport | None
    ) -> list[Any]:
        options = {"timeout": self.timeout or _FIRST_TIMEOUT, "device": self.device}
        return run_ranks(
            _prepared, world, self.device, function, *args, on_report=on_report, **options
        )

    def alone(
        self, function: Callable[..., Any], *args: Any, on_report: OnReport | None = None
    ) -> Any:
        """Run on one process, where what goes wrong is the job's fault and no engine's."""
        # It does the work of every rank, and in float64.
        patient = Spawner(self.device, self.timeout and 10 * self.timeout)
        try:
            return patient.on_ranks(1, function, *args, on_report=on_report)[0]
        except RankError as error:
            if isinstance(error.first.error, UsageError):
                raise error.first.error from None
            what = f"{error.first.status} {error.first.summary}".strip().splitlines()[0]
            raise UsageError(f"in one plain process the job {what}") from error


class Torchrun(Spawner):
    """Every process runs the caller's code, and gets every answer."""

    @staticmethod
    def world() -> int | None:
        return int(os.environ["WORLD_SIZE"]) if dist.is_torchelastic_launched() else None

    def __init__(self, device: str, timeout: float | None = None) -> None:
        super().__init__(device, timeout)
        dist.init_process_group(devices.take_card(device, int(os.environ["LOCAL_RANK"])))
        # Waiting for answers is not stalling: whoever is working watches its own progress.
        self._answers = dist.new_group(backend="gloo", timeout=timedelta(days=1))

    def _watched(
        self, function: Callable[..., Any], args: Any, on_report: OnReport | None, timeout: float
    ) -> Any:
        def listen(value: Any) -> None:
            faulthandler.dump_traceback_later(timeout, exit=True, file=sys.__stderr__ or 2)
            if on_report is not None and value is not None:
                on_report(dist.get_rank(), value)

        set_listener(listen)
        listen(None)
        try:
            return _prepared(self.device, function, *args)
        finally:
            set_listener(None)
            faulthandler.cancel_dump_traceback_later()

    def on_ranks(
        self, world: int, function: Callable[..., Any], *args: Any, on_report: OnReport | None
    ) -> list[Any]:
        answers: list[Any] = [None] * world
        answer = self._watched(function, args, on_report, self.timeout or _FIRST_TIMEOUT)
        dist.all_gather_object(answers, answer, group=self._answers)
        return answers

    def alone(
        self, function: Callable[..., Any], *args: Any, on_report: OnReport | None = None
    ) -> Any:
        answer: list[Any] = [None]
        if dist.get_rank() == 0:
            timeout = 10 * self.timeout if self.timeout else _FIRST_TIMEOUT
            try:
                answer[0] = self._watched(function, args, on_report, timeout)
            except UsageError as error:
                answer[0] = error
        dist.broadcast_object_list(answer, src=0, group=self._answers)
        if isinstance(answer[0], UsageError):
            raise answer[0]
        return answer[0]


def failure_of(error: RankError, mesh: str, doing: dict[int, str]) -> Result:
    """The verdict on a run that hung or crashed; `doing` has each rank's last report."""
    ranks = [
        RankState(o.rank, o.status, doing.get(o.rank, "starting"), o.summary, o.stack)
        for o in error.outcomes
    ]
    first = ranks[error.first.rank]
    if first.status == "stalled":
        remark = (
            f"No rank made progress within the timeout. Rank {first.rank} was in {first.doing}."
        )
        return Result(mesh, verdict="hung", ranks=ranks, remark=remark)
    remark = f"In {first.doing}, rank {first.rank} {first.status} {first.summary.splitlines()[0]}"
    return Result(mesh, verdict="crashed", ranks=ranks, remark=remark.rstrip(".!") + ".")


def try_out(
    spawner: Spawner, job: Job, recipe: Recipe, last_index: int, *engines: type[Engine]
) -> float:
    """Take a step in one process, so that no engine is blamed for a broken job.

    Returns the spawner's timeout, or if it has none, one that is generous for this job.
    """
    try:
        cloudpickle.dumps(job)
    except Exception as error:
        raise UsageError(
            f'the job cannot be sent to its ranks ({brief(error)}): name it as "FILE.py:JOB"'
        ) from error
    seconds = spawner.alone(_time_one_step, job, recipe, last_index)
    return spawner.timeout or 60 + 30 * seconds + max(e.warm_up_seconds for e in engines)


def _time_one_step(job: Job, recipe: Recipe, last_index: int) -> float:
    started = time.monotonic()
    doing = "building the model and optimizer"
    try:
        process = OneProcess(job, recipe)
        doing = f"its first step in {recipe.precision}"
        losses = process.backward(Step(1))
        process.step()
        doing = "units()"
        modules = set(process.engine.model.modules())
        for unit in job.units(process.engine.model) if job.units else ():
            if not modules.issuperset(unit if isinstance(unit, list) else [unit]):
                found = type(unit).__name__
                raise UsageError(f"the job's units() lists a {found} that is not in the model")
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
