"""A Hugging Face model as `plan` trains it, with the savings that need a language model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.jobs.pretrained import empty_model, load_config, model_class, pretrained_job
from fsdp_impl.harness.plan.logits import Logits

_PREDICTS_NEXT = ("CausalLM", "LMHeadModel", "ConditionalGeneration")


def job_by_name(name: str) -> Job:
    """A Hugging Face model with the loss that it is trained with. No weights are read."""
    job = pretrained_job(name)
    head = model_class(load_config(name))
    predicts_tokens = head.__name__.endswith((*_PREDICTS_NEXT, "MaskedLM")) and takes_tokens(name)
    loss = _own_loss if predicts_tokens else job.loss
    return replace(job, model=partial(_without_cache, name), loss=loss)


def takes_tokens(name: str) -> bool:
    """Whether a Hugging Face model has a sequence length to choose."""
    return model_class(load_config(name)).main_input_name == "input_ids"


def _without_cache(name: str) -> nn.Module:
    model: Any = empty_model(name)
    model.config.use_cache = model.config.get_text_config().use_cache = False
    return model


def _own_loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return model(**batch, labels=batch["input_ids"]).loss


def check_decoder(job: Job, model: Any, flag: str) -> None:
    """Refuse `flag` unless the model is a body and a head that predicts the next token."""
    if not (
        job.loss is _own_loss
        and type(model).__name__.endswith(_PREDICTS_NEXT)
        and not model.config.is_encoder_decoder
        and model.base_model is not model
        and model.get_output_embeddings() is not None
    ):
        raise UsageError(f"{flag} is for a causal language model, given by its name or folder")


def check_full_attention(model: Any, length: int) -> None:
    """torch's context parallelism takes over nothing but unmasked, fused attention."""
    text = model.config.get_text_config()
    kinds = set(getattr(text, "layer_types", None) or ()) - {"full_attention"}
    window = getattr(text, "sliding_window", None)
    is_fused = getattr(text, "_attn_implementation", None) == "sdpa"
    if kinds or (window and window < length) or not is_fused:
        raise UsageError("--context-parallel needs full attention by SDPA in every layer")


def loss_in_chunks(
    chunks: int | None, logits: Logits, model: Any, batch: dict[str, Tensor]
) -> Tensor:
    """The body and the head, called in turn. `lines.py` gives the user the same."""
    head = model.get_output_embeddings()

    def part(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits.apply(head(hidden)).float(), targets, reduction="sum")

    hidden = model.base_model(**batch).last_hidden_state.flatten(0, 1)
    targets = batch["input_ids"].flatten()
    if chunks is None:
        return part(hidden, targets)
    pairs = zip(hidden.chunk(chunks), targets.chunk(chunks), strict=True)
    return torch.stack([checkpoint(part, *pair, use_reentrant=False) for pair in pairs]).sum()


@contextmanager
def tokens_shared_out(mesh: Any, batch: dict[str, Tensor]) -> Iterator[None]:
    """torch's context parallelism, which cuts `batch` in place."""
    from torch.distributed.tensor.experimental import context_parallel

    tokens = batch["input_ids"]
    batch["position_ids"] = torch.arange(tokens.size(1)).repeat(len(tokens), 1)
    batch["attention_mask"] = torch.ones_like(tokens)
    ring = context_parallel(mesh, buffers=[*batch.values()], buffer_seq_dims=[1] * len(batch))
    ring.__enter__()
    try:
        yield
    finally:
        ring.__exit__(None, None, None)  # after an exception it would leave attention patched
