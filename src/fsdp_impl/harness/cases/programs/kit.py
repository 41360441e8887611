"""The models, data and training loop that cases are built from.

Programs import the few names that nearly every case uses, and write `kit.` before the others.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fsdp_impl.harness.cases.catalogue import Case
from fsdp_impl.harness.cases.run import CaseRun

WIDTH = 5  # Uneven on two, three and four ranks.
STEPS = 3  # An engine may learn from the first step and act on it in the second.

Loss = Callable[[int, int], Tensor]  # Of a rank and a step.


class Custom(nn.Module):
    """A module whose forward is `function(self, ...)`."""

    def __init__(self, function: Callable[..., Any], members: dict[str, Any]) -> None:
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self, *args, **kwargs)


def module(forward: Callable[..., Any], **members: Any) -> Any:
    return Custom(forward, members)


def linear() -> Any:
    return nn.Linear(WIDTH, WIDTH)


def block() -> Any:
    return nn.Sequential(nn.Linear(WIDTH, 7), nn.Tanh(), nn.Linear(7, WIDTH))


def weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape))


def ones() -> nn.Parameter:
    return nn.Parameter(torch.ones(WIDTH))


def scale() -> Any:
    """`x * w` with `w` all ones, so that right gradients can be read off the inputs."""
    return module(lambda self, x: x * self.w, w=ones())


def chain(self: Any, x: Tensor) -> Tensor:
    return self.head(self.b(self.a(x)))


def routed(self: Any, x: Tensor, route: str) -> Tensor:
    """Run the units that `route` spells, in its order."""
    for name in route:
        x = getattr(self, name)(x)
    return self.head(x)


def recomputed(reentrant: bool, *routes: str) -> Callable[..., Tensor]:
    """A forward with one checkpoint around each route of units."""

    def forward(self: Any, x: Tensor) -> Tensor:
        x = self.head(x)
        for route in routes:
            region = nn.Sequential(*(getattr(self, name) for name in route))
            x = checkpoint(region, x, use_reentrant=reentrant)
        return x

    return forward


def net(forward: Callable[..., Any] = chain, **members: Any) -> Any:
    """A root with a `head` of its own and two blocks, `a` and `b`, unless given others."""
    return module(forward, **{"a": block(), "b": block(), "head": linear(), **members})


def shard(run: CaseRun, model: Any, **options: Any) -> Any:
    """Make a unit of each child whose name is one letter, and of the root."""
    units = [child for name, child in model.named_children() if len(name) == 1]
    return run.shard(model, *units, **options)


def case_on_net(**fields: Any) -> Callable[[Callable[[CaseRun, Any], None]], Case]:
    """Like `case`, for a program that starts from the model `shard(run, net())`."""
    return lambda program: Case(
        functools.wraps(program)(lambda run: program(run, shard(run, net()))), **fields
    )


def scales(run: CaseRun, forward: Callable[..., Any] = chain, **options: Any) -> Any:
    return shard(run, module(forward, a=scale(), b=scale(), head=scale()), **options)


def data(rank: int, step: int = 0, rows: int = 3) -> Tensor:
    generator = torch.Generator().manual_seed(100 * step + rank)
    x = torch.randn(rows, WIDTH, generator=generator, device="cpu")
    return x.to(torch.get_default_device())


def tokens(rank: int, step: int = 0) -> Tensor:
    return (data(rank, step).abs() * 10).long() % 7


def full(value: float) -> Tensor:
    return torch.full((WIDTH,), float(value))


def error(output: Tensor) -> Tensor:
    return (output - 0.5).square().sum() / 10


def fit(model: Any) -> Loss:
    return lambda rank, step: error(model(data(rank, step)))


def sgd(model: Any) -> torch.optim.Optimizer:
    # Momentum and decay move a weight whose gradient is zero, and not one whose gradient is None.
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)


def adamw(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.1)


def evaluate(run: CaseRun, model: Any, when: str, mode: Callable[[], Any] = torch.no_grad) -> None:
    with mode():
        for rank in run.ranks:
            run.record(f"output for rank {rank} {when}", model(data(rank, 99)))


def clip(run: CaseRun, model: Any, step: int, order: float = 2.0) -> None:
    run.record(f"norm {step}", run.adapter.clip(model.parameters(), 0.1, order))


def train(
    run: CaseRun,
    model: Any,
    loss: Loss | None = None,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    steps: range = range(STEPS),
    backward: Callable[[int], Any] | None = None,
    before_step: Callable[[int], Any] | None = None,
    after_step: Callable[[int], Any] | None = None,
) -> None:
    """Train, recording each step's gradients and the final weights."""
    optimizer = optimizer or sgd(model)
    for step in steps:
        if backward:
            backward(step)
        else:
            run.loss(loss or fit(model), step).backward()
        if before_step:
            before_step(step)
        run.record_gradients(model, f"in step {step}")
        optimizer.step()
        optimizer.zero_grad()
        if after_step:
            after_step(step)
    run.record_weights(model, f"after step {steps[-1]}")
