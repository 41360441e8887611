"""Gradient accumulation, stock optimizers and loss scaling."""

import itertools
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial

from fsdp_impl import MixedPrecision
from support.engine import (
    Stack,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    batch,
    each_path,
    meshes,
    on_mesh,
    sharded_twins,
    squared,
    train_both,
    whole,
)
from support.wires import recording


@meshes
def test_any_mix_of_synced_and_unsynced_backwards(ranks, shape):
    def body(mesh):
        kinds = ("all", "shards", "none") if mesh.ndim == 2 else ("all", "none")
        for _ in each_path():
            model, plain = sharded_twins(mesh, lambda: Stack(depth=1))
            for modes in itertools.product(kinds, repeat=2):
                for step, mode in enumerate((*modes, "all")):
                    model.set_requires_gradient_sync(mode != "none")
                    model.set_requires_all_reduce(mode == "all")
                    backward_both(model, plain, step)
                assert all(p.grad.placements == p.placements for p in model.parameters())
                assert_same_gradients(model, plain)
                for each in (model, plain):
                    each.zero_grad(set_to_none=modes[0] != "none")

    on_mesh(ranks, shape, body)


def test_an_unsynced_gradient_is_a_partial_sum_that_costs_no_message(ranks):
    def body():
        model, plain = sharded_twins(reshard_after_forward=False)
        with model.no_sync():
            backward_both(model, plain)
            loss = model(batch(0)).sum() * 0
            with recording() as log:
                loss.backward()
        assert log == []
        assert all(p.grad.placements == (Partial("sum"),) for p in model.parameters())
        assert_same_gradients(model, plain)

    ranks(3, body)


def test_deferring_the_all_reduce_sends_none(ranks):
    def body(mesh):
        pytest.MonkeyPatch().setenv("FSDP_IMPL_TRANSPORT", "collective")
        model, plain = sharded_twins(mesh)
        for last in (False, True):
            model.set_requires_all_reduce(last)
            with recording() as log:
                backward_both(model, plain)
            assert ("all_reduce" in dict(log)) == last

    on_mesh(ranks, (2, 2), body)


def test_a_step_reduces_what_is_pending(ranks):
    def body():
        model, plain = sharded_twins()
        model.set_requires_gradient_sync(False)
        backward_both(model, plain)
        for each in (model, plain):
            torch.optim.Adam(each.parameters()).step()
        assert_same_weights(model, plain)

    ranks(3, body)


def test_sum_and_divide_factor_hold_for_the_whole_tree(ranks):
    def body():
        model, plain = sharded_twins()
        model.set_gradient_divide_factor(dist.get_world_size() / 5)
        summed, _ = sharded_twins(grad_reduction="sum")
        backward_both(model, plain)
        backward_both(summed, sharded_twins()[1])
        for a, b, expected in zip(*(m.parameters() for m in (model, summed, plain)), strict=True):
            torch.testing.assert_close(whole(a.grad), expected.grad * 5)
            torch.testing.assert_close(whole(b.grad), expected.grad * dist.get_world_size())

    ranks(3, body)


def test_stock_optimizers(ranks):
    optim = torch.optim
    makers = [
        lambda params: optim.SGD(params, lr=0.01, momentum=0.9, nesterov=True),
        lambda params: optim.AdamW(params, foreach=True),
        lambda params: optim.AdamW(params, fused=True),
        lambda params: optim.Adam(params, amsgrad=True),
        optim.RMSprop,
        optim.Adagrad,
    ]

    def body():
        for make in makers:
            train_both(*sharded_twins(), optimizer=make)

    ranks(3, body)


def test_grad_scaler_skips_a_step_on_every_rank(ranks):
    def body():
        for _ in each_path():
            policy = MixedPrecision(torch.float16, torch.float32)
            model, _ = sharded_twins(dtype=torch.float32, mp_policy=policy)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            scaler = torch.amp.GradScaler(torch.get_default_device().type, init_scale=64.0)
            # Only the first rank owns this weight, and only the last one overflows.
            weight, moved = model.head.weight, []
            for overflow, syncing in ((False, True), (True, True), (True, False), (False, False)):
                before = whole(weight).clone()
                factor = 1e9 if overflow and dist.get_rank() == 2 else 1.0
                with nullcontext() if syncing else model.no_sync():
                    scaler.scale(model(batch(0)).float().square().mean() * factor).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                moved.append(not torch.equal(whole(weight), before))
            assert moved == [True, False, False, True]
            assert scaler.get_scale() == 16

    ranks(3, body)


@meshes
@pytest.mark.skipif(torch.__version__ < (2, 12), reason="it lets no DTensor subclass dispatch")
def test_a_penalty_on_the_shards_adds_to_unsynced_gradients(ranks, shape):
    def loss(model, index):
        penalty = model.first.weight.square().sum()
        penalty = penalty.full_tensor() if isinstance(penalty, DTensor) else penalty
        return squared(model, index) + penalty

    def body(mesh):
        model, plain = sharded_twins(mesh)
        with model.no_sync():
            backward_both(model, plain, 0, loss)
        backward_both(model, plain, 1, loss)
        assert_same_gradients(model, plain)

    on_mesh(ranks, shape, body)


def test_a_closure_that_does_not_sync(ranks):
    def body():
        model, plain = sharded_twins()

        def closure():
            with model.no_sync():
                backward_both(model, plain)

        torch.optim.SGD(model.parameters(), 0.1).step(closure)
        torch.optim.SGD(plain.parameters(), 0.1).step()
        assert_same_weights(model, plain)

    ranks(2, body)


def test_unsynced_gradients_can_be_scaled(ranks):
    def body():
        model, plain = sharded_twins()
        with model.no_sync():
            backward_both(model, plain)
        for each in (model, plain):
            grads = [param.grad.mul_(3) for param in each.parameters()]
            torch._foreach_mul_(grads, 5), torch._foreach_div_(grads, 7)
        backward_both(model, plain, 1)
        assert_same_gradients(model, plain)

    ranks(2, body)


def test_a_hook_after_accumulation_is_called_only_for_a_new_gradient(ranks):
    def calls(model):
        seen = []
        for name, param in model.named_parameters():
            param.register_post_accumulate_grad_hook(lambda _, name=name: seen.append(name))
        for route, penalised in ([0], False), ([1], False), ([1], True), ([0, 2], False):
            loss = model(batch(0), route).sum()
            (loss + model.blocks[0].up.weight.sum() if penalised else loss).backward()
            yield sorted(seen)
            seen.clear()

    def body():
        model, plain = sharded_twins()
        assert [*calls(model)] == [*calls(plain)]

    ranks(2, body)
