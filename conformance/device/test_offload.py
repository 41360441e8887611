"""Shards in host memory: right, pinned, and with no more waiting than under FSDP2."""

from functools import partial

import pytest
import torch
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, Shard

import fsdp_impl
from fsdp_impl import CPUOffloadPolicy, MixedPrecisionPolicy, auto_shard
from support import wires
from support.device import host_waits
from support.engine import (
    LIKE_A_LARGE_MODEL,
    Block,
    ShardwiseSGD,
    Stack,
    assert_same_gradients,
    backward_both,
    batch,
    each_path,
    make_mesh,
    meshes,
    on_mesh,
    shard_blocks,
    sharded_twins,
    squared,
    train_both,
)

pytestmark = pytest.mark.device_only

OFFLOAD = {"offload_policy": CPUOffloadPolicy()}


def waits_of_a_step(engine, microbatches, sync, **options):
    model = Stack()
    for unit in (*model.blocks, model):
        engine.fully_shard(unit, mesh=make_mesh((2,)), **options)
    optimizer, x = ShardwiseSGD(model.parameters()), batch(0, torch.float32)
    counts = []
    for _ in range(4):
        with host_waits() as waits:
            for left in reversed(range(microbatches)):
                model.set_requires_gradient_sync(sync or not left)
                model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        counts.append(len(waits))
    return max(counts[1:])


@pytest.mark.sim_only
@pytest.mark.quick
@pytest.mark.parametrize(("microbatches", "sync"), [(1, True), (3, True), (3, False)])
def test_a_step_waits_no_more_often_than_fsdp2s(ranks, microbatches, sync):
    def body():
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        for pinned in True, False:
            options = {
                "offload_policy": CPUOffloadPolicy(pinned),
                "mp_policy": MixedPrecisionPolicy(torch.bfloat16),
            }
            ours, theirs = (
                waits_of_a_step(engine, microbatches, sync, **options)
                for engine in (fsdp_impl, fsdp)
            )
            assert 0 < ours <= theirs, (pinned, ours, theirs)

    ranks(2, body)


@meshes
@pytest.mark.parametrize("reproducible", [False, True])
def test_accumulation_hooks_and_clipping_see_finished_gradients(ranks, shape, reproducible):
    def columns(param):
        return Shard(1) if param.ndim == 2 else None

    def read(param):
        param.grad.to_local().sum()

    def body(mesh):
        for downloading, sizes in zip((0, 0, 1 << 30, 1 << 30), each_path(), strict=True):
            wires.use_sizes(sizes, downloading=downloading)
            options = {"reproducible": reproducible, "shard_placement_fn": columns, **OFFLOAD}
            model, plain = sharded_twins(mesh, **options)
            model.first.bias.register_post_accumulate_grad_hook(read)
            for step, sync in enumerate((True, False, False, True, True)):
                model.set_requires_gradient_sync(sync)
                backward_both(model, plain, step)
                assert_same_gradients(model, plain)
            fsdp_impl.clip_grad_norm_(model.parameters(), 0.1)
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
            train_both(model, plain, steps=2)

    on_mesh(ranks, shape, body)


@pytest.mark.quick
def test_shards_may_be_changed_right_after_any_pass(ranks):
    def fail(*_):
        raise ValueError("planted")

    def failing_forward(model):
        with model.blocks[2].register_forward_hook(fail), pytest.raises(ValueError):
            model(batch(0))

    def failing_backward(model):
        with model.blocks[1].register_full_backward_hook(fail), pytest.raises(ValueError):
            model(batch(0)).sum().backward()

    def unsharding(model):
        with fsdp_impl.unsharded(model):
            pass

    def body():
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        model, plain = sharded_twins(reshard_after_forward=True, **OFFLOAD)
        x = batch(0)
        for use in (lambda model: model(x), failing_forward, failing_backward, unsharding):
            use(model)
            with torch.no_grad():
                for param in (*model.parameters(), *plain.parameters()):
                    param.mul_(0.9)
            model.zero_grad(set_to_none=False)
            train_both(model, plain, steps=1)

    ranks(2, body)


@pytest.mark.quick
@pytest.mark.parametrize("way", ["to_empty", "assign", "weights", "checkpoint", "double"])
def test_shards_are_pinned_however_they_got_their_memory(ranks, tmp_path, way):
    def body():
        source, plain = sharded_twins()
        with torch.device("cpu" if way == "double" else "meta"):
            model = Stack() if way == "double" else Stack().double()
        if way == "weights":
            fsdp_impl.export_safetensors(source, tmp_path / "saved")
            auto_shard(model, policy=Block, weights=tmp_path / "saved", **OFFLOAD)
        elif way == "checkpoint":
            fsdp_impl.save_checkpoint(tmp_path / "saved", source)
            fsdp_impl.load_checkpoint(tmp_path / "saved", shard_blocks(model, **OFFLOAD))
        else:
            shard_blocks(model, **OFFLOAD)
            if way != "assign":
                model.double() if way == "double" else model.to_empty(device="cpu")
            model.load_state_dict(plain.state_dict(), assign=way == "assign")
        train_both(model, plain, steps=1)
        shards = [param.to_local() for param in model.parameters()]
        assert all(shard.is_pinned() for shard in shards if shard.numel())

    ranks(2, body)


@pytest.mark.parametrize("shape", [(2,), pytest.param((2, 2), marks=pytest.mark.slow)], ids=str)
def test_a_penalty_on_all_shards_has_one_processs_gradient(ranks, shape):
    def local(param):
        return param.to_local() if isinstance(param, DTensor) else param

    penalties = [
        lambda params: sum(param.square().sum() for param in params),
        lambda params: torch.stack([param.norm() for param in params]).sum(),
        lambda params: sum(local(param).square().sum() for param in params),
    ]

    def loss(penalty, model, index):
        of_data = squared(model, index)
        return of_data + penalty(list(model.parameters())).to(of_data.device)

    def body(mesh):
        for penalty in penalties:
            model, plain = sharded_twins(mesh, **OFFLOAD)
            train_both(model, plain, 2, partial(loss, penalty))

    on_mesh(ranks, shape, body)
