"""How an engine trains a `Job`, and the engines that can be named on the command line."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

import fsdp_impl
from fsdp_impl.api.auto import choose_units
from fsdp_impl.harness._torch.training import BatchNorm, ddp_with_local_buffers, stand_in
from fsdp_impl.harness.adapters import (
    Adapter,
    Fsdp2Adapter,
    FsdpImplAdapter,
    cast_inputs_of,
    members,
)
from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.jobs.job import Job, build_optimizer


@dataclass(frozen=True)
class Setup:
    """What an engine is asked for.

    Attributes:
        mesh: ("shard",), or ("replicate", "shard"). None only for one plain process.
        compute_dtype: If given, the dtype of the root's inputs and, in forward and backward, of
            all weights but BatchNorm's. Gradients are still added in float32.
        reduction: Whether the ranks' gradients are averaged ("mean") or added ("sum").
        reproducible: Whether the result must be one process's, bit for bit.
    """

    mesh: Any
    compute_dtype: torch.dtype | None = None
    reduction: str = "mean"
    reproducible: bool = False


class Engine:
    """A way to train on one rank. Subclass it: `shard` is required, and the rest has defaults.

    `self.model` must stay the job's own module, with its own parameter names. Keep a wrapper in
    another attribute and call it from `loss`.
    """

    #: The reductions that it offers, its default first.
    reductions: ClassVar[tuple[str, ...]] = ("mean",)
    #: Whether it honours `Setup.reproducible`.
    reproducible: ClassVar[bool] = False
    #: Whether `save` and `load` work.
    checkpoints: ClassVar[bool] = True
    #: What the default timeout allows on top, for compiling.
    warm_up_seconds: ClassVar[float] = 0.0
    # FSDP2 clips and saves with torch's own functions, which suit any tensors and DTensors.
    _adapter: ClassVar[Adapter] = Fsdp2Adapter()

    def __init__(self, job: Job, model: nn.Module, setup: Setup) -> None:
        self.job = job
        self.model: Any = model
        self.setup = setup
        self.shard()
        self.optimizer = build_optimizer(job, self.model)

    def shard(self) -> None:
        """Spread `self.model` over `self.setup.mesh`."""
        raise NotImplementedError(f"{type(self).__name__} must define shard()")

    def units(self) -> list[Any]:
        """The inner modules that the job wants sharded, children before their parents."""
        if self.job.units is None:
            units = list(choose_units(self.model))
        else:
            units = [unit for unit in self.job.units(self.model) if unit is not self.model]
        inside = set(map(id, self.model.modules()))
        if strangers := [m for unit in units for m in members(unit) if id(m) not in inside]:
            kind = type(strangers[0]).__name__
            raise UsageError(
                f"the job's units() gave a {kind} that is no module of the model. What is "
                "not in the model cannot be a unit"
            )
        return sorted(units, key=lambda unit: sum(len([*m.modules()]) for m in members(unit)))

    def no_sync(self) -> AbstractContextManager[Any]:
        """A context for a microbatch whose gradients need not be reduced yet."""
        return nullcontext()

    def loss(self, batch: Any) -> Tensor:
        """The job's loss on one microbatch."""
        return self.job.loss(self.model, batch)

    def backward(self, loss: Tensor) -> None:
        """Add the gradients of `loss` to the model's."""
        loss.backward()

    def clip(self, max_norm: float) -> Tensor:
        """Clip the gradients by their global L2 norm, and return that norm."""
        return self._adapter.clip(self.model.parameters(), max_norm)

    def step(self) -> None:
        """Take an optimizer step."""
        self.optimizer.step()

    def zero_grad(self) -> None:
        """Drop the gradients."""
        self.model.zero_grad()

    def save(self, path: Path) -> None:
        """Write a checkpoint of the model and optimizer. Every rank calls it."""
        self._adapter.save(path, self.model, self.optimizer)

    def load(self, path: Path) -> None:
        """Load what `save` wrote."""
        self._adapter.load(path, self.model, self.optimizer)


class Unsharded(Engine):
    """The model as it is. In low precision it computes with copies of its float32 weights."""

    reductions: ClassVar[tuple[str, ...]] = ("mean", "sum")
    _adapter = Adapter()

    def shard(self) -> None:
        self._undo: list[Callable[[], None]] = []
        if (dtype := self.setup.compute_dtype) is not None:
            cast_inputs_of(self.model, dtype)

    def loss(self, batch: Any) -> Tensor:
        if (dtype := self.setup.compute_dtype) is not None:
            copies: dict[Tensor, Tensor] = {}
            for module in self.model.modules():
                for name, weight in list(module.named_parameters("", False, False)):
                    if weight.is_floating_point() and not isinstance(module, BatchNorm):
                        copy = copies.setdefault(weight, weight.to(dtype))
                        self._undo.append(stand_in(module, name, copy))
        return self._forward(batch)

    def _forward(self, batch: Any) -> Tensor:
        return super().loss(batch)

    def backward(self, loss: Tensor) -> None:
        loss.backward()  # first, because activation checkpointing reads the copies again
        while self._undo:
            self._undo.pop()()

    def save(self, path: Path) -> None:
        if torch.distributed.get_rank() == 0:
            super().save(path)
        torch.distributed.barrier()


