"""Which card a rank gets when the script has not chosen one."""

import os

import pytest
import torch
import torch.distributed as dist

from fsdp_impl import auto_shard
from support.engine import Stack

pytestmark = [pytest.mark.device_only, pytest.mark.quick]


@pytest.mark.parametrize(
    ("current", "expected"),
    [([0, 0], [0, 1]), ([1, 0], [1, 0])],
    ids=["asked before choosing", "chosen"],
)
def test_ranks_do_not_share_the_first_card(ranks, current, expected):
    if torch.accelerator.device_count() < 2:
        pytest.skip("it needs two cards")

    def body():
        # Any question about a GPU starts the runtime, on card 0, and torch takes that for a choice.
        assert os.environ["LOCAL_RANK"] == str(dist.get_rank())
        torch.set_default_device("cpu")
        torch.get_device_module(ranks.device).set_device(current[dist.get_rank()])
        model = auto_shard(Stack())
        model(torch.ones(7)).sum().backward()
        return model.head.bias.device.index, torch.accelerator.current_device_index()

    assert ranks(2, body) == [(card, card) for card in expected]
