"""A rank's work in a step does not grow with the number of ranks."""

import pytest

from perf.scale import WORLDS, measure

pytestmark = pytest.mark.cpu_only


def test_calls_and_host_work_are_the_same_on_8_and_4096_ranks(monkeypatch):
    monkeypatch.setenv("FSDP_IMPL_TRANSPORT", "collective")
    layers = 4
    smallest, *others = (measure(world, layers) for world in WORLDS)
    assert smallest.traffic.calls["reduce-scatter"] == layers + 2  # the root in halves
    assert layers + 2 <= smallest.traffic.calls["all-gather"] <= 2 * layers + 2
    for scale in others:
        assert scale.traffic.calls == smallest.traffic.calls
        # Only padding is added, once there are more ranks than a weight has rows.
        assert scale.function_calls <= 1.1 * smallest.function_calls


def test_the_measure_sees_work_that_does_grow(monkeypatch):
    monkeypatch.setenv("FSDP_IMPL_TRANSPORT", "direct")  # a message for each peer
    few, many = (measure(world, layers=1) for world in (2, 32))
    assert many.function_calls > 1.1 * few.function_calls
