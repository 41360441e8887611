"""Saving and resuming, and what happens to a checkpoint that cannot be loaded."""

import random
import shutil
import threading

import numpy
import pytest
import torch
import torch.distributed as dist

from fsdp_impl import (
    export_safetensors,
    full_state_dict,
    load_checkpoint,
    load_full_state_dict,
    load_optim_state_dict,
    optim_state_dict,
    save_checkpoint,
)
from fsdp_impl.checkpoint import storage
from support.state import (
    adamw,
    assert_same,
    backward,
    by_name,
    mesh_of,
    net,
    refusal,
    shard,
    shards,
    train,
)


def draws():
    return torch.rand(1).item(), random.random(), numpy.random.rand()


@pytest.mark.parametrize("asynchronous", [False, True])
def test_resuming_on_the_same_mesh_continues_bit_for_bit(ranks, tmp_path, asynchronous):
    def run(resume):
        model = shard(net(seed=resume))
        optim = adamw(model)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optim, [1, 4], gamma=0.5)
        seed = 10 * resume + dist.get_rank()
        torch.manual_seed(seed), random.seed(seed), numpy.random.seed(seed)

        def steps(numbers):
            return [(train(model, optim, [n], dropout=0.3), schedule.step()) for n in numbers]

        if resume:
            extra = load_checkpoint(tmp_path / "saved", model, optim)
            assert extra["position"] == 100 + dist.get_rank()
            schedule.load_state_dict(extra["schedule"])
        else:
            steps(range(3))
            extra = {"schedule": schedule.state_dict(), "position": 100 + dist.get_rank()}
            save_checkpoint(
                tmp_path / "saved", model, optim, extra=extra, asynchronous=asynchronous
            )
        result = steps(range(3, 6)), shards(model, optim), draws()
        load_checkpoint(tmp_path / "saved", model)  # waits for the save
        return result

    assert_same(ranks(3, run, 0), ranks(3, run, 1))


def test_a_run_moves_between_meshes_and_into_one_process(ranks, tmp_path):
    def leg(shape, start):
        model = shard(net(seed=start), mesh_of(*shape))
        optim = adamw(model)
        if start:
            assert load_checkpoint(tmp_path, model, optim) == {"step": start}
        draw = torch.rand(1).item()
        train(model, optim, range(start, start + 2))
        save_checkpoint(tmp_path, model, optim, extra={"step": start + 2})
        return draw

    ranks(3, leg, (3,), 0)
    assert len(set(ranks(4, leg, (2, 2), 2))) == 1  # the new rank joins the others' generator
    ranks(1, leg, (1,), 4)
    expected, model = net(), net(seed=9)
    expected_optim, optim = adamw(expected), adamw(model)
    train(expected, expected_optim, range(6))
    assert load_checkpoint(tmp_path, model, optim) == {"step": 6}
    assert_same(model.state_dict(), expected.state_dict(), 1e-12)
    assert_same(by_name(model, optim), by_name(expected, expected_optim), 1e-12)
    assert "unused.weight" not in by_name(model, optim)["state"]


def test_a_reproducible_run_continues_bit_for_bit_on_another_mesh(ranks, tmp_path):
    def steps(model, optim, numbers, rank=0, world=1):
        for step in numbers:
            for microbatch in range(rank, 6, world):
                backward(model, 6 * step + microbatch)
            optim.step()
            optim.zero_grad()

    def leg(start):
        model = shard(net(seed=start), reproducible=True, grad_reduction="sum")
        optim = adamw(model)
        if start:
            load_checkpoint(tmp_path, model, optim)
        steps(model, optim, range(start, start + 2), dist.get_rank(), dist.get_world_size())
        save_checkpoint(tmp_path, model, optim)
        return full_state_dict(model)

    def undisturbed():
        model = net()
        steps(model, adamw(model), range(4))
        return {name: parameter.detach() for name, parameter in model.named_parameters()}

    ranks(3, leg, 0)
    resumed, expected = ranks(2, leg, 2)[0], ranks(1, undisturbed)[0]
    assert_same({name: resumed[name] for name in expected}, expected)


def test_extra_may_hold_sharded_tensors_and_may_differ_between_ranks(ranks, tmp_path):
    def run():
        model, average = shard(net()), shard(net(seed=1))
        extra = {"average": average.state_dict(), "rank": dist.get_rank()}
        save_checkpoint(tmp_path / "saved", model, extra=extra)
        loaded = load_checkpoint(tmp_path / "saved", model)
        save_checkpoint(tmp_path / "first", model, extra=None if dist.get_rank() else "first")
        assert load_checkpoint(tmp_path / "first", model) == "first"
        assert "state_dict()" in refusal(
            save_checkpoint, tmp_path / "no", model, extra=adamw(model)
        )
        assert "extra" in refusal(save_checkpoint, tmp_path / "no", model, extra=threading.Lock())
        return loaded

    for rank, loaded in enumerate(ranks(2, run)):
        assert_same(loaded, {"average": net(seed=1).state_dict(), "rank": rank})
    assert not (tmp_path / "no").exists()
    with pytest.warns(UserWarning, match="each had their own extra"):
        assert load_checkpoint(tmp_path / "saved", net())["rank"] == 0


