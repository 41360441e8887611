"""One run's loss by step, and how a log with restarts becomes one."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from fsdp_impl.harness.errors import UsageError

Steps = NDArray[np.int64]
Losses = NDArray[np.float64]

MOST_BYTES = 512 * 2**20
MOST_RECORDS = 5_000_000


@dataclass(frozen=True)
class Curve:
    """A loss by step. `steps` rise strictly, and `notes` say what reading assumed or left out."""

    metric: str
    steps: Steps
    losses: Losses
    notes: tuple[str, ...] = ()
    source: str = ""  # as the user named it
    # The steps that have a record but no loss.
    blanks: Steps = field(default_factory=lambda: np.empty(0, np.int64))
    step_column: str | None = "step"  # None if the values were numbered
    pattern: str | None = None  # that read it

    def shifted(self, steps: int) -> Curve:
        """The same, with `steps` added to each step."""
        return replace(self, steps=self.steps + steps, blanks=self.blanks + steps)

    @classmethod
    def from_log(cls, metric: str, steps: Steps, losses: Losses, notes: list[str]) -> Curve:
        """The curve of records in the order in which they were logged."""
        if not len(steps):
            raise UsageError(f"there is no value of {metric!r}")
        order = np.argsort(steps, kind="stable")
        if np.all(np.diff(steps[order]) > 0):
            if 0 < np.count_nonzero(np.diff(steps) < 0) < len(steps) - 1:
                notes = [*notes, "the steps are out of order but none repeats, so all values count"]
            return cls(metric, steps[order], losses[order], tuple(notes))

        jumps = np.diff(steps)
        changed = (losses[1:] != losses[:-1]) & ~(np.isnan(losses[1:]) & np.isnan(losses[:-1]))
        rewritten = (jumps == 0) & changed
        if (rewritten.sum() + (jumps < 0).sum()) > max(2, 0.4 * len(steps)):
            step = steps[order][np.argmin(np.diff(steps[order]))]
            raise UsageError(
                f"most steps, such as {step}, have several values of {metric!r}, as when ranks, "
                "microbatches or metrics share a log; keep one value per step"
            )
        # A restart abandons all that was logged from its step on.
        lowest_to_come = np.minimum.accumulate(steps[::-1])[::-1]
        kept = np.append(steps[:-1] < lowest_to_come[1:], True)
        if len(restarts := steps[1:][(jumps < 0) | rewritten]):
            notes = [
                *notes,
                f"restarts at {name_steps(restarts)}: the later values count, and "
                f"{counted(int((~kept).sum()), 'earlier one')} left out",
            ]
        return cls(metric, steps[kept], losses[kept], tuple(notes))


def check_record_count(count: int) -> None:
    if count > MOST_RECORDS:
        raise UsageError(f"it has over {MOST_RECORDS:,} records, the limit; keep every tenth step")


def counted(count: int, noun: str) -> str:
    return f"1 {noun} is" if count == 1 else f"{count:,} {noun}s are"


def name_steps(steps: Steps) -> str:
    shown = ", ".join(map(str, steps[:3]))
    if len(steps) > 3:
        return f"steps {shown} and {len(steps) - 3:,} more"
    return f"step {shown}" if len(steps) == 1 else f"steps {shown}"
