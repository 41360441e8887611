"""The models that are measured, each as a `Job`."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from fsdp_impl.harness.jobs.job import Job

_adamw = partial(torch.optim.AdamW, lr=1e-4, foreach=True)


class Block(nn.Module):
    """A pre-norm transformer block with a 4x MLP."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        mixed = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


def transformer(width, blocks, tokens, heads=4):
    """`tokens` for each rank, in sequences of at most 128."""
    length = min(tokens, 128)
    return _stack(partial(Block, width, heads), blocks, (tokens // length, length, width))


def mlps(width, units, tokens=32):
    def mlp():
        return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    return _stack(mlp, units, (tokens, width))


def _stack(make_unit, units, input_shape):
    return Job(
        model=lambda: nn.Sequential(*(make_unit() for _ in range(units))),
        batch=lambda index: torch.randn(input_shape),
        loss=lambda model, batch: model(batch).float().square().mean(),
        optimizer=_adamw,
        units=list,
    )


class Adapted(nn.Module):
    """A linear layer with a LoRA adapter."""

    def __init__(self, base, rank):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def with_adapters(job, rank):
    """The same stack, frozen, with an adapter on each linear layer."""

    def model():
        stack = job.model().requires_grad_(False)
        for block in stack:
            for name, layer in list(block.named_children()):
                if isinstance(layer, nn.Linear):
                    setattr(block, name, Adapted(layer, rank))
        return stack

    return replace(job, model=model)


class _Product(torch.autograd.Function):
    """It saves the weight itself, as `F.linear` does, and not a wider copy."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return F.linear(x.float(), weight.float()).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        (x, weight), gradient = ctx.saved_tensors, gradient.float()
        of_x = of_weight = None
        if ctx.needs_input_grad[0]:
            of_x = (gradient @ weight.float()).to(x.dtype)
        if ctx.needs_input_grad[1]:
            of_weight = (gradient.flatten(0, -2).T @ x.float().flatten(0, -2)).to(weight.dtype)
        return of_x, of_weight


class _Float32Linear(nn.Linear):
    def forward(self, x):
        product = _Product.apply(x, self.weight)
        return product if self.bias is None else product + self.bias


def with_float32_products(job):
    """Weights, activations and gradients keep their dtype, but are multiplied in float32.

    A CPU without instructions for bf16 takes up to 90 times as long for it, which hides all else.
    """

    def model():
        stack = job.model()
        for layer in stack.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = _Float32Linear
        return stack

    return replace(job, model=model)


def distilgpt2(tokens=128):
    """Only the configuration is downloaded: a step takes as long with random weights."""
    from fsdp_impl.harness.jobs.pretrained import load_config, model_class

    config = load_config("distilbert/distilgpt2")
    config.use_cache, config.loss_type = False, "ForCausalLM"
    return Job(
        model=partial(model_class(config), config),
        batch=lambda index: torch.randint(config.vocab_size, (1, tokens)),
        loss=lambda model, batch: F.cross_entropy(model(batch).logits[0, :-1], batch[0, 1:]),
        optimizer=_adamw,
    )


SHAPES = {
    "deep": transformer(width=64, blocks=24, tokens=32),
    "wide": transformer(width=512, blocks=6, tokens=32),
    "busy": transformer(width=512, blocks=6, tokens=512),
    # Two ranks cut ten of a block's twelve parameters unevenly.
    "uneven": transformer(width=511, blocks=6, tokens=32, heads=7),
}
MLPS_OF_32_MIB = mlps(width=1024, units=8)
