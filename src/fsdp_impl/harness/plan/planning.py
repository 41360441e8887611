"""All that `plan` says about a run."""

import gc
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.plan.advice import USABLE, Advisor
from fsdp_impl.harness.plan.rehearsal import (
    Costs,
    Rehearsal,
    apart,
    rehearse_here,
    second_microbatch,
)
from fsdp_impl.harness.plan.workload import Workload
from fsdp_impl.harness.timeline import trace
from fsdp_impl.harness.timeline.hardware import Cluster
from fsdp_impl.harness.timeline.replay import replay

_POINTS = 600  # of the curve


class MemoryCurve(NamedTuple):
    """Memory over a rehearsed step: the fullest moment of each short span."""

    seconds: list[float]
    held: dict[str, list[int]]  # by kind
    phases: list[tuple[str, float]]  # with their beginnings


@dataclass(frozen=True)
class StepEstimate:
    """A rank's memory in a step of `run`, and its modelled time."""

    run: Workload
    memory: trace.Memory
    seconds: float
    waiting: float  # the part of it that communication does not hide


@dataclass(frozen=True)
class Fit:
    """How a run suits a GPU.

    Attributes:
        room: The bytes that tensors may take.
        change: The nearest run that fits, if this one does not and one was found.
        keeping: The run with `keep_gathered`, if it fits with memory to spare.
    """

    room: int
    fits: bool
    largest_batch: int
    change: StepEstimate | None
    keeping: StepEstimate | None


@dataclass(frozen=True)
class Estimate:
    """`step` and `curve` need a batch, and `fit` a GPU as well."""

    costs: Costs
    step: StepEstimate | None = None
    curve: MemoryCurve | None = None
    fit: Fit | None = None


def make_plan(job: Job, run: Workload, cluster: Cluster, *, judge_fit: bool) -> Estimate:
    """Rehearse `run`, and if it is to be judged against the cluster's GPU, others near it."""
    return apart(lambda: plan_here(job, run, cluster, judge_fit=judge_fit))


def plan_here(job: Job, run: Workload, cluster: Cluster, *, judge_fit: bool) -> Estimate:
    """`make_plan`, in a process that is there for it."""

    @cache
    def recorded(run: Workload) -> Rehearsal:
        gc.collect()
        gc.freeze()  # or every collection would go through the earlier traces
        return rehearse_here(job, run, cluster)

    def rehearse(run: Workload) -> Rehearsal:
        shortened = replace(run, microbatches=run.unlike_microbatches)
        if shortened == run:
            return recorded(run)
        return recorded(shortened).with_microbatches(run.microbatches, cluster)

    def step_of(run: Workload | None) -> StepEstimate | None:
        return None if run is None else _step(rehearse(run), cluster)

    asked = rehearse(run)
    if run.batch is None:
        return Estimate(asked.costs)
    fit = None
    if judge_fit:
        advisor = Advisor(rehearse, room := int(USABLE * cluster.gpu.memory))
        fits = advisor.fits(run)
        change = None if fits else advisor.smallest_change(run)
        keeping = advisor.keeping_gathered(run) if fits and run.keep_gathered is None else None
        fit = Fit(room, fits, advisor.largest_batch(run), step_of(change), step_of(keeping))
    return Estimate(asked.costs, step_of(run), _curve(asked, cluster), fit)


def _step(rehearsal: Rehearsal, cluster: Cluster) -> StepEstimate:
    run, entries = rehearsal.run, rehearsal.entries
    timeline = replay(entries, cluster)
    seconds, computing = timeline.seconds, timeline.computing
    if further := run.microbatches - run.unlike_microbatches:
        second = second_microbatch(entries)
        seconds += further * (timeline.ends[second.stop] - timeline.ends[second.start])
        computing += further * replay(entries[second], cluster).computing
    return StepEstimate(run, rehearsal.memory, seconds, seconds - computing)


def _curve(rehearsal: Rehearsal, cluster: Cluster) -> MemoryCurve:
    entries = rehearsal.entries
    timeline = replay(entries, cluster)
    width = timeline.seconds / _POINTS
    fullest: dict[int, dict[str, int]] = {}
    for index, held in trace.holdings(entries):
        span = int(timeline.ends[index] / width)
        if span not in fullest or sum(held.values()) > sum(fullest[span].values()):
            fullest[span] = dict(held)
    marks = zip(entries, timeline.ends, strict=True)
    return MemoryCurve(
        [span * width for span in fullest],
        {kind: [held[kind] for held in fullest.values()] for kind in trace.KINDS},
        [(entry.name, time) for entry, time in marks if isinstance(entry, trace.Mark)],
    )
