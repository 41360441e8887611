"""All that a script does besides its training step, beside FSDP2."""

from functools import partial

import pytest
from torch.distributed import fsdp

import fsdp_impl
from perf.contenders import OURS, RIVAL
from perf.everyday import JOBS, SIZES, Script
from perf.ratios import Ratio

pytestmark = pytest.mark.cpu_only

GOALS = dict.fromkeys(JOBS, 1.0) | dict.fromkeys(
    ("torch's clip_grad_norm_", "evaluation", "generate"), 1.5
)


def test_everyday_jobs(rig, figures, tmp_path):
    pytest.importorskip("transformers")

    def prepare(size, name, engine):
        script = Script(engine, size, tmp_path / size / name)
        return {(job, name): make(script) for job, make in JOBS.items()}

    speed_ups = {job: {} for job in JOBS}
    for size in SIZES:
        teams = partial(prepare, size, OURS, fsdp_impl), partial(prepare, size, RIVAL, fsdp)
        times = rig.interleave(*teams, seconds=0.02, launches=2)
        for job in JOBS:
            speed_ups[job][size] = Ratio.of(times[job, RIVAL], times[job, OURS])
    behind = []
    for job, by_size in speed_ups.items():
        cells = {size: f"{ratio}" for size, ratio in by_size.items()}
        figures.add("everyday", job, cells | {"goal": f"{GOALS[job]}"})
        behind += [f"{job}, {size}" for size, ratio in by_size.items() if ratio.high < GOALS[job]]
    assert behind == []
