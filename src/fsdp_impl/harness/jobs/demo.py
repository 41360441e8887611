"""The built-in job: a small transformer that learns to predict the next byte of a text."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.jobs.job import Job

_CONTEXT, _ROWS, _HEADS = 32, 4, 4
_MOST_TEXT = 1 << 24


class Block(nn.Module):
    """Causal self-attention and an MLP, each after a norm."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, _HEADS, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class ByteTransformer(nn.Module):
    """A decoder that gives the logits of each next byte."""

    def __init__(self, width: int = 64, depth: int = 2) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(_CONTEXT, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(
            torch.arange(tokens.shape[1], device=tokens.device)
        )
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def read_text(path: str | Path) -> bytes:
    """The start of a file, with Unix line ends; as UTF-8 if it has a byte-order mark."""
    from bs4.dammit import EncodingDetector

    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_TEXT)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    data, encoding = EncodingDetector.strip_byte_order_mark(data)
    if encoding is not None:
        data = data.decode(encoding, errors="replace").encode()
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if len(data) <= _CONTEXT:
        raise UsageError(f"{path} has {len(data)} bytes of text, and needs more than {_CONTEXT}")
    return data


def demo_job(
    text: bytes | None = None, *, width: int = 64, depth: int = 2, context: int = _CONTEXT
) -> Job:
    """By default the text is Python's language reference, which comes with the interpreter."""
    if text is None:
        from pydoc_data.topics import topics

        text = " ".join(" ".join(topics.values()).split()).encode()

    def batch(index: int) -> Tensor:
        starts = torch.randint(len(text) - context, (_ROWS,), device="cpu").tolist()
        return torch.tensor([list(text[start : start + context + 1]) for start in starts])

    def loss(model: nn.Module, rows: Tensor) -> Tensor:
        return F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())

    return Job(
        model=lambda: ByteTransformer(width, depth),
        batch=batch,
        loss=loss,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=3e-3, foreach=True),
        units=lambda model: model.blocks,
    )
