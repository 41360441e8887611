"""What a program may do once it has caught an exception from a pass."""

import gc
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fsdp_impl import FSDPError
from fsdp_impl.comm import buffers
from support import wires
from support.engine import (
    LIKE_A_LARGE_MODEL,
    Block,
    Stack,
    assert_same_gradients,
    backward_both,
    batch,
    sharded_twins,
)

pytestmark = pytest.mark.quick


class Planted(Exception):
    pass


class Fragile(Block):
    """Calls `in_forward`, and `in_backward` from the device's thread or the host's."""

    in_forward = in_backward = None
    on_host = False

    def forward(self, x):
        if self.in_forward:
            self.in_forward()
        if hook := self.in_backward:
            tapped = x.cpu() * 0 if self.on_host else x * 0
            tapped.register_hook(lambda _: hook())
            x = x + tapped.to(x.device)
        return super().forward(x)


def fail():
    raise Planted


def fragile_twins(monkeypatch):
    monkeypatch.setenv("FSDP_IMPL_TRANSPORT", "collective")  # its messages carry no tag
    wires.use_sizes(LIKE_A_LARGE_MODEL)
    return sharded_twins(make=lambda: Stack(block=Fragile), reshard_after_forward=True)


def assert_the_users_group_works(number=0):
    world = dist.get_world_size()
    dist.all_reduce(total := torch.tensor([number + dist.get_rank()]))
    assert total.item() == world * number + world * (world - 1) // 2


def assert_training_goes_on(model, plain):
    model.zero_grad()
    plain.zero_grad()
    backward_both(model, plain)
    assert_same_gradients(model, plain)


@pytest.mark.parametrize(
    "where", ["in_forward", pytest.param("in_backward", marks=pytest.mark.slow)]
)
def test_a_handler_uses_the_group_at_once_200_times_in_a_row(ranks, where):
    def body():
        model, plain = fragile_twins(pytest.MonkeyPatch())
        x = batch(0)
        gc.disable()  # nothing may be left to a collection
        for number in range(200):
            block, mine = model.blocks[number % 3], dist.get_rank() == number // 3 % 2
            setattr(block, where, fail if mine else None)
            block.on_host = number % 5 == 0
            expected = Planted if mine else FSDPError
            try:
                model(x).sum().backward()
            except expected:
                assert_the_users_group_works(number)
            else:
                pytest.fail("the pass did not raise")
            setattr(block, where, None)
            if number % 20 == 0:
                assert_training_goes_on(model, plain)
        assert_training_goes_on(model, plain)

    ranks(2, body, group_timeout=10 * ranks.short_timeout)


@pytest.mark.parametrize("where", ["in_forward", "in_backward"])
def test_a_handler_that_starts_before_the_others_are_through(ranks, where):
    """The exception waits for the other ranks only so long, or it could hide a crash."""

    def body():
        wires.use(patience=0)
        model, plain = fragile_twins(pytest.MonkeyPatch())
        mine, grid = dist.get_rank() == 0, model.first.weight.detach()
        uses = [assert_the_users_group_works, grid.full_tensor, dist.barrier, list]
        for use in uses:
            setattr(model.blocks[1], where, fail if mine else lambda: time.sleep(0.3))
            with pytest.raises(Planted if mine else FSDPError):
                model(batch(0)).sum().backward()
            use()
            setattr(model.blocks[1], where, None)
            assert_training_goes_on(model, plain)

    ranks(2, body, group_timeout=5 * ranks.short_timeout)


def test_a_handler_frees_the_memory_that_serving_the_others_needs(ranks):
    def body():
        mine, freed = dist.get_rank() == 0, threading.Event()

        def short_of_memory(*arguments):
            if not freed.is_set():
                raise torch.OutOfMemoryError
            return buffers.empty(*arguments)

        wires.use(allocate=short_of_memory if mine else buffers.empty)
        model, plain = fragile_twins(pytest.MonkeyPatch())
        with pytest.raises(torch.OutOfMemoryError if mine else FSDPError):
            model(batch(0))
        freed.set()
        assert_the_users_group_works()
        assert_training_goes_on(model, plain)

    ranks(2, body, group_timeout=5 * ranks.short_timeout)


class ShortOfMemory(TorchDispatchMode):
    """The operation with this number, of those that allocate, finds no memory."""

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        allocates = not (operation.is_view or operation._schema.is_mutable)
        if allocates and operation.namespace == "aten" and not types:
            result = operation(*args, **kwargs or {})
            # The channel's few bytes are not what runs out.
            is_tensor = isinstance(result, torch.Tensor)
            self.left -= is_tensor and result.dtype not in (torch.int64, torch.uint8)
            if self.left == -1:
                self.left -= 1
                raise torch.OutOfMemoryError
            return result
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("reproducible", [False, True])
def test_a_rank_may_run_out_of_memory_anywhere_in_a_step(ranks, reproducible):
    class Checkpointed(Stack):
        def forward(self, x):
            x = self.first(x)
            return self.head(checkpoint(self.blocks[0], x, use_reentrant=True)).sum()

    def body():
        os.environ["FSDP_IMPL_TRANSPORT"] = "collective"
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        wires.use(audit="always")
        model, plain = sharded_twins(make=lambda: Checkpointed(1), reproducible=reproducible)
        x, one = batch(0), torch.ones((), dtype=torch.float64)

        def failed_anywhere(action, mode):
            try:
                with mode:
                    action()
            except (torch.OutOfMemoryError, FSDPError):
                failed = torch.ones(1)
            else:
                failed = torch.zeros(1)
            dist.all_reduce(failed)
            return failed.item()

        for number in range(10**3):
            mode, losses = ShortOfMemory(number if dist.get_rank() else 10**6), []
            passes = (lambda: losses.append(model(x)), lambda: losses.pop().backward(one))  # noqa: B023
            if not any(failed_anywhere(each, mode) for each in passes):
                break
            model.zero_grad()
        assert 50 < number < 999
        assert_training_goes_on(model, plain)

    ranks(2, body, group_timeout=2 * ranks.short_timeout)


def test_an_inner_backward_that_raises_and_is_caught_leaves_the_outer_alone(ranks):
    def body():
        model, plain = fragile_twins(pytest.MonkeyPatch())
        other = batch(0).requires_grad_()
        other.register_hook(lambda _: fail())

        def try_another_backward():
            with pytest.raises(Planted), torch.enable_grad():
                other.sum().backward()

        model.blocks[1].in_backward = try_another_backward
        assert_training_goes_on(model, plain)

    ranks(2, body)
