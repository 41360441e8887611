"""What a model would cost on a mesh, found by training it with no memory and no other ranks.

The engine itself runs, on the meta device, as the first rank of a fake process group. So the
figures follow from its own units, buckets and schedule.
"""

import gc
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_impl._torch.rehearsal import Allocations, join_fake_group
from fsdp_impl.comm.settings import using
from fsdp_impl.comm.wire import Message, Wire, Work
from fsdp_impl.errors import FSDPError
from fsdp_impl.harness.engines import FsdpImpl, Setup
from fsdp_impl.harness.errors import UsageError, brief, users_line
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.launch.ranks import RankError, run_ranks
from fsdp_impl.harness.training.trainer import make_mesh
from fsdp_impl.model.structure import Structure
from fsdp_impl.model.unit import units_in


@dataclass(frozen=True)
class UnitCost:
    """The size of one unit."""

    name: str
    kind: str
    parameters: int
    gathered_bytes: int


@dataclass(frozen=True)
class Costs:
    """Bytes of the first rank, which holds the largest shards. Activations are left out.

    Attributes:
        in_flight: What the passes need at their peak, beyond shards and finished gradients.
        sent: In a step of one forward and one backward, by kind of operation.
        calls: How many operations carry them.
    """

    transport: str
    units: list[UnitCost]
    weights: int
    buffers: int
    gradients: int
    optimizer_state: int
    in_flight: int
    sent: dict[str, int]
    calls: dict[str, int]

    @property
    def memory(self) -> int:
        """All bytes at the peak."""
        return self.weights + self.buffers + self.gradients + self.optimizer_state + self.in_flight


def rehearse(job: Job, mesh: tuple[int, ...], compute_dtype: torch.dtype | None = None) -> Costs:
    """`mesh` is (shards,) or (replicas, shards). The job's `batch` and `loss` are not used."""
    try:
        return run_ranks(_rehearse, 1, job, mesh, compute_dtype, timeout=3600)[0]
    except RankError as failure:
        if isinstance(failure.first.error, UsageError | FSDPError):
            raise UsageError(str(failure.first.error)) from None
        raise


def fake_mesh(shape: tuple[int, ...]) -> Any:
    join_fake_group(prod(shape))
    return make_mesh(shape, "cpu")


class Traffic:
    """Operations and bytes by kind. A collective counts as what a rank sends in a ring."""

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.sent: Counter[str] = Counter()

    def clear(self) -> None:
        """Count from zero again."""
        self.calls.clear()
        self.sent.clear()


class CountingWire(Wire):
    """A wire that adds to `traffic` what it is handed, and sends nothing."""

    def __init__(self, traffic: Traffic, *args: Any) -> None:
        super().__init__(*args)
        self._traffic = traffic

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[Work]:
        return self._count("exchange", _bytes(tensor for _, tensor in sends))

    def all_gather(self, wholes: Sequence[Tensor]) -> list[Work]:
        return self._count("all-gather", self._in_ring(wholes))

    def reduce_scatter(self, pieces: Sequence[Tensor], wholes: Sequence[Tensor]) -> list[Work]:
        return self._count("reduce-scatter", self._in_ring(wholes))

    def all_reduce(self, tensors: Sequence[Tensor]) -> list[Work]:
        return self._count("all-reduce", 2 * self._in_ring(tensors))

    def _in_ring(self, wholes: Sequence[Tensor]) -> int:
        return _bytes(wholes) * (self.size - 1) // self.size

    def _count(self, kind: str, nbytes: int) -> list[Work]:
        self._traffic.calls[kind] += 1
        self._traffic.sent[kind] += nbytes
        return []


def _rehearse(job: Job, shape: tuple[int, ...], compute_dtype: torch.dtype | None) -> Costs:
    os.dup2(2, 1)  # what the job prints must not end up in the plan
    model = _build_on_meta(job)
    for module in model.modules():
        names = [name for name, _ in module.named_parameters("", False, False)]
        module.forward = partial(_use_every_weight, module, names)
    setup, traffic = Setup(fake_mesh(shape), compute_dtype), Traffic()
    try:
        with using(wire=partial(CountingWire, traffic)):
            engine = FsdpImpl(job, model, setup)
    except (UsageError, FSDPError):
        raise
    except Exception as error:
        raise UsageError(
            f"the job's units() or optimizer() failed: {brief(error)}{users_line(error)}"
        ) from error

    def passes() -> None:
        if (output := model(torch.empty(0, device="meta"))).requires_grad:
            output.sum().backward()

    passes()  # the first teaches the engine the order, and has no prefetching
    model.zero_grad()
    gc.collect()
    traffic.clear()
    with Allocations() as allocations:
        passes()
    gradients = _bytes(param.grad for param in model.parameters())
    structure = Structure(units_in(model)[0])
    return Costs(
        transport=structure.transport.name,
        units=_units(structure),
        weights=_bytes(model.parameters()),
        buffers=_bytes(model.buffers()),
        gradients=gradients,
        optimizer_state=_state_after_a_step(engine.optimizer),
        in_flight=allocations.peak - gradients,
        sent=dict(traffic.sent),
        calls=dict(traffic.calls),
    )


def _build_on_meta(job: Job) -> nn.Module:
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
    if not isinstance(model, nn.Module):
        raise UsageError(f"the job's model() must return a Module, not {type(model).__name__}")
    if next(model.parameters(), None) is None:
        raise UsageError(f"{type(model).__name__} has no parameters to shard")
    for name, param in model.named_parameters():
        if nn.parameter.is_lazy(param):
            raise UsageError(f"{name} has no shape until the first forward: use no lazy module")
        if not param.is_meta:  # unlike `model.to`, swapping keeps ties
            torch.utils.swap_tensors(param, nn.Parameter(param.to("meta"), param.requires_grad))
    return model


def _use_every_weight(module: nn.Module, names: list[str], x: Tensor) -> Tensor:
    """Stands in for a forward, which may need values that the meta device does not have."""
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


def _state_after_a_step(optimizer: torch.optim.Optimizer) -> int:
    for group in optimizer.param_groups:
        # These need a real device, and do not change what the state holds.
        group.update(dict.fromkeys(group.keys() & {"fused", "capturable"}, False))
    try:
        optimizer.step()
    except Exception as error:
        name = type(optimizer).__name__
        raise UsageError(f"{name} cannot step on the meta device: {brief(error)}") from error
    return _bytes(value for state in optimizer.state.values() for value in state.values())


def _units(structure: Structure) -> list[UnitCost]:
    costs = []
    for unit, name in structure.index.names.items():
        params = [param for param in structure.params if param.unit is unit]
        costs.append(
            UnitCost(
                name=name,
                kind=" + ".join(type(m).__name__.removeprefix("FSDP") for m in unit.modules),
                parameters=sum(param.layout.numel for param in params),
                gathered_bytes=sum(p.layout.numel * p.compute_dtype.itemsize for p in params),
            )
        )
    return costs


def _bytes(values: Iterable[Any]) -> int:
    tensors = (value for value in values if isinstance(value, Tensor))
    return sum((t.to_local() if isinstance(t, DTensor) else t).nbytes for t in tensors)
