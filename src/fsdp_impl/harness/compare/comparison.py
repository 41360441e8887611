"""Lays two curves over each other, and finds where they part."""

from dataclasses import dataclass

import numpy as np

from fsdp_impl.harness.bounds import MARGIN, curve_bound, curve_difference, first_excess
from fsdp_impl.harness.compare.curve import Curve, Losses, Steps, counted, name_steps
from fsdp_impl.harness.errors import UsageError

DEFAULT_TOLERANCE = 1e-3
_FLOAT32 = float(np.finfo(np.float32).eps)  # TensorBoard stores no more


@dataclass(frozen=True)
class Comparison:
    """Two curves, their distance and its bound, at each step that both runs logged."""

    steps: Steps
    a: Losses
    b: Losses
    control: Losses | None
    difference: Losses
    bound: Losses
    bound_source: str
    parted: int | None  # a position in the arrays
    notes: list[str]


def judge(a: Curve, b: Curve, control: Curve | None, tolerance: float | None) -> Comparison:
    steps, in_a, in_b = np.intersect1d(a.steps, b.steps, assume_unique=True, return_indices=True)
    if not len(steps):
        raise UsageError(
            f"the runs have no step in common: A logs {name_steps(a.steps)}, and B logs "
            f"{name_steps(b.steps)}; --shift N adds N to B's steps"
        )
    losses_a, losses_b = a.losses[in_a], b.losses[in_b]
    notes = [
        f"{name} alone logs {name_steps(np.delete(curve.steps, shared))}; not compared"
        for name, curve, shared in (("A", a, in_a), ("B", b, in_b))
        if len(curve.steps) > len(steps)
    ]
    for name, curve, shared in (("A", a, in_a), ("B", b, in_b)):
        unmatched = np.delete(curve.steps, shared)[~np.isfinite(np.delete(curve.losses, shared))]
        if len(unmatched):
            notes.append(f"{name} is not finite at {name_steps(unmatched)}, which the other lacks")

    difference = curve_difference(losses_a, losses_b)
    both_broken = ~np.isfinite(losses_a) & ~np.isfinite(losses_b)
    if both_broken.all():
        raise UsageError("neither run has a finite loss at any step that both log")
    if both_broken.any():
        difference[both_broken] = np.nan
        notes.append(f"neither run is finite at {name_steps(steps[both_broken])}; not compared")

    noise = None if control is None else _on_steps(control, steps, losses_a, notes)
    bound, source = _bound(losses_a, noise, tolerance)
    rounding = max(_rounding(curve.losses) for curve in (a, b))
    if rounding and tolerance != 0:
        bound, source = bound + rounding, f"{source}, plus {rounding:g} for rounded values"
    parted = first_excess(difference, bound)
    found = Comparison(steps, losses_a, losses_b, noise, difference, bound, source, parted, notes)
    if parted is not None:
        notes += _causes(found)
    return found


def _on_steps(control: Curve, steps: Steps, a: Losses, notes: list[str]) -> Losses:
    _, here, there = np.intersect1d(steps, control.steps, assume_unique=True, return_indices=True)
    losses = np.full(len(steps), np.nan)
    losses[here] = control.losses[there]
    distance = curve_difference(a, losses)
    usable = np.isfinite(distance)
    if not usable.any():
        raise UsageError("the control has no finite loss at any step that A and B share")
    if not usable.all():
        notes.append(f"{counted(int((~usable).sum()), 'step')} without a value from the control")
    if not distance[usable].any():
        notes.append("the control equals A, so it shows no noise; vary its order of summation")
    elif np.median(distance[usable]) * MARGIN > 0.1 * np.median(np.abs(a[usable])):
        notes.append("the control is so far from A that the bound is over a tenth of the loss")
    return losses


def _bound(a: Losses, control: Losses | None, tolerance: float | None) -> tuple[Losses, str]:
    finite = np.abs(a[np.isfinite(a)])
    # A loss that passes through zero is no more exact there than elsewhere.
    size = np.maximum(
        np.where(np.isfinite(a), np.abs(a), 0), np.median(finite) if len(finite) else 0
    )
    if control is None:
        tolerance = DEFAULT_TOLERANCE if tolerance is None else tolerance
        return tolerance * size, f"{tolerance:g} of the loss (no control run)"
    bound = np.maximum(curve_bound(a, [control]), MARGIN * _FLOAT32 * size)
    source = f"{MARGIN:g} times the control's distance from A"
    if tolerance:
        return np.maximum(bound, tolerance * size), f"{source}, or {tolerance:g} of the loss"
    return bound, source


def _rounding(losses: Losses) -> float:
    """The last decimal place of a log that was rounded to between 3 and 8, or else 0."""
    finite = losses[np.abs(losses) < 1e6]
    for places in range(2, 9):
        if np.allclose(finite, finite.round(places), rtol=1e-15, atol=0):
            return 10.0**-places if places > 2 else 0.0
    return 0.0


def _causes(found: Comparison) -> list[str]:
    """What the pattern of a difference suggests."""
    a, b, bound, parted = found.a, found.b, found.bound, found.parted
    beyond = found.difference > bound
    finite = np.isfinite(a) & np.isfinite(b)
    if len(a) < 4 or not finite[parted]:
        return []
    if not beyond[-max(1, len(a) // 10) :].any():
        return [f"the curves are within the bound again after step {found.steps[beyond][-1]}"]
    for sign, ours, theirs in ((-1, np.s_[:-1], np.s_[1:]), (1, np.s_[1:], np.s_[:-1])):
        if np.all(curve_difference(a[ours], b[theirs]) <= bound[ours]):
            shift = sign * int(np.median(np.diff(found.steps)))
            return [f"B is A with its steps counted otherwise; try --shift {shift}"]
    usable = finite & (a != 0)
    factor = np.median(b[usable] / a[usable]) if usable.any() else 0
    if factor and np.all(np.abs(b[finite] / factor - a[finite]) <= bound[finite]):
        return [f"B is {factor:.4g} times A throughout, as when one logs a sum and one a mean"]
    if parted == 0:
        return ["they differ from the first shared step: check the initial weights and the data"]
    return []
