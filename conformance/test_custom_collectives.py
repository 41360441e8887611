"""Collectives and hooks that the user gives a unit, by FSDP2's setters."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp

from fsdp_impl import FSDPError, fully_shard
from support.checks import Checks
from support.engine import (
    assert_same_gradients,
    backward_both,
    batch,
    each_path,
    make_mesh,
    shard_blocks,
    sharded_twins,
    squared,
    train_both,
    twins,
    whole,
)

check = Checks()


class Recorded:
    """Hands out the same buffers again, as one with registered memory does."""

    def __init__(self):
        self.calls, self.buffers = [], {}

    def allocate(self, size, *, dtype, device):
        key, poison = (tuple(size), dtype), torch.nan if dtype.is_floating_point else 127
        return self.buffers.setdefault(key, torch.full(size, poison, dtype=dtype, device=device))

    def note(self, *tensors):
        assert all(any(t is b for b in self.buffers.values()) for t in tensors)
        self.calls.append([t.numel() for t in tensors])


class Gather(Recorded):
    def __call__(self, output_tensor, input_tensor, group, async_op=False):
        self.note(output_tensor)
        return dist.all_gather_into_tensor(output_tensor, input_tensor, group, async_op)


class Scatter(Recorded):
    def __call__(self, output_tensor, input_tensor, group, op, async_op=False):
        self.note(output_tensor, input_tensor)
        return dist.reduce_scatter_tensor(output_tensor, input_tensor, op, group, async_op)


class Averaging(Recorded):
    """Right under FSDP2, which asks for a mean of float32, and calls it synchronously."""

    def __call__(self, output_tensor, input_tensor, group, op, async_op=False):
        work = dist.reduce_scatter_tensor(
            output_tensor, input_tensor, group=group, async_op=async_op
        )
        output_tensor /= group.size()
        return work


class Reduce(Recorded):
    def __call__(self, tensor, group, op, async_op=False):
        self.calls.append(tensor.numel())
        return dist.all_reduce(tensor, op, group, async_op)


@check
def each_is_called_once_a_unit_and_changes_no_result(mesh):
    for _ in each_path():
        model, plain = sharded_twins(mesh, reshard_after_forward=False)
        train_both(model, plain, steps=1, mesh=mesh)
        gather, scatter, reduce = Gather(), Scatter(), Reduce()
        model.blocks[1].set_custom_all_gather(gather)
        model.blocks[1].set_custom_reduce_scatter(scatter)
        if mesh.ndim == 2:
            model.blocks[1].set_custom_all_reduce(reduce)
        train_both(model, plain, steps=2, mesh=mesh)
        shards = mesh.size(mesh.ndim - 1)
        piece = sum(-(-len(p) // shards) * p[0].numel() for p in plain.blocks[1].parameters())
        assert gather.calls == [[piece * shards]] * 2
        assert scatter.calls == [[piece, piece * shards]] * 2
        assert reduce.calls == [piece] * 2 * (mesh.ndim == 2)

        for step in range(2):  # the first's gradients must not lie in the buffer
            backward_both(model, plain, step, mesh=mesh)
        assert_same_gradients(model, plain)


def _under(shard, mesh, prepare):
    model, _ = twins(dtype=torch.float32)
    for module in (*model.blocks, model):
        shard(module, mesh=mesh)
        prepare(module)
    model(batch(dist.get_rank(), torch.float32)).square().mean().backward()
    return [whole(param.grad) for param in model.parameters()]


@check
def they_are_given_what_fsdp2_gives_them(mesh):
    for prepare in (
        lambda unit: unit.set_custom_reduce_scatter(Averaging()),
        lambda unit: unit.set_all_reduce_hook(lambda shards: shards.clamp_(-0.1, 0.1)),
    ):
        ours, theirs = (_under(shard, mesh, prepare) for shard in (fully_shard, fsdp.fully_shard))
        torch.testing.assert_close(ours, theirs)


@check
def gradients_may_be_packed_by_the_user(mesh):
    def prepare(grads, *, shard_dims, world_size):
        assert shard_dims == [0] * len(grads)
        return lambda flat: torch._chunk_cat(
            [2 * grad for grad in grads], 0, world_size, out=flat.view(world_size, -1)
        )

    model, plain = sharded_twins(mesh)
    model.set_reduce_scatter_input_fn(prepare)
    backward_both(model, plain, mesh=mesh)
    for param in plain.parameters():
        param.grad *= 2
    assert_same_gradients(model, plain)


@check
def those_that_could_not_take_effect_are_refused(mesh):
    model, plain = sharded_twins(mesh, reproducible=True)
    with pytest.raises(FSDPError, match="Reproducible mode adds gradients itself"):
        model.blocks[0].set_all_reduce_hook(print)
        model(batch(0))

    model, plain = sharded_twins(mesh)
    output = squared(model, 0)
    model.blocks[0].set_all_reduce_hook(lambda shards: None)
    with pytest.raises(FSDPError, match="between a forward and its backward"):
        output.backward()
    backward_both(model, plain, mesh=mesh)
    assert_same_gradients(model, plain)


test_setters = check.on((2, 2), slow=[(3,)])


def test_a_hook_makes_replicas_of_separate_meshes(ranks):
    def body():
        full = make_mesh((2, 2))
        device = torch.get_default_device()
        for stream in (None, None if device.type == "cpu" else torch.Stream(device)):
            model, plain = twins()
            for unit in (*shard_blocks(model, full["shard"]).blocks, model):
                unit.set_all_reduce_hook(
                    lambda shards: dist.all_reduce(shards.div_(2), group=full.get_group(0)),
                    stream=stream,
                )
            train_both(model, plain)
            with model.no_sync():
                backward_both(model, plain)
            backward_both(model, plain, 1)
            assert_same_gradients(model, plain)

    ranks(4, body)
