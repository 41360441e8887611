"""Models that are sharded apart, and meet in one graph."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_impl import FSDPError
from support.engine import (
    Block,
    assert_same_gradients,
    backward_both,
    batch,
    each_path,
    meshes,
    on_mesh,
    shard_blocks,
    twins,
)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, route, between=None):
        for index in route:
            x = self.blocks[index](x)
            x = x if between is None else between(x)
        return x * 1


def pairs(mesh, **options):
    models, plain = twins(lambda: nn.ModuleList([Routed(), Routed()]))
    for model in models:
        shard_blocks(model, mesh, **options)
    return models, plain


def in_turns(models, index):
    """Each model twice, on routes that differ by rank and step, and that may be empty."""
    draw = random.Random(index)
    x = batch(index).requires_grad_()
    for model in [*models] * 2:
        x = model(x, [block for block in range(3) if draw.random() < 0.6])
    return x.square().mean()


@meshes
@pytest.mark.parametrize("frozen", [None, 1])
def test_roots_take_turns_on_different_paths(ranks, shape, frozen):
    def body(mesh):
        for _ in each_path():
            models, plain = pairs(mesh)
            for each in (models, plain) if frozen else ():
                each[frozen].requires_grad_(False)
            for step in range(4):
                backward_both(models, plain, step, in_turns)
                assert_same_gradients(models, plain)

    on_mesh(ranks, shape, body)


def test_autograd_grad_adds_up_the_turns(ranks):
    def body(mesh):
        models, plain = pairs(mesh, reshard_after_forward=True)
        losses = (
            in_turns(models, dist.get_rank()),
            sum(in_turns(plain, rank) for rank in range(3)) / 3,
        )
        for each, loss in zip((models, plain), losses, strict=True):
            params = list(each.parameters())
            found = torch.autograd.grad(loss, params, allow_unused=True)
            assert all(param.grad is None for param in params)
            for param, gradient in zip(params, found, strict=True):
                param.grad = gradient
        assert_same_gradients(models, plain)

    on_mesh(ranks, (3,), body)


def test_one_root_calls_another(ranks):
    def nested(models, index):
        outer, inner = models
        return outer(batch(index), [0, 1, 2], lambda x: inner(x, [1, 0])).square().mean()

    def body(mesh):
        for _ in each_path():
            models, plain = pairs(mesh)
            for step in range(3):
                backward_both(models, plain, step, nested)
                assert_same_gradients(models, plain)

    on_mesh(ranks, (3,), body)


def test_one_rank_keeps_an_old_graph(ranks):
    def body(mesh):
        models, plain = pairs(mesh)
        kept = [models[1](batch(0), [0])]
        del kept[: dist.get_rank()]
        backward_both(models, plain, 0, lambda m, i: m[1](m[0](batch(i), [0]), [0]).sum())
        assert_same_gradients(models, plain)

    on_mesh(ranks, (2,), body)


def test_reproducible_mode_refuses_a_second_turn(ranks):
    def body(mesh):
        models, _ = pairs(mesh, reproducible=True)
        x = batch(0)
        for block in 0, 1:
            for model in models:
                x = model(x, [block])
        with pytest.raises(FSDPError, match="one parent module"):
            x.sum().backward()

    on_mesh(ranks, (2,), body)
