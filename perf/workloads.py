"""The models that are measured, each as a `Job`."""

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
