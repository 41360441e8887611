"""The host tier: what crosses between hosts, and that nothing else changes."""

import itertools
import os
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import fsdp_impl
from fsdp_impl import FSDPError, MixedPrecision
from fsdp_impl.comm.buffers import Memory
from fsdp_impl.comm.settings import using
from support import wires
from support.checks import Checks
from support.engine import (
    LIKE_A_LARGE_MODEL,
    TRANSPORTS,
    Stack,
    accumulate_both,
    assert_same_gradients,
    backward_both,
    batch,
    each_path,
    on_mesh,
    sgd,
    sharded_twins,
    squared,
    whole,
)

check = Checks()
PLENTY = 1 << 40
BF16 = MixedPrecision(torch.bfloat16, torch.float32)


def in_pairs(rank):
    return rank // 2


def plenty(device):
    return Memory(capacity=PLENTY, in_use=0, peak=0, total=PLENTY)


def full(device):
    return Memory(capacity=1, in_use=1, peak=1, total=PLENTY)


@contextmanager
def hosts(host_of=in_pairs, memory=plenty):
    with using(host_of=host_of, memory=memory):
        yield


class Even(nn.Module):
    """Every mesh in these tests divides it, so no padding is sent."""

    def __init__(self, width=48):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            x = torch.tanh(block(x))
        return x


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(48, 48).requires_grad_(False)
        self.scale = nn.Parameter(torch.ones(8 * 48))

    def forward(self, x):
        return self.base(x) * self.scale.view(8, 48).mean(0)


def with_adapters():
    model = Even()
    model.blocks = nn.ModuleList(Adapted() for _ in model.blocks)
    return model


def step(model, optimizer, microbatches, index=0):
    for each in range(microbatches):
        with model.no_sync() if each < microbatches - 1 else nullcontext():
            inputs = batch(100 * index + 10 * each + dist.get_rank(), torch.float32, (2, 48))
            model(inputs).float().square().mean().backward()
    optimizer.step(), optimizer.zero_grad()


def bytes_per_parameter(mesh, microbatches, make=Even, host_of=in_pairs, **options):
    """That leave one host in a steady step."""
    model, plain = sharded_twins(mesh, make, torch.float32, **{"mp_policy": BF16, **options})
    optimizer = sgd(model.parameters())
    for _ in range(3):
        with wires.crossing(host_of) as sent:
            step(model, optimizer, microbatches)
    dist.all_reduce(total := torch.tensor(float(sum(sent))))
    count = len(set(map(host_of, range(dist.get_world_size()))))
    return total.item() / count / sum(param.numel() for param in plain.parameters())


@check
@hosts()
def a_step_crosses_once(mesh):
    once = 6 * (1 - 2 / mesh.size())
    for os.environ["FSDP_IMPL_TRANSPORT"] in TRANSPORTS:
        for sizes in (None, LIKE_A_LARGE_MODEL):
            wires.use_sizes(sizes)
            for reshard in (None, True, False, 2):
                sent = bytes_per_parameter(mesh, 4, reshard_after_forward=reshard)
                assert sent == pytest.approx(once, rel=0.04), (sent, sizes, reshard)
            assert bytes_per_parameter(mesh, 1, keep_gathered="auto") == pytest.approx(once, 0.04)


@check
@hosts()
def so_does_one_that_reduces_in_bfloat16(mesh):
    wires.use_sizes(LIKE_A_LARGE_MODEL)
    sent = bytes_per_parameter(mesh, 4, mp_policy=MixedPrecision(torch.bfloat16))
    assert sent == pytest.approx(4 * (1 - 2 / mesh.size()), rel=0.04), sent


@check
@hosts()
def frozen_weights_cross_once_in_a_job(mesh):
    wires.use_sizes(LIKE_A_LARGE_MODEL)
    frozen = 4 * 48 * 49
    for os.environ["FSDP_IMPL_TRANSPORT"] in TRANSPORTS:
        for keep in ("auto", frozen + 2500):  # the latter has room for columns only
            sent = bytes_per_parameter(mesh, 4, with_adapters, keep_gathered=keep)
            assert sent == pytest.approx(6 * (1 - 2 / mesh.size()) * 8 / 57, rel=0.04), (sent, keep)


@check
def it_gives_what_one_process_gives(mesh):
    def by_columns(param):
        return Shard(param.ndim - 1)

    cases = [{}, {"keep_gathered": 1500}, {"shard_placement_fn": by_columns}]
    for _ in each_path():
        for memory, options in zip((plenty, full, plenty), cases, strict=True):
            with hosts(memory=memory):
                accumulate_both(*sharded_twins(mesh, **options), mesh)


