"""Models that use streams of their own. On the simulated device, any race fails these tests."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdp_impl import CPUOffloadPolicy, unsharded
from support.device import current_stream
from support.engine import (
    WIDTH,
    Block,
    Stack,
    assert_same_gradients,
    backward_both,
    batch,
    each_path,
    shard_blocks,
    sharded_twins,
    squared,
    train_both,
    twins,
)

pytestmark = [pytest.mark.device_only, pytest.mark.quick]


def on_stream(side, function, x):
    """Fork, and return what joins. It takes the care that torch asks for, of activations alone."""
    main = current_stream()
    side.wait_stream(main)
    x.record_stream(side)
    with side:
        y = function(x)
    y.record_stream(main)

    def join():
        main.wait_stream(side)
        return y

    return join


def forking(side, side_first):
    class Fork(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            x = x.tanh()
            if side_first:
                join, u = on_stream(side, self.b, x), self.a(x)
            else:
                u, join = self.a(x), on_stream(side, self.b, x)
            return u + join()

    return Fork


@pytest.mark.parametrize("side_first", [False, True])
@pytest.mark.parametrize("reshard", [True, False, None])
def test_a_unit_forks_inside(ranks, reshard, side_first):
    def body():
        fork = forking(torch.Stream(), side_first)
        for frozen, _ in zip((False, False, True, True), each_path(), strict=True):
            model, plain = twins(lambda: Stack(block=fork))
            for block in (*model.blocks, *plain.blocks):
                block.b.requires_grad_(not frozen)
            train_both(shard_blocks(model, reshard_after_forward=reshard), plain)

    ranks(2, body)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_unit_forks_inside(ranks, reentrant):
    def body():
        class Around(Stack):
            def forward(self, x):
                x = self.first(x)
                for block in self.blocks:
                    x = checkpoint(block, x, use_reentrant=reentrant)
                return self.head(x)

        # Torch recomputes on the stream that asks first, and orders no other stream after that.
        fork = forking(torch.Stream(), side_first=not reentrant)
        for _ in each_path():
            train_both(*sharded_twins(make=lambda: Around(block=fork)))

    ranks(2, body)


@pytest.mark.parametrize("offload", [None, CPUOffloadPolicy()], ids=["resident", "offloaded"])
def test_units_and_reads_of_weights_on_other_streams(ranks, offload):
    def body():
        sides = torch.Stream(), torch.Stream()

        class Branches(Stack):
            def forward(self, x):
                x = self.first(x)
                one = on_stream(sides[0], self.blocks[0], x)
                other = on_stream(sides[1], lambda x: x * self.blocks[2].norm.weight, x)
                return self.head(self.blocks[2](self.blocks[1](x) + one() + other()))

        for _ in each_path():
            train_both(*sharded_twins(make=Branches, offload_policy=offload))

    ranks(2, body)


@contextmanager
def joined(side):
    main = current_stream()
    side.wait_stream(main)
    with side:
        yield
    main.wait_stream(side)


def test_each_pass_on_a_stream_of_its_own(ranks):
    def body():
        sides = torch.Stream(), torch.Stream()

        def forward_aside(model, index):
            with joined(sides[index // 2 % 2]):
                return squared(model, index)

        def two_forwards(model, index):
            return forward_aside(model, index) + squared(model, index + 9)

        for _ in each_path():
            model, plain = sharded_twins()
            for loss in forward_aside, two_forwards, squared:
                train_both(model, plain, loss=loss)
            with joined(sides[0]):
                backward_both(model, plain)
            assert_same_gradients(model, plain)

    ranks(2, body)


def test_weights_that_stay_gathered_serve_another_stream(ranks):
    def body():
        model, plain = sharded_twins(reshard_after_forward=False)
        model.set_reshard_after_backward(False)
        backward_both(model, plain)
        with joined(torch.Stream()):
            backward_both(model, plain, 1)
        train_both(model, plain)

    ranks(2, body)


@pytest.mark.parametrize("scoped", [False, True], ids=["unshard", "unsharded"])
def test_shown_weights_serve_another_stream(ranks, scoped):
    def body():
        (model, plain), side, x = sharded_twins(), torch.Stream(), batch(0)
        for use in model, lambda x: x @ model.first.weight:
            with unsharded(model) if scoped else nullcontext(model.unshard()), torch.no_grad():
                join = on_stream(side, use, x)
            model.reshard()
            backward_both(model, plain)  # it takes the memory that is free
            join()
        assert_same_gradients(model, plain)

    ranks(2, body)


@pytest.mark.parametrize("in_backward", [False, True])
def test_an_exception_on_a_forked_stream(ranks, in_backward):
    def body():
        side, failing = torch.Stream(), [True]

        def fail(*_):
            if failing:
                raise KeyError

        class Fork(Block):
            def on_the_side(self, x):
                x = x * 1
                if in_backward:
                    x.register_hook(fail)
                y = self.branch(x)
                return y if in_backward else fail() or y

            def forward(self, x):
                return on_stream(side, self.on_the_side, x)()

        model, plain = sharded_twins(make=lambda: Stack(block=Fork))
        with pytest.raises(KeyError):
            squared(model, 0).backward()
        failing.clear()
        model.zero_grad()
        train_both(model, plain)

    ranks(2, body)


def test_a_graph_that_passes_through_the_host(ranks):
    """Those nodes run on the caller's thread, between the device thread's."""

    class Detour(Stack):
        def forward(self, x):
            x = self.blocks[0](self.first(x))
            return self.head(self.blocks[2](x.cpu().sin().to(x.device) + self.blocks[1](x)))

    def body():
        for _ in each_path():
            train_both(*sharded_twins(make=Detour), loss=lambda m, i: m(batch(i)).cpu().mean())

    ranks(2, body)
