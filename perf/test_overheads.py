"""What the engine itself costs: for each unit, on a slow network, and to let ranks diverge."""

import time
from functools import partial
from statistics import median

import pytest

from fsdp_impl.comm.settings import using
from fsdp_impl.harness.engines import FsdpImpl
from perf.contenders import Contender
from perf.ratios import Ratio
from perf.slow_wire import Link, SlowWire
from perf.workloads import SHAPES, transformer

ENGINE = Contender(FsdpImpl)


@pytest.mark.slow
def test_cost_is_linear_in_units(rig, figures, record):
    jobs = {f"{count} units": transformer(64, count, tokens=32) for count in (24, 240)}
    few, many = jobs
    times = rig.interleave(
        lambda: {name: ENGINE.start(job, rig.device).step for name, job in jobs.items()}, seconds=15
    )
    record(times, many)
    growth = Ratio.of(times[many], times[few])
    cells = {name: f"{median(each) * 1e3:.0f} ms" for name, each in times.items()}
    figures.add("linear", "step", {**cells, "growth": f"{growth:.1f}"})
    # The larger model is also too large to stay gathered, or in the caches. Quadratic would be 100.
    assert growth.low <= 15


@pytest.mark.slow
@pytest.mark.cpu_only
def test_communication_hides_behind_compute(rig, figures, record):
    def prepare():
        with using(wire=partial(SlowWire, link := Link())):
            training = ENGINE.start(SHAPES["busy"], rig.device)
        training.passes()
        link.launches, start = 0, time.perf_counter()
        training.passes()
        # Half the time of the passes in all, so that on any machine there is room to hide it.
        delay = (time.perf_counter() - start) / 2 / link.launches

        def step(delay, blocking):
            link.delay, link.blocking = delay, blocking
            training.step()

        return {
            "no delay": partial(step, 0, False),
            "delayed": partial(step, delay, False),
            "delayed and blocking": partial(step, delay, True),
        }

    times = rig.interleave(prepare, seconds=45)
    record(times, "delayed")
    prompt, delayed, blocking = times.values()
    full_cost = median(blocking) - median(prompt)
    saved = [slow - fast for slow, fast in zip(blocking, delayed, strict=True)]
    hidden = Ratio.of(saved, [full_cost] * len(saved))
    cells = {name: f"{median(each) * 1e3:.0f} ms" for name, each in times.items()}
    figures.add("overlap", "busy", {**cells, "share of the delay hidden": f"{hidden:.0%}"})
    assert full_cost > 0.1 * median(prompt), "the delay had no effect, so this shows nothing"
    assert hidden.median >= 0.5


@pytest.mark.parametrize("shape", ["deep", pytest.param("wide", marks=pytest.mark.slow)])
def test_cost_of_letting_ranks_diverge(rig, figures, record, shape):
    def prepare():
        # One model takes both turns, so that where it lies in memory favours neither.
        training = ENGINE.start(SHAPES[shape], rig.device)

        def step(static):
            training.engine.model.set_static_graph(static)
            training.step()

        return {"default": partial(step, False), "static graph": partial(step, True)}

    times = rig.interleave(prepare, seconds=30, tight=1.03)
    record(times, "default")
    ratio = Ratio.of(*times.values())
    cost = Ratio(*(value - 1 for value in ratio))
    cells = {name: f"{median(each) * 1e3:.1f} ms" for name, each in times.items()}
    pairs = str(len(times["default"]))
    figures.add("divergence", shape, {**cells, "cost": f"{cost:+.1%}", "pairs": pairs})
    assert cost.low <= 0.03