@check
def with_any_option(mesh):
    wires.use_sizes(LIKE_A_LARGE_MODEL)
    offload = {"offload_policy": torch.distributed.fsdp.CPUOffloadPolicy()}
    keeps = [{"keep_gathered": each} for each in ("auto", 0)]
    for memory, options in itertools.product((plenty, full), [{}, offload, *keeps]):
        for static in (False, True):
            with hosts(memory=memory):
                model, plain = sharded_twins(mesh, **options)
            model.set_static_graph(static)
            accumulate_both(model, plain, mesh)


@check
def irregular_hosts_fall_back(mesh):
    wires.use_sizes(LIKE_A_LARGE_MODEL)
    for host_of in (lambda rank: rank % 2, lambda rank: rank > 0, lambda rank: rank):
        with hosts(host_of):
            model, plain = sharded_twins(mesh)
        with model.no_sync(), wires.recording() as log:
            backward_both(model, plain, mesh=mesh)
        assert "reduce_scatter" not in dict(log)
        assert all(p.grad.to_local().shape == p.shape for p in model.parameters())
        accumulate_both(model, plain, mesh)


@check
@hosts()
def ranks_may_take_different_paths(mesh):
    routes = [[0, 1, 2], [2], [1, 1], [], [2, 0], [0, 1, 2], [1]]

    def loss(model, index):
        return model(batch(index), routes[index % len(routes)]).square().mean()

    for _ in each_path():
        for keep in (None, 2500):
            accumulate_both(*sharded_twins(mesh, keep_gathered=keep), mesh, steps=3, loss=loss)


def _through_an_alias(ours, theirs):
    """On the last rank alone, which moves no version."""
    mesh = ours.device_mesh
    if mesh.get_coordinate()[-1] == 0:
        ours._local_tensor.data.add_(0.5)
    theirs.data.chunk(mesh.shape[-1])[0].add_(0.5)


def _load(model, plain):
    for each in (model, plain):
        each.load_state_dict({name: value * 0.9 for name, value in each.state_dict().items()})


def _write_back(model, plain):
    with fsdp_impl.unsharded(model, writeback=True):
        model.blocks[1].up.weight.mul_(0.5)
    plain.blocks[1].up.weight.mul_(0.5)


def _on_one(write):
    return lambda *models: write(*(each.blocks[1].up.weight for each in models))


WRITES = [
    _on_one(lambda *both: [each.mul_(2) for each in both]),
    _on_one(lambda *both: [each.data.mul_(0.25) for each in both]),
    _on_one(lambda *both: [each.data[0].zero_() for each in both]),
    _on_one(lambda *both: [setattr(each, "data", each.data * 3) for each in both]),
    _on_one(lambda *both: [torch._foreach_add_([each], 0.1) for each in both]),
    _on_one(lambda ours, theirs: (ours.to_local().sub_(0.1), theirs.sub_(0.1))),
    _on_one(_through_an_alias),
    _load,
    _write_back,
]


@check
def no_copy_goes_stale(mesh):
    wires.use_sizes(LIKE_A_LARGE_MODEL)
    # Wholes, columns, and both where the values are compared.
    for host_of, keep in [(lambda _: 0, None), (in_pairs, None), (in_pairs, 1500)]:
        with hosts(host_of):
            model, plain = sharded_twins(mesh, keep_gathered=keep)

        def write(index, both=(model, plain)):
            with torch.no_grad():
                if index >= 2:
                    WRITES[index - 2](*both)

        accumulate_both(model, plain, mesh, 1, len(WRITES) + 3, between=write)


@check
@hosts()
def frozen_weights_that_change_between_steps_cross_again(mesh):
    wires.use_sizes(LIKE_A_LARGE_MODEL)
    for keep in (PLENTY, 2800):
        model, plain = sharded_twins(mesh, keep_gathered=keep)
        for each in (model, plain):
            each.blocks[1].requires_grad_(False)
        for write in WRITES:
            accumulate_both(model, plain, mesh, steps=1, microbatches=1)
            with torch.no_grad():
                write(model, plain)
        for each in (model, plain):
            each.blocks[1].requires_grad_(True)
        accumulate_both(model, plain, mesh)


@check
@hosts()
def an_unsynced_gradient_has_its_true_value_and_takes_a_column(mesh):
    def in_columns(model):
        return {type(param.grad).__name__ for param in model.parameters()} == {"ColumnGradient"}

    for _ in each_path():
        model, plain = sharded_twins(mesh)
        with model.no_sync():
            backward_both(model, plain, 0, mesh=mesh)
            for each in (model, plain):
                each.zero_grad(set_to_none=False)
            backward_both(model, plain, 1, mesh=mesh)
            for each in (model, plain):
                torch._foreach_mul_([param.grad for param in each.parameters()], 3)
            assert in_columns(model)
            if dist.get_rank() == 1:  # which makes it whole there
                model.first.weight.grad.to_local()
            backward_both(model, plain, 2, mesh=mesh)
            assert_same_gradients(model, plain)
            backward_both(model, plain, 3, mesh=mesh)
        backward_both(model, plain, 4, mesh=mesh)
        assert_same_gradients(model, plain)


