"""`torch.compile` on the blocks of a sharded model, and around it."""

import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from conformance.test_data_parallel import COMPILER, INDUCTOR, SLOW_INDUCTOR
from fsdp_impl import fully_shard
from fsdp_impl.model.weight import Weight
from support import wires
from support.engine import (
    LIKE_A_LARGE_MODEL,
    WIDTH,
    Block,
    Stack,
    assert_same_gradients,
    backward_both,
    batch,
    shard_blocks,
    train_both,
    twins,
)

PLACES = ["blocks before", "blocks after", "wrapped", "root", "around"]


@pytest.mark.parametrize(
    ("where", "compiler"),
    [
        *((where, "aot_eager") for where in PLACES),
        pytest.param(PLACES[0], "inductor", marks=INDUCTOR.marks),
        *(pytest.param(where, "inductor", marks=SLOW_INDUCTOR.marks) for where in PLACES[1:]),
    ],
)
def test_compiled_models_equal_one_process(ranks, where, compiler):
    def body():
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return torch._dynamo.lookup_backend(compiler)(graph, inputs)

        model, plain = twins()
        for index, block in enumerate(model.blocks):
            if where == "blocks before":
                block.compile(backend=backend, fullgraph=True)
            elif where == "wrapped":
                model.blocks[index] = torch.compile(block, backend=backend, fullgraph=True)
        runner = shard_blocks(model)
        for block in model.blocks if where == "blocks after" else ():
            block.compile(backend=backend, fullgraph=True)
        if where == "root":
            model.compile(backend=backend)
        elif where == "around":
            runner = torch.compile(model, backend=backend)

        counts = []
        for step in range(3):
            backward_both(runner, plain, step)
            counts.append(len(graphs))
        for index, block in enumerate(model.blocks):
            model.blocks[index] = getattr(block, "_orig_mod", block)
        assert_same_gradients(model, plain)
        assert counts[0] == counts[2]
        gc.collect()
        assert not [each for each in gc.get_objects() if type(each) is Weight]
        assert any("tanh" in graph.code for graph in graphs)

    ranks(2, body, timeout=500, preload=COMPILER)


@pytest.mark.parametrize("compiler", ["aot_eager", SLOW_INDUCTOR])
def test_a_compiled_part_is_checkpointed_inside_its_unit(ranks, compiler):
    class Wrapping(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Block()

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=False)

    def body():
        model, plain = twins(lambda: Stack(1, Wrapping))
        model.blocks[0].inner.compile(backend=compiler)
        train_both(shard_blocks(model, reshard_after_forward=True), plain, steps=2)

    ranks(2, body, timeout=500, preload=COMPILER)


class AsksAboutItsWeight(torch.nn.Linear):
    def forward(self, x):
        weight = self.weight
        assert weight.requires_grad and not self.bias.requires_grad
        assert weight.is_leaf and not weight.is_meta and weight.layout is torch.strided
        y = x.to(weight.device, weight.dtype) @ weight.T
        return y * weight.shape[0] / weight.ndim + x @ weight.data.mT


def test_a_compiled_layer_reads_its_weights_attributes_under_a_default_device(ranks):
    def body():
        model, plain = twins(lambda: torch.nn.Sequential(AsksAboutItsWeight(WIDTH, 3)))
        for each in model, plain:
            each[0].bias.requires_grad_(False)
        fully_shard(model)[0].compile(backend="aot_eager", fullgraph=True)
        with torch.get_default_device():
            train_both(model, plain, 2)
            with torch.no_grad():
                torch.testing.assert_close(model(batch(0)), plain(batch(0)))

    ranks(2, body)
