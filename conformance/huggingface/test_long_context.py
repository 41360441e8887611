"""The savings for long sequences give one process's gradients, in FSDP2's memory or less."""

from contextlib import ExitStack
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.experimental import context_parallel
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from transformers import AttentionInterface

from examples.long_context import chunked_loss, in_tiles, ulysses_attention
from fsdp_impl.harness.adapters import Fsdp2Adapter, FsdpImplAdapter
from support import wires
from support.allocations import peak_of
from support.checks import Checks
from support.engine import make_mesh, whole
from support.huggingface_models import LARGE, build
from support.long_context import flash_attention_everywhere

aten = torch.ops.aten
ROWS, LENGTH, VOCABULARY = 2, 128, 512
SCALARS = 4 * 512  # a device's allocator gives a block to each of the engine's few flags
SIZES = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 3}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
ATTENTION = [
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
]


class WithLoss(nn.Module):
    """FSDP2 needs the head to be used inside its root's call."""

    def __init__(self, model, savings):
        super().__init__()
        self.model, self.savings = model, savings

    def forward(self, tokens, targets, positions):
        # With no mask, transformers takes positions that jump for packed documents.
        inputs = {"position_ids": positions, "attention_mask": torch.ones_like(tokens)}
        hidden = self.model.model(tokens, use_cache=False, **inputs).last_hidden_state
        head = self.model.lm_head
        if "chunks" in self.savings:
            return chunked_loss(head, hidden, targets, 4)
        if "fused" in self.savings:
            options = nn.LinearCrossEntropyOptions(batch_chunk_size=32)
            flat = hidden.flatten(0, 1), head.weight, targets.flatten()
            return F.linear_cross_entropy(*flat, reduction="sum", options=options)
        return F.cross_entropy(head(hidden).flatten(0, 1), targets.flatten(), reduction="sum")


def llama(savings=()):
    tied = "tied" in savings
    model = build("llama", vocab_size=VOCABULARY, tie_word_embeddings=tied, **SIZES, **HEADS)
    options = {"use_reentrant": False}
    if "selective" in savings:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, ATTENTION)
    if {"checkpointing", "selective", "offload"}.intersection(savings):
        offload = "offload" in savings and model.device.type != "cpu"  # it pins memory
        model.activation_checkpointing_enable(options, offload=offload)
    for block in model.model.layers if "tiles" in savings else ():
        block.mlp.forward = partial(in_tiles, block.mlp.forward, 4)
    if "ulysses" in savings:
        model.set_attn_implementation("ulysses")
    return WithLoss(model, savings)


def batch(index):
    """A prompt is not learnt, so ranks have unequal numbers of targets, and some have none."""
    length = LENGTH // (1 + index % 2)
    generator = torch.Generator().manual_seed(index)
    text = torch.randint(VOCABULARY, (ROWS, length + 1), generator=generator, device="cpu")
    text = text.to(torch.get_default_device())
    targets = text[:, 1:].clone()
    targets[:, : length * 5 // 8] = -100
    return [text[:, :-1].clone(), targets, torch.arange(length).repeat(ROWS, 1)]


def splits_sequences(savings):
    return "ring" in savings or "ulysses" in savings


def passes(model, savings, pair, index):
    inputs = batch(index)
    with ExitStack() as stack:
        if "ring" in savings:
            stack.enter_context(flash_attention_everywhere())
            stack.enter_context(context_parallel(pair, buffers=inputs, buffer_seq_dims=[1] * 3))
        if "ulysses" in savings:
            inputs = [each.chunk(2, 1)[pair.get_local_rank()] for each in inputs]
        with ExitStack() as forward:
            if "save_on_cpu" in savings:
                device = torch.get_default_device().type
                forward.enter_context(torch.autograd.graph.save_on_cpu(device != "cpu", device))
            forward.enter_context(torch.device("cpu"))  # where pinned memory is made by default
            loss = model(*inputs) / LENGTH
        loss.backward()


def train(adapter, mesh, savings):
    """The gradients after two microbatches, and the peak of a third."""
    pair = make_mesh((mesh.size() // 2, 2), ("data", "context"))["context"]
    AttentionInterface.register("ulysses", partial(ulysses_attention, pair))
    model = llama(savings)
    adapter.auto_shard(model, mesh=mesh, grad_reduction="sum")
    ranks_a_row = 2 if splits_sequences(savings) else 1
    mine, batches = dist.get_rank() // ranks_a_row, mesh.size() // ranks_a_row
    for step in range(2):
        passes(model, savings, pair, step * batches + mine)
    gradients = {name: whole(p.grad).clone() for name, p in model.named_parameters()}
    model.zero_grad()
    return gradients, 2 * batches, peak_of(lambda: passes(model, savings, pair, 0))


def prove(mesh, savings):
    wires.use_sizes(LARGE)
    found, batches, peak = train(FsdpImplAdapter(), mesh, savings)
    plain = llama({"tied"}.intersection(savings))
    for index in range(batches):
        passes(plain, (), None, index)
    expected = {name: param.grad for name, param in plain.named_parameters()}
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    on_cpu = mesh.device_type == "cpu"
    if on_cpu and splits_sequences(savings):
        return  # gloo's threads free attention's messages, unseen by the profiler
    *_, of_fsdp2 = train(Fsdp2Adapter(), mesh, savings)
    print(f"{savings}: {peak:,} bytes, FSDP2 {of_fsdp2:,}, {peak / of_fsdp2:.3f}")
    assert peak <= of_fsdp2 + (0 if on_cpu else SCALARS)


def checks_of(*cases):
    checks = Checks()
    for case in cases:
        if "fused" not in case or hasattr(F, "linear_cross_entropy"):  # torch 2.11 has none
            proof = partial(prove, savings=case.split())
            proof.__name__ = "+".join(case.split())
            checks(proof)
    return checks


test_together_they_are_right_and_no_larger = checks_of(
    "chunks checkpointing tiles offload",
    "chunks selective tiles offload ulysses",
    "fused checkpointing tiles save_on_cpu ring tied",
).on((2,), slow=[(4,), (2, 2)])

test_each_is_right_and_no_larger = checks_of(
    *("none", "chunks", "chunks tied", "fused", "checkpointing", "selective", "tiles"),
    *("offload", "save_on_cpu", "ring", "ulysses", "chunks selective tiles offload ring"),
).on(slow=[(2,), (4,)])
