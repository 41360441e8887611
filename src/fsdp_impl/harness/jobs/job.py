"""What a user hands the harness: a model, its data, its loss and its optimizer."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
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
        optimizer: Builds the optimizer, or a list of them, from a list of the parameters. That
            also has the model's attributes, so that groups can be made from `.named_parameters()`.
        units: Lists the model's inner modules to shard. None chooses as `auto_shard` does.
    """

    model: Callable[[], nn.Module]
    batch: Callable[[int], Any]
    loss: Callable[[Any, Any], Tensor]
    optimizer: Callable[[Any], Any] = _adamw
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


class Optimizers(list[Any]):
    """Several optimizers that step in turn, such as Muon and AdamW, and pass for one."""

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The groups of all of them."""
        return [group for optimizer in self for group in optimizer.param_groups]

    @property
    def state(self) -> Mapping[Tensor, Any]:
        """The state of all of them, by parameter."""
        return ChainMap(*(dict(optimizer.state) for optimizer in self))

    def step(self) -> None:
        """Step each."""
        for optimizer in self:
            optimizer.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset each one's gradients."""
        for optimizer in self:
            optimizer.zero_grad(set_to_none)

    def state_dict(self) -> list[Any]:
        """Each one's state dict."""
        return [optimizer.state_dict() for optimizer in self]

    def load_state_dict(self, states: list[Any]) -> None:
        """Load what `state_dict` gave."""
        for optimizer, state in zip(self, states, strict=True):
            optimizer.load_state_dict(state)


def build_optimizer(job: Job, model: nn.Module) -> Any:
    """The job's optimizer for `model`. If it has several, they come as `Optimizers`."""
    built = job.optimizer(Parameters(model))
    if hasattr(built, "param_groups"):
        return built
    if isinstance(built, Mapping):
        built = built.values()
    several = Optimizers(built if isinstance(built, Iterable) else [built])
    odd = [type(each).__name__ for each in several if not hasattr(each, "param_groups")]
    if odd or not several:
        found = f"a {odd[0]}" if odd else "none"
        raise UsageError(f"the job's optimizer() must return one or more optimizers, not {found}")
    stepped = [weight for group in several.param_groups for weight in set(group["params"])]
    if len(set(stepped)) < len(stepped):
        raise UsageError("two of the job's optimizers share a parameter: give it to one of them")
    return several
