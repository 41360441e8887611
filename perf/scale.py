"""A model of Llama 70B's shape, on the meta device, as one rank of a fake process group."""

import cProfile
import time
from collections import Counter
from functools import partial
from typing import NamedTuple

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from fsdp_impl import MixedPrecision, auto_shard
from fsdp_impl.comm.settings import using
from fsdp_impl.comm.wire import Wire
from fsdp_impl.harness.plan.rehearsal import fake_mesh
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


class Traffic:
    """Operations and bytes by kind. A collective counts as what a rank sends in a ring."""

    def __init__(self):
        self.calls, self.sent = Counter(), Counter()

    def clear(self):
        self.calls.clear()
        self.sent.clear()


class CountingWire(Wire):
    """A wire that adds to `traffic` what it is handed, and sends nothing."""

    def __init__(self, traffic, *args):
        super().__init__(*args)
        self._traffic = traffic

    def exchange(self, sends, receives):
        return self._count("exchange", sum(tensor.nbytes for _, tensor in sends))

    def all_gather(self, wholes):
        return self._count("all-gather", self._in_ring(wholes))

    def reduce_scatter(self, pieces, wholes):
        return self._count("reduce-scatter", self._in_ring(wholes))

    def all_reduce(self, tensors):
        return self._count("all-reduce", 2 * self._in_ring(tensors))

    def all_to_all(self, outputs, inputs, *sizes):
        return self._count("all-to-all", self._in_ring(inputs))

    def _in_ring(self, wholes):
        return sum(whole.nbytes for whole in wholes) * (self.size - 1) // self.size

    def _count(self, kind, nbytes):
        self._traffic.calls[kind] += 1
        self._traffic.sent[kind] += nbytes
        return []


class Scale(NamedTuple):
    """The set-up is in the process's CPU seconds. The rest is for one forward and backward."""

    set_up: float
    function_calls: int  # host work, in a measure that no other load on the machine changes
    traffic: Traffic


def measure(world, layers=80):
    [scale] = run_ranks(_measure, 1, world, layers, timeout=500)
    return scale


def _measure(world, layers):
    set_up, passes = shard(world, layers, traffic := Traffic())
    passes()  # the engine learns the order
    traffic.clear()
    with cProfile.Profile() as profile:
        passes()
    return Scale(set_up, sum(entry.callcount for entry in profile.getstats()), traffic)


def shard(world, layers=80, traffic=None):
    """The seconds that it took, and a function that runs a forward and backward."""
    with torch.device("meta"):
        model = LlamaForCausalLM(llama_70b(layers))
        # With a ready-made mask the model looks at no values, which the meta device lacks.
        tokens, mask = torch.zeros(1, 64, dtype=torch.long), torch.ones(1, 1, 64, 64).bool()
    mesh, policy = fake_mesh((world,)), MixedPrecision(torch.bfloat16, torch.float32)

    def passes():
        model(tokens, attention_mask=mask).logits.sum().backward()
        model.zero_grad()

    with using(wire=partial(CountingWire, Traffic() if traffic is None else traffic)):
        return _cpu_seconds(lambda: auto_shard(model, mesh=mesh, mp_policy=policy)), passes


def _cpu_seconds(action):
    start = time.process_time()
    action()
    return time.process_time() - start