@check
@hosts()
def a_penalty_on_the_shards_adds_to_a_column(mesh):
    def loss(model, index):
        penalty = model.blocks[0].up.weight.square().sum()
        penalty = penalty.full_tensor() if isinstance(penalty, DTensor) else penalty
        return squared(model, index) + penalty

    if torch.__version__ >= (2, 12):  # before that, no subclass of DTensor may dispatch
        accumulate_both(*sharded_twins(mesh), mesh, loss=loss)


@check
@hosts()
def training_goes_on_after_an_exception(mesh):
    def fail(*_):
        if dist.get_rank() == 1:
            raise ValueError("planted")

    def in_backward(module, args, output):
        output.register_hook(fail)

    wires.use_sizes(LIKE_A_LARGE_MODEL)
    for hook, at in itertools.product((fail, in_backward), range(3)):
        model, plain = sharded_twins(mesh)
        accumulate_both(model, plain, mesh)
        with pytest.raises((ValueError, FSDPError), match=r"planted|An exception ended"):
            for index in range(3):
                if index == at:
                    handle = model.blocks[1].register_forward_hook(hook)
                with model.no_sync() if index < 2 else nullcontext():
                    squared(model, index).backward()
        handle.remove(), model.zero_grad()
        accumulate_both(model, plain, mesh)


def _trained(mesh, steps, start=None, **options):
    model, _ = sharded_twins(mesh, Even, torch.float32, mp_policy=BF16, **options)
    if start:
        model.load_state_dict(start)
    optimizer = sgd(model.parameters())
    for index in steps:
        step(model, optimizer, 3, index)
    return {name: whole(value) for name, value in model.state_dict().items()}


@check
def neither_free_memory_nor_resuming_changes_a_bit(mesh):
    wires.use_sizes(LIKE_A_LARGE_MODEL)
    for host_of, keep in itertools.product((in_pairs, lambda _: 0), (None, "auto")):
        with hosts(host_of):
            expected = _trained(mesh, range(3), keep_gathered=keep)
            halfway = _trained(mesh, range(2), keep_gathered=keep)
        with hosts(host_of, memory=full):
            resumed = _trained(mesh, [2], halfway, keep_gathered=keep)
        torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


@check
def in_reproducible_mode_hosts_change_no_bit(mesh):
    wires.use_sizes(LIKE_A_LARGE_MODEL)
    expected = _trained(mesh, range(2), reproducible=True)
    with hosts():
        for keep in (None, "auto"):
            ours = _trained(mesh, range(2), reproducible=True, keep_gathered=keep)
            torch.testing.assert_close(ours, expected, rtol=0, atol=0)


test_tier = check.on((4,), slow=[(6,)])


@pytest.mark.parametrize("per_host", [2, 3])
def test_other_numbers_of_hosts_and_ranks(ranks, per_host):
    def body(mesh):
        def host_of(rank):
            return rank // per_host

        wires.use_sizes(LIKE_A_LARGE_MODEL)
        with hosts(host_of):
            accumulate_both(*sharded_twins(mesh), mesh)
            return bytes_per_parameter(mesh, 4, host_of=host_of)

    assert on_mesh(ranks, (6,), body)[0] == pytest.approx(6 * (1 - per_host / 6), rel=0.04)


def test_hsdp_reduces_among_the_shards_and_all_reduces_once(ranks):
    def body(mesh):
        os.environ["FSDP_IMPL_TRANSPORT"] = "collective"
        with hosts():
            model, plain = sharded_twins(mesh)
            with model.no_sync():
                backward_both(model, plain, mesh=mesh)
            assert all(p.grad.to_local().shape == p.to_local().shape for p in model.parameters())
            accumulate_both(model, plain, mesh)
            return bytes_per_parameter(mesh, 4)

    assert on_mesh(ranks, (2, 2), body)[0] == pytest.approx(4, rel=0.04)


@pytest.mark.cpu_only
def test_hsdp_whose_shards_span_hosts(ranks):
    def body(mesh):
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        for host_of in (in_pairs, lambda rank: min(rank // 2, 2)):  # the latter's rows differ
            with hosts(host_of):
                accumulate_both(*sharded_twins(mesh, lambda: Stack(depth=1)), mesh)

    on_mesh(ranks, (2, 4), body)
