"""One plain process that does the work of every rank, and the controls that measure its noise."""

from collections import ChainMap
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fsdp_impl.harness import records
from fsdp_impl.harness.engines import Unsharded
from fsdp_impl.harness.jobs.job import Job, Optimizers, build_optimizer
from fsdp_impl.harness.records import (
    BUFFER,
    CLIPPED,
    GRADIENT,
    WEIGHT,
    Record,
    snapshot,
    to_measure,
)
from fsdp_impl.harness.tensors import NudgedSums, distance, map_tensors, rounding_of
from fsdp_impl.harness.training.trainer import JobTrainer, RunConfig, TrainingStep


@dataclass(frozen=True)
class Control:
    """A change that is as right as the reference, but rounds differently."""

    name: str
    reverse: bool = False
    float64: bool = False
    nudge_seed: int | None = None


EXACT = Control("one process")
REORDERED = Control("another summation order", reverse=True)


def controls_for(config: RunConfig, nudges: int) -> list[Control]:
    """The controls to try, in order."""
    float64 = [] if config.precision == "fp64" else [Control("float64", float64=True)]
    # Moving every input of the arithmetic by its last bit draws all rounding errors anew. That also
    # finds the rare jumps, such as a ReLU whose input is within rounding of zero.
    nudged = [Control("last-bit changes", reverse=True, nudge_seed=seed) for seed in range(nudges)]
    return [REORDERED, *float64, *nudged]


def _nudge_sum(total: Tensor) -> None:
    total += total * torch.empty_like(total).uniform_(-1, 1) * rounding_of(total)


class OneProcess(JobTrainer):
    """The reference: all ranks' microbatches in index order, with a set of buffers per rank."""

    def __init__(self, job: Job, config: RunConfig, control: Control = EXACT) -> None:
        config = replace(config, precision="fp64") if control.float64 else config
        super().__init__(job, Unsharded, config)
        self.control = control
        self._rank_buffers = [_clone(self._buffers()) for _ in range(config.world)]

    @property
    def rounding(self) -> float:
        """The relative spacing of the numbers that forward and backward compute with."""
        if self.config.precision == "bf16":
            return torch.finfo(torch.bfloat16).eps
        return max(map(rounding_of, self.parameters().values()))

    def backward(
        self, step: TrainingStep, keep_outputs: bool = False, only: int | None = None
    ) -> dict[int, float]:
        self.engine.zero_grad()
        self.outputs = {}
        world = self.config.world
        indices = list(step.indices(world)) if only is None else [only]
        if self.control.reverse:
            indices.sort(key=lambda index: -((index - step.first) % world))
        losses = {}
        for index in indices:
            rank = (index - step.first) % world
            for name, buffer in self._rank_buffers[rank].items():
                owner, _, attribute = name.rpartition(".")
                setattr(self.engine.model.get_submodule(owner), attribute, buffer)
            losses[index] = self._microbatch(step, index, keep_outputs)
            self._rank_buffers[rank] = self._buffers()
        if self.config.reduction == "mean" or self.config.divides_gradients:
            for weight in self.engine.model.parameters():
                if weight.grad is not None:
                    weight.grad = weight.grad / world
        return losses

    def buffers(self) -> dict[str, Any]:
        return {
            records.buffer_key(name, rank): snapshot(buffer)
            for rank, buffers in enumerate(self._rank_buffers)
            for name, buffer in buffers.items()
        }

    def _adopt(self, value: Any) -> Any:
        def adopt(tensor: Tensor) -> Tensor:
            widened = self.config.precision == "fp64" and tensor.is_floating_point()
            return tensor.to(self.config.device, torch.float64 if widened else None, copy=True)

        return map_tensors(adopt, value)

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Take on recorded weights."""
        for name, weight in self.engine.model.named_parameters():
            weight.copy_(weights[name])

    def load_buffers(self, recorded: dict[str, Tensor]) -> None:
        """Take on each rank's recorded buffers."""
        for rank, buffers in enumerate(self._rank_buffers):
            suffix = records.buffer_key("", rank)
            for key, value in recorded.items():
                if key.endswith(suffix):
                    name = key.removesuffix(suffix)
                    if name in buffers and buffers[name].shape == value.shape:
                        buffers[name].detach().copy_(value)  # in place, so ties between them last
                    else:
                        buffers[name] = self._adopt(value)

    def load_gradients(self, gradients: dict[str, Tensor | None]) -> None:
        """Take on recorded gradients."""
        for name, weight in self.engine.model.named_parameters():
            gradient = gradients[name]
            weight.grad = None if gradient is None else gradient.to(weight, copy=True)

    def drop_gradients(self) -> None:
        """Leave them to whoever holds them. A model's own `zero_grad` might write to them."""
        for weight in self.engine.model.parameters():
            weight.grad = None

    def load_optimizer(self, record: Record) -> None:
        """Build a new optimizer with the recorded state and groups."""
        optimizer = self.engine.optimizer = build_optimizer(self.job, self.engine.model)
        weights = self.parameters()
        owners = {
            weight: each
            for each in (optimizer if isinstance(optimizer, Optimizers) else [optimizer])
            for group in each.param_groups
            for weight in group["params"]
        }
        for name, value in record[records.STATE].items():
            key, parameter = name.split(" of ", 1)
            weight = weights[parameter]
            owners[weight].state[weight][key] = self._adopt(value)
        for name, value in record[records.GROUPS].items():
            key, number = name.split(" of ", 1)
            optimizer.param_groups[int(number)][key] = self._adopt(value)
        optimizer.load_state_dict(optimizer.state_dict())  # puts each tensor on its right device

    def step(self) -> None:
        nudging = NudgedSums(_nudge_sum, NudgedSums.PRODUCTS | {"sum", "norm"})
        with nullcontext() if self.control.nudge_seed is None else nudging:
            super().step()

    @torch.no_grad()
    def nudge(self, gradients: bool = False) -> None:
        """If the control says so, move the weights, or their gradients, by about their last bit."""
        if self.control.nudge_seed is None:
            return
        generator = torch.Generator().manual_seed(self.control.nudge_seed)
        for weight in self.engine.model.parameters():
            tensor = weight.grad if gradients else weight
            if tensor is not None and rounding_of(tensor) and not tensor.is_sparse:
                spacing = rounding_of(tensor) if gradients else self.rounding
                noise = torch.empty(tensor.shape, device="cpu").uniform_(-1, 1, generator=generator)
                tensor += tensor * (spacing * noise).to(tensor)


