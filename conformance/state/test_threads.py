"""A second thread that streams or saves never mixes its messages with those of the training."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fsdp_impl import FSDPError, full_state_dict, save_checkpoint, stream_weights
from fsdp_impl.checkpoint import storage, whole
from support.checks import Checks
from support.engine import batch, sharded_twins, train_both
from support.state import assert_same, net, refusal, shard

checks = Checks()


def on_a_thread(function, *args):
    """It computes on this thread's device."""
    device = torch.get_default_device()

    def run():
        if device.type != "cpu":
            torch.accelerator.set_device_index(device.index)
        with device:
            return function(*args)

    return ThreadPoolExecutor(1).submit(run)


@torch.no_grad()
def forwards(model, plain, count):
    for step in range(count):
        torch.testing.assert_close(model(batch(step)), plain(batch(step)))
        dist.all_reduce(total := torch.ones(3))
        assert total.tolist() == [dist.get_world_size()] * 3


def with_a_buffer(mesh):
    model, plain = sharded_twins(mesh)
    model.register_buffer("mark", torch.full((2,), dist.get_rank() + 1))
    plain.register_buffer("mark", torch.full((2,), 1))
    return model, plain


@checks
def streams_are_drained_beside_forwards_and_each_other(mesh):
    model, plain = with_a_buffer(mesh)
    for _ in range(2):  # before the first pass, and after it
        streams = [stream_weights(model, max_bytes=size) for size in (1, 900)]
        drains = [on_a_thread(dict, stream) for stream in streams]
        forwards(model, plain, 6)
        for drain in drains:
            assert_same(drain.result(), plain.state_dict())


@checks
def a_stream_moves_to_a_thread_on_one_rank_or_the_forwards_do(mesh):
    model, plain = with_a_buffer(mesh)
    first = [next(stream := stream_weights(model, max_bytes=900))]
    rest = on_a_thread(list, stream).result() if dist.get_rank() else list(stream)
    assert_same(dict(first + rest), plain.state_dict())

    stream = stream_weights(model, max_bytes=1)
    running = on_a_thread(lambda: [torch.no_grad()(model)(batch(step)) for step in range(6)])
    assert_same(dict(stream), plain.state_dict())
    torch.testing.assert_close(running.result(), [plain(batch(step)) for step in range(6)])


@checks
def a_step_beside_a_stream_ends_it_on_every_rank(mesh):
    model, plain = sharded_twins(mesh)
    train_both(model, plain, steps=1)
    stream, optimizer = stream_weights(model, max_bytes=1), torch.optim.SGD(model.parameters(), 0)
    on_a_thread(next, stream).result()
    if dist.get_rank() == 1:  # it is ahead of the others
        for param in model.parameters():
            param.grad = torch.zeros_like(param)
        optimizer.step()
    assert "changed while" in refusal(on_a_thread(next, stream).result)


@checks
def a_rank_that_keeps_its_stream_serves_the_others_when_it_goes_on(mesh):
    model, plain = sharded_twins(mesh)
    forwards(model, plain, 1)
    found = [next(stream := stream_weights(model, max_bytes=900))]
    forwards(model, plain, 1)  # on all ranks, so the stream stays open
    found += [next(stream)] if dist.get_rank() == 1 else stream
    forwards(model, plain, 1)
    if dist.get_rank() == 1:
        assert "went on without" in refusal(list, stream)
    else:
        assert_same(dict(found), plain.state_dict())


@checks
def a_forward_waits_for_a_call_on_another_thread(mesh):
    model, plain = sharded_twins(mesh)
    forwards(model, plain, 1)
    inside, collect = threading.Event(), whole._collect_whole
    with mock.patch.object(whole, "_collect_whole", lambda *a: inside.set() or collect(*a)):
        call = on_a_thread(full_state_dict, model)
        inside.wait()
        outputs = [torch.no_grad()(model)(batch(step)) for step in range(3)]
    assert_same(call.result(), plain.state_dict())
    torch.testing.assert_close(outputs, [plain(batch(step)) for step in range(3)])


@checks
def a_call_that_meets_a_forward_is_refused_and_the_forward_goes_on(mesh):
    model, plain = sharded_twins(mesh)
    forwards(model, plain, 1)

    def call(*_):
        assert "another thread" in refusal(on_a_thread(full_state_dict, model).result)

    if dist.get_rank() == 0:  # its thread comes before the forward, and the others' during it
        assert "waits to" in refusal(on_a_thread(full_state_dict, model).result)
    else:
        hook = model.head.register_forward_pre_hook(call)
    forwards(model, plain, 1)
    if dist.get_rank():
        hook.remove()
    assert_same(on_a_thread(full_state_dict, model).result(), plain.state_dict())


@checks
def ranks_that_pass_twins_of_a_model_are_refused(mesh):
    twins = [shard(net(seed), mesh) for seed in range(2)]
    assert "ranks differ" in refusal(full_state_dict, twins[dist.get_rank() == 1])


test_on_a_mesh = checks.on((3,), slow=[(2, 2)])


def test_a_step_beside_a_save_voids_it(ranks, tmp_path):
    def run():
        model, write = shard(net()), storage.write_data
        optimizer = torch.optim.SGD(model.parameters(), 1)
        model(torch.arange(3)).sum().backward()
        writing, stepped = threading.Event(), threading.Event()

        def write_after_the_step(*args):
            writing.set(), stepped.wait()
            return write(*args)

        storage.write_data = write_after_the_step
        saving = on_a_thread(save_checkpoint, tmp_path / "saved", model)
        writing.wait()
        if dist.get_rank() == 1:
            optimizer.step()
        stepped.set()
        with pytest.raises(FSDPError, match="another thread changed the weights"):
            saving.result()

    ranks(2, run)
    assert not list(tmp_path.iterdir())