def test_an_evaluation_in_inference_mode_may_save_and_load(ranks, tmp_path):
    def run():
        model = shard(net())
        optim = adamw(model)
        train(model, optim, range(2))
        with torch.inference_mode():
            save_checkpoint(tmp_path / "saved", model, optim)
            export_safetensors(model, tmp_path / "exported")
            weights, moments = full_state_dict(model), optim_state_dict(model, optim)
        expected = train(model, optim, range(2, 4))
        with torch.inference_mode():
            load_checkpoint(tmp_path / "saved", model, optim)
        assert train(model, optim, range(2, 4)) == expected
        with torch.inference_mode():
            load_full_state_dict(model, weights)
            load_optim_state_dict(model, optim, moments)
            served = net(seed=1)
            load_checkpoint(tmp_path / "saved", served)
        assert train(model, optim, range(2, 4)) == expected
        assert_same(dict(served.state_dict()), dict(weights))

    ranks(2, run)


def test_an_asynchronous_save_holds_the_state_at_the_call(ranks, tmp_path):
    def run():
        trained, write = threading.Event(), storage.write_data
        storage.write_data = lambda *args: trained.wait() and write(*args)
        model = shard(net())
        optim = adamw(model)
        train(model, optim, range(1))
        expected, extra = shards(model, optim), {"step": 1}
        saving = save_checkpoint(tmp_path / "a", model, optim, extra=extra, asynchronous=True)
        train(model, optim, range(1, 3))
        extra["step"] = 3
        assert not saving.done() and not (tmp_path / "a").exists()
        dist.barrier()
        trained.set()
        save_checkpoint(tmp_path / "b", model, optim, extra=extra, asynchronous=True)
        assert saving.done()
        assert load_checkpoint(tmp_path / "a", model, optim) == {"step": 1}
        assert_same(shards(model, optim), expected)

        trained.clear()
        last = save_checkpoint(tmp_path / "b", model, extra="last", asynchronous=True)
        dist.destroy_process_group()
        trained.set()
        last.result()

    ranks(2, run)
    assert load_checkpoint(tmp_path / "b", net()) == "last"


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 0x10
    path.write_bytes(data)


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def test_a_damaged_checkpoint_is_refused_on_every_rank_and_changes_nothing(ranks, tmp_path):
    good, bad = tmp_path / "good", tmp_path / "bad"

    def run():
        model = shard(net())
        optim = adamw(model)
        train(model, optim, range(1))
        save_checkpoint(good, model, optim)
        train(model, optim, range(1, 2))
        before, generator = shards(model, optim), torch.get_rng_state()
        data = bad / next(good.glob("*-1.distcp")).name
        metadata, size = bad / ".metadata", (good / data.name).stat().st_size
        damages = [
            (f"{bad} does not exist", lambda: shutil.rmtree(bad)),
            ("has no .metadata", metadata.unlink),
            (f"{data} is missing", data.unlink),
            (f"{data} is cut", lambda: cut(data, -1)),
            *[(f"{data} is corrupted", lambda n=n: flip(data, size * n // 7)) for n in range(7)],
            *[(str(metadata), lambda n=n: cut(metadata, n)) for n in (0, 100, -1, -50)],
            *[(str(metadata), lambda n=n: flip(metadata, n)) for n in (0, 500, -1, -22, -32, -60)],
        ]
        for expected, damage in damages:
            if dist.get_rank() == 0:
                shutil.copytree(good, bad, dirs_exist_ok=True)
                damage()
            assert expected in refusal(load_checkpoint, bad, model, optim)
            assert_same(shards(model, optim), before)
        assert torch.equal(torch.get_rng_state(), generator)

    ranks(2, run)


def test_a_checkpoint_of_something_else_is_refused_and_changes_nothing(ranks, tmp_path):
    def run():
        model = shard(net())
        save_checkpoint(tmp_path / "both", model, adamw(model))
        save_checkpoint(tmp_path / "weights", model)
        wider, other = shard(net(width=6)), shard(net(seed=1))
        sgd, before = torch.optim.SGD(other.parameters()), shards(other)
        assert "has shape (7, 6) but was saved with (7, 5)" in refusal(
            load_checkpoint, tmp_path / "both", wider
        )
        assert "group 0 differs" in refusal(load_checkpoint, tmp_path / "both", other, sgd)
        assert "without an optimizer" in refusal(load_checkpoint, tmp_path / "weights", other, sgd)
        own = tmp_path / ("both", "weights")[dist.get_rank()]
        assert "the checkpoint they see" in refusal(load_checkpoint, own, other)
        assert "their arguments" in refusal(save_checkpoint, own, other)
        assert "'a.bias (6,)" in refusal(
            save_checkpoint, tmp_path / "c", [other, wider][dist.get_rank()]
        )
        assert_same(shards(other), before)

    ranks(2, run)


def test_a_model_on_the_meta_device_resumes_with_its_optimizer(ranks, tmp_path):
    def run():
        model = shard(net())
        optim = adamw(model)
        train(model, optim, range(2))
        save_checkpoint(tmp_path, model, optim)
        with torch.device("meta"):
            resumed = net()
        resumed_optim = adamw(shard(resumed))
        assert "meta device" in refusal(save_checkpoint, tmp_path, resumed)
        hooked = []
        resumed.a.bias.register_post_accumulate_grad_hook(hooked.append)
        load_checkpoint(tmp_path, resumed, resumed_optim)
        assert train(resumed, resumed_optim, range(2, 4)) == train(model, optim, range(2, 4))
        assert len(hooked) == 2
        assert_same(full_state_dict(resumed), full_state_dict(model))
        assert_same(optim_state_dict(resumed, resumed_optim), optim_state_dict(model, optim))

    ranks(2, run)
