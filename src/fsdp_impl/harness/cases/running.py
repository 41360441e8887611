"""Run cases on real ranks, many to a launch, with a verdict for each however it ends."""

import contextlib
import functools
import importlib.util
import math
import tempfile
import traceback
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fsdp_impl.harness.adapters import Adapter
from fsdp_impl.harness.cases.catalogue import Case
from fsdp_impl.harness.cases.judging import Failure, Verdict, judge
from fsdp_impl.harness.cases.run import CaseRun
from fsdp_impl.harness.launch.server import report
from fsdp_impl.harness.ranks import Outcome, rank_outcomes
from fsdp_impl.harness.records import Snapshots
from fsdp_impl.harness.training.trainer import default_dtype, make_mesh

OnVerdict = Callable[[Case, Verdict], None]
Launcher = Callable[..., Sequence[Outcome]]


def run_cases(
    cases: Sequence[Case],
    adapter: Adapter,
    mesh: tuple[int, ...],
    *,
    timeout: float = 60.0,
    prepare: Callable[[], None] | None = None,
    on_verdict: OnVerdict = lambda case, verdict: None,
    launch: Launcher | None = None,
) -> dict[str, Verdict]:
    """The verdict on each case, by name.

    Args:
        mesh: `(ranks,)` for FSDP or `(replicas, shards)` for HSDP.
        timeout: Seconds for which a rank waits for another.
        prepare: Called first on each rank.
        launch: `rank_outcomes` with the world first, to start ranks in some other way.
    """
    launch = launch or (lambda world, fn, *args, **kw: rank_outcomes(fn, world, *args, **kw))
    verdicts: dict[str, Verdict] = {}

    def conclude(case: Case, verdict: Verdict) -> None:
        verdicts[case.name] = verdict
        on_verdict(case, verdict)

    for case in cases:
        packages = [module.partition(".")[0] for module in case.imports]
        if missing := [name for name in packages if not importlib.util.find_spec(name)]:
            conclude(case, Verdict("skipped", f"needs {missing[0]}"))
    while left := [case for case in cases if case.name not in verdicts]:
        batch = _LaunchReports(left, math.prod(mesh), conclude)
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(_Spoiled):
            outcomes = launch(
                batch.world,
                functools.partial(_run_on_rank, left, adapter, mesh, Path(folder), prepare),
                timeout=2 * timeout + 30,  # The groups' own timeout is meant to come first.
                group_timeout=timeout,
                preload=[module for case in left for module in case.imports],
                on_report=batch.receive,
            )
            batch.close(outcomes)
    return {case.name: verdicts[case.name] for case in cases}


def play_case(case: Case, run: CaseRun) -> Snapshots:
    """What `case` records in this process."""
    run.folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    with default_dtype(torch.float64):
        case.program(run)
    return run.snapshots


def in_one_process(case: Case, world: int, folder: Path) -> Snapshots:
    """What `case` records without sharding, on the batches of `world` ranks."""
    return play_case(case, CaseRun(Adapter(), world, folder))


class _Spoiled(Exception):
    """A case did not come out right, so the next gets fresh ranks."""


class _LaunchReports:
    """Collects the reports of one launch, and judges each case once every rank is through it."""

    def __init__(self, cases: Sequence[Case], world: int, conclude: OnVerdict) -> None:
        self.cases, self.world, self.conclude = cases, world, conclude
        self.expected: dict[int, Snapshots] = {}
        self.endings: list[dict[int, Snapshots | Failure]] = [{} for _ in cases]
        self.current = 0

    def receive(self, rank: int, message: tuple[str, int, Any]) -> None:
        kind, index, value = message
        if kind == "expected":
            self.expected[index] = value
        else:
            self.endings[index][rank] = value
        while self.current < len(self.cases) and len(self.endings[self.current]) == self.world:
            self._judge_current()

    def close(self, outcomes: Sequence[Outcome]) -> None:
        if self.current == len(self.cases):
            return
        if self.current not in self.expected:
            stacks = "\n".join(f"{outcome}\n{outcome.stack}" for outcome in outcomes)
            raise RuntimeError(f"could not start {self.cases[self.current].name}:\n{stacks}")
        for outcome in outcomes:
            ending = Failure(outcome.status, outcome.summary, outcome.stack)
            self.endings[self.current].setdefault(outcome.rank, ending)
        self._judge_current()

    def _judge_current(self) -> None:
        case, endings = self.cases[self.current], self.endings[self.current]
        by_rank = [endings[rank] for rank in range(self.world)]
        verdict = judge(by_rank, self.expected.pop(self.current), case.tolerance)
        self.conclude(case, verdict)
        self.current += 1
        if verdict.word != "right":
            raise _Spoiled


def failure_of(error: BaseException) -> Failure:
    return Failure(type(error).__name__, str(error), "".join(traceback.format_exception(error)))


def _run_on_rank(
    cases: Sequence[Case],
    adapter: Adapter,
    shape: tuple[int, ...],
    folder: Path,
    prepare: Callable[[], None] | None,
) -> None:
    warnings.simplefilter("ignore")
    if prepare:
        prepare()
    mesh = make_mesh(shape)
    # Kept apart from the engine's groups, which a failed case may leave in any state.
    between_cases = dist.new_group(backend="gloo", timeout=timedelta(days=1))
    for index, case in enumerate(cases):
        if index % mesh.size() == dist.get_rank():
            report(("expected", index, in_one_process(case, mesh.size(), folder / f"{index}.one")))
        dist.barrier(between_cases)
        run = CaseRun(adapter, mesh.size(), folder / str(index), mesh)
        try:
            report(("ending", index, play_case(case, run)))
        except Exception as error:
            report(("ending", index, failure_of(error)))
    dist.barrier(between_cases)
