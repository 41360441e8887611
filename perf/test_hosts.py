"""Hosts on a slow network: bytes that cross it, speed and memory, beside FSDP2 and tuned HSDP."""

from statistics import median
from typing import NamedTuple

import pytest
import torch

from fsdp_impl.harness.jobs.job import Job
from perf.across_hosts import HSDP, line_up, on_hosts
from perf.contenders import OURS, RIVAL
from perf.ratios import Ratio
from perf.workloads import MLPS_OF_32_MIB, SHAPES, transformer, with_adapters, with_float32_products
from support.hosts import why_not

pytestmark = pytest.mark.cpu_only

MEGABITS = 400
MIB = 1 << 20


class Case(NamedTuple):
    """A job on two hosts of two ranks, with its goals."""

    job: Job
    microbatches: int
    keep_gathered: str | None
    most_bytes: float  # for each parameter
    least_speed_up: float  # over FSDP2


WIDE = with_float32_products(SHAPES["wide"])
LORA = with_float32_products(with_adapters(SHAPES["wide"], rank=16))
NARROW = with_float32_products(transformer(240, blocks=4, tokens=32))  # 6 and 8 ranks cut it evenly

DEFAULTS = "4 microbatches, defaults"
CASES = {
    DEFAULTS: Case(WIDE, 4, None, 3.3, 2.4),
    '1 microbatch, "auto"': Case(WIDE, 1, "auto", 3.3, 1.7),
    'LoRA, 4 microbatches, "auto"': Case(LORA, 4, "auto", 0.2, 7),
}


@pytest.fixture(autouse=True)
def _needs_namespaces():
    if reason := why_not():
        pytest.skip(f"LEFT OUT: {reason}")


def bytes_a_parameter(hosts, ranks_each, job, contenders):
    with torch.device("meta"):
        parameters = sum(param.numel() for param in job.model().parameters())
    with on_hosts(hosts, ranks_each) as rig:
        return {name: sent / parameters for name, sent in rig.bytes_sent(job, contenders).items()}


def cells_of(sent, goal):
    return {name: f"{each:.2f}" for name, each in (sent | {"goal": goal}).items()}


@pytest.mark.parametrize("name", CASES)
def test_bytes(figures, name):
    case = CASES[name]
    sent = bytes_a_parameter(2, 2, case.job, line_up(case.microbatches, case.keep_gathered))
    figures.add("hosts-bytes", f"2 hosts of 2, {name}", cells_of(sent, case.most_bytes))
    assert 0 < sent[OURS] <= case.most_bytes


@pytest.mark.parametrize(
    ("hosts", "ranks_each", "keep_gathered"),
    [(2, 3, None), (3, 2, None), (4, 2, None), (3, 1, "auto"), (3, 1, None)],
)
def test_bytes_on_other_numbers_of_hosts_and_ranks(figures, hosts, ranks_each, keep_gathered):
    sent = bytes_a_parameter(hosts, ranks_each, NARROW, line_up(4, keep_gathered))
    least = 6 * (hosts - 1) / hosts
    options = DEFAULTS.replace("defaults", '"auto"') if keep_gathered else DEFAULTS
    row = f"{hosts} hosts of {ranks_each}, {options}"
    figures.add("hosts-bytes", row, cells_of(sent, 1.1 * least))
    # The rivals send what NCCL's rings would, so the comparison is fair.
    ranks = hosts * ranks_each
    assert sent[RIVAL] == pytest.approx((4 * 4 + 4) * (ranks - 1) / ranks, rel=0.03)
    assert sent[HSDP] == pytest.approx(8 * (hosts - 1) / hosts, rel=0.03)
    if ranks_each == 1 and not keep_gathered:  # its gradients take all that FSDP2 would spend
        least *= 2  # so weights cross once for each microbatch
    assert sent[OURS] == pytest.approx(least, rel=0.1)


@pytest.mark.parametrize("name", CASES)
def test_speed(rig, figures, record, name):
    case = CASES[name]
    contenders = line_up(case.microbatches, case.keep_gathered)
    with on_hosts(2, 2, MEGABITS, rig.effort) as hosts:
        times = hosts.step_times(case.job, contenders, seconds=30, launches=1)
    record(times, OURS)
    speed_up, over_hsdp = (Ratio.of(times[rival], times[OURS]) for rival in (RIVAL, HSDP))
    cells = {
        OURS: f"{speed_up}",
        "goal": f"{case.least_speed_up:.1f}",
        HSDP: f"{Ratio.of(times[RIVAL], times[HSDP])}",
        "FSDP2's step": f"{median(times[RIVAL]):.2f} s",
    }
    figures.add("hosts-speed", name, cells)
    assert speed_up.high >= case.least_speed_up, f"{speed_up} times FSDP2's speed"
    if name == DEFAULTS:
        assert over_hsdp.high >= 1, f"{over_hsdp} times tuned HSDP's speed"


@pytest.mark.parametrize(
    ("hosts", "keep_gathered", "most"), [(1, 0, 0.6), (2, 0, 0.6), (2, None, 1.0)]
)
def test_peak_memory_under_no_sync(figures, hosts, keep_gathered, most):
    contenders = line_up(2, keep_gathered, same_malloc=False)
    with on_hosts(hosts, 4 // hosts) as rig:
        peaks = {name: peak for name, [peak] in rig.peak_memory(MLPS_OF_32_MIB, contenders).items()}
    ratio = peaks[OURS] / peaks[RIVAL]
    cells = {name: f"{peak / MIB:.0f} MiB" for name, peak in peaks.items()}
    options = "defaults" if keep_gathered is None else f"keep_gathered={keep_gathered}"
    row = f"{hosts} host{'s' * (hosts > 1)} of {4 // hosts}, {options}"
    figures.add("hosts-memory", row, cells | {"against FSDP2": f"{ratio:.2f}", "goal": f"{most}"})
    assert peaks[OURS] > 128 * MIB, "the meter missed the shards or their gradients"
    assert ratio <= most
