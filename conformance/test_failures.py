"""Ranks that die, stall or raise."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from fsdp_impl import FSDPError
from fsdp_impl.comm import buffers
from support import wires
from support.engine import (
    Block,
    Stack,
    assert_same_gradients,
    backward_both,
    batch,
    each_path,
    meshes,
    on_mesh,
    sharded_twins,
)


def lose_the_last_rank(transport, until):
    """In the middle of a forward, that rank stalls `until()` and then exits."""
    os.environ["FSDP_IMPL_TRANSPORT"] = transport
    os.environ["FSDP_IMPL_SHARED_MEMORY"] = str(int(transport == "direct"))
    model, plain = sharded_twins(reshard_after_forward=True)
    backward_both(model, plain)

    def fail(*_):
        while not until():
            time.sleep(0.1)
        os._exit(3)

    if dist.get_rank() == 2:
        model.blocks[0].register_forward_hook(fail)
    return model


@pytest.mark.parametrize("transport", ["direct", "collective"])
@pytest.mark.parametrize("how", ["dies", "stalls"])
def test_the_others_say_what_they_waited_for(ranks, how, transport):
    if ranks.device != "cpu" and ranks.native(3) == 3:
        pytest.skip("only gloo's wait() raises: on NCCL the watchdog ends the waiting ranks")

    def body():
        store = dist.group.WORLD.get_group_store()
        model = lose_the_last_rank(
            transport, until=lambda: how == "dies" or store.check(["done 0", "done 1"])
        )
        try:
            model(batch(0))
        except FSDPError as error:
            with pytest.raises(FSDPError, match="lost each other earlier"):
                model(batch(0))
            return str(error)
        finally:
            store.set(f"done {dist.get_rank()}", "")

    for outcome in ranks.outcomes(3, body, group_timeout=ranks.short_timeout)[:2]:
        assert outcome.status == "returned", outcome.summary
        assert "waited to " in outcome.value
        assert "2: no answer" in outcome.value


@pytest.mark.sim_only
@pytest.mark.parametrize("transport", ["direct", "collective"])
@pytest.mark.parametrize("how", ["dies", "stalls"])
def test_the_watchdog_ends_the_others(ranks, capfd, how, transport):
    def body():
        end = time.monotonic() + (3 * ranks.short_timeout if how == "stalls" else 0)
        lose_the_last_rank(transport, until=lambda: time.monotonic() > end)(batch(0))

    outcomes = ranks.outcomes(3, body, timeout=60, group_timeout=ranks.short_timeout)
    assert [outcome.exit_code for outcome in outcomes] == [-signal.SIGABRT, -signal.SIGABRT, 3]
    printed = capfd.readouterr().err
    for rank in 0, 1:
        assert f"rank {rank} of group 0 did not end within {ranks.short_timeout}000 ms" in printed


class Raise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise torch.OutOfMemoryError("in the backward")


class Fragile(Block):
    fails_in = None

    def forward(self, x):
        if self.fails_in == "forward":
            raise torch.OutOfMemoryError("in the forward")
        return super().forward(Raise.apply(x) if self.fails_in == "backward" else x)


@meshes
def test_training_goes_on_after_each_rank_raised_somewhere_else(ranks, shape):
    def body(mesh):
        for _ in each_path():
            model, plain = sharded_twins(mesh, lambda: Stack(block=Fragile))
            for step, where in enumerate(("backward", "forward", "backward", "backward")):
                block = model.blocks[(dist.get_rank() + step) % 3]
                block.fails_in = where
                with pytest.raises(torch.OutOfMemoryError):
                    model(batch(0)).sum().backward()
                dist.barrier()  # as a handler that agrees to skip the batch would
                block.fails_in = None
                model.zero_grad()
                plain.zero_grad()
                backward_both(model, plain, step)
                assert_same_gradients(model, plain)

    on_mesh(ranks, shape, body)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_exception_on_one_rank_voids_the_pass_on_all(ranks, where):
    def body():
        model, plain = sharded_twins(make=lambda: Stack(block=Fragile), reshard_after_forward=True)
        mine = dist.get_rank() == 1
        model.blocks[1].fails_in = where if mine else None
        expected = "in the" if mine else f"a {where} of Stack early on rank 1"
        with pytest.raises(torch.OutOfMemoryError if mine else FSDPError, match=expected):
            model(batch(0)).sum().backward()
        model.blocks[1].fails_in = None
        model.zero_grad()
        backward_both(model, plain)
        assert_same_gradients(model, plain)

    ranks(3, body)


def test_running_out_of_memory_for_a_message(ranks):
    def body():
        def allocate(*arguments):
            if next(fails, False):
                raise torch.OutOfMemoryError
            return buffers.empty(*arguments)

        os.environ["FSDP_IMPL_TRANSPORT"] = "direct"
        wires.use(allocate=allocate)
        model, plain = sharded_twins(reshard_after_forward=True)
        for countdown in range(12):  # each of a step's eight gathers and four reductions in turn
            fails = iter([False] * countdown + [True])
            with pytest.raises(torch.OutOfMemoryError):
                model(batch(0)).sum().backward()
            model.zero_grad()
            plain.zero_grad()
            backward_both(model, plain)
            assert_same_gradients(model, plain)

    ranks(2, body)
