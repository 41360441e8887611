"""Ranks that hold copies of a shard hold the same bits, whatever paths the ranks take."""

import contextlib
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy

from fsdp_impl import save_checkpoint, unsharded
from support import wires
from support.checks import Checks
from support.engine import (
    LIKE_A_LARGE_MODEL,
    Block,
    Stack,
    assert_same_gradients,
    batch,
    sharded_twins,
    squared,
)
from support.state import shared_folder

check = Checks()


class Gained(Block):
    """A scalar is replicated on every rank, also on a 1-D mesh."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        return x + self.gain * self.branch(x)


def twins(mesh, **options):
    wires.use_sizes(LIKE_A_LARGE_MODEL)
    return sharded_twins(mesh, lambda: Stack(3, Gained), **options)


def assert_same_bits(mesh, model):
    """Of weights and gradients, between all ranks that hold the same part."""
    held = {}
    for name, param in model.named_parameters():
        part = mesh.get_coordinate()[-1] if param.ndim else None
        for what, tensor in (name, param), (f"the gradient of {name}", param.grad):
            if tensor is not None:
                held[what, part] = tensor.detach().to_local().cpu().numpy().tobytes()
    dist.all_gather_object(everyone := [None] * mesh.size(), held)
    for key in {key for theirs in everyone for key in theirs}:
        assert len({theirs[key] for theirs in everyone if key in theirs}) == 1, key


def assert_right_on_all_ranks(model, plain):
    """All raise if any does, so that none is left waiting in the next step."""
    try:
        found = assert_same_gradients(model, plain)
    except AssertionError as error:
        found = str(error)
    dist.all_gather_object(everyone := [None] * dist.get_world_size(), found)
    assert not any(everyone), everyone


def on_its_own_path(model, index):
    """The terms of a loss, for which blocks are skipped, repeated and reordered."""
    draw = random.Random(index)
    return [model(batch(index), draw.choices(range(3), k=draw.randrange(5))).square().mean()]


def penalty(model):
    return [param.square().sum() / 100 for param in model.parameters()]


def train(mesh, model, plain, loss=on_its_own_path, early=(), steps=4):
    """Each context of `early` is around one more microbatch, before the step's last."""
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05) for each in (model, plain)]
    world, first = mesh.size(), 0
    for _ in range(steps):
        for context in (*early, contextlib.nullcontext):
            with context(model):
                torch.autograd.backward(loss(model, first + dist.get_rank()))
            for index in range(first, first := first + world):
                (sum(loss(plain, index)) / world).backward()
        assert_same_bits(mesh, model)
        assert_right_on_all_ranks(model, plain)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@contextlib.contextmanager
def no_all_reduce(model):
    model.set_requires_all_reduce(False)
    yield
    model.set_requires_all_reduce(True)


def no_sync(model):
    return model.no_sync()


@check
def blocks_are_skipped_repeated_and_reordered(mesh):
    train(mesh, *twins(mesh), steps=4)
    train(mesh, *twins(mesh, offload_policy=CPUOffloadPolicy()), steps=2)


@check
def gradients_accumulate(mesh):
    train(mesh, *twins(mesh), early=(contextlib.nullcontext, no_sync, no_all_reduce), steps=2)


@check
def a_penalty_reaches_the_shards_before_or_after_the_blocks(mesh):
    for loss in (
        lambda model, index: penalty(model) + on_its_own_path(model, index),
        lambda model, index: on_its_own_path(model, index) + penalty(model),
    ):
        # Before torch 2.13, autograd cannot add a sharded gradient to an unreduced one.
        early = contextlib.nullcontext, *[no_sync] * (torch.__version__ >= "2.13")
        train(mesh, *twins(mesh), loss, early, steps=2)


@check
def one_rank_logs_gradients_from_hooks(mesh):
    model, plain = twins(mesh)
    for param in model.parameters() if dist.get_rank() == 0 else ():
        param.register_hook(lambda gradient: None)
    train(mesh, model, plain, early=[contextlib.nullcontext])


@check
def only_some_ranks_have_unreduced_gradients(mesh):
    for early in (), (contextlib.nullcontext,):
        train(mesh, *twins(mesh), early=(*early, unsharded), steps=2)


@check
def a_backward_raises_on_one_rank_and_nobody_zeroes_the_gradients(mesh):
    def fail(gradient):
        raise torch.OutOfMemoryError

    def failing(module, args):
        if dist.get_rank() == 1:
            args[0].register_hook(fail)

    model, _ = twins(mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for goes_on in lambda: None, lambda: squared(model, dist.get_rank()).backward():
        with model.blocks[1].register_forward_pre_hook(failing), pytest.raises(RuntimeError):
            squared(model, dist.get_rank()).backward()
        goes_on()
        optimizer.step()
        assert_same_bits(mesh, model)
        optimizer.zero_grad()


@check
def a_run_that_drops_layers_can_be_saved(mesh):
    model, _ = twins(mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(4):
        torch.autograd.backward(on_its_own_path(model, 4 * step + dist.get_rank()))
        optimizer.step()
        optimizer.zero_grad()
    with shared_folder() as folder:
        save_checkpoint(folder / "saved", model, optimizer)
    assert_same_bits(mesh, model)


test_check = check.on((2, 2), slow=[(3,), (3, 1)])
