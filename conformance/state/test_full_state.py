"""Whole state dicts in and out, for every layout that a parameter can have."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from fsdp_impl import (
    data_parallel,
    export_safetensors,
    full_state_dict,
    fully_shard,
    load_checkpoint,
    load_full_state_dict,
    optim_state_dict,
    save_checkpoint,
)
from fsdp_impl.checkpoint import whole
from support.state import (
    adamw,
    assert_same,
    backward,
    mesh_of,
    net,
    refusal,
    shard,
    shards,
    train,
)


def with_tensor_parallelism(model):
    mesh = mesh_of(2, 2, names=("shard", "tensor"))
    parallelize_module(model.b, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    parallelize_module(model.unused, mesh["tensor"], ColwiseParallel())
    return shard(model, mesh["shard"])


def wrapped(model):
    model.a = checkpoint_wrapper(model.a)
    shard(model)
    model.b = torch.compile(model.b, backend="eager")
    return torch.compile(model, backend="eager")


LAYOUTS = {
    "fsdp": shard,
    "hsdp": lambda model: shard(model, mesh_of(2, 2)),
    "tensor parallel": with_tensor_parallelism,
    "columns": lambda model: shard(
        model, shard_placement_fn=lambda p: Shard(1) if p.shape[1:] == (8,) else None
    ),
    "ignored": lambda model: shard(model, ignored_params={model.a.bias}),
    "offloaded": lambda model: shard(model, offload_policy=CPUOffloadPolicy(pin_memory=False)),
    "wrapped": wrapped,
    "data_parallel": lambda model: data_parallel(model, mesh_of(2, 2), "hybrid_shard"),
    "ddp": nn.parallel.DistributedDataParallel,
}


def test_every_layout_reads_and_loads_the_unsharded_state(ranks, tmp_path):
    def run():
        first, second = net(width=8).state_dict(), net(seed=1, width=8).state_dict()
        save_checkpoint(tmp_path / "saved", net(width=8))
        for name, lay_out in LAYOUTS.items():
            print("layout:", name)
            model = lay_out(net(width=8))
            whole = full_state_dict(model)
            assert list(whole) == list(first) and whole["head.weight"] is whole["embed.weight"]
            load_full_state_dict(model, second if dist.get_rank() == 0 else None)
            assert_same(whole, first)
            assert_same(full_state_dict(model, rank0_only=True), {} if dist.get_rank() else second)
            load_checkpoint(tmp_path / "saved", model)  # which the layout before this one wrote
            assert_same(full_state_dict(model), first)
            save_checkpoint(tmp_path / "saved", model)

    ranks(4, run)


def test_tensor_parallel_shards_compute_with_what_was_loaded(ranks):
    def run():
        model, plain = with_tensor_parallelism(net(seed=1)), net()
        load_full_state_dict(model, plain.state_dict())
        return backward(model, 0), backward(plain, 0)

    for sharded, plain in ranks(4, run):
        assert_same(sharded, plain, 1e-12)


def test_no_gathered_copy_outlives_a_load(ranks):
    def run():
        model, tokens = shard(net()), torch.arange(4)
        for seed, gather in enumerate((lambda: model(tokens), model.unshard), start=1):
            with torch.no_grad():
                gather()
                load_full_state_dict(model, net(seed).state_dict())
                assert_same(model(tokens), net(seed)(tokens), 1e-12)

    ranks(2, run)


def test_each_half_of_the_world_can_have_its_own_model(ranks, tmp_path):
    def run():
        half = dist.get_rank() // 2
        model = shard(net(seed=half), mesh_of(2, 2)["shard"])
        optim = adamw(model)
        if half:  # with no call at all on the other half
            assert_same(full_state_dict(model), net(seed=1).state_dict())
            train(model, optim, range(1))
            assert optim_state_dict(model, optim)["state"]["a.bias"]["step"] == 1
            save_checkpoint(tmp_path / "saved", model, optim, extra=7, asynchronous=True).result()
            assert load_checkpoint(tmp_path / "saved", model, optim) == 7
        dist.barrier()
        if not half:
            assert "its own path" in refusal(save_checkpoint, tmp_path / "saved", model)

    ranks(4, run)


class Versioned(nn.Linear):
    note = None

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]
        if self.note == "bad" and dist.get_rank() == 1:
            raise ValueError("a bad note")


def test_buffers_are_the_first_ranks_and_extra_state_travels(ranks, tmp_path):
    def build(note):
        model = nn.Sequential(Versioned(3, 3), nn.BatchNorm1d(3))
        model.register_buffer("mask", torch.tensor([dist.get_rank() == 0, False]))
        model.register_buffer("nothing", torch.empty(0, 2))
        model[0].note = note
        fully_shard(model, mesh=mesh_of(2))
        model[1].running_mean.fill_(dist.get_rank() + 1)
        return model

    def run():
        model = build(("kept", 1))
        whole = full_state_dict(model)
        assert whole["1.running_mean"].tolist() == [1, 1, 1]
        assert whole["mask"].tolist() == [True, False]
        save_checkpoint(tmp_path / "saved", model)
        for load in (load_full_state_dict, lambda m, _: load_checkpoint(tmp_path / "saved", m)):
            other = build(None)
            load(other, whole)
            assert other[0].note == ("kept", 1) and other[1].running_mean.tolist() == [1, 1, 1]
        bad = {**whole, "0.bias": torch.ones(3), "0._extra_state": {"note": "bad"}}
        assert "a bad note (on rank 1)" in refusal(load_full_state_dict, other, bad)
        assert_same(full_state_dict(other), whole)

    ranks(2, run)


def test_state_that_does_not_fit_is_refused_on_every_rank_and_changes_nothing(ranks):
    def run():
        model, good = shard(net()), net(seed=1).state_dict()
        before = shards(model)
        for expected, state in [
            ("nothing was saved for 'a.bias'", {k: v for k, v in good.items() if k != "a.bias"}),
            ("the model has no 'ghost'", {**good, "ghost": torch.ones(1)}),
            ("'gate.bias' has shape (1,)", {**good, "gate.bias": torch.ones(2)}),
            ("saved as torch.int64", {**good, "gate.bias": torch.ones(1, dtype=torch.long)}),
            ("not as a tensor", {**good, "gate.bias": 1.0}),
            ("one weight in the model", {**good, "head.weight": good["head.weight"] + 1}),
            ("meta device", {**good, "gate.bias": torch.ones(1, device="meta")}),
            ("is sharded", model.state_dict()),
            ("must pass a dict", None),
        ]:
            given = None if dist.get_rank() else state
            assert expected in refusal(load_full_state_dict, model, given)
            assert_same(shards(model), before)
        load_full_state_dict(model, {k: v for k, v in good.items() if k != "embed.weight"})
        assert_same(full_state_dict(model), good)

    ranks(3, run)


@pytest.mark.device_only
def test_the_device_holds_one_whole_tensor_once(ranks, tmp_path):
    def run():
        model, mesh, expected = nn.Module(), mesh_of(2), {}
        for name, rows, dim in ("even", 2048, 0), ("uneven", 2047, 0), ("columns", 2048, 1):
            expected[name] = torch.arange(rows * 1024.0).view(rows, 1024)
            model.register_buffer(name, distribute_tensor(expected[name], mesh, [Shard(dim)]))
        before = torch.accelerator.memory_allocated()
        torch.accelerator.reset_peak_memory_stats()
        export_safetensors(model, tmp_path)
        state = full_state_dict(model)
        assert torch.accelerator.max_memory_allocated() - before < 1.01 * expected["even"].nbytes
        assert_same(state, expected)
        assert all(each.untyped_storage().nbytes() == each.nbytes for each in state.values())

    ranks(2, run)


def odd_buffers(seed):
    """Of sizes that leave the next one unaligned, and on memory that is not theirs alone."""
    torch.manual_seed(seed)
    values = [torch.rand(3) > 0.5, torch.rand(()).double(), torch.rand(0, 2), torch.rand(40)]
    values += [torch.rand(5).bfloat16(), torch.rand(9)[2:5], torch.rand(2, 3).T]
    values += [torch.rand(2, dtype=torch.complex64).conj(), torch.randint(9, (3,))]
    model = nn.Linear(3, 5)
    for number, value in enumerate(values):
        model.register_buffer(f"buffer{number}", value)
    return model


def test_tensors_of_any_kind_share_messages_and_files(ranks, tmp_path):
    def body():
        expected = odd_buffers(1).state_dict()
        for limit in 64, 1 << 20:
            with mock.patch.object(whole, "AT_A_TIME", limit):
                load_full_state_dict(model := sharded(), expected)
                assert_same(full_state_dict(model), expected)
        save_checkpoint(tmp_path, model)
        load_checkpoint(tmp_path, model := sharded())
        assert_same(full_state_dict(model), expected)

    def sharded():
        model, buffers = fully_shard(nn.Linear(3, 5)), odd_buffers(0).named_buffers()
        for name, buffer in buffers:
            model.register_buffer(name, buffer)
        return model

    ranks(2, body)
