"""Never slower or larger than FSDP2, nor than the ratios recorded for this device model."""

import math
from dataclasses import replace

import pytest
import torch

from fsdp_impl.harness.launch import devices
from perf import everyday, gate
from perf.contenders import OURS, RIVAL, line_up
from perf.figures import device_model
from perf.workloads import MLPS_OF_32_MIB, SHAPES, transformer

# The CPU's shapes leave a GPU waiting for the host, so it also gets one that keeps it busy.
TIMED = {
    "deep": (SHAPES["deep"], None),
    "wide": (SHAPES["wide"], None),
    "large-bf16": (transformer(width=2048, blocks=8, tokens=4096, heads=16), torch.bfloat16),
}


def pytest_generate_tests(metafunc):
    device = metafunc.config.getoption("--device")
    cards = devices.count(device) if device == "cuda" else min(2, devices.count(device))
    timed = metafunc.function is not test_gate_on_memory
    rigs = gate.rigs(device, cards, timed=timed)
    if metafunc.function is test_gate_on_everyday_jobs:
        rigs = dict([max(rigs.items(), key=lambda each: (not each[1].fake, each[1].world))])
    effort = metafunc.config.getoption("--effort")
    metafunc.parametrize(
        ("mode", "rig"),
        [pytest.param(name, replace(rig, effort=effort), id=name) for name, rig in rigs.items()],
    )
    if "shape" in metafunc.fixturenames:
        metafunc.parametrize("shape", list(TIMED) if device == "cuda" else ["deep", "wide"])


@pytest.fixture
def judge(pytestconfig, figures, mode, rig):
    baselines = gate.Baselines(device_model(rig.device))

    def run(quantity, ratio, aim=1, **options):
        name = f"{mode}, {quantity}"
        record = pytestconfig.getoption("--record-baseline")
        found = baselines.judge(name, ratio, record=record, **options)
        cells = {"against FSDP2": f"{ratio}", "baseline": f"{baselines.get(name) or 'none'}"}
        cells["aim"] = f"{aim:.2f}, {'met' if ratio.median <= aim else 'missed'}"
        figures.add("gate", name, {**cells, "verdict": "fails" if found else "passes"})
        return [f"{name}: {objection}" for objection in found]

    return run


def test_gate_on_time(judge, rig, shape):
    job, dtype = TIMED[shape]
    contenders = line_up(dtype)
    ratio = gate.time_ratio(rig, job, contenders[OURS], contenders[RIVAL], seconds=12)
    assert not judge(f"time of {shape}", ratio, aim=1 if shape == "large-bf16" else gate.AIM)


def test_gate_on_memory(judge, rig):
    contenders = line_up(same_malloc=False)
    ratio = gate.memory_ratio(rig, MLPS_OF_32_MIB, contenders[OURS], contenders[RIVAL])
    assert not judge("memory", ratio)


def test_gate_on_everyday_jobs(judge, rig, tmp_path):
    pytest.importorskip("transformers")
    groups = {name: job.group for name, job in everyday.JOBS.items() if job.group}
    speed_ups = everyday.measure(rig, everyday.SMALL, list(groups), tmp_path, ends_early=False)
    ratios = gate.grouped_ratios(speed_ups, groups)
    # test_everyday.py holds each job to its goal. Here a group must only not fall back.
    found = [judge(f"everyday {group}", ratios[group], most=math.inf) for group in ratios]
    assert not any(found)
