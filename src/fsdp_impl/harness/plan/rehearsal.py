"""What a model would cost on a mesh, found by training it with no memory and no other ranks.

The engine itself runs, on dataless tensors, as the first rank of a fake process group. So the
figures follow from its own units, buckets and schedule.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import DTensor

from fsdp_impl.api.auto import auto_shard
from fsdp_impl.api.shard import fully_shard
from fsdp_impl.errors import FSDPError
from fsdp_impl.harness._torch.rehearsal import RingOnTheCPU, join_fake_group
from fsdp_impl.harness.adapters import FsdpImplAdapter
from fsdp_impl.harness.engines import FsdpImpl, Setup
from fsdp_impl.harness.errors import UsageError, brief, users_line
from fsdp_impl.harness.jobs.images import images_for, takes_images
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.plan.idle import Idle, idle_parts, watching_calls
from fsdp_impl.harness.plan.language import loss_in_chunks, tokens_shared_out
from fsdp_impl.harness.plan.logits import Logits, logits_of
from fsdp_impl.harness.plan.workload import OPTIMIZERS, Workload, batch_of, build
from fsdp_impl.harness.ranks import RankError, run_ranks
from fsdp_impl.harness.timeline import trace
from fsdp_impl.harness.timeline.hardware import H100S, Cluster
from fsdp_impl.harness.timeline.recording import Recorder, recording
from fsdp_impl.harness.training.trainer import make_mesh
from fsdp_impl.model.structure import Structure
from fsdp_impl.model.table import is_offloaded
from fsdp_impl.model.unit import units_in
from fsdp_impl.optim import shards

T = TypeVar("T")
FORWARD, BACKWARD, STEP = "forward", "backward", "optimizer"


@dataclass(frozen=True)
class UnitCost:
    """The size of one unit."""

    name: str
    kind: str
    parameters: int
    gathered_bytes: int
    padded_bytes: int  # what that takes in memory, since every rank's piece has the same size

    @property
    def padding_factor(self) -> float:
        """How many times its size a gathered copy takes."""
        return self.padded_bytes / self.gathered_bytes if self.gathered_bytes else 1


@dataclass(frozen=True)
class Costs:
    """Bytes of the first rank, which holds the largest shards. Activations are left out.

    What is offloaded counts only in `on_host`.

    Attributes:
        in_flight: What the passes need at their peak, beyond shards and finished gradients.
        sent: In a step, by kind of operation.
        calls: How many operations carry them.
        sent_by_host: What a host's ranks together send to other hosts in a step.
        copied: Between the GPU and the host in a step, both ways.
        on_host: The most that is offloaded, activations included.
        pinned: The part of that which is pinned.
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
    sent_by_host: int = 0
    copied: int = 0
    on_host: int = 0
    pinned: int = 0

    @property
    def memory(self) -> int:
        """All bytes at the peak."""
        return self.weights + self.buffers + self.gradients + self.optimizer_state + self.in_flight


class Rehearsal(NamedTuple):
    """A run's first step that is like all later ones. It has only the unlike microbatches."""

    run: Workload
    costs: Costs
    entries: list[trace.Entry]
    memory: trace.Memory
    idle: Idle | None = None
    logits: Logits = Logits()

    def with_microbatches(self, count: int, cluster: Cluster) -> "Rehearsal":
        """The same with more, which are like the second."""
        run = replace(self.run, microbatches=count)
        costs = replace(self.costs, **_traffic(self.entries, run, cluster))
        return self._replace(run=run, costs=costs)


def rehearse(job: Job, mesh: tuple[int, ...], compute_dtype: torch.dtype | None = None) -> Costs:
    """`mesh` is (shards,) or (replicas, shards). The job's `batch` and `loss` are not used."""
    return apart(lambda: rehearse_here(job, Workload(mesh, compute_dtype)).costs)


def apart(function: Callable[[], T]) -> T:
    """Call a `function` that rehearses, in a process of its own."""

    def quietly() -> T:
        os.dup2(2, 1)  # what the job prints must not end up in the plan
        return function()

    try:
        return run_ranks(quietly, 1, timeout=3600)[0]
    except RankError as failure:
        if isinstance(failure.first.error, UsageError | FSDPError):
            raise UsageError(str(failure.first.error)) from None
        raise


def fake_mesh(shape: tuple[int, ...]) -> Any:
    join_fake_group(prod(shape))
    return make_mesh(shape, "cpu")


