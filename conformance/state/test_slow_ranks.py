"""A rank may be on its disk for longer than the group's timeout. A dead one is still noticed."""

import os
import signal
import time
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist
from safetensors.torch import load_file
from torch.optim import Adafactor

from fsdp_impl import (
    auto_shard,
    export_safetensors,
    full_state_dict,
    load_checkpoint,
    load_full_state_dict,
    optim_state_dict,
    save_checkpoint,
    shard_optimizer,
)
from fsdp_impl.checkpoint import whole
from fsdp_impl.pretrained import tensor_files
from fsdp_impl.state import gather, optimizer_owners, snapshot
from support.state import assert_same, by_name, net, refusal, shard, train

TIMEOUT = 2
WIDE = 1100  # two weights of this width are too large to be gathered at once


def set_timeout(model, seconds):
    weight = model.a.weight
    for group in (dist.group.WORLD, weight.device_mesh.get_group()):
        group._get_backend(weight.device)._set_default_timeout(timedelta(seconds=seconds))


@contextmanager
def stalling(model, rank, owner, name, stall=lambda: time.sleep(TIMEOUT + 0.5)):
    """Under a short timeout, `rank` stalls in its first call of a function."""
    function, stalls = getattr(owner, name), [stall] * (dist.get_rank() == rank)

    def slowly(*args, **kwargs):
        while stalls:
            stalls.pop()()
        return function(*args, **kwargs)

    full_state_dict(model)  # the ranks start level
    set_timeout(model, TIMEOUT)
    with mock.patch.object(owner, name, slowly):
        yield
    assert not stalls


def exported(path, owner, name):
    model, expected = shard(net(width=WIDE)), net(width=WIDE).state_dict()
    with stalling(model, 0, owner, name):
        export_safetensors(model, path)
    del expected["head.weight"]
    assert_same(load_file(path / "model.safetensors"), expected)


def an_export_with_a_slow_write(path):
    exported(path, tensor_files, "as_bytes")


def an_export_with_a_slow_fsync(path):
    exported(path, os, "fsync")


def a_state_dict_with_a_slow_copy_to_the_host(_):
    model = shard(net(width=WIDE))
    with stalling(model, 0, gather, "join"):
        state = full_state_dict(model, rank0_only=True)
    assert_same(state, {} if dist.get_rank() else net(width=WIDE).state_dict())


def optimizer_state_from_a_slow_owner(_):
    model, plain = shard(net()), net()
    optim, reference = shard_optimizer(Adafactor(model.parameters())), Adafactor(plain.parameters())
    train(model, optim, [0])
    train(plain, reference, [0])
    with stalling(model, 1, optimizer_owners, "plain_copy"):
        state = optim_state_dict(model, optim)
    assert_same(state["state"], by_name(plain, reference)["state"], 1e-12)


def a_state_dict_that_is_mapped_from_a_slow_disk(_):
    model = shard(net())
    with stalling(model, 0, whole, "local_tensor"):
        load_full_state_dict(model, net(seed=1).state_dict())
    assert_same(full_state_dict(model), net(seed=1).state_dict())


def a_slow_save(path, asynchronous=False):
    model = shard(net(seed=1))
    with stalling(model, 1, os, "fsync"):
        saving = save_checkpoint(path, model, asynchronous=asynchronous)
        assert_same(full_state_dict(model), net(seed=1).state_dict())
        if asynchronous:
            saving.result()
    load_checkpoint(path, loaded := net())
    assert_same(loaded.state_dict(), net(seed=1).state_dict())


def a_slow_save_in_the_background(path):
    a_slow_save(path, asynchronous=True)


def a_slow_load(path):
    save_checkpoint(path, net(seed=1))
    with stalling(model := shard(net()), 1, snapshot.Snapshot, "read"):
        load_checkpoint(path, model)
    assert_same(full_state_dict(model), net(seed=1).state_dict())


def slow_pretrained_weights(path):
    export_safetensors(net(seed=1), path)
    auto_shard(net(), weights=path)  # a first use imports much
    with stalling(shard(net()), 1, snapshot.Snapshot, "read_into"):
        model = auto_shard(net(), weights=path)
    assert_same(full_state_dict(model), net(seed=1).state_dict())


@pytest.mark.parametrize(
    "check",
    [
        an_export_with_a_slow_write,
        a_state_dict_with_a_slow_copy_to_the_host,
        a_state_dict_that_is_mapped_from_a_slow_disk,
        a_slow_save_in_the_background,
        pytest.param(an_export_with_a_slow_fsync, marks=pytest.mark.slow),
        pytest.param(optimizer_state_from_a_slow_owner, marks=pytest.mark.slow),
        pytest.param(a_slow_save, marks=pytest.mark.slow),
        pytest.param(a_slow_load, marks=pytest.mark.slow),
        pytest.param(slow_pretrained_weights, marks=pytest.mark.slow),
    ],
)
def test_a_call_outlasts_the_groups_timeout(ranks, tmp_path, check):
    ranks(2, check, tmp_path)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_writer_that_has_died_or_frozen_is_noticed(ranks, tmp_path, frozen):
    def run():
        model, store = shard(net(width=WIDE)), dist.distributed_c10d._get_default_store()
        store.set(f"pid {dist.get_rank()}", str(os.getpid()))
        writer = int(store.get("pid 0"))

        def stop():
            os.kill(writer, signal.SIGSTOP) if frozen else os._exit(0)

        with stalling(model, 0, tensor_files, "as_bytes", stop):
            (tmp_path / "message").write_text(refusal(export_safetensors, model, tmp_path / "out"))
        if frozen:
            os.kill(writer, signal.SIGKILL)

    ranks.outcomes(2, run, timeout=60)
    assert "another rank that holds the model has died" in (tmp_path / "message").read_text()
    assert not (tmp_path / "out").exists()


def test_ranks_that_cannot_connect_over_gloo_still_save(ranks, tmp_path):
    def run():
        model = shard(net(seed=1))
        if dist.get_rank() == 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "no-such-card"
        set_timeout(model, 2 * TIMEOUT)
        save_checkpoint(tmp_path / "saved", model)
        with mock.patch.object(tensor_files, "as_bytes", side_effect=OSError("full")):
            assert "full (on rank 0)" in refusal(export_safetensors, model, tmp_path / "out")
        message = refusal(save_checkpoint, tmp_path / "saved", model, asynchronous=True)
        assert "GLOO_SOCKET_IFNAME" in message

    ranks(2, run)
    load_checkpoint(tmp_path / "saved", loaded := net())
    assert_same(loaded.state_dict(), net(seed=1).state_dict())
