"""A whole step, forward, backward and AdamW, beside FSDP2, FSDP1 and DDP on the same allocator."""

from dataclasses import replace
from statistics import median

import pytest
import torch

from fsdp_impl.harness.engines import FsdpImpl
from perf import slow_link
from perf.contenders import (
    KEEPING,
    OURS,
    RIVAL,
    BucketingInductor,
    Contender,
    Inductor,
    OverCollectives,
    line_up,
    line_up_with_keeping,
)
from perf.ratios import Ratio
from perf.workloads import SHAPES, distilgpt2

# The speed-up over FSDP2 that is needed on two CPU ranks. Anywhere else it is 1.
GOALS = {"deep": 2.8, "wide": 2.0, "uneven": 1.9}  # busy must be no slower than DDP
GOALS_OVER_COLLECTIVES = {"deep": 2.7, "wide": 1.35, "uneven": 1.35}
GOAL_ON_A_SLOW_LINK = 2.1
SECONDS = {"deep": 15, "busy": 45}
MODES = {
    "reproducible": Contender(FsdpImpl, reproducible=True),
    "compiled": Contender(Inductor),
    "compiled, with bucketing": Contender(BucketingInductor),
}


@pytest.fixture
def tabulate(figures, record):
    """Adds a row, and gives the speed-up of `ours` over FSDP2."""

    def add(table, row, times, ours=OURS):
        record(times, ours)
        speed_ups = {name: Ratio.of(times[RIVAL], times[name]) for name in times}
        cells = {ours: f"{speed_ups[ours]}"}
        cells |= {
            n: f"{each.median:.2f}" for n, each in speed_ups.items() if n not in (ours, RIVAL)
        }
        cells["FSDP2's step"] = f"{median(times[RIVAL]) * 1e3:.0f} ms"
        figures.add(table, row, cells, {name: each.median for name, each in speed_ups.items()})
        return speed_ups[ours]

    return add


@pytest.mark.parametrize("shape", SHAPES)
def test_shape(rig, tabulate, shape):
    times = rig.step_times(SHAPES[shape], line_up(), SECONDS.get(shape, 21))
    speed_up = tabulate("step-time", shape, times)
    assert speed_up.high >= (GOALS.get(shape, 1) if rig.device == "cpu" else 1), f"{speed_up}"
    if shape == "busy" and rig.device == "cpu":
        over_ddp = Ratio.of(times["DDP"], times[OURS])
        assert over_ddp.high >= 1, f"{over_ddp} times DDP's speed"


@pytest.mark.cpu_only
@pytest.mark.parametrize("shape", GOALS_OVER_COLLECTIVES)
def test_shape_over_collectives(rig, tabulate, shape):
    contenders = {OURS: Contender(OverCollectives, same_malloc=True), RIVAL: line_up()[RIVAL]}
    times = rig.step_times(SHAPES[shape], contenders, seconds=12)
    speed_up = tabulate("collective", shape, times)
    assert speed_up.high >= GOALS_OVER_COLLECTIVES[shape], f"{speed_up}"


def test_keep_gathered(rig, tabulate):
    times = rig.step_times(SHAPES["wide"], line_up_with_keeping(), 21)
    tabulate("keeping", "wide", times, KEEPING)
    over_ddp = Ratio.of(times["DDP"], times[KEEPING])
    assert over_ddp.high >= 1, f"{over_ddp} times DDP's speed"


@pytest.mark.cpu_only
def test_keep_gathered_on_a_slow_link(rig, tabulate):
    if reason := slow_link.why_not():
        pytest.skip(f"LEFT OUT: the slow link needs unshare, ip, tc and their rights: {reason}")
    times = slow_link.step_times("wide", 24 * rig.effort)
    speed_up = tabulate("keeping", "wide, 2 Gbit/s", times, KEEPING)
    over_ddp = Ratio.of(times["DDP"], times[KEEPING])
    assert speed_up.high >= GOAL_ON_A_SLOW_LINK, f"{speed_up} times FSDP2's speed"
    assert over_ddp.median > 1, f"{over_ddp} times DDP's speed"


@pytest.mark.slow
def test_bf16(rig, tabulate):
    times = rig.step_times(SHAPES["wide"], line_up(torch.bfloat16), 30)
    assert tabulate("step-time", "wide, bf16", times).high >= 1


@pytest.mark.slow
def test_distilgpt2(rig, tabulate):
    times = rig.step_times(distilgpt2(), line_up(), 60)
    assert tabulate("step-time", "distilgpt2", times).high >= 1


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_mode(rig, figures, record, mode):
    contenders = {
        mode: replace(MODES[mode], same_malloc=True),
        OURS: line_up()[OURS],
        RIVAL: line_up()[RIVAL],
    }
    times = rig.step_times(SHAPES["wide"], contenders, seconds=15)
    record(times, mode)
    speed_up = Ratio.of(times[RIVAL], times[mode])
    cells = {
        "step": f"{median(times[mode]) * 1e3:.0f} ms",
        "time, against the default": f"{Ratio.of(times[mode], times[OURS])}",
        "speed-up over FSDP2": f"{speed_up}",
    }
    figures.add("modes", mode, cells)
    # Each pays for something else than speed, but none may cost a multiple of FSDP2's step.
    assert speed_up.high >= 0.5
