"""Features that are each tested elsewhere, where they meet something ordinary."""

import copy
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from fsdp_impl import auto_shard, fully_shard, shard_optimizer, stream_weights
from support.checks import Checks
from support.engine import (
    assert_same_gradients,
    backward_both,
    make_mesh,
    sharded_twins,
    train_both,
    whole,
)

check = Checks()


@check
def a_copy_of_a_model_that_has_gradients(mesh):
    model, plain = sharded_twins(mesh)
    backward_both(model, plain)
    assert_same_gradients(copy.deepcopy(model), plain)


class WarmUp:
    def __init__(self):
        self.count = SimpleNamespace(steps=0)
        self.noise = np.random.default_rng(0)

    def __call__(self):
        self.count.steps += 1
        return self.noise.random() / 10 * (self.count.steps < 4)


class Normalised(torch.optim.Optimizer):
    def __init__(self, params, every=1):
        super().__init__(params, {})
        self.rate, self.every, self.steps = WarmUp(), every, 0

    @torch.no_grad()
    def step(self, closure=None):
        self.steps += 1
        if not self.steps % self.every:
            rate = self.rate()
            for param in (p for p in self.param_groups[0]["params"] if p.grad is not None):
                param.sub_(param.grad / param.grad.norm(), alpha=rate)


@check
def an_optimizer_that_counts_in_objects_or_steps_seldom(mesh):
    for every in (1, 4):
        model, plain = sharded_twins(mesh)
        made = iter([partial(shard_optimizer, per_tensor=True), lambda optimizer: optimizer])
        train_both(model, plain, 5, optimizer=lambda p: next(made)(Normalised(p, every)))  # noqa: B023


@check
def a_hook_waits_for_the_all_reduce_of_a_single_replica(mesh):
    layer = fully_shard(nn.Linear(1, 2, bias=False), mesh=make_mesh((1, 2)))
    layer.set_all_reduce_hook(lambda shards: shards.clamp_(-1, 1))
    for last in (False, True):
        layer.set_requires_all_reduce(last)
        layer(torch.ones(1, 1)).sum().backward()
    assert whole(layer.weight.grad).tolist() == [[1], [1]]


@check
def an_adapter_with_the_name_of_a_layer(mesh):
    import peft

    from support.huggingface_models import build

    names, config = set(build("llama").state_dict()), peft.LoraConfig(target_modules=["up_proj"])
    model = peft.get_peft_model(build("llama"), config, adapter_name="1")
    model.add_adapter("mlp", config)
    assert set(dict(stream_weights(auto_shard(model, mesh=mesh), merge_adapters=True))) == names


test_together = check.on((2,))
