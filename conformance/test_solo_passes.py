"""A pass that needs no other rank waits for none."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

from support import wires
from support.checks import Checks
from support.engine import (
    LIKE_A_LARGE_MODEL,
    assert_same_gradients,
    assert_same_weights,
    batch,
    each_path,
    sgd,
    sharded_twins,
    squared,
    train_both,
)

check = Checks()


def validate(model, plain, batches, route=lambda index: None):
    with torch.no_grad():
        for index in range(batches):
            outputs = (each(batch(index), route(index)) for each in (model, plain))
            torch.testing.assert_close(*outputs)
    dist.barrier()


def units(model):
    return [model, *model.blocks]


@check
def ranks_validate_different_numbers_of_batches(mesh):
    for _ in each_path():
        model, plain = sharded_twins(mesh, reshard_after_forward=False)
        for _ in range(2):
            validate(model, plain, 1 + 2 * dist.get_rank())
            train_both(model, plain, steps=1, mesh=mesh)


@check
def also_on_paths_that_the_first_batch_did_not_take(mesh):
    wires.use_sizes(LIKE_A_LARGE_MODEL)
    model, plain = sharded_twins(mesh, reshard_after_forward=False)
    validate(model, plain, 1 + 2 * dist.get_rank(), lambda index: [index % 3])


@check
def after_unshard_some_may_validate_nothing(mesh):
    wires.use_sizes(LIKE_A_LARGE_MODEL)
    for reshard, most in (False, 3), (True, 1):
        model, plain = sharded_twins(mesh, reshard_after_forward=reshard)
        for _ in range(2):
            for unit in units(model):
                unit.unshard()
            validate(model, plain, most * (dist.get_rank() == 0))
            for unit in units(model):
                unit.reshard()
            train_both(model, plain, steps=1, mesh=mesh)


@check
def ranks_run_different_numbers_of_microbatches(mesh):
    world, rank = mesh.size(), dist.get_rank()
    for _ in each_path():
        model, plain = sharded_twins(mesh, reshard_after_forward=False)
        optimizers = [sgd(each.parameters()) for each in (model, plain)]
        for _ in range(2):
            for index in range(count := 2 + rank):
                model.set_reshard_after_backward(is_last := index == count - 1)
                with nullcontext() if is_last else model.no_sync():
                    squared(model, 10 * rank + index).backward()
            for other in range(world):
                for index in range(2 + other):
                    (squared(plain, 10 * other + index) / world).backward()
            assert_same_gradients(model, plain)
            for optimizer in optimizers:
                optimizer.step(), optimizer.zero_grad()
        assert_same_weights(model, plain)


@check
def a_write_between_two_forwards_is_seen(mesh):
    writes = [
        lambda *both: [each.mul_(2) for each in both],
        lambda *both: [each.data[0].zero_() for each in both],
        lambda ours, theirs: (ours.to_local().sub_(1), theirs.sub_(1)),
        lambda ours, theirs: (ours._local_tensor.data.add_(1), theirs.add_(1)),
    ]
    wires.use_sizes(LIKE_A_LARGE_MODEL)
    model, plain = sharded_twins(mesh, reshard_after_forward=False)
    shard, theirs = model.blocks[1].up.weight, plain.blocks[1].up.weight
    validate(model, plain, 2)
    for index, write in enumerate([*writes, *writes[:2]]):
        with torch.no_grad():  # by name, a module gives its whole weight now
            write(shard if index < len(writes) else model.blocks[1].up.weight, theirs)
        validate(model, plain, 2)


@check
def one_rank_may_read_its_shards_or_fail_alone(mesh):
    model, plain = sharded_twins(mesh, reshard_after_forward=False)
    validate(model, plain, 1)
    if dist.get_rank() == 0:
        model.first.weight.to_local().data_ptr()
        with torch.no_grad(), pytest.raises(IndexError):
            model(batch(0), [0, 7])
    validate(model, plain, 2)
    train_both(model, plain, steps=1, mesh=mesh)


test_solo = check.on((2,), (2, 2))
