"""What a user hands the harness: a model, its data, its loss and its optimizer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_impl.harness.errors import UsageError


def _adamw(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-3)


@dataclass(frozen=True)
class Job:
    """A training run, said once, that any engine can carry out on any mesh.

    The harness seeds `torch`, `random` and `numpy` before it calls `model`, and before each
    microbatch, so initialisation, random data and dropout are the same in every run.

    Attributes:
        model: Builds the unsharded model.
        batch: Gives the microbatch with that index: tensors in any nesting. It must depend on
            the index alone.
        loss: Runs the model on a microbatch and returns a scalar.
        optimizer: Builds the optimizer from a list of the parameters. The list also has the
            model's attributes, so that groups can be made from `.named_parameters()`.
        units: Lists the model's inner modules to shard. None chooses as `auto_shard` does.
    """

    model: Callable[[], nn.Module]
    batch: Callable[[int], Any]
    loss: Callable[[Any, Any], Tensor]
    optimizer: Callable[[Any], torch.optim.Optimizer] = _adamw
    units: Callable[[Any], Iterable[Any]] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.model, nn.Module):
            raise UsageError("a Job's model must build a new module: write `model=lambda: Net()`")
        for name in "model", "batch", "loss", "optimizer", "units":
            value = getattr(self, name)
            if not callable(value) and not (name == "units" and value is None):
                raise UsageError(f"a Job's {name} must be a function, not {type(value).__name__}")


class Parameters(list[nn.Parameter]):
    """What `Job.optimizer` is given."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model.parameters())
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)
