"""`reproducible=True`: the same bits on any mesh, and in one plain process."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from fsdp_impl import MixedPrecision, clip_grad_norm_
from support import wires
from support.engine import (
    LIKE_A_LARGE_MODEL,
    Stack,
    batch,
    on_mesh,
    shard_blocks,
    twins,
    whole,
)

SHAPES = [(1,), (2,), (3,), (4,), (2, 2)]
MICROBATCHES = 12


class Model(Stack):
    def __init__(self):
        super().__init__(depth=2)
        self.scale = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, x, route=None):
        return super().forward(x, route) * self.scale


def plain_loss(model, index):
    return model(batch(index, torch.float32)).float().square().mean()


def routed_loss(model, index):
    route = [(0, 1), (1,), (), (1, 0), (0,)][index % 5]
    return model(batch(index, torch.float32), route).square().mean()


def train(mesh, steps, loss, *, clip=False, reproducible=True, make=Model, **options):
    """Without a mesh, one plain process."""
    model, _ = twins(make, torch.float32)
    world, rank = (mesh.size(), dist.get_rank()) if mesh else (1, 0)
    if mesh:
        shard_blocks(model, mesh, grad_reduction="sum", reproducible=reproducible, **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=True)
    for step in range(steps):
        for index in range(rank, MICROBATCHES, world):
            with model.no_sync() if mesh and index < world else nullcontext():
                loss(model, step * MICROBATCHES + index).backward()
        if clip:
            clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([whole(param).detach().flatten().cpu() for param in model.parameters()])


def assert_all_equal(results):
    assert results[0].isfinite().all()
    assert [torch.equal(result, results[0]) for result in results] == [True] * len(results)


@pytest.mark.parametrize(
    ("steps", "shapes"),
    [(10, SHAPES), pytest.param(100, SHAPES, marks=pytest.mark.slow)],
    ids=["10 steps", "100 steps"],
)
def test_every_mesh_equals_one_process(ranks, steps, shapes):
    expected = ranks(1, train, None, steps, plain_loss)[0]
    results = [on_mesh(ranks, shape, train, steps, plain_loss, timeout=300)[0] for shape in shapes]
    assert_all_equal([expected, *results])


def test_the_default_mode_does_not(ranks):
    expected = ranks(1, train, None, 3, plain_loss)[0]
    default = on_mesh(ranks, (3,), lambda mesh: train(mesh, 3, plain_loss, reproducible=False))[0]
    assert not torch.equal(default, expected)
    torch.testing.assert_close(default, expected)


def test_ranks_on_different_paths_equal_one_process(ranks):
    def body(mesh):
        wires.use(wire=wires.HostileWire)
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        return train(mesh, 3, routed_loss)

    expected = ranks(1, train, None, 3, routed_loss)[0]
    assert_all_equal([expected, *(on_mesh(ranks, shape, body)[0] for shape in SHAPES[2:])])


class Recomputing(Model):
    def forward(self, x):
        x = self.first(x)
        for block in (*self.blocks, self.blocks[0]):
            x = checkpoint(block, x, use_reentrant=True)
        return self.head(self.blocks[1](x))


@pytest.mark.parametrize(
    "options",
    [
        {"clip": True},
        {"clip": True, "mp_policy": MixedPrecision(torch.bfloat16)},
        {"make": Recomputing, "reshard_after_forward": True},
        {"loss": lambda model, index: plain_loss(model, index) + plain_loss(model, index + 99)},
    ],
    ids=["clipping", "bf16", "reentrant checkpoints", "two forwards"],
)
def test_meshes_agree_with_each_other(ranks, options):
    def body(mesh):
        return train(mesh, 3, **{"loss": plain_loss, **options})

    assert_all_equal([on_mesh(ranks, shape, body)[0] for shape in SHAPES])
