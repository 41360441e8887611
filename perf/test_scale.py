"""Set-up time, host time and collective calls for a 70B model, as one rank of up to 4,096."""

import pytest

from perf.scale import WORLDS, measure

pytestmark = pytest.mark.cpu_only


def test_host_time_does_not_grow_with_the_world(figures, record, rig):
    found = {world: measure(world, rounds=max(1, round(2 * rig.effort))) for world in WORLDS}
    for world, scale in found.items():
        cells = {
            "set-up": f"{scale.set_up:.2f} s",
            "host time": f"{min(scale.passes):.2f} s",
            "Python calls": f"{scale.function_calls:,}",
            "collective calls": str(scale.traffic.calls.total()),
            "sent": f"{scale.traffic.sent.total() / 2**30:.0f} GiB",
        }
        figures.add("scale", f"1 of {world:,}", cells)
    record({world: scale.passes for world, scale in found.items()}, WORLDS[-1])
    smallest, *others = found.values()
    for scale in others:
        assert scale.traffic.calls == smallest.traffic.calls
        # Only padding is added, once there are more ranks than a weight has rows.
        assert min(scale.passes) <= 1.3 * min(smallest.passes)
