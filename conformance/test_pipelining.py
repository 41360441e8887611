"""Sharded stages in torch's pipeline schedules."""

import pytest
import torch
from torch import nn
from torch.distributed import pipelining

from fsdp_impl import auto_shard
from support.engine import Block, assert_same_gradients, batch, make_mesh, twins

pytestmark = pytest.mark.cpu_only  # ranks that share a card cannot send activations over gloo


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
def test_two_stages_on_two_replicas(ranks, schedule):
    def body():
        mesh = make_mesh((2, 2), ("pipeline", "data"))
        place, replica = mesh.get_coordinate()
        stages, plain = twins(
            lambda: nn.Sequential(*(nn.Sequential(Block(), Block()) for _ in "ab"))
        )
        auto_shard(stages[place], mesh=mesh["data"])
        group = mesh["pipeline"].get_group()
        stage = pipelining.PipelineStage(stages[place], place, 2, torch.device("cpu"), group=group)
        runner = getattr(pipelining, schedule)(stage, 2, loss_fn=nn.functional.mse_loss)
        for step in range(2):
            stages.zero_grad(), plain.zero_grad()
            if place:
                runner.step(target=batch(9))
            else:
                runner.step(batch(2 * step + replica))
            for other in range(2):
                (nn.functional.mse_loss(plain(batch(2 * step + other)), batch(9)) / 2).backward()
            assert_same_gradients(stages[place], plain[place])

    ranks(4, body)
