"""`clip_grad_norm_` against torch's on one process."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_impl import FSDPError, clip_grad_norm_, fully_shard
from support.engine import (
    Stack,
    assert_same_gradients,
    backward_both,
    meshes,
    on_mesh,
    shard_blocks,
    sharded_twins,
    twins,
    whole,
)


class WithScalar(Stack):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(3.0))  # on every rank, and counted once

    def forward(self, x):
        return super().forward(x) * self.scale


@meshes
def test_any_norm(ranks, shape):
    def body(mesh):
        exact = [1, 2, 3, math.inf]
        for reproducible, orders in ((False, [*exact, 0, 0.5, "inf", -math.inf]), (True, exact)):
            model, plain = sharded_twins(mesh, WithScalar, reproducible=reproducible)
            for order in orders:
                backward_both(model, plain)
                assert_same_gradients(model, plain)
                # To the bit, since the smallest element is what is left after a cancellation.
                for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                    theirs.grad.copy_(whole(ours.grad))
                norm = clip_grad_norm_(model.parameters(), 0.1, order)
                expected = nn.utils.clip_grad_norm_(plain.parameters(), 0.1, order)
                assert type(norm) is torch.Tensor
                torch.testing.assert_close(norm, expected, rtol=1e-12, atol=0)
                assert_same_gradients(model, plain)

    on_mesh(ranks, shape, body)


def test_a_nan_on_one_rank_reaches_all(ranks):
    def body():
        for order in (2, math.inf):
            model, plain = sharded_twins()
            backward_both(model, plain)
            if dist.get_rank() == 1:
                model.first.weight.grad.to_local()[0, 0] = math.nan
            with pytest.raises(FSDPError, match="is nan"):
                clip_grad_norm_(model.parameters(), 1.0, order, error_if_nonfinite=True)

    ranks(3, body)


def test_unsynced_gradients_and_torchs_own_clipping(ranks):
    def body():
        model, plain = sharded_twins()
        with model.no_sync():
            backward_both(model, plain)
        for clip in (clip_grad_norm_, nn.utils.clip_grad_norm_):
            limit = 0.1 if clip is clip_grad_norm_ else 0.01
            clip(model.parameters(), limit)
            nn.utils.clip_grad_norm_(plain.parameters(), limit)
            assert_same_gradients(model, plain)

    ranks(3, body)


def test_an_ignored_parameter_gives_every_rank_the_same_norm(ranks):
    def body():
        model, plain = twins()
        shard_blocks(model, ignored_params=set(model.head.parameters()))
        backward_both(model, plain)
        return clip_grad_norm_(model.parameters(), 0.01).item()

    assert len(set(ranks(3, body))) == 1


@pytest.mark.cpu_only
def test_the_norm_of_a_large_gradient_has_all_its_digits(ranks):
    def body():
        torch.manual_seed(0)
        model, whole = fully_shard(nn.Linear(1001, 2001)), torch.rand(2001, 1001)
        model.weight.grad = whole
        for order in 1, 2, 3:
            expected = torch.linalg.vector_norm(whole.double(), order).item()
            found = clip_grad_norm_(model.parameters(), math.inf, order).item()
            assert found == pytest.approx(expected, rel=2e-7)

    ranks(2, body)
