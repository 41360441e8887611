"""The sweep can fail: each planted fault gets its verdict, and spoils no other model's."""

import os
import random
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

from fsdp_impl import auto_shard
from sweep.architectures import architectures
from sweep.judging import PLAIN_FAILS, RAISES, RIGHT, UNREPEATABLE, WRONG
from sweep.running import verdicts

pytestmark = pytest.mark.cpu_only

MIXTRAL = architectures()["MixtralForCausalLM"]


def last_bit_of_a_gradient(model):
    steps = []

    def spoil(param):
        steps.append(shard := param.grad.to_local())
        if len(steps) == 2 and dist.get_rank() == 1:
            shard[-1] = shard[-1].nextafter(shard[-1] + 1)

    model.model.norm.weight.register_post_accumulate_grad_hook(spoil)


def lost_gradient(model):
    model.lm_head.weight.requires_grad_(False)


def detached_hidden_state(model):
    def detach(module, args, output):
        first, *rest = output.hidden_states
        output["hidden_states"] = (first + (first.detach() - first), *rest)

    model.register_forward_hook(detach)


def no_router_loss(model):
    model.router_aux_loss_coef = 0.0


def raw_error(model):
    model.register_forward_hook(lambda *_: 1 / 0)


def dead_rank(model):
    if dist.get_rank() == 1:
        os._exit(3)


def unseeded(model):
    model.lm_head.register_forward_hook(lambda *call: call[-1] * random.random())


def overflow(model):
    model.lm_head.register_forward_hook(lambda *call: call[-1] * torch.inf)


def nothing(model):
    """The same model, after all the others, is right."""


IN_THE_ENGINE = {
    last_bit_of_a_gradient: (WRONG, "step 2: gradient model.norm.weight differs"),
    lost_gradient: (WRONG, "step 1: gradient lm_head.weight is on one side only"),
    detached_hidden_state: (WRONG, "step 1: gradient model.embed_tokens.weight differs"),
    no_router_loss: (WRONG, "step 1: loss differs"),
    dead_rank: (RAISES, "rank 1 died"),
    raw_error: (RAISES, "ZeroDivisionError"),
}
IN_THE_MODEL = {
    unseeded: (UNREPEATABLE, "step 1: loss differs"),
    overflow: (PLAIN_FAILS, "is not finite"),
    nothing: (RIGHT, ""),
}
FAULTS = IN_THE_ENGINE | IN_THE_MODEL


@dataclass
class Faulty:
    fault: object

    def build(self):
        model = MIXTRAL.build()
        if self.fault in IN_THE_MODEL:
            self.fault(model)
        else:
            model.fault = self.fault
        return model

    def batch(self, model, dtype):
        return MIXTRAL.batch(model, dtype)


def shard_with_its_fault(model):
    auto_shard(model)
    getattr(model, "fault", nothing)(model)


@pytest.fixture(scope="module")
def found():
    return verdicts({fault.__name__: Faulty(fault) for fault in FAULTS}, shard_with_its_fault)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(found, fault):
    kind, says = FAULTS[fault]
    assert found[fault.__name__].kind == kind
    assert says in found[fault.__name__].detail
