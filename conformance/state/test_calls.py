"""A call to save or load that comes at a bad moment, or on some ranks only, does no harm."""

import logging
import os
import signal
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard as fsdp2

from fsdp_impl import (
    MixedPrecision,
    export_safetensors,
    full_state_dict,
    load_checkpoint,
    load_full_state_dict,
    load_optim_state_dict,
    optim_state_dict,
    save_checkpoint,
    unsharded,
)
from fsdp_impl.checkpoint import storage
from fsdp_impl.comm import roll_call
from fsdp_impl.comm.channel import Channel
from fsdp_impl.comm.roll_call import RollCall
from fsdp_impl.protocol import long_waits
from support.state import adamw, assert_same, backward, mesh_of, net, refusal, shard


def every_call(model, optim, path):
    return [
        partial(save_checkpoint, path, model, optim),
        partial(save_checkpoint, path, model, asynchronous=True),
        partial(load_checkpoint, path, model),
        partial(export_safetensors, model, path),
        partial(full_state_dict, model),
        partial(optim_state_dict, model, optim),
        partial(load_full_state_dict, model, {}),
        partial(load_optim_state_dict, model, optim, {}),
    ]


def in_bf16():
    return shard(net().float(), mp_policy=MixedPrecision(param_dtype=torch.bfloat16))


def set_timeout(seconds, group=None):
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds), group)


@contextmanager
def refused_in_a_handler(calls, running):
    """Gives a function that sends the signal, whose handler makes all the `calls`."""
    messages = []
    signal.signal(signal.SIGUSR2, lambda *_: messages.extend(map(refusal, calls)))
    yield lambda *_: signal.raise_signal(signal.SIGUSR2)
    assert messages and all(f"middle of {running}" in each for each in messages)


def before(owner, name, action):
    function = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args: action() or function(*args))


def in_a_pass(path):
    model, running = in_bf16(), "a forward or backward"
    calls = [*every_call(model, adamw(model), path), partial(full_state_dict, model.b[0])]
    with refused_in_a_handler(calls, running) as send, model.b[1].register_forward_hook(send):
        backward(model, 0)
    with refused_in_a_handler(calls, running) as send, before(Channel, "largest", send):
        torch.no_grad()(model)(torch.arange(3))
    if torch.get_default_device().type == "cpu":  # elsewhere hooks have a thread of their own
        with refused_in_a_handler(calls, running) as send:
            output = model(torch.arange(3))
            model.a.weight.register_hook(send)
            output.sum().backward()
    assert_same(full_state_dict(model)["a.weight"], net().float().a.weight.detach())
    assert not path.exists()


def in_a_load(path):
    model = shard(net())
    save_checkpoint(path, model)
    calls = [partial(save_checkpoint, path, each) for each in (model, net())]
    with refused_in_a_handler(calls, "load_") as send, before(storage.Reader, "load", send):
        load_checkpoint(path, model)


