"""What the live report costs."""

import logging
import os
from functools import partial
from statistics import median

import pytest

import fsdp_impl
from fsdp_impl.harness.engines import FsdpImpl
from fsdp_impl.report import steps
from perf.contenders import Contender
from perf.ratios import Ratio
from perf.workloads import SHAPES
from support.wires import channel_of


@pytest.mark.parametrize("shape", ["deep", pytest.param("wide", marks=pytest.mark.slow)])
def test_cost_of_the_report(rig, record, shape, tmp_path, capsys):
    def prepare():
        os.environ["FSDP_IMPL_REPORT_TO"] = str(tmp_path)
        logging.getLogger("fsdp_impl").addHandler(logging.FileHandler(tmp_path / "log"))
        fsdp_impl.install(report_every=10)
        # One model takes both turns, so that where it lies in memory favours neither.
        training = Contender(FsdpImpl).start(SHAPES[shape], rig.device)
        channel = channel_of(training.engine.model)
        of_a_silent_rank = channel.riders

        def step(reporting):
            steps.meter.is_on = steps.reporter.is_wanted = reporting
            if not reporting:  # or the ranks would set each other measuring again
                channel.riders = channel.heard = of_a_silent_rank
            training.step()
            assert steps.meter.is_on == reporting

        training.step()
        return {"reporting": partial(step, True), "silent": partial(step, False)}

    times = rig.interleave(prepare, seconds=40, tight=1.015)
    record(times, "reporting")
    cost = Ratio(*(value - 1 for value in Ratio.of(*times.values())))
    with capsys.disabled():
        print(f"\n{shape}: the report adds {cost:+.1%} to {median(times['silent']) * 1e3:.1f} ms")
    assert ", step 10: " in (tmp_path / "log").read_text()
    assert cost.low <= 0.01
