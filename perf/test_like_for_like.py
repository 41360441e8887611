"""The README's figures: speed and memory, with one and the same malloc setting for every engine."""

from statistics import median

import pytest

from perf.contenders import OURS, RIVAL, line_up
from perf.ratios import Ratio
from perf.workloads import MLPS_OF_32_MIB, SHAPES

pytestmark = pytest.mark.cpu_only

CONTENDERS = line_up(same_malloc=True)
SECONDS = {"deep": 15, "wide": 24, "busy": 54}


@pytest.mark.parametrize("shape", SECONDS)
def test_speed(rig, figures, record, shape):
    times = rig.step_times(SHAPES[shape], CONTENDERS, SECONDS[shape])
    record(times, OURS)
    speed_ups = {name: Ratio.of(times[RIVAL], each) for name, each in times.items()}
    cells = {name: f"{ratio.median:.2f}" for name, ratio in speed_ups.items()}
    cells[OURS] = f"{speed_ups[OURS]}"
    cells[RIVAL] = f"1 ({median(times[RIVAL]) * 1e3:.0f} ms a step)"
    figures.add("like-for-like", f"Speed, {shape} transformer", cells)
    assert speed_ups[OURS].high >= 1, f"{speed_ups[OURS]} times FSDP2's speed"


def test_memory(rig, figures):
    peaks = rig.peak_memory(MLPS_OF_32_MIB, CONTENDERS, launches=3, held=False)
    mib = {name: [peak / 2**20 for peak in each] for name, each in peaks.items()}
    cells = {name: f"{median(x):.0f} ({min(x):.0f} to {max(x):.0f})" for name, x in mib.items()}
    figures.add("like-for-like", "Peak MiB a rank, MLPs", cells)
    assert min(mib[OURS]) > 256, "the meter missed the shards or their gradients"
    assert median(mib[OURS]) <= median(mib[RIVAL])
