"""The interface that cases are written against, for one process, this engine and FSDP2.

A case does each rank's work in `for rank in run.ranks`, or through `run.loss`. On an engine that is
the rank itself; the one process that gives the right answer plays every rank in turn.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import fsdp_impl
from fsdp_impl.harness.cases.records import Records, snapshot
from fsdp_impl.harness.cases.saving import OneProcessSaving, OwnSaving, TorchSaving


class Run:
    """One run of a case in a plain process, on the global batch."""

    saving = OneProcessSaving()
    mesh: Any = None

    def __init__(self, world: int, folder: Path) -> None:
        self.world = world
        self.folder = folder
        self.ranks = list(range(world))
        self.records: Records = {}

    @property
    def rank(self) -> int:
        """Whose model to build: one process builds the first rank's."""
        return self.ranks[0]

    def record(self, name: str, value: Any) -> None:
        """Keep a value to be judged. A tensor may be sharded."""
        if name in self.records:
            raise KeyError(f"{name!r} was recorded twice")
        self.records[name] = snapshot(value)

    def record_gradients(self, model: nn.Module, when: str = "") -> None:
        for name, parameter in model.named_parameters():
            self.record(f"gradient of {name} {when}".strip(), parameter.grad)

    def record_weights(self, model: nn.Module, when: str = "") -> None:
        for name, tensor in model.state_dict().items():
            self.record(f"{name} {when}".strip(), tensor)

    def loss(self, of_rank: Callable[..., Tensor], *args: Any) -> Tensor:
        """What to call backward on, so that gradients are the mean of `of_rank(rank, *args)`."""
        return torch.stack([of_rank(rank, *args) for rank in self.ranks]).mean()

    def fully_shard(self, module: Any, **options: Any) -> None:
        pass

    def shard(self, model: Any, *units: Any, **options: Any) -> Any:
        """Make each of `units` a unit, and then the model."""
        for module in (*units, model):
            self.fully_shard(module, **options)
        return model

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def clip(self, parameters: Iterable[Tensor], limit: float, order: float = 2.0) -> Tensor:
        parameters = [p for p in parameters if p.numel()]  # torch has no infinity norm for these.
        return self.whole(nn.utils.clip_grad_norm_(parameters, limit, order))

    def set_sync(self, model: Any, enabled: bool) -> None:
        pass

    def set_all_reduce(self, model: Any, enabled: bool) -> None:
        pass

    @contextlib.contextmanager
    def no_sync(self, model: Any) -> Iterator[None]:
        self.set_sync(model, False)
        try:
            yield
        finally:
            self.set_sync(model, True)

    def unsharded(self, model: Any) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def register_method(self, model: Any, name: str) -> None:
        pass

    def allow_unused(self, model: Any) -> None:
        """Say that ranks will use different parameters, to an engine that must be told."""

    def recover(self, model: Any) -> None:
        """Say that an exception was caught, to an engine that must be told."""

    def barrier(self) -> None:
        pass


class ShardedRun(Run):
    """One rank's run of a case: what the two engines spell alike."""

    api: Any

    def __init__(self, mesh: DeviceMesh, folder: Path) -> None:
        super().__init__(mesh.size(), folder)
        self.mesh = mesh
        self.ranks = [dist.get_rank()]

    def fully_shard(self, module: Any, **options: Any) -> None:
        self.api.fully_shard(module, mesh=self.mesh, **options)

    def set_sync(self, model: Any, enabled: bool) -> None:
        model.set_requires_gradient_sync(enabled)

    def set_all_reduce(self, model: Any, enabled: bool) -> None:
        model.set_requires_all_reduce(enabled)

    def register_method(self, model: Any, name: str) -> None:
        self.api.register_fsdp_forward_method(model, name)

    def barrier(self) -> None:
        for group in self.mesh.get_all_groups():
            dist.barrier(group)


class OwnRun(ShardedRun):
    api: Any = fsdp_impl
    saving = OwnSaving()

    def clip(self, parameters: Iterable[Tensor], limit: float, order: float = 2.0) -> Tensor:
        return self.api.clip_grad_norm_(parameters, limit, order)

    def no_sync(self, model: Any) -> Any:
        return model.no_sync()

    def unsharded(self, model: Any) -> contextlib.AbstractContextManager[Any]:
        return self.api.unsharded(model)


class Fsdp2Run(ShardedRun):
    """FSDP2, with every documented option that helps it, where the installed torch has it."""

    api: Any = fsdp
    saving = TorchSaving()
    reshard_after_forward: bool | None = None

    def fully_shard(self, module: Any, **options: Any) -> None:
        options.setdefault("reshard_after_forward", self.reshard_after_forward)
        super().fully_shard(module, **options)

    def allow_unused(self, model: Any) -> None:
        if hasattr(model, "set_reduce_scatter_unused_params"):
            model.set_reduce_scatter_unused_params(True)

    def recover(self, model: Any) -> None:
        if hasattr(model, "reset_iter_state"):
            model.reset_iter_state()

    @contextlib.contextmanager
    def unsharded(self, model: Any) -> Iterator[None]:
        units = [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]
        model.set_reshard_after_forward(False)
        for unit in units:
            unit.unshard()
        yield
        model.set_reshard_after_forward(True)
        for unit in units:
            unit.reshard()


class Fsdp2AlwaysResharding(Fsdp2Run):
    reshard_after_forward = True


class Fsdp2NeverResharding(Fsdp2Run):
    reshard_after_forward = False
