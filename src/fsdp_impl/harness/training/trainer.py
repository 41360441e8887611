"""Drives an engine through steps in which every run sees the same data and random numbers."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fsdp_impl.harness import records
from fsdp_impl.harness.engines import Engine, Setup, Unsharded
from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.records import Record, snapshot
from fsdp_impl.harness.tensors import cast_floats, map_tensors, named_tensors

PRECISIONS = ("fp32", "bf16", "fp64")


@dataclass(frozen=True)
class RunConfig:
    """How a job is run. `mesh` is (shards,) or (replicas, shards); "fp32" is the model as built.

    Under the reduction "sum", the loss is divided by the number of ranks, or with
    `divides_gradients`, the summed gradients are.
    """

    mesh: tuple[int, ...] = (2,)
    precision: str = "fp32"
    reduction: str = "mean"
    reproducible: bool = False
    seed: int = 0
    device: str = "cpu"
    divides_gradients: bool = False

    @property
    def world(self) -> int:
        """The number of ranks."""
        return math.prod(self.mesh)

    @property
    def mesh_name(self) -> str:
        """The mesh as the command line spells it, such as "3" or "2x2"."""
        return "x".join(map(str, self.mesh))


@dataclass(frozen=True)
class TrainingStep:
    """One optimizer step. Its loss is the mean of its microbatches' losses.

    Microbatch `k` of rank `r` has the index `first + k * world + r`.
    """

    number: int
    first: int = 0
    per_rank: int = 1
    no_sync: bool = False
    max_norm: float | None = None

    def indices(self, world: int) -> range:
        """The indices of all ranks' microbatches."""
        return range(self.first, self.first + self.per_rank * world)


def seed_all(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**63)


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def make_mesh(shape: tuple[int, ...], device: str | None = None) -> DeviceMesh:
    names = ("replicate", "shard")[-len(shape) :]
    return init_device_mesh(device or torch.get_default_device().type, shape, mesh_dim_names=names)


class JobTrainer:
    """One rank's share of a run."""

    def __init__(self, job: Job, engine: type[Engine], config: RunConfig) -> None:
        self.job, self.config = job, config
        self.outputs: dict[str, Tensor] = {}
        self._returned: list[Any] | None = None
        seed_all(config.seed)
        model = job.model()
        if not isinstance(model, nn.Module):
            raise UsageError(f"the job's model() must return a Module, not {type(model).__name__}")
        model.to(config.device)
        if config.precision == "fp64":
            model.double()
        dtype = torch.bfloat16 if config.precision == "bf16" else None
        mesh = None if engine is Unsharded else make_mesh(config.mesh, config.device)
        setup = Setup(mesh, dtype, config.reduction, config.reproducible)
        self.engine = engine(job, model, setup)
        model.register_forward_hook(self._after_forward)

    def _after_forward(self, model: nn.Module, args: Any, output: Any) -> Any:
        if self._returned is not None:
            self._returned.append({path: snapshot(value) for path, value in named_tensors(output)})
        return cast_floats(output, torch.float32) if self.config.precision == "bf16" else None

    def parameters(self) -> dict[str, nn.Parameter]:
        """The parameters by every name, so that a tie that came apart shows."""
        return dict(self.engine.model.named_parameters(remove_duplicate=False))

    def backward(self, step: TrainingStep, keep_outputs: bool = False) -> dict[int, float]:
        """Leave the step's gradients in the model. Returns this rank's losses by microbatch."""
        self.engine.zero_grad()
        self.outputs = {}
        mine = step.indices(self.config.world)[dist.get_rank() :: self.config.world]
        losses = {}
        for index in mine:
            with self.engine.no_sync() if step.no_sync and index != mine[-1] else nullcontext():
                losses[index] = self._microbatch(step, index, keep_outputs)
        if self.config.divides_gradients:
            for weight in self.engine.model.parameters():
                if weight.grad is not None:
                    weight.grad.detach().div_(self.config.world)
        return losses

    def _microbatch(self, step: TrainingStep, index: int, keep_outputs: bool) -> float:
        seed_all((self.config.seed + 1) * 1_000_003 + index)
        batch = map_tensors(lambda tensor: tensor.to(self.config.device), self.job.batch(index))
        in_float64 = self.config.precision == "fp64"
        if in_float64:
            batch = cast_floats(batch, torch.float64)
        self._returned = [] if keep_outputs else None
        with default_dtype(torch.float64) if in_float64 else nullcontext():
            loss = self.engine.loss(batch)
            returned, self._returned = self._returned, None
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss)
                raise UsageError(f"the job's loss() must return a scalar tensor, not {found}")
            scaled = self.config.reduction == "sum" and not self.config.divides_gradients
            ranks_added = self.config.world if scaled else 1
            self.engine.backward(loss / (step.per_rank * ranks_added))
        if returned is not None:
            for call, tensors in enumerate(returned):
                name = f"call {call + 1}" if len(returned) > 1 else "model(...)"
                for path, value in tensors.items():
                    self.outputs[f"{name}{path} in microbatch {index}"] = value
            self.outputs[f"loss in microbatch {index}"] = snapshot(loss)
        return loss.item()

    def step(self) -> None:
        """Take an optimizer step."""
        self.engine.step()

    def gradients(self, copy: bool = True) -> dict[str, Any]:
        """A snapshot of each parameter's gradient."""
        return snapshot({name: weight.grad for name, weight in self.parameters().items()}, copy)

    def weights(self, copy: bool = True) -> dict[str, Any]:
        """A snapshot of each parameter."""
        return snapshot(self.parameters(), copy)

    def _buffers(self) -> dict[str, Any]:
        return dict(self.engine.model.named_buffers(remove_duplicate=False))

    def buffers(self) -> dict[str, Any]:
        """A snapshot of each buffer, named with its rank."""
        rank = dist.get_rank()
        return {records.buffer_key(k, rank): snapshot(v) for k, v in self._buffers().items()}

    def optimizer_record(self, copy: bool = True) -> Record:
        """The optimizer's state and parameter groups."""
        optimizer = self.engine.optimizer
        state = optimizer.state
        return {
            records.STATE: {
                records.state_key(name, key): snapshot(value, copy)
                for name, weight in self.engine.model.named_parameters()
                for key, value in state.get(weight, {}).items()
            },
            records.GROUPS: {
                records.state_key(str(number), key): snapshot(value)
                for number, group in enumerate(optimizer.param_groups)
                for key, value in group.items()
                if key != "params"
            },
        }

    def state(self, copy: bool = True) -> Record:
        """All that the next step starts from. `copy` is as for `snapshot`."""
        return {
            records.WEIGHT: self.weights(copy),
            records.BUFFER: self.buffers(),
            **self.optimizer_record(copy),
        }

    def passes(self, step: TrainingStep, copy: bool = True) -> Record:
        """Run a step's forwards and backwards, and record them."""
        self.backward(step, keep_outputs=True)
        return self.last_passes(copy)

    def last_passes(self, copy: bool = True) -> Record:
        """The outputs, buffers and gradients that `backward` left."""
        return {
            records.OUTPUT: self.outputs,
            records.BUFFER: self.buffers(),
            records.GRADIENT: self.gradients(copy),
        }

    def clip(self, step: TrainingStep, copy: bool = True) -> Record:
        """Clip if the step says so, and record the norm and the clipped gradients."""
        if step.max_norm is None:
            return {}
        norm = snapshot(torch.as_tensor(self.engine.clip(step.max_norm)))
        return {records.NORM: {"of all parameters": norm}, records.CLIPPED: self.gradients(copy)}
