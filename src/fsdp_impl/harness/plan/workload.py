"""The run that a plan is asked about: its model on the meta device, its batch and its loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fsdp_impl.api.auto import choose_units
from fsdp_impl.harness.adapters import members
from fsdp_impl.harness.errors import UsageError, brief, users_line
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.jobs.pretrained import empty_model, load_config, model_class, pretrained_job
from fsdp_impl.harness.tensors import map_tensors

OPTIMIZERS: dict[str, Callable[[Any], torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "fused-adamw": partial(torch.optim.AdamW, fused=True),
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}
_PREDICTS_TOKENS = ("CausalLM", "LMHeadModel", "MaskedLM", "ConditionalGeneration")


@dataclass(frozen=True)
class Workload:
    """What can be chosen about a run.

    Attributes:
        mesh: (shards,) or (replicas, shards).
        batch: The rows of a rank's microbatch. With None, a stand-in replaces the forward.
        no_sync: Whether all microbatches but the last run under `no_sync`.
        optimizer: A name in `OPTIMIZERS`. None is the job's own.
    """

    mesh: tuple[int, ...]
    compute_dtype: torch.dtype | None = None
    batch: int | None = None
    seq_len: int | None = None
    microbatches: int = 1
    checkpointing: bool = False
    lora: int | None = None
    optimizer: str | None = None
    keep_gathered: int | None = None
    no_sync: bool = False

    @property
    def unlike_microbatches(self) -> int:
        """How many show all that a step does: the first, the second, and one that syncs.

        Any others are like the second.
        """
        return min(self.microbatches, 3 if self.no_sync else 2)


def job_by_name(name: str) -> Job:
    """A Hugging Face model with the loss that it is trained with. No weights are read."""
    job = pretrained_job(name)
    head = model_class(load_config(name))
    predicts_tokens = head.__name__.endswith(_PREDICTS_TOKENS) and takes_tokens(name)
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


def batch_of(job: Job, run: Workload) -> Any:
    """The job's first batch, with its rows repeated or cut, and its tokens too."""

    def resized(tensor: Tensor) -> Tensor:
        sizes = [run.batch] + [run.seq_len] * (not tensor.is_floating_point())
        for dim, size in enumerate(sizes[: tensor.ndim]):
            if size is not None and tensor.size(dim):
                tensor = tensor.index_select(dim, torch.arange(size) % tensor.size(dim))
        return tensor

    return map_tensors(resized, job.batch(0))


def build(job: Job, run: Workload) -> nn.Module:
    """The model on the meta device, as `run` wants it."""
    try:
        with torch.device("meta"):
            model = job.model()
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"cannot build the model on the meta device: {brief(error)}{users_line(error)}. "
            "If it loads a Hugging Face model, give that model's name or folder instead"
        ) from error
    _check(model, run)
    if run.lora is not None:
        _add_adapters(model, run.lora, run.compute_dtype)
    if run.batch is None:
        _stand_in_for_forwards(model)
    elif run.checkpointing:
        _checkpoint_blocks(job, model)
    return model


def _check(model: Any, run: Workload) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"the job's model() must return a Module, not {type(model).__name__}")
    if next(model.parameters(), None) is None:
        raise UsageError(f"{type(model).__name__} has no parameters to shard")
    for name, param in model.named_parameters():
        if nn.parameter.is_lazy(param):
            raise UsageError(f"{name} has no shape until the first forward: use no lazy module")
    longest = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    if run.seq_len and longest and run.seq_len > longest:
        tables = [each for each in model.modules() if isinstance(each, nn.Embedding)][1:]
        if any(0 <= table.num_embeddings - longest <= 2 for table in tables):
            raise UsageError(f"the model has learnt {longest:,} positions: shorten --seq-len")


def _add_adapters(model: nn.Module, rank: int, compute_dtype: torch.dtype | None) -> None:
    """On every linear layer but the head. Frozen weights need no float32 masters."""
    try:
        import peft
    except ImportError:
        raise UsageError("--lora needs `pip install peft`") from None
    try:
        peft.inject_adapter_in_model(peft.LoraConfig(r=rank, target_modules="all-linear"), model)
    except ValueError as error:
        raise UsageError(f"peft cannot add adapters to this model: {brief(error)}") from error
    for param in model.parameters() if compute_dtype else ():
        if param.is_floating_point() and not param.requires_grad:
            param.data = param.data.to(compute_dtype)


def _checkpoint_blocks(job: Job, model: Any) -> None:
    if getattr(model, "supports_gradient_checkpointing", False):
        model.activation_checkpointing_enable({"use_reentrant": False})
        return
    units = choose_units(model) if job.units is None else job.units(model)
    blocks = [m for unit in units for m in members(unit)]
    for block in blocks:
        if block is not model:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def _stand_in_for_forwards(model: nn.Module) -> None:
    for module in model.modules():
        names = [name for name, _ in module.named_parameters("", False, False)]
        module.forward = partial(_use_every_weight, module, names)


def _use_every_weight(module: nn.Module, names: list[str], x: Tensor) -> Tensor:
    """Stands in for a forward, where there is no batch to give it."""
    if names:
        x = _Use.apply(x, *(getattr(module, name) for name in names))
    for child in module.children():
        refuses_calls = isinstance(child, nn.ParameterList | nn.ParameterDict)
        x = child.forward(x) if refuses_calls else child(x)
    return x


class _Use(torch.autograd.Function):
    """Like a layer, it saves its weights for the backward and gives each a whole gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*weights)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True)
        return gradient, *(w.new_empty(w.shape) if needed else None for w, needed in wanted)
