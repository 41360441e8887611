"""A whole step, forward, backward and AdamW, beside FSDP2, FSDP1 and DDP."""

from statistics import median

import pytest
import torch

from fsdp_impl.harness.engines import FsdpImpl
from perf.contenders import OURS, RIVAL, Contender, Inductor, line_up
from perf.ratios import Ratio
from perf.workloads import SHAPES, distilgpt2

# The speed-up over FSDP2 that is needed on two CPU ranks. Anywhere else it is 1.
GOALS = {"deep": 1.6, "wide": 1.9, "busy": 1.25, "uneven": 1.9}
SECONDS = {"deep": 30, "busy": 120}


@pytest.fixture
def race(rig, figures, record):
    def run(row, job, contenders, seconds):
        times = rig.step_times(job, contenders, seconds)
        record(times, OURS)
        speed_ups = {name: Ratio.of(times[RIVAL], times[name]) for name in times}
        goal = GOALS.get(row, 1.0) if rig.device == "cpu" else 1.0
        cells = {
            "FSDP2's step": f"{median(times[RIVAL]) * 1e3:.0f} ms",
            OURS: f"{speed_ups[OURS]}",
            "goal": f"{goal:.2f}",
            **{
                n: f"{ratio.median:.2f}" for n, ratio in speed_ups.items() if n not in (OURS, RIVAL)
            },
            "rounds": str(len(times[OURS])),
        }
        figures.add("step-time", row, cells, {n: ratio.median for n, ratio in speed_ups.items()})
        assert speed_ups[OURS].high >= goal, f"{speed_ups[OURS]} times FSDP2's speed"

    return run


@pytest.mark.parametrize("shape", SHAPES)
def test_shape(race, shape):
    race(shape, SHAPES[shape], line_up(), seconds=SECONDS.get(shape, 45))


def test_bf16(race):
    race("wide, bf16", SHAPES["wide"], line_up(torch.bfloat16), seconds=30)


def test_distilgpt2(race):
    race("distilgpt2", distilgpt2(), line_up(), seconds=60)


@pytest.mark.parametrize("mode", ["reproducible", "compiled"])
def test_mode(rig, figures, record, mode):
    other = (
        Contender(FsdpImpl, reproducible=True) if mode == "reproducible" else Contender(Inductor)
    )
    contenders = {mode: other, OURS: line_up()[OURS], RIVAL: line_up()[RIVAL]}
    times = rig.step_times(SHAPES["wide"], contenders, seconds=30)
    record(times, mode)
    speed_up = Ratio.of(times[RIVAL], times[mode])
    cells = {
        "step": f"{median(times[mode]) * 1e3:.0f} ms",
        "time, against the default": f"{Ratio.of(times[mode], times[OURS])}",
        "speed-up over FSDP2": f"{speed_up}",
    }
    figures.add("modes", mode, cells)
    # Both pay for something else than speed, but neither may cost a multiple of FSDP2's step.
    assert speed_up.high >= 0.5