def rehearse_here(job: Job, run: Workload, cluster: Cluster = H100S) -> Rehearsal:
    """It replaces this process's group, so call it under `apart`."""
    model, setup = build(job, run), Setup(fake_mesh(run.mesh), run.compute_dtype)
    if run.optimizer is not None:
        job = replace(job, optimizer=OPTIMIZERS[run.optimizer])
    logits = Logits()
    if run.loss_chunks or run.context_parallel:
        logits = logits_of(model)
        job = replace(job, loss=partial(loss_in_chunks, run.loss_chunks, logits))
    microbatch = _Microbatch(run, model)
    with recording(cluster) as recorder:
        recorder.make_dataless(model)
        with blaming("the job's units() or optimizer() failed"):
            engine = (_Offloading if run.offload else FsdpImpl)(job, model, setup)
        units_in(model)[0].keep_gathered = run.keep_gathered
        if run.offload:
            recorder.put_on_host(_offloaded(model))
        else:
            _step_as_on_a_gpu(engine.optimizer)
        recorder.label([*model.parameters(), *model.buffers()], trace.WEIGHTS)
        recorder.vocabulary = _vocabulary(model)
        # A step teaches the order. If weights are kept, the first only measures what room there is.
        keeps = run.keep_gathered or run.no_sync
        with watching_calls() as called:
            for teaching in [run, run] if keeps else [replace(run, microbatches=1)]:
                engine.zero_grad()
                _step(engine, recorder, microbatch, teaching)
        idle = idle_parts(model, called, wants_images=takes_images(model) and not run.images)
        engine.zero_grad()
        entries = recorder.start()
        _step(engine, recorder, microbatch, run)
        recorder.start()
        costs = _costs(engine, run, entries, cluster)
        return Rehearsal(run, costs, entries, trace.memory(entries), idle, logits)


def second_microbatch(entries: list[trace.Entry]) -> slice:
    """The entries that each further microbatch would repeat."""
    _, start, stop, *_ = _places(entries, FORWARD, STEP)
    return slice(start, stop)


def _places(entries: list[trace.Entry], *names: str) -> list[int]:
    marks = ((at, each) for at, each in enumerate(entries) if isinstance(each, trace.Mark))
    return [at for at, mark in marks if mark.name in names]


class _OffloadingAdapter(FsdpImplAdapter):
    fully_shard = staticmethod(partial(fully_shard, offload_policy=CPUOffloadPolicy()))
    auto_shard = staticmethod(partial(auto_shard, offload_policy=CPUOffloadPolicy()))


class _Offloading(FsdpImpl):
    _adapter = _OffloadingAdapter()


def _offloaded(model: nn.Module) -> Iterator[Tensor]:
    for module in model.modules():
        own = module.named_parameters(recurse=False)
        yield from (param for name, param in own if is_offloaded(module, name))


