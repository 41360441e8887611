"""Verdicts, as plain data."""

import math
from dataclasses import dataclass, field
from typing import Final, Literal

import numpy as np

from fsdp_impl.harness import bounds
from fsdp_impl.harness.training.trainer import RunConfig

LOSS = "loss"
# The verdict of a comparison with FSDP2 in which FSDP2 is the one that is wrong.
FSDP2S_FAULT: Final = "FSDP2's fault"


def figure(value: float) -> str:
    return "0" if value == 0 else f"{value:.1e}" if math.isfinite(value) else "no match"


@dataclass(frozen=True)
class Measure:
    """How far one tensor is from the reference, and may be. Both are relative L2 norms."""

    step: int
    kind: str
    name: str
    difference: float
    bound: float

    @property
    def holds(self) -> bool:
        """Whether the difference is within the bound."""
        return self.difference <= self.bound

    @property
    def share_of_bound(self) -> float:
        """The difference over the bound: above 1, it does not hold."""
        if self.bound == 0:
            return math.inf if self.difference else 0.0
        return self.difference / self.bound


def nearest_to_bound(measures: list[Measure]) -> Measure:
    """The one to show. A tensor that is all noise, as a truly zero gradient is, says little."""
    return max(
        measures, key=lambda m: (not m.holds, m.bound < 1, m.share_of_bound, m.kind == "gradient")
    )


@dataclass(frozen=True)
class Finding:
    """The first tensor that differs. Step 0 is the state just after sharding."""

    measure: Measure
    cause: str
    differing: int
    compared: int

    def __str__(self) -> str:
        at = self.measure
        when = f"step {at.step}" if at.step else "after sharding"
        amount = f"differs by {figure(at.difference)}, against a bound of {figure(at.bound)}"
        if math.isinf(at.difference):
            amount = "does not match"
        return f"{when}: {at.kind} {at.name} {amount} ({self.differing} of {self.compared} differ)"


@dataclass(frozen=True)
class RankState:
    """Where a rank was when its run hung or crashed."""

    rank: int
    status: str
    doing: str
    summary: str
    stack: str


@dataclass
class Result:
    """One comparison on one mesh. `measures` has the tensor nearest its bound, by step and kind."""

    mesh: str
    comparison: str = ""
    verdict: Literal["holds", "differs", "hung", "crashed", "skipped", "FSDP2's fault"] = "holds"
    tensors: int = 0
    measures: list[Measure] = field(default_factory=list)
    finding: Finding | None = None
    ranks: list[RankState] = field(default_factory=list)
    remark: str = ""

    @property
    def failed(self) -> bool:
        """Whether the engine differs, hung or crashed."""
        return self.verdict not in ("holds", "skipped", FSDP2S_FAULT)

    @property
    def closest(self) -> Measure | None:
        """The finding, or if all holds, the tensor that came nearest to being one."""
        if self.finding is not None:
            return self.finding.measure
        return nearest_to_bound(self.measures) if self.measures and not self.failed else None

    def account(self, stacks: bool = True) -> str:
        """What went wrong, in full."""
        lines = [str(self.finding)] if self.finding else []
        if self.finding and self.finding.cause:
            lines.append(f"Likely cause: {self.finding.cause}.")
        if self.remark:
            lines.append(self.remark)
        for rank in self.ranks if stacks else ():
            lines.append(f"\n--- rank {rank.rank} {rank.status} in {rank.doing}\n{rank.stack}")
        return "\n".join(lines).rstrip()


class _Results:
    """What `Report` and `Parity` conclude from their results."""

    results: list[Result]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.failed]

    @property
    def verdict(self) -> str:
        return self.failures[0].verdict if self.failures else "holds"


@dataclass
class Report(_Results):
    """All that `check` found."""

    job: str
    engine: str
    precision: str
    device: str
    seed: int
    torch_version: str
    results: list[Result] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        accounts = [
            f"{self.engine} {result.verdict} on mesh {result.mesh}, {result.comparison}\n"
            + result.account()
            for result in self.failures
        ]
        return "\n\n".join(accounts) or f"{self.engine} holds"


@dataclass
class Parity(_Results):
    """All that `parity` found: a result for each other curve, and the curves' absolute bound."""

    engine: str
    config: RunConfig
    curves: dict[str, list[float]] = field(default_factory=dict)
    bound: list[float] = field(default_factory=list)
    controls: list[str] = field(default_factory=list)
    seconds_per_step: dict[str, float] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def differences(self) -> dict[str, np.ndarray]:
        """Each other curve's distance from the engine's, by step."""
        own = self.curves[self.engine]
        others = {name: curve for name, curve in self.curves.items() if name != self.engine}
        return {name: bounds.curve_difference(own, curve) for name, curve in others.items()}


class CheckFailed(AssertionError):
    """The engine differs, hung or crashed; `report` has the details."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
