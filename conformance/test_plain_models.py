"""Sharding changes things for the whole process, and none of them may reach a plain model."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap

from support.engine import Stack, batch, sharded_twins, squared, train_both, twins

OPTIMIZERS = {
    "AdamW": lambda params: torch.optim.AdamW(params, 0.01, foreach=True),
    "SGD": lambda params: torch.optim.SGD(params, 0.05, momentum=0.9),
}


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum(0)


def through_a_function(model, index):
    return Scale.apply(model(batch(index)), model.head.bias).square().mean()


def gradients_by_sample(model):
    def loss(params, x):
        return functional_call(model, params, (x,)).square().sum()

    params = {name: param.detach() for name, param in model.named_parameters()}
    return vmap(grad(loss), in_dims=(None, 0))(params, batch(9))


def train_a_plain_model(make_optimizer, meanwhile=lambda: None):
    """All that it computes. `meanwhile` runs between each forward and its backward."""
    model, _ = twins(Stack, torch.float64)
    nn.init.trunc_normal_(model.first.weight, std=0.3)
    optimizer, seen = make_optimizer(model.parameters()), {}
    for step in range(4):
        loss = through_a_function(model, step)
        meanwhile()
        loss.backward()
        seen[f"norm {step}"] = nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
        seen[f"gradients {step}"] = [param.grad.clone() for param in model.parameters()]
        optimizer.step()
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        if step == 1:
            saved = copy.deepcopy(optimizer.state_dict())
            optimizer = make_optimizer(model.parameters())
            optimizer.load_state_dict(saved)
    seen["by sample"] = gradients_by_sample(model)
    assert {type(param) for param in model.parameters()} == {nn.Parameter}
    return seen | {"weights": model.state_dict(), "state": optimizer.state_dict()["state"]}


def beside_a_sharded_model(make_optimizer):
    sharded, reference = sharded_twins()
    train_both(sharded, reference, 2, loss=through_a_function, optimizer=make_optimizer)
    optimizer, losses = make_optimizer(sharded.parameters()), [squared(sharded, 0)]

    def take_a_step():
        """It leaves a forward waiting for its backward, while the plain model has its own."""
        losses.pop().backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(squared(sharded, 0))

    return train_a_plain_model(make_optimizer, take_a_step)


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_plain_model_has_the_bits_that_it_has_in_a_process_with_no_sharding(ranks, name):
    [alone] = ranks(1, train_a_plain_model, OPTIMIZERS[name])
    for beside in ranks(2, beside_a_sharded_model, OPTIMIZERS[name]):
        torch.testing.assert_close(beside, alone, rtol=0, atol=0)
