"""A model of Llama 70B's shape, on the meta device, as one rank of a fake process group."""

import cProfile
import time
from functools import partial
from typing import NamedTuple

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from fsdp_impl import MixedPrecision, auto_shard
from fsdp_impl.comm.settings import using
from fsdp_impl.harness.plan.rehearsal import CountingWire, Traffic, fake_mesh
from fsdp_impl.harness.ranks import run_ranks

WORLDS = (8, 512, 4096)


def llama_70b(layers=80):
    return LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=layers,
        num_attention_heads=64,
        num_key_value_heads=8,
        vocab_size=32000,
        use_cache=False,
        architectures=["LlamaForCausalLM"],
    )


class Scale(NamedTuple):
    """Times are the process's CPU seconds. The rest is for one forward and backward."""

    set_up: float
    passes: list[float]
    function_calls: int  # host work, in a measure that no other load on the machine changes
    traffic: Traffic


def measure(world, layers=80, rounds=0):
    [scale] = run_ranks(_measure, 1, world, layers, rounds, timeout=500)
    return scale


def _measure(world, layers, rounds):
    with torch.device("meta"):
        model = LlamaForCausalLM(llama_70b(layers))
        # With a ready-made mask the model looks at no values, which the meta device lacks.
        tokens, mask = torch.zeros(1, 64, dtype=torch.long), torch.ones(1, 1, 64, 64).bool()
    mesh, policy = fake_mesh((world,)), MixedPrecision(torch.bfloat16, torch.float32)

    def passes():
        model(tokens, attention_mask=mask).logits.sum().backward()
        model.zero_grad()

    with using(wire=partial(CountingWire, traffic := Traffic())):
        set_up = _cpu_seconds(lambda: auto_shard(model, mesh=mesh, mp_policy=policy))
    passes()  # the engine learns the order
    seconds = [_cpu_seconds(passes) for _ in range(rounds)]
    traffic.clear()
    with cProfile.Profile() as profile:
        passes()
    return Scale(set_up, seconds, sum(entry.callcount for entry in profile.getstats()), traffic)


def _cpu_seconds(action):
    start = time.process_time()
    action()
    return time.process_time() - start
