"""Checkpoints and other saved-tensor hooks, around units and inside them."""

import os
from functools import partial
from itertools import product

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fsdp_impl import FSDPError
from support import wires
from support.engine import (
    TRANSPORTS,
    Block,
    Stack,
    batch,
    each_path,
    shard_blocks,
    sharded_twins,
    train_both,
    twins,
)

SELECTIVE = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
KINDS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "selective": partial(checkpoint, use_reentrant=False, context_fn=SELECTIVE),
}


def checkpointed(kind, function, x):
    return KINDS[kind](function, x)


@pytest.mark.parametrize("kind", KINDS)
def test_around_and_inside_units(ranks, kind):
    def run(function, x):
        return checkpointed(kind, function, x)

    class Inside(Block):
        def forward(self, x):
            return x + run(self.branch, x) + run(lambda y: y @ self.up.weight.T[:, :1], x)

    class Around(Stack):
        def forward(self, x):
            x = run(self.blocks[0], self.first(x))
            x = run(lambda y: self.blocks[2](self.blocks[1](y)), x)
            return run(self.head, run(self.blocks[0].forward, x))

    def around_root(model, index):
        return run(model, batch(index).requires_grad_()).square().mean()

    def body():
        for _ in each_path():
            train_both(*sharded_twins(make=lambda: Stack(block=Inside)), steps=2)
            train_both(*sharded_twins(make=Around), steps=2)
            train_both(*sharded_twins(), steps=2, loss=around_root)

    ranks(2, body)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reshard", [None, True])
@pytest.mark.parametrize("whole_block", [True, False], ids=["around", "inside"])
def test_the_backward_gathers_no_weight_twice(ranks, kind, reshard, whole_block):
    class Unbiased(Block):
        """Its backward asks for the last weight before it asks for a recomputation."""

        def __init__(self):
            super().__init__()
            self.down.bias = None

    class Inside(Unbiased):
        def forward(self, x):
            return x + checkpointed(kind, self.branch, x)

    class Around(Stack):
        def forward(self, x):
            x = self.first(x)
            for block in self.blocks:
                x = checkpointed(kind, block, x)
            return self.head(x)

    def body():
        for keep, transport in product((0, 1000, 2000), TRANSPORTS):  # a block is 1,312 bytes
            os.environ["FSDP_IMPL_TRANSPORT"] = transport
            last = "blocks.0, second half" if transport == "direct" else "blocks.0"
            wires.use_sizes((128, 0, keep))
            make = (lambda: Around(4, Unbiased)) if whole_block else (lambda: Stack(4, Inside))
            model, _ = sharded_twins(make=make, reshard_after_forward=reshard)
            for _ in range(3):
                loss = model(batch(0)).sum()
                with torch.profiler.profile() as profile:
                    loss.backward()
                fetched = [e.name for e in profile.events() if "fsdp_impl::gather" in e.name]
                assert f"fsdp_impl::gather ({last})" in fetched
                assert len(fetched) == len(set(fetched)), (keep, fetched)

    ranks(2, body)


def test_checkpoint_wrapper_and_save_on_cpu(ranks):
    def offloaded(model, index):
        with torch.autograd.graph.save_on_cpu():
            return model(batch(index)).square().mean()

    def body():
        for _ in each_path():
            model, plain = twins(lambda: Stack(block=lambda: checkpoint_wrapper(Block())))
            train_both(shard_blocks(model), plain)
            train_both(*sharded_twins(), loss=offloaded)

    ranks(2, body)


def test_a_gradient_penalty(ranks):
    def penalty(model, index):
        x = batch(index).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().sum() + model(x).mean()

    def body():
        for _ in each_path():
            train_both(*sharded_twins(), loss=penalty)

    ranks(2, body)


@pytest.mark.parametrize("second_forward", [False, True])
def test_a_gradient_penalty_where_a_rank_skips_a_checkpointed_block(ranks, second_forward):
    class Skipping(Stack):
        def forward(self, x, route):
            x = self.first(x)
            for index in route:
                x = checkpoint(self.blocks[index], x, use_reentrant=False)
            return self.head(x)

    def penalty(model, index):
        x, route = batch(index).requires_grad_(), [[0, 1, 2], [0, 2], [1], []][index % 4]
        output = model(x, route)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return slope.square().sum() + (model(x, route) if second_forward else output).mean()

    def body():
        for _ in each_path():
            train_both(*sharded_twins(make=Skipping), loss=penalty)

    ranks(2, body)


def test_changes_between_forward_and_backward_are_refused_as_in_one_process(ranks):
    def body():
        for _ in each_path():
            model, _ = sharded_twins()
            x = batch(0)
            loss = model(x).sum()
            x.mul_(2)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
            loss = model(x).sum()
            loss.backward(retain_graph=True)
            torch.optim.AdamW(model.parameters(), foreach=True).step()
            with pytest.raises(FSDPError, match="between a forward and its backward"):
                loss.backward()

    ranks(2, body)
