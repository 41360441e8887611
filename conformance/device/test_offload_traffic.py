"""What crosses the bus under CPU offload, on which stream, and that no copy goes stale."""

import copy
import gc
import io
import itertools
import threading
import time
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed import fsdp

import fsdp_impl
from fsdp_impl import CPUOffloadPolicy, MixedPrecisionPolicy
from fsdp_impl.protocol import recovery
from support import wires
from support.engine import LIKE_A_LARGE_MODEL, make_mesh

pytestmark = pytest.mark.device_only

WIDTH, BLOCKS, ROOM = 32, 8, 1 << 30
PARAMETERS = BLOCKS * WIDTH * (WIDTH + 1)


def sharded(engine=fsdp_impl, dtype=torch.bfloat16, offload=True, reduce=None, **options):
    wires.use_sizes(LIKE_A_LARGE_MODEL)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(BLOCKS)))
    common = {
        "mesh": make_mesh((torch.distributed.get_world_size(),)),
        "mp_policy": MixedPrecisionPolicy(dtype, reduce),
    }
    common |= {"offload_policy": CPUOffloadPolicy()} if offload else {}
    for block in model:
        engine.fully_shard(block, **common)
    return engine.fully_shard(model, **common, **options)


def rows(seed):
    generator = torch.Generator("cpu").manual_seed(100 * seed + torch.distributed.get_rank())
    return torch.randn(4, WIDTH, generator=generator, device="cpu").to(torch.get_default_device())


def accumulate(model, microbatches, sync=True, between=lambda: None):
    for left in reversed(range(microbatches)):
        model.set_requires_gradient_sync(sync or not left)
        model(rows(left)).float().square().sum().backward()
        between()


def shards(tensors):
    return [tensor.detach().to_local().cpu().clone() for tensor in tensors]


