"""Set-up time, host time and collective calls for a 70B model, as one rank of up to 4,096."""

from dataclasses import replace
from functools import partial
from statistics import median

import pytest

from perf.ratios import Ratio
from perf.scale import WORLDS, measure, shard

pytestmark = pytest.mark.cpu_only


def test_host_time_does_not_grow_with_the_world(figures, record, rig):
    def prepare(world):
        return {world: shard(world)[1]}

    found = {world: measure(world) for world in WORLDS}
    preparations = (partial(prepare, world) for world in WORLDS)
    times = replace(rig, world=1).interleave(*preparations, seconds=0)
    for world, scale in found.items():
        cells = {
            "set-up": f"{scale.set_up:.2f} s",
            "host time": f"{median(times[world]):.2f} s",
            "Python calls": f"{scale.function_calls:,}",
            "collective calls": str(scale.traffic.calls.total()),
            "sent": f"{scale.traffic.sent.total() / 2**30:.0f} GiB",
        }
        figures.add("scale", f"1 of {world:,}", cells)
    record(times, WORLDS[-1])
    smallest, *others = WORLDS
    for world in others:
        assert found[world].traffic.calls == found[smallest].traffic.calls
        # Only padding is added, once there are more ranks than a weight has rows.
        assert Ratio.of(times[world], times[smallest]).median <= 1.3