def in_a_step(path):
    class Halting(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.add_(1)
                self.halt()

    model = shard(net())
    optim = Halting(model.parameters(), {})
    save_checkpoint(path, model)
    calls = [partial(save_checkpoint, path, model), partial(full_state_dict, model)]
    with refused_in_a_handler(calls, "an optimizer's step") as optim.halt:
        optim.step()
    optim.halt = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        optim.step()
    torch.no_grad()(load_checkpoint)(path, model)
    assert_same(full_state_dict(model), net().state_dict())


def in_a_hook_after_a_step(path):
    model = shard(net())
    optim = adamw(model)
    optim.register_step_post_hook(torch.no_grad()(lambda *_: save_checkpoint(path, model, extra=1)))
    optim.step()
    assert load_checkpoint(path, model) == 1


def on_a_part_of_a_unit_after_unshard(path):
    model = in_bf16()
    model.b.unshard()
    assert_same(full_state_dict(model.b[0]), net().float().b[0].state_dict())


def inside_unsharded(path):
    model = shard(net())
    save_checkpoint(path, shard(net(2)))
    loads = {
        1: partial(load_full_state_dict, model, None if dist.get_rank() else net(1).state_dict()),
        2: partial(load_checkpoint, path, model),
    }
    for seed, load in loads.items():
        with unsharded(model):
            load()
            assert_same(model.a.weight.detach(), net(seed).a.weight.detach())
        assert_same(full_state_dict(model), net(seed).state_dict())


def in_one_launch(ranks, world, root, *checks):
    def run():
        for check in checks:
            check(root / check.__name__)

    ranks(world, run, group_timeout=60)


def test_only_weights_at_rest_are_saved_and_training_goes_on(ranks, tmp_path):
    checks = in_a_pass, in_a_load, in_a_step, in_a_hook_after_a_step
    in_one_launch(ranks, 2, tmp_path, *checks, on_a_part_of_a_unit_after_unshard, inside_unsharded)


def while_the_other_begins_a_pass(path):
    model = shard(net())
    for call in every_call(
        model, adamw(model), path
    ):  # at the first, the ranks have yet to connect
        message = refusal(call) if dist.get_rank() == 0 else refusal(backward, model, 0)
        assert f"rank 0: waits to call {call.func.__name__}" in message
        assert "rank 1: waits to start a forward" in message
    assert not path.exists()


def while_the_other_reduces(path):
    model = shard(net())
    others = shard(net(scalar=False), engine=fsdp2), nn.parallel.DistributedDataParallel(net())
    calls = every_call(model, adamw(model), path)
    calls += [partial(save_checkpoint, path, each) for each in others]
    for caller in (0, 1):
        if dist.get_rank() == caller:
            set_timeout(0.02)
            for call in calls:
                assert f"rank {1 - caller} did not make this call" in refusal(call)
            set_timeout(60)
        dist.all_reduce(total := torch.ones(3, dtype=torch.int64))
        assert total.tolist() == [2, 2, 2] and not path.exists()
    save_checkpoint(path, model, extra="by all")
    assert load_checkpoint(path, model) == "by all"


def after_the_store_has_ended(path):
    model = shard(net())
    gone = mock.patch.object(RollCall, "wait", side_effect=dist.DistNetworkError("closed"))
    with gone:
        save_checkpoint(path, model, extra="saved")
    assert load_checkpoint(path, model) == "saved"


def while_the_other_makes_another_call(path):
    message = refusal((save_checkpoint, load_checkpoint)[dist.get_rank()], path, shard(net()))
    assert "0: waits to call save_checkpoint" in message and "1: waits to call load" in message


def after_the_roll_call_of_a_killed_job(path):
    model = shard(net())
    if dist.get_rank() == 0:
        RollCall((0, 1), 0)  # opened, and never closed
    dist.barrier()
    if dist.get_rank() == 1:
        set_timeout(0.05)
        assert "rank 0 did not make" in refusal(save_checkpoint, path, model)
        set_timeout(60)
        RollCall((0, 1), 0)
    dist.barrier()
    save_checkpoint(path, model, extra="restarted")
    assert load_checkpoint(path, model) == "restarted"


def while_the_other_comes_only_after_the_warning(path):
    class Announce(logging.Handler):
        def emit(self, record):
            store.set("warning", record.getMessage())

    model, store = shard(net()), dist.distributed_c10d._get_default_store()
    logging.getLogger("fsdp_impl").addHandler(Announce())
    if dist.get_rank() == 1:
        assert b"Rank 0 has waited 0 s for the other ranks to save" in store.get("warning")
    with mock.patch.object(long_waits, "_WARN_SECONDS", 60 * dist.get_rank()):
        save_checkpoint(path, model)


@pytest.mark.cpu_only
def test_a_call_on_one_rank_names_the_other_and_leaves_collectives_alone(ranks, tmp_path):
    in_one_launch(
        ranks,
        2,
        tmp_path,
        while_the_other_reduces,
        after_the_roll_call_of_a_killed_job,
        after_the_store_has_ended,
        while_the_other_makes_another_call,
        while_the_other_begins_a_pass,
        while_the_other_makes_another_call,
        while_the_other_comes_only_after_the_warning,
    )


@pytest.mark.cpu_only
@pytest.mark.parametrize("trained", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_late_rank_is_waited_for_and_one_that_has_ended_is_not(ranks, tmp_path, trained):
    def run():
        model, store = shard(net()), dist.distributed_c10d._get_default_store()
        roll_call._PROBE_SECONDS = 0
        if dist.get_rank() == 1:
            store.wait(["probed"])  # the first rank has asked whether this one lives
        with before(roll_call, "probe_connection", lambda: store.set("probed", "")):
            save_checkpoint(tmp_path, model, extra="late")
        if trained:
            backward(model, 0)
        if dist.get_rank() == 1:
            store.wait(["the first rank is through"])
            os._exit(0)
        store.set("the first rank is through", "")
        return refusal(save_checkpoint, tmp_path, model)

    survivor, _ = ranks.outcomes(2, run, timeout=60)
    assert ("rank 1: no answer" if trained else "rank 1 did not make this call") in survivor.value
    assert load_checkpoint(tmp_path, net()) == "late"


@pytest.mark.cpu_only
def test_each_part_of_a_mesh_meets_by_itself(ranks, tmp_path):
    def run():
        mesh, rank = mesh_of(2, 2)["shard"], dist.get_rank()
        model = shard(net(seed=rank // 2), mesh)
        if rank == 2:
            set_timeout(0.05, mesh.get_group())
            assert "rank 3 did not make" in refusal(save_checkpoint, tmp_path / "1", model)
            set_timeout(60, mesh.get_group())
        elif rank < 2:
            save_checkpoint(tmp_path / "0", model)
        dist.barrier()
        backward(model, 0)
        save_checkpoint(tmp_path / "of all", net())  # the halves meet, and then the whole

    ranks(4, run, group_timeout=60)
    assert {path.name for path in tmp_path.iterdir()} == {"0", "of all"}
