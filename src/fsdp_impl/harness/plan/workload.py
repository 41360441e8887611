"""The run that a plan is asked about: its options, its model on the meta device, and its batch."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fsdp_impl.api.auto import choose_units
from fsdp_impl.harness.adapters import members
from fsdp_impl.harness.errors import UsageError, brief, users_line
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.plan.adapters import add_adapters
from fsdp_impl.harness.plan.language import check_decoder, check_full_attention
from fsdp_impl.harness.tensors import map_tensors

OPTIMIZERS: dict[str, Callable[[Any], torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "fused-adamw": partial(torch.optim.AdamW, fused=True),
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}


@dataclass(frozen=True)
class Workload:
    """What can be chosen about a run.

    Attributes:
        mesh: (shards,) or (replicas, shards).
        batch: The rows of a rank's microbatch. With None, a stand-in replaces the forward.
        no_sync: Whether all microbatches but the last run under `no_sync`.
        optimizer: A name in `OPTIMIZERS`. None is the job's own.
        context_parallel: How many neighbouring ranks share their rows.
        images: In each row.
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
    qlora: int | None = None
    loss_chunks: int | None = None
    offload_activations: bool = False
    context_parallel: int | None = None
    images: int | None = None
    offload: bool = False

    @property
    def unlike_microbatches(self) -> int:
        """How many show all that a step does: the first, the second, and one that syncs.

        Any others are like the second.
        """
        return min(self.microbatches, 3 if self.no_sync else 2)


def batch_of(job: Job, run: Workload) -> Any:
    """The job's first batch, with its rows repeated or cut, and its tokens too."""
    batch = job.batch(0)
    rows, wanted = _rows(batch, run.batch)

    def resized(tensor: Tensor) -> Tensor:
        is_shared = tensor.ndim == 0 or len(tensor) == 1 < rows
        sizes = [None if is_shared else len(tensor) * wanted // rows]
        sizes += [run.seq_len] * (not tensor.is_floating_point())
        for dim, size in enumerate(sizes[: tensor.ndim]):
            if size is not None and tensor.size(dim):
                tensor = tensor.index_select(dim, torch.arange(size) % tensor.size(dim))
        return tensor

    return map_tensors(resized, batch)


def rows_of(job: Job, run: Workload) -> int:
    """The rows that `batch_of` gives."""
    return _rows(job.batch(0), run.batch)[1]


def _rows(batch: Any, wanted: int | None) -> tuple[int, int]:
    """How many rows a batch has, and how many it gets.

    One with tensors of other lengths, such as all its images' patches, can only be repeated whole.
    """
    lengths: Counter[int] = Counter()

    def count(tensor: Tensor) -> Tensor:
        lengths.update(filter(None, tensor.shape[:1]))
        return tensor

    map_tensors(count, batch)
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    rows = max(lengths, key=lengths.__getitem__, default=1) if tokens is None else len(tokens)
    if lengths.keys() <= {1, rows}:
        return rows, wanted or rows
    return rows, math.ceil((wanted or rows) / rows) * rows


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
    _check_savings(job, model, run)
    if rank := run.lora or run.qlora:
        add_adapters(model, rank, run.compute_dtype, packed=bool(run.qlora))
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


def _check_savings(job: Job, model: nn.Module, run: Workload) -> None:
    if run.loss_chunks:
        check_decoder(job, model, "--loss-chunks")
    if ranks := run.context_parallel:
        check_decoder(job, model, "--context-parallel")
        assert run.seq_len is not None
        check_full_attention(model, run.seq_len)
        if run.images:
            raise UsageError("--context-parallel cannot cut a row with --images")
        if math.prod(run.mesh) % ranks or run.seq_len % (2 * ranks):
            raise UsageError("--context-parallel must divide the ranks, and half of --seq-len")
        if run.offload_activations and not run.checkpointing:
            raise UsageError(
                "--context-parallel with --offload-activations needs --checkpointing: "
                "save_on_cpu cannot pin the DTensors that the ring's attention saves"
            )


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
