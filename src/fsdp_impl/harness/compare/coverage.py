"""Whether the steps that were compared are enough for a verdict on the two runs."""

from collections.abc import Mapping

import numpy as np

from fsdp_impl.harness.compare.comparison import Comparison
from fsdp_impl.harness.compare.curve import Curve, Steps, name_steps
from fsdp_impl.harness.errors import UsageError

_ANYWAY = "--partial judges the steps that both runs have"


def require_enough(a: Curve, b: Curve, found: Comparison) -> None:
    """Raise if what is missing from a log could reverse the verdict."""
    runs = {"A": a, "B": b}
    if found.parted is None:
        _refuse_lost_losses("A", a, b)
        _refuse_lost_losses("B", b, a)
        _refuse_mostly_missing(runs, found.steps[np.isfinite(found.difference)])
    elif found.parted <= 1:
        _refuse_unaligned(runs)


def _interval(steps: Steps) -> int:
    """How many steps usually lie between two values. One gap alone shows no habit."""
    return int(np.quantile(np.diff(steps), 0.5, method="lower")) if len(steps) > 2 else 1


def _refuse_lost_losses(name: str, run: Curve, other: Curve) -> None:
    due = run.blanks[run.blanks >= run.steps[-1] + _interval(run.steps)]
    if len(lost := np.intersect1d(due, other.steps[np.isfinite(other.losses)])):
        raise UsageError(
            f"no verdict: {name} goes on after step {run.steps[-1]} but has no loss at "
            f"{name_steps(lost)}. A blank or null may be a NaN, as pandas writes it; {_ANYWAY}"
        )


def _refuse_mostly_missing(runs: Mapping[str, Curve], compared: Steps) -> None:
    """A step that lies between two regular comparisons is not missing: runs may log sparsely."""
    reach = _interval(compared)
    for name, run in runs.items():
        steps = np.union1d(run.steps, run.blanks)
        first_near = np.searchsorted(compared, steps - reach, side="right")
        missing = steps[first_near == np.searchsorted(compared, steps + reach)]
        if 2 * len(missing) > len(steps):
            raise UsageError(
                f"no verdict: most of {name} is not compared, {len(missing):,} of its "
                f"{len(steps):,} steps, for want of a finite loss in both runs at "
                f"{name_steps(missing)}; {_ANYWAY}"
            )


def _refuse_unaligned(runs: Mapping[str, Curve]) -> None:
    numbered = [name for name, run in runs.items() if run.step_column is None]
    if numbered and len({(len(run.steps), _interval(run.steps)) for run in runs.values()}) > 1:
        raise UsageError(
            f"no verdict: the curves part at once, but {numbered[0]} has no step column and may "
            "log at another interval; name one with --step-column, or --partial takes it as it is"
        )