def _clone(buffers: dict[str, Tensor]) -> dict[str, Tensor]:
    clones = {buffer: buffer.detach().clone() for buffer in buffers.values()}
    return {name: clones[buffer] for name, buffer in buffers.items()}


class Replayer:
    """Repeats half-steps from recorded states, in one process or under a control.

    A replay hands its gradients and its optimizer's state over to its record, with no copy.
    """

    def __init__(self, job: Job, config: RunConfig) -> None:
        self.job, self.config = job, config
        self.process = OneProcess(job, config)
        self._float64: OneProcess | None = None
        self._written_by_passes: dict[str, Tensor] = {}

    def _process_for(self, control: Control) -> OneProcess:
        process = self.process
        if control.float64:
            process = self._float64 or OneProcess(self.job, self.config, control)
            self._float64 = process
        process.control = control
        return process

    def replay_passes(self, step: TrainingStep, before: Record, control: Control = EXACT) -> Record:
        """What one process's forwards and backwards give from the state `before`."""
        process = self._process_for(control)
        process.load_weights(before[WEIGHT])
        process.load_buffers(before[BUFFER])
        process.nudge()
        record = process.passes(step, copy=False)
        process.drop_gradients()
        if control is EXACT:  # a forward may write to its weights
            self._written_by_passes = {
                name: snapshot(weight)
                for name, weight in process.engine.model.named_parameters()
                if distance(to_measure(before[WEIGHT], name), snapshot(weight, copy=False))
            }
        return record

    def replay_clipping(self, step: TrainingStep, seen: Record, control: Control = EXACT) -> Record:
        """What one process's clipping gives from the gradients in `seen`."""
        process = self._process_for(control)
        process.load_gradients(seen[GRADIENT])
        process.nudge(gradients=True)
        record = process.clip(step, copy=False)
        process.drop_gradients()
        return record

    def replay_update(
        self, step: TrainingStep, before: Record, seen: Record, control: Control = EXACT
    ) -> Record:
        """What one process's optimizer gives from the gradients in `seen`, as they were clipped."""
        process = self._process_for(control)
        process.load_weights(ChainMap(self._written_by_passes, before[WEIGHT]))
        process.load_optimizer(before)
        process.load_gradients(seen[GRADIENT if step.max_norm is None else CLIPPED])
        process.nudge(gradients=True)
        process.step()
        process.drop_gradients()
        record = {**process.optimizer_record(copy=False), WEIGHT: process.weights()}
        del process.engine.optimizer
        return record
