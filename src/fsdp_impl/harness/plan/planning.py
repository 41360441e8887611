"""All that `plan` says about a run."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import NamedTuple

from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.plan.advice import USABLE, Advisor
from fsdp_impl.harness.plan.idle import Idle
from fsdp_impl.harness.plan.logits import Logits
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
_GAIN = 0.02  # of a step's time: the least that is worth memory

Progress = Callable[[Workload], None]  # is told of each run before it is rehearsed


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
    waiting: float  # the part of it in which the GPU does not compute
    on_host: int
    pinned: int
    logits: Logits


@dataclass(frozen=True)
class Fit:
    """How a run suits a GPU.

    Attributes:
        room: The bytes that tensors may take.
        change: The nearest run that fits, if this one does not and one was found.
        keeping: The run with `keep_gathered`, if memory is spare and that is faster.
        adapters: QLoRA on the same ranks and tokens, if `change` has others or offloads shards.
    """

    room: int
    fits: bool
    largest_batch: int
    change: StepEstimate | None
    keeping: StepEstimate | None
    adapters: StepEstimate | None


@dataclass(frozen=True)
class Estimate:
    """`step` and `curve` need a batch, and `fit` a GPU as well."""

    costs: Costs
    step: StepEstimate | None = None
    curve: MemoryCurve | None = None
    fit: Fit | None = None
    idle: Idle | None = None


def make_plan(
    job: Job, run: Workload, cluster: Cluster, *, judge_fit: bool, progress: Progress | None = None
) -> Estimate:
    """Rehearse `run`, and if it is to be judged against the cluster's GPU, others near it."""
    return apart(lambda: plan_here(job, run, cluster, judge_fit=judge_fit, progress=progress))


def plan_here(
    job: Job, run: Workload, cluster: Cluster, *, judge_fit: bool, progress: Progress | None = None
) -> Estimate:
    """`make_plan`, in a process that is there for it."""

    @cache
    def recorded(run: Workload) -> Rehearsal:
        if progress:
            progress(run)
        gc.collect()
        gc.freeze()  # or every collection would go through the earlier traces
        return rehearse_here(job, run, cluster)

    def rehearse(run: Workload) -> Rehearsal:
        shortened = replace(run, microbatches=run.unlike_microbatches)
        if shortened == run:
            return recorded(run)
        return recorded(shortened).with_microbatches(run.microbatches, cluster)

    asked = rehearse(run)
    if run.batch is None:
        return Estimate(asked.costs)
    step = _step(asked, cluster)
    fit = _fit(step, rehearse, cluster) if judge_fit else None
    return Estimate(asked.costs, step, _curve(asked, cluster), fit, asked.idle)


def _fit(step: StepEstimate, rehearse: Callable[[Workload], Rehearsal], cluster: Cluster) -> Fit:
    def step_of(run: Workload | None) -> StepEstimate | None:
        return None if run is None else _step(rehearse(run), cluster)

    run, room = step.run, int(USABLE * cluster.gpu.memory)
    advisor = Advisor(rehearse, room)
    change = keeping = adapters = None
    if not (fits := advisor.fits(run)):
        change = advisor.smallest_change(run)
        is_alike = change and (prod(change.mesh), change.seq_len) == (prod(run.mesh), run.seq_len)
        if not (change and is_alike and change.offload == run.offload):
            adapters = advisor.with_adapters(run)
    elif run.keep_gathered is None:
        keeping = step_of(advisor.keeping_gathered(run))
        keeping = keeping if keeping and keeping.seconds < (1 - _GAIN) * step.seconds else None
    return Fit(room, fits, advisor.largest_batch(run), step_of(change), keeping, step_of(adapters))


def _step(rehearsal: Rehearsal, cluster: Cluster) -> StepEstimate:
    run, entries = rehearsal.run, rehearsal.entries
    timeline = replay(entries, cluster)
    seconds, computing = timeline.seconds, timeline.computing
    if further := run.microbatches - run.unlike_microbatches:
        second = second_microbatch(entries)
        seconds += further * (timeline.ends[second.stop] - timeline.ends[second.start])
        computing += further * replay(entries[second], cluster).computing
    host = rehearsal.costs.on_host, rehearsal.costs.pinned
    return StepEstimate(
        run, rehearsal.memory, seconds, seconds - computing, *host, rehearsal.logits
    )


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
