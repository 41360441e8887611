"""Sharding on top of tensor parallelism."""

import math

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from fsdp_impl import clip_grad_norm_, fully_shard, unsharded
from support import wires
from support.engine import (
    Block,
    Stack,
    accumulate_both,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    batch,
    each_path,
    make_mesh,
    shard_blocks,
    train_both,
    twins,
)


def parallel_twins(mesh):
    model, plain = twins(lambda: Stack(depth=2, block=lambda: Block(hidden=12)))
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model, plain


def loss_that_reads_a_weight(model, index):
    return (model(batch(index)) * (batch(index) @ model.blocks[0].up.weight.T)).square().mean()


@pytest.mark.parametrize("shape", [(2, 2), (2, 2, 2)], ids=["fsdp x tp", "hsdp x tp"])
def test_equals_one_process(ranks, shape):
    def body():
        full = make_mesh(shape, ("replicate", "shard", "tp"))
        mesh = full[full.mesh_dim_names[:-1]]
        for _ in each_path():
            model, plain = parallel_twins(full["tp"])
            train_both(shard_blocks(model, mesh), plain, steps=2, mesh=mesh)

        with model.no_sync():
            backward_both(model, plain, mesh=mesh)
        backward_both(model, plain, 1, mesh=mesh)
        norm = clip_grad_norm_(model.parameters(), 0.1)
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(plain.parameters(), 0.1))
        assert_same_gradients(model, plain)

        for each in (model, plain):
            torch.manual_seed(1)
            for layer in (each.blocks[1].up, each.blocks[1].down):
                layer.reset_parameters()
                layer.weight.data[3].zero_()
        backward_both(model, plain, 2, loss_that_reads_a_weight, mesh)
        assert_same_gradients(model, plain)

        with unsharded(model, writeback=True), torch.no_grad():
            for each in (model, plain):
                each.blocks[0].up.weight.mul_(2)
        assert_same_weights(model, plain)
        theirs, start = parallel_twins(full["tp"])
        model.load_state_dict(start.state_dict())
        fsdp.fully_shard(theirs, mesh=mesh)
        for a, b in zip(model.parameters(), theirs.parameters(), strict=True):
            assert a.placements == b.placements
            assert torch.equal(a.to_local(), b.to_local())

        for style in (ColwiseParallel(), RowwiseParallel()):
            layers = twins(lambda: nn.Linear(12, 8))
            fully_shard(parallelize_module(layers[0], full["tp"], style), mesh=mesh)
            # Transposed and flattened, a shard is many pieces of the whole.
            flat, whole = (layer.weight.detach().T.flatten() for layer in layers)
            mask = torch.arange(len(whole)).to(whole)
            torch.testing.assert_close((flat * mask).full_tensor(), whole * mask)

    ranks(math.prod(shape), body, timeout=240)


@pytest.mark.slow
def test_across_hosts(ranks):
    def body():
        wires.use(host_of=lambda rank: rank // 4)
        full = make_mesh((4, 2), ("shard", "tp"))
        for _ in each_path():
            model, plain = parallel_twins(full["tp"])
            accumulate_both(shard_blocks(model, full["shard"]), plain, full["shard"])
        with model.no_sync():
            backward_both(model, plain, mesh=full["shard"])
        assert type(model.blocks[0].up.weight.grad).__name__ == "ColumnGradient"

    ranks(8, body, timeout=240)
