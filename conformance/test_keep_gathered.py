"""`keep_gathered`: fewer gathers, the same results, and no write missed."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from weakref import ref

import pytest
import torch
import torch.distributed as dist

from fsdp_impl import FSDPError, MixedPrecision, fully_shard, unsharded
from fsdp_impl.comm.buffers import Memory
from fsdp_impl.model.unit import unit_of
from fsdp_impl.protocol.schedule import Schedule
from fsdp_impl.runtime.roots import passes_of
from support import wires
from support.checks import Checks
from support.engine import (
    LIKE_A_LARGE_MODEL,
    WIDTH,
    ShardwiseSGD,
    Stack,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    batch,
    each_path,
    sgd,
    sharded_twins,
    twins,
    whole,
)

check = Checks()
PLENTY = 1 << 30


@contextmanager
def launches():
    """Counts operations by (action, bucket)."""
    counts, launch = Counter(), Schedule._launch
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Schedule, "_launch", lambda s, op: counts.update([op[:2]]) or launch(s, op))
        yield counts


def buckets_of(model):
    return passes_of(unit_of(model)).structure.buckets


def gathered_once(model, counts):
    return [bucket for bucket in buckets_of(model) if counts["gather", bucket.index] == 1]


def accumulate(model, plain, mesh, optimizers):
    with launches() as counts:
        for index in range(3):
            with model.no_sync() if index < 2 else nullcontext():
                backward_both(model, plain, index, mesh=mesh)
    assert_same_gradients(model, plain)
    for optimizer in optimizers:
        optimizer.step(), optimizer.zero_grad()
    return counts


@check
def with_room_a_step_gathers_once_and_reduces_once(mesh):
    for _, reshard in zip(each_path(), (None, True, True, None), strict=True):
        model, plain = sharded_twins(mesh, keep_gathered=PLENTY, reshard_after_forward=reshard)
        optimizers = [ShardwiseSGD(each.parameters()) for each in (model, plain)]
        for _ in range(2):
            counts = accumulate(model, plain, mesh, optimizers)
            assert list(counts.values()) == [1] * 2 * len(buckets_of(model))
        assert_same_weights(model, plain)


@check
def it_keeps_as_much_as_it_is_given_and_no_more(mesh):
    wires.use_sizes(LIKE_A_LARGE_MODEL)
    total = sum(param.nbytes for param in twins()[0].parameters())
    for budget in (0, total // 3, total - 1):
        model, plain = sharded_twins(mesh, keep_gathered=budget)
        optimizers = [sgd(each.parameters()) for each in (model, plain)]
        kept = gathered_once(model, accumulate(model, plain, mesh, optimizers))
        room = budget - sum(bucket.nbytes for bucket in kept)
        assert 0 <= room < min(each.nbytes for each in buckets_of(model) if each not in kept)


@check
def padding_counts_against_the_budget(mesh):
    wires.use_sizes((0, 0, 0), split=1 << 20)
    budget, seen = sum(param.nbytes for param in twins()[0].parameters()), []
    model, _ = sharded_twins(mesh, keep_gathered=budget)
    for layer in model.modules():
        layer.register_forward_hook(
            lambda layer, *_: seen.extend(ref(p.untyped_storage()) for p in layer.parameters(False))
        )
    model(batch(0)).sum().backward()
    assert 0 < sum(storage().nbytes() for storage in seen if storage() is not None) <= budget


def _on_the_last_rank(ours, theirs):
    """Through an alias that moves no version, and that no other rank hears of."""
    mesh = ours.device_mesh
    if mesh.get_coordinate()[-1] == mesh.shape[-1] - 1:
        ours._local_tensor.data.add_(1)
    theirs.data.chunk(mesh.shape[-1])[-1].add_(1)


WRITES = [
    lambda *both: [each.mul_(2) for each in both],
    lambda *both: [each.data.mul_(0.25) for each in both],
    lambda ours, theirs: (ours.to_local().sub_(1), theirs.sub_(1)),
    _on_the_last_rank,
]


@check
def no_write_between_microbatches_is_missed(mesh):
    wires.use_sizes(LIKE_A_LARGE_MODEL)
    for static in (False, True):
        model, plain = sharded_twins(mesh, keep_gathered=PLENTY)
        model.set_static_graph(static)
        backward_both(model, plain, mesh=mesh)
        for step, write in enumerate(WRITES):
            with torch.no_grad():
                write(model.blocks[1].up.weight, plain.blocks[1].up.weight)
            with launches() as counts:
                backward_both(model, plain, step, mesh=mesh)
            assert_same_gradients(model, plain)
            assert sum(count for (action, _), count in counts.items() if action == "gather") == 1


@check
def no_cast_of_a_shown_weight_is_kept(mesh):
    def output(keep):
        options = {"keep_gathered": keep, "mp_policy": MixedPrecision(torch.bfloat16)}
        model, _ = sharded_twins(mesh, dtype=torch.float32, **options)
        model(x := batch(0, torch.float32)).sum().backward()
        with unsharded(model), torch.no_grad():
            model(x)
            model.blocks[1].up.weight.mul_(2)
            return model(x)

    assert torch.equal(output(PLENTY), output(0))


@check
def mixed_precision_gives_the_same_bits(mesh):
    wires.use_sizes(LIKE_A_LARGE_MODEL)

    def train(keep):
        policy = MixedPrecision(torch.bfloat16, torch.float32)
        model, _ = sharded_twins(mesh, Stack, torch.float32, mp_policy=policy, keep_gathered=keep)
        optimizer = sgd(model.parameters())
        for index in range(6):
            model(batch(index + dist.get_rank(), torch.float32)).float().square().mean().backward()
            model.first.weight._local_tensor.data.mul_(1.5)
            with torch.no_grad():
                model(batch(0, torch.float32))
            if index % 3 == 2:
                optimizer.step(), optimizer.zero_grad()
        return [whole(param) for param in model.parameters()]

    torch.testing.assert_close(train(PLENTY), train(None), rtol=0, atol=0)


@check
def auto_takes_what_the_fullest_rank_has_and_gives_way(mesh):
    memory = Memory(capacity=PLENTY, in_use=0, peak=0)
    wires.use_sizes(LIKE_A_LARGE_MODEL)
    wires.use(memory=lambda device: memory)
    model, plain = sharded_twins(mesh, keep_gathered="auto")
    optimizers = [sgd(each.parameters()) for each in (model, plain)]

    def share_kept(rows=4):
        def loss(each, index):
            return each(batch(index, shape=(rows, WIDTH))).square().mean()

        with launches() as counts:
            backward_both(model, plain, loss=loss, mesh=mesh)
        assert_same_gradients(model, plain)
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
        blocks = [each for each in buckets_of(model) if each.name.startswith("blocks")]
        return len(set(blocks).intersection(gathered_once(model, counts))) / len(blocks)

    default = share_kept()  # it measures
    assert default < share_kept() == 1
    assert [share_kept(8), share_kept(8), share_kept(4)] == [default, 1, 1]
    if dist.get_rank() == 1:
        memory = memory._replace(peak=PLENTY)
    assert share_kept() == default


test_keeping = check.on((2,), slow=[(2, 2)])


def test_auto_on_real_memory_and_bad_values(ranks):
    def body():
        for bad in (-1, True, 1.5, "all"):
            with pytest.raises(FSDPError, match="keep_gathered must be"):
                fully_shard(twins()[0], keep_gathered=bad)
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        model, plain = sharded_twins(keep_gathered="auto")
        optimizers = [sgd(each.parameters()) for each in (model, plain)]
        counts = [accumulate(model, plain, None, optimizers) for _ in range(2)]
        assert gathered_once(model, counts[1]) == buckets_of(model)

    ranks(2, body)
