"""The rows of the timeline model: Llama-8B and Mixtral shapes, on this engine and on FSDP2."""

import gc
import math
from contextlib import nullcontext
from itertools import product
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp
from torch.utils.checkpoint import checkpoint

import fsdp_impl
from fsdp_impl.comm.settings import Sizes, using
from fsdp_impl.harness.plan.rehearsal import fake_mesh
from fsdp_impl.harness.timeline.hardware import H100S, NETWORKS
from fsdp_impl.harness.timeline.recording import recording
from fsdp_impl.harness.timeline.replay import replay
from fsdp_impl.harness.timeline.trace import Collective, Kernel

WIDTH, HIDDEN, HEAD, KEY_HEADS, EXPERTS, CHOSEN = 4096, 14336, 128, 8, 8, 2
CHANNELS = (8, 16, 32)


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = linear(WIDTH, HIDDEN), linear(WIDTH, HIDDEN)
        self.down = linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(FeedForward() for _ in range(EXPERTS))

    def forward(self, x):
        scores, chosen = self.router(x).softmax(-1).topk(CHOSEN)
        order, counts = chosen.flatten().argsort(), chosen.flatten().bincount().tolist()
        batches = x[order // CHOSEN].split(counts)
        y = torch.cat([expert(batch) for expert, batch in zip(self.experts, batches, strict=True)])
        return torch.zeros_like(x).index_add(0, order // CHOSEN, y * scores.view(-1, 1)[order])


class Block(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.query, self.key = linear(WIDTH, WIDTH), linear(WIDTH, KEY_HEADS * HEAD)
        self.value, self.out = linear(WIDTH, KEY_HEADS * HEAD), linear(WIDTH, WIDTH)
        self.feed_forward = Experts() if experts else FeedForward()
        self.first_norm, self.second_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)

    def forward(self, x):
        h = self.first_norm(x)
        heads = (
            layer(h).view(1, len(x), -1, HEAD).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        h = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + self.out(h.transpose(1, 2).reshape(x.shape))
        return x + self.feed_forward(self.second_norm(x))


class Transformer(nn.Module):
    def __init__(self, row):
        super().__init__()
        vocabulary, self.checkpointing = 32000 if row.experts else 128256, row.checkpointing
        self.embedding = nn.Embedding(vocabulary, WIDTH)
        self.blocks = nn.ModuleList(Block(row.experts) for _ in range(row.blocks))
        self.norm, self.head = nn.RMSNorm(WIDTH), linear(WIDTH, vocabulary)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointing else block(x)
        return self.head(self.norm(x))


class Row(NamedTuple):
    mesh: tuple[int, ...]
    experts: bool = False
    checkpointing: bool = False
    blocks: int = 32
    tokens: int = 4096
    microbatches: int = 1
    apart: tuple[str, ...] = ("embedding",)  # units besides the blocks; the root has the rest
    reduce_dtype: torch.dtype = torch.float32
    no_sync: bool = False  # for all microbatches but the last
    offload: bool = False


class Engine(NamedTuple):
    ours: bool
    prefetch: int = 0  # blocks that the setters name
    separate_group: bool = False
    keep_gathered: int | None = None
    sizes: Sizes = Sizes()
    hsdp: bool = False  # a replica on each host, with one all-reduce in a step and no `no_sync`


OURS, FSDP2 = Engine(True), Engine(False)
TUNED_FSDP2 = (Engine(False, 2), Engine(False, 0, True), Engine(False, 2, True))
TUNED_HSDP = Engine(False, hsdp=True)


class Modelled(NamedTuple):
    seconds: dict[tuple[str, int], float]  # by network and number of channels
    memory: int
    operations: int  # of NCCL
    kernels: int
    sent_by_host: int


def model(row, engine, networks=NETWORKS):
    """One step's forwards and backwards on H100s. It needs a process of its own."""
    trace = record(row, engine)
    timelines = {
        (network, channels): replay(trace, H100S._replace(network=rate, channels=channels))
        for (network, rate), channels in product(networks.items(), CHANNELS)
    }
    collectives = [entry for entry in trace if isinstance(entry, Collective)]
    return Modelled(
        seconds={cluster: timeline.seconds for cluster, timeline in timelines.items()},
        memory=max(timeline.peak for timeline in timelines.values()),
        operations=sum(len(entry.sizes) for entry in collectives),
        kernels=sum(isinstance(entry, Kernel) for entry in trace),
        sent_by_host=sum(map(H100S.sent_by_host, collectives)),
    )


def record(row, engine):
    each = H100S.gpus_a_host
    mesh = fake_mesh((math.prod(row.mesh) // each, each) if engine.hsdp else row.mesh)
    tokens = torch.zeros(row.tokens, dtype=torch.long)
    with torch.device("meta"):
        net = Transformer(row)
    with (
        using(sizes=engine.sizes),
        recording() as recorder,
        nullcontext() if engine.ours else fsdp2s_copies(recorder),
    ):
        recorder.make_dataless(net)
        shard(net, mesh, row, engine)
        if row.offload:
            recorder.put_on_host(net.parameters())
        # It changes the weights as any optimizer does, and costs next to nothing.
        optimizer = torch.optim.SGD(net.parameters(), foreach=True)
        for _ in range(2):  # the first teaches the order
            gc.collect()
            trace = recorder.start()
            for left in reversed(range(row.microbatches)):
                if engine.hsdp:
                    net.set_requires_all_reduce(not left)
                elif row.no_sync:
                    net.set_requires_gradient_sync(not left)
                F.cross_entropy(net(tokens), tokens).backward()
            recorder.start()
            optimizer.step()
            optimizer.zero_grad()
    return trace


def fsdp2s_copies(recorder):
    """Host and GPU are one device here. FSDP2 names `non_blocking` just where it crosses over."""

    def to(tensor, *args, **kwargs):
        if "non_blocking" in kwargs and args and isinstance(args[0], torch.device):
            return recorder.cross_bus(tensor, blocking=not kwargs["non_blocking"])
        return torch._C.TensorBase.to(tensor, *args, **kwargs)

    return patch.multiple(torch.Tensor, to=to, pin_memory=lambda tensor: tensor)


def shard(net, mesh, row, engine):
    fully_shard = fsdp_impl.fully_shard if engine.ours else fsdp.fully_shard
    options = {
        "mesh": mesh,
        "mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16, row.reduce_dtype),
    }
    if row.offload:
        options["offload_policy"] = fsdp.CPUOffloadPolicy()
    blocks = list(net.blocks)
    for unit in *map(net.get_submodule, row.apart), *blocks:
        fully_shard(unit, **options)
    if engine.keep_gathered is not None:
        options["keep_gathered"] = engine.keep_gathered
    fully_shard(net, **options)
    for index, block in enumerate(blocks if engine.prefetch else ()):
        block.set_modules_to_forward_prefetch(blocks[index + 1 :][: engine.prefetch])
        block.set_modules_to_backward_prefetch(blocks[:index][::-1][: engine.prefetch])
    if engine.separate_group:
        net.set_separate_reduce_scatter_group()