class _WithLoss(nn.Module):
    """The job's loss as a module for DDP to wrap, so that the loss sees the model itself."""

    def __init__(self, model: nn.Module, loss: Callable[[Any, Any], Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss
        # DDP has every rank warn, from C++, when it is told to expect unused parameters in vain.
        self.unused = nn.Parameter(next(model.parameters()).new_zeros(1, dtype=torch.float32))

    def forward(self, batch: Any) -> Tensor:
        return self.loss(self.model, batch)


class DDP(Unsharded):
    """torch's DistributedDataParallel over all ranks, with buffers left per rank."""

    reductions = ("mean",)

    def shard(self) -> None:
        super().shard()
        self.wrapper = ddp_with_local_buffers(
            _WithLoss(self.model, self.job.loss), find_unused_parameters=True
        )

    def no_sync(self) -> AbstractContextManager[Any]:
        return self.wrapper.no_sync()

    def _forward(self, batch: Any) -> Tensor:
        return self.wrapper(batch)


class _FullySharded(Engine):
    """Calls its adapter's `fully_shard` on the job's units, and then on the model."""

    reductions: ClassVar[tuple[str, ...]] = ("mean", "sum")

    def shard(self) -> None:
        units = self.units()
        if self.setup.compute_dtype is not None:
            self._adapter.auto_wrap_bn(self.model, mesh=self.setup.mesh)
            units = [unit for unit in units if not isinstance(unit, BatchNorm)]
        for unit in [*units, self.model]:
            self._adapter.fully_shard(unit, **_options(self.setup))

    def no_sync(self) -> AbstractContextManager[Any]:
        return self._adapter.no_sync(self.model)


def _precision(setup: Setup) -> fsdp_impl.MixedPrecision:
    dtype = setup.compute_dtype
    return fsdp_impl.MixedPrecision(dtype, torch.float32 if dtype else None)


def _options(setup: Setup) -> dict[str, Any]:
    return {
        "mesh": setup.mesh,
        "mp_policy": _precision(setup),
        "grad_reduction": setup.reduction,
        "reproducible": setup.reproducible,
    }


class FSDP2(_FullySharded):
    """torch's own `fully_shard`."""


class FsdpImpl(_FullySharded):
    """This package's `fully_shard`."""

    reproducible = True
    _adapter = FsdpImplAdapter()

    def shard(self) -> None:
        if self.job.units is None:
            self._adapter.auto_shard(self.model, **_options(self.setup))
        else:
            super().shard()


class Compiled(Engine):
    """This package's `data_parallel`, under `torch.compile`."""

    reductions = ("sum",)
    warm_up_seconds = 600.0
    _adapter = FsdpImplAdapter()
    #: This one traces both passes but keeps torch's kernels, and so its dropout masks.
    backend: ClassVar[str] = "aot_eager"

    def shard(self) -> None:
        mode: Literal["hybrid_shard", "fully_shard"]
        mode = "hybrid_shard" if self.setup.mesh.ndim == 2 else "fully_shard"
        fsdp_impl.data_parallel(self.model, self.setup.mesh, mode, mp_policy=_precision(self.setup))
        self.model.forward = torch.compile(self.model.forward, backend=self.backend)


_engines: dict[str, type[Engine]] = {
    "fsdp_impl": FsdpImpl,
    "compiled": Compiled,
    "fsdp2": FSDP2,
    "ddp": DDP,
}
_BUILT_IN = tuple(_engines)


def register_engine(name: str, engine: type[Engine]) -> None:
    """Make `engine` available by `name`; in a job's file, that is to `--engine`."""
    if name in _BUILT_IN:
        raise UsageError(f"{name!r} is the name of a built-in engine")
    if not (isinstance(engine, type) and issubclass(engine, Engine)):
        raise UsageError(f"an engine must be a subclass of Engine, not {engine!r}")
    _engines[name] = engine


def find_engine(engine: str | type[Engine]) -> tuple[str, type[Engine]]:
    """An engine's name and class, from either."""
    if isinstance(engine, type) and issubclass(engine, Engine):
        names = [name for name, known in _engines.items() if known is engine]
        return (names[0] if names else engine.__name__), engine
    if engine not in _engines:
        raise UsageError(f"unknown engine {engine!r}: choose from {', '.join(_engines)}")
    return engine, _engines[engine]
