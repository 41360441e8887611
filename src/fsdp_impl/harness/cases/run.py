"""What cases are written against, so that each runs unchanged in one process and on any engine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fsdp_impl.harness.adapters import Adapter
from fsdp_impl.harness.records import Snapshots, piece_of


@dataclass
class CaseRun:
    """One process's run of a case: a rank of `mesh`, or with no mesh, every rank in turn.

    A case does each rank's work in `for rank in run.ranks`, or through `run.loss`.
    """

    adapter: Adapter
    world: int
    folder: Path
    mesh: DeviceMesh | None = None
    snapshots: Snapshots = field(default_factory=dict)

    @property
    def ranks(self) -> list[int]:
        """The ranks whose work this process does."""
        return list(range(self.world)) if self.mesh is None else [dist.get_rank()]

    @property
    def rank(self) -> int:
        """Whose model to build: one process builds the first rank's."""
        return self.ranks[0]

    def record(self, name: str, value: Any) -> None:
        """Keep a value to be judged. A tensor may be sharded."""
        if name in self.snapshots:
            raise KeyError(f"{name!r} was recorded twice")
        self.snapshots[name] = piece_of(value) if isinstance(value, Tensor) else value

    def record_gradients(self, model: nn.Module, when: str = "") -> None:
        """Record every parameter's gradient."""
        for name, parameter in model.named_parameters():
            self.record(f"gradient of {name} {when}".strip(), parameter.grad)

    def record_weights(self, model: nn.Module, when: str = "") -> None:
        """Record the model's state dict."""
        for name, tensor in model.state_dict().items():
            self.record(f"{name} {when}".strip(), tensor)

    def loss(self, of_rank: Callable[..., Tensor], *args: Any) -> Tensor:
        """What to call backward on, so that gradients are the mean of `of_rank(rank, *args)`."""
        return torch.stack([of_rank(rank, *args) for rank in self.ranks]).mean()

    def shard(self, model: Any, *units: Any, **options: Any) -> Any:
        """Make each of `units` a unit, and then the model."""
        for module in (*units, model):
            self.adapter.fully_shard(module, mesh=self.mesh, **options)
        return model

    def barrier(self) -> None:
        """Wait for the other ranks, if there are any."""
        for group in () if self.mesh is None else self.mesh.get_all_groups():
            dist.barrier(group)
