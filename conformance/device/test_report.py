"""On a device the report goes by events, and waits for none."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fsdp_impl
from fsdp_impl.comm.side_streams import SideWork
from support import wires
from support.device import host_waits
from support.engine import LIKE_A_LARGE_MODEL, Stack, batch, sgd, shard_blocks

pytestmark = [pytest.mark.device_only, pytest.mark.quick]


class TimedEvent:
    """The simulated accelerator has no clock. This one is CUDA's in what it refuses."""

    seconds_ahead = 0  # of the host's clock

    def __init__(self, enable_timing):
        self._event = torch.Event("sim")
        self.query = self._event.query

    def record(self, stream):
        self._event.record(stream)
        self._at = time.monotonic() + TimedEvent.seconds_ahead

    def elapsed_time(self, end):
        assert self.query() and end.query(), "both must be complete"
        return 1000 * (end._at - self._at)


def start(device):
    if device == "sim":
        mock.patch.object(torch.sim, "Event", TimedEvent).start()
    wires.use_sizes(LIKE_A_LARGE_MODEL)
    fsdp_impl.install(report_every=2)
    model, x = shard_blocks(Stack()), batch(dist.get_rank(), torch.float32)
    optimizer = sgd(model.parameters())

    def step():
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return model, step


def test_no_step_makes_the_host_wait(ranks):
    def body():
        model, step = start(ranks.device)
        with host_waits() as waits:
            found = [(step(), fsdp_impl.step_stats(model)) for _ in range(6)]
        assert waits == []
        torch.accelerator.synchronize()
        last = fsdp_impl.step_stats(model)
        assert last.step == 6 and 0 < last.waiting_seconds < last.seconds
        assert 0 < last.peak_bytes < 1 << 28
        for stats in filter(None, [*(stats for _, stats in found), last]):
            assert stats.loss == found[stats.step - 1][0].item()

    ranks(ranks.native(2), body)


@pytest.mark.sim_only
def test_it_names_a_slow_device_whose_host_keeps_up(ranks):
    def body():
        def compute_for_an_hour(*_):
            TimedEvent.seconds_ahead += 3600

        def wait(work, original=SideWork.wait):
            original(work)
            TimedEvent.seconds_ahead += 3600 * (dist.get_rank() != 1)

        model, step = start(ranks.device)
        mock.patch.object(SideWork, "wait", wait).start()
        if dist.get_rank() == 1:
            model.blocks[1].register_forward_hook(compute_for_an_hour)
        for _ in range(6):
            step()
        return fsdp_impl.step_stats(model)

    for stats in ranks(ranks.native(3), body):
        assert stats.slowest_rank == 1 and stats.slowest_by > 3000


@pytest.mark.sim_only
def test_a_step_can_still_be_captured(ranks):
    def body():
        model, step = start(ranks.device)
        model.set_static_graph()
        step(), step(), step()
        with torch.sim.capture():
            step()
            fsdp_impl.step_stats(model)
        assert fsdp_impl.step_stats(model).step == 3

    ranks(ranks.native(2), body)