def copies_of_a_step(model, sync=True):
    """(way, bytes, stream) of each, in a steady step of four microbatches that is not audited."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for _ in range(3):
        with torch.sim.Activity() as activity:
            accumulate(model, 4, sync)
            optimizer.step()
            optimizer.zero_grad()
    inputs = 4 * WIDTH * 4
    return [each for each in activity.copies if each[1] != inputs or "default" not in each[2]]


def bytes_a_parameter(model, sync=True):
    sent = sum(nbytes for _, nbytes, _ in copies_of_a_step(model, sync))
    return sent * torch.distributed.get_world_size() / PARAMETERS


@pytest.mark.sim_only
@pytest.mark.quick
@pytest.mark.parametrize("world", [1, 2])
def test_half_of_fsdp2s_bytes_cross_and_an_eighth_with_room(ranks, world):
    def body():
        assert bytes_a_parameter(sharded(fsdp)) == 48
        assert bytes_a_parameter(sharded()) <= 24
        assert bytes_a_parameter(sharded(keep_gathered=ROOM)) == 6
        assert bytes_a_parameter(sharded(keep_gathered="auto")) == 6
        just_the_weights = 2 * PARAMETERS // world
        assert bytes_a_parameter(sharded(keep_gathered=just_the_weights)) == 2 + 4 * 2
        assert bytes_a_parameter(sharded(dtype=None, keep_gathered=ROOM)) == 8

    ranks(world, body)


@pytest.mark.sim_only
@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("reduce", [None, torch.float32])
def test_what_fsdp2_spends_under_no_sync_pays_for_fewer_bytes(ranks, world, reduce):
    def body():
        theirs, ours = (
            bytes_a_parameter(sharded(e, reduce=reduce), False) for e in (fsdp, fsdp_impl)
        )
        assert ours <= theirs / 2

    ranks(world, body)


@pytest.mark.sim_only
@pytest.mark.quick
@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("what", ["weights", "state"])
def test_each_direction_has_a_stream_of_its_own(ranks, world, what):
    def body():
        model = sharded(offload=what == "weights")
        optimizer = torch.optim.AdamW(model.parameters())
        if what == "state":
            fsdp_impl.shard_optimizer(optimizer, offload=True)
        x = rows(0)
        for _ in range(3):
            with torch.sim.Activity() as activity:
                model(x).sum().backward()
                optimizer.step()
        with torch.sim.Activity() as on_the_compute_stream:
            x.cpu()
        streams = {(way, stream) for way, _, stream in activity.copies}
        assert len({way for way, _ in streams}) == len({s for _, s in streams}) == len(streams) == 2
        assert on_the_compute_stream.copies[0][2] not in {stream for _, stream in streams}

    ranks(world, body)


@pytest.mark.quick
@pytest.mark.parametrize("world", [1, 2])
def test_no_bit_depends_on_offload_or_on_what_stays(ranks, world):
    def train(sync, **options):
        model = sharded(**options)
        optimizer = torch.optim.SGD(model.parameters(), lr=2**-6)
        for microbatches in 3, 3, 2, 4, 1:  # some steps end earlier than expected, and some later
            accumulate(model, microbatches, sync)
            optimizer.step()
            optimizer.zero_grad()
        return shards(model.parameters())

    def body():
        expected = train(True, offload=False)
        for sync, keep in itertools.product((True, False), (None, PARAMETERS * 4 // world, ROOM)):
            torch.testing.assert_close(train(sync, keep_gathered=keep), expected, rtol=0, atol=0)

    ranks(world, body)


def test_the_host_casts_and_adds_large_tensors_on_several_threads(ranks):
    def gradients(**options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(WIDTH, 20_001), nn.Linear(20_001, 1))
        fsdp_impl.fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16), **options)
        accumulate(model, 2)
        return shards(param.grad for param in model.parameters())

    def body():
        torch.set_num_threads(1)
        with mock.patch("os.cpu_count", lambda: 4):
            found = gradients(offload_policy=CPUOffloadPolicy())
        assert any("offload" in thread.name for thread in threading.enumerate())
        torch.testing.assert_close(found, gradients(), rtol=0, atol=0)

    ranks(1, body)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def assign_a_loaded_state(model):
    model.load_state_dict(state := saved_and_loaded(model.state_dict()), assign=True)
    return state


@pytest.mark.sim_only
def test_shards_stay_again_once_nothing_else_refers_to_them(ranks):
    uses = {
        "a state dict": lambda model: model.state_dict(),
        "a conversion": lambda model: (model(rows(0)), model.float()),
        "a load": assign_a_loaded_state,
        "numpy": lambda model: (model(rows(0)), through_numpy(model[3].weight)),
    }

    def body():
        for name, use in uses.items():
            held = use(model := sharded(dtype=None, keep_gathered=ROOM))
            accumulate(model, 1)
            del held
            assert bytes_a_parameter(model) == 8, name

    ranks(1, body)


READS = {
    "to_local": lambda param: param.grad,
    "clone": lambda param: param.grad.clone(),
    "data": lambda param: param.grad.data,
    "scaled": lambda param: param.grad.mul_(1),
    "foreach": lambda param: torch._foreach_mul([param.grad], 1)[0],
    "deepcopy": lambda param: copy.deepcopy(param.grad),
    "saved": lambda param: saved_and_loaded(param.grad),
}


@pytest.mark.parametrize("read", READS)
def test_a_gradient_that_stays_on_the_device_can_be_read_by_one_rank(ranks, read):
    def seen(**options):
        model, found = sharded(**options), []
        optimizer = torch.optim.SGD(model.parameters(), lr=2**-6)

        def look():
            if torch.distributed.get_rank() == 0:
                found.extend(shards([READS[read](model[2].weight)]))

        for _ in range(3):
            accumulate(model, 3, between=look)
            found.append(fsdp_impl.clip_grad_norm_(model.parameters(), 1e9).cpu())
            optimizer.step()
            optimizer.zero_grad()
        return found

    def body():
        torch.testing.assert_close(seen(keep_gathered=ROOM), seen(), rtol=0, atol=0)

    ranks(2, body)


def through_numpy(param):
    array = param.to_local().detach().numpy()
    return lambda: array.__imul__(0.5)


WRITES = {
    "operator": lambda param: lambda: param.mul_(0.5),
    "data": lambda param: lambda: param.data.mul_(0.5),
    "local": lambda param: lambda: param.to_local().mul_(0.5),
    "local data": lambda param: lambda: param._local_tensor.data.mul_(0.5),
    "from the device": lambda p: (
        lambda: p._local_tensor.data.copy_(p._local_tensor.to(rows(0)) / 2)
    ),
    "kept alias": lambda param: lambda alias=param._local_tensor.data: alias.mul_(0.5),
    "numpy": through_numpy,
}


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_shard_reaches_the_next_forward(ranks, world, write):
    def outputs(engine, **options):
        model, found = sharded(engine, **options), []
        model(rows(0)).sum().backward()
        with torch.no_grad():
            halve = WRITES[write](model[3].weight)
        for _ in range(3):
            (output := model(rows(0))).sum().backward()
            found.append(output.detach().cpu())
            if torch.distributed.get_rank() == 0:
                with torch.no_grad():
                    halve()
        return found

    def body():
        for dtype in torch.bfloat16, None:
            expected = outputs(fsdp, dtype=dtype)
            assert not torch.equal(*expected[1:])
            for keep in None, ROOM:
                found = outputs(fsdp_impl, dtype=dtype, keep_gathered=keep)
                torch.testing.assert_close(found, expected, rtol=0, atol=0)

    ranks(world, body)


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_unscales_and_skips_on_every_rank(ranks, fused):
    def train(offload):
        model = sharded(dtype=torch.float16, offload=offload)
        optimizer = torch.optim.Adam(model.parameters(), lr=2**-6, eps=1, fused=fused and offload)
        scaler = torch.amp.GradScaler(torch.get_default_device().type, init_scale=4.0)
        for step in range(3):
            scaler.scale(model(rows(step)).float().square().sum()).backward()
            if step == 1 and torch.distributed.get_rank() == 1:
                model[0].bias.grad.to_local()[0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 2
        return shards(model.parameters())

    def body():
        torch.testing.assert_close(
            train(True), train(False), **{} if fused else {"rtol": 0, "atol": 0}
        )

    ranks(2, body)


@pytest.mark.parametrize("world", [1, 2])
def test_what_unsharded_writes_back_reaches_the_next_forward(ranks, world):
    def output(**options):
        model = sharded(**options)
        model(rows(0))
        with fsdp_impl.unsharded(model, writeback=True), torch.no_grad():
            model[3].weight.mul_(0.5)
        return model(rows(0)).detach().cpu()

    def body():
        expected = output(offload=False)
        for keep in None, ROOM:
            torch.testing.assert_close(output(keep_gathered=keep), expected, rtol=0, atol=0)

    ranks(world, body)


def fail(*_):
    raise ValueError("planted")


@pytest.mark.sim_only
def test_a_pass_that_raises_leaves_no_shards_on_the_device(ranks):
    def left_by_an_exception(keep):
        gc.collect()
        before, model = torch.accelerator.memory_allocated(), sharded(keep_gathered=keep)
        model(rows(0))
        with model[4].register_forward_pre_hook(fail), pytest.raises(ValueError):
            model(rows(0))
        gc.collect()
        return torch.accelerator.memory_allocated() - before

    def body():
        assert left_by_an_exception(PARAMETERS) == left_by_an_exception(None)

    ranks(2, body)


@pytest.mark.sim_only
def test_a_pass_that_outlasts_its_exception_ends_its_uploads(ranks):
    def fail_on_one_rank(*_):
        time.sleep(0.3) if torch.distributed.get_rank() else fail()

    def body():
        wires.use(patience=0)
        model = sharded(dtype=None)
        with (
            model[0].register_forward_pre_hook(fail_on_one_rank),
            pytest.raises((ValueError, fsdp_impl.FSDPError)),
        ):
            model(rows(0))
        recovery.wait_until_wound_down()
        with torch.no_grad():
            for param in model.parameters():
                param.mul_(0.5)  # a race, if an upload may still be reading it

    ranks(2, body)


@pytest.mark.quick
def test_reshard_frees_the_shards_that_were_kept(ranks):
    def body():
        model = sharded(keep_gathered=PARAMETERS)  # room for this rank's shards, and no more
        with torch.no_grad():
            model(rows(0))
        kept = torch.accelerator.memory_allocated()
        for unit in *model, model:
            unit.reshard()
        assert kept - torch.accelerator.memory_allocated() >= PARAMETERS

    ranks(2, body)


def test_inputs_on_the_host_are_moved_for_a_submodule_too(ranks):
    """transformers' `generate` puts them where the parameters are, and peft then skips the root."""

    def body():
        model = nn.Sequential(nn.Sequential(nn.Linear(WIDTH, WIDTH)))
        fsdp_impl.fully_shard(model, offload_policy=CPUOffloadPolicy())
        with torch.no_grad():
            assert torch.equal(model[0](rows(0).cpu()), model(rows(0)))

    ranks(1, body)