class _Microbatch:
    """A forward and a backward, with the savings of a run."""

    def __init__(self, run: Workload, model: nn.Module) -> None:
        self._run, self._images = run, images_for(model) if run.images else None
        if ranks := run.context_parallel:
            shape, names = (prod(run.mesh) // ranks, ranks), ("rows", "tokens")
            self._sharing = init_device_mesh("cpu", shape, mesh_dim_names=names)["tokens"]

    def __call__(self, engine: FsdpImpl, recorder: Recorder) -> None:
        recorder.mark(FORWARD)
        with ExitStack() as stack:
            if self._run.batch is None:
                loss = engine.model(torch.empty(0)).sum()
            else:
                loss = self._forward(engine, recorder, stack)
            recorder.mark(BACKWARD)
            if loss.requires_grad:
                engine.backward(loss)

    def _forward(self, engine: FsdpImpl, recorder: Recorder, both_passes: ExitStack) -> Tensor:
        run, batch = self._run, batch_of(engine.job, self._run)
        if self._images and run.images:
            batch = self._images.added_to(batch["input_ids"], run.images)
        if run.context_parallel:
            on_message = partial(recorder.label, kind=trace.ACTIVATIONS)
            both_passes.enter_context(tokens_shared_out(self._sharing, batch))
            both_passes.enter_context(RingOnTheCPU(self._sharing.get_group(), on_message))
        with _saving_on_host(recorder) if run.offload_activations else nullcontext():
            return engine.loss(batch)


def _saving_on_host(recorder: Recorder) -> Any:
    """As `save_on_cpu` does. Indices and masks stay, since a copy here has no values."""

    def cross(tensor: Tensor) -> Tensor:
        return recorder.cross_bus(tensor, blocking=False) if tensor.is_floating_point() else tensor

    return torch.autograd.graph.saved_tensors_hooks(cross, cross)


def _step(engine: FsdpImpl, recorder: Recorder, microbatch: _Microbatch, run: Workload) -> None:
    for left in reversed(range(run.unlike_microbatches)):
        syncing = engine.no_sync() if run.no_sync and left else nullcontext()
        with blaming("the model cannot be rehearsed"), syncing:
            microbatch(engine, recorder)
        if not run.offload:  # or the look would bring them to the host
            recorder.label((param.grad for param in engine.model.parameters()), trace.GRADIENTS)
    recorder.mark(STEP)
    recorder.making = trace.OPTIMIZER
    with blaming(f"{type(engine.optimizer).__name__} cannot be rehearsed"), _in_waves(run):
        engine.step()
    recorder.making = trace.ACTIVATIONS
    recorder.label(_state(engine.optimizer), trace.OPTIMIZER)


@contextmanager
def blaming(problem: str) -> Iterator[None]:
    """Turn an error in the user's code into one line that begins with `problem`."""
    try:
        yield
    except (UsageError, FSDPError):
        raise
    except Exception as error:
        raise UsageError(f"{problem}: {brief(error)}{users_line(error)}") from error


def _step_as_on_a_gpu(optimizer: Any) -> None:
    """There torch's optimizers take all tensors at once, and so need room for temporaries."""
    for group in optimizer.param_groups:
        if group.get("foreach", False) is None and not group.get("fused"):
            group["foreach"] = True
        if group.get("capturable"):  # it needs a device, and holds the same
            group["capturable"] = False


def _in_waves(run: Workload) -> Any:
    """Only on a host does Adam take a few shards at a time. Small waves take long to rehearse."""
    return patch.object(shards, "_WAVE_BYTES", 1 << (26 if run.offload else 60))


def _vocabulary(model: Any) -> int:
    """The width of the logits: a Hugging Face model's own word, or the largest embedding's rows."""
    if hasattr(config := getattr(model, "config", None), "get_text_config"):
        return getattr(config.get_text_config(), "vocab_size", 0)  # type: ignore[union-attr]
    tables = (each for each in model.modules() if isinstance(each, torch.nn.Embedding))
    return max((table.num_embeddings for table in tables), default=0)


def _costs(engine: FsdpImpl, run: Workload, entries: list[trace.Entry], cluster: Cluster) -> Costs:
    model, [passes_end] = engine.model, _places(entries, STEP)
    structure = Structure(units_in(model)[0])
    params = [] if run.offload else list(model.parameters())
    gradients = _bytes(param.grad for param in params)
    # A stand-in has no activations, so all that it makes is the engine's.
    kinds = {trace.GATHERED, trace.GRADIENTS, *[trace.ACTIVATIONS] * (run.batch is None)}
    resizes = (each for each in entries[:passes_end] if isinstance(each, trace.Resize))
    resizes = (each for each in resizes if each.block.place == trace.DEVICE)
    on_host, pinned = trace.host_memory(entries)
    moving = max(accumulate((e.change for e in resizes if e.block.kind in kinds), initial=0))
    return Costs(
        transport=structure.transport.name,
        units=_units(structure),
        weights=_bytes(params),
        buffers=_bytes(model.buffers()),
        gradients=gradients,
        optimizer_state=0 if run.offload else _bytes(_state(engine.optimizer)),
        in_flight=moving - gradients,
        on_host=on_host,
        pinned=pinned,
        **_traffic(entries, run, cluster),
    )


def _traffic(entries: list[trace.Entry], run: Workload, cluster: Cluster) -> dict[str, Any]:
    parts = [(entries, 1)]
    if further := run.microbatches - run.unlike_microbatches:
        parts.append((entries[second_microbatch(entries)], further))
    calls: Counter[str] = Counter()
    sent: Counter[str] = Counter()
    by_host = copied = 0
    for part, times in parts:
        for entry in part:
            if isinstance(entry, trace.Collective):
                calls[entry.kind] += times
                sent[entry.kind] += times * entry.sent
                by_host += times * cluster.sent_by_host(entry)
            elif isinstance(entry, trace.Copy):
                copied += times * entry.nbytes
    return {"sent": dict(sent), "calls": dict(calls), "sent_by_host": by_host, "copied": copied}


def _state(optimizer: Any) -> list[Any]:
    return [value for state in optimizer.state.values() for value in state.values()]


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
                padded_bytes=sum(p.layout.padded_numel * p.compute_dtype.itemsize for p in params),
            )
        )
    return costs


def _bytes(values: Iterable[Any]) -> int:
    tensors = (value for value in values if isinstance(value, Tensor))
    return sum((t.to_local() if isinstance(t, DTensor) else t).nbytes for t in tensors)
