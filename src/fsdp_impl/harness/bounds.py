"""How far apart two correct runs may be, given how far apart a control was measured to be."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

# A control is one draw of the noise, and the run under test is another: the bound is this many
# times the largest draw seen.
MARGIN = 8.0


def curve_difference(a: ArrayLike, b: ArrayLike) -> NDArray[np.float64]:
    """`|a - b|` by step. Infinite where either is NaN or infinite: such a loss proves nothing."""
    with np.errstate(invalid="ignore"):
        difference = np.abs(np.asarray(a, dtype=np.float64) - np.asarray(b, dtype=np.float64))
    return np.where(np.isfinite(difference), difference, np.inf)


def curve_bound(
    reference: ArrayLike, controls: Sequence[ArrayLike], floor: ArrayLike = 0.0
) -> NDArray[np.float64]:
    """The bound, by step, on a correct run's distance from `reference`.

    `controls` are correct runs on the same steps; `floor` is the least noise to assume, such as
    the rounding of the logged values. Runs drift apart in jumps that come at random times, so
    step `t` is held to the largest noise seen up to step `2t + 10`. Non-finite values are ignored.
    """
    noise = np.zeros(np.shape(reference)) + np.nan_to_num(floor, nan=0.0, posinf=0.0)
    for control in controls:
        noise = np.maximum(noise, np.nan_to_num(curve_difference(reference, control), posinf=0.0))
    horizon = np.minimum(2 * np.arange(len(noise)) + 10, len(noise) - 1)
    return MARGIN * np.maximum.accumulate(noise)[horizon]


def first_excess(difference: ArrayLike, bound: ArrayLike) -> int | None:
    """The position at which `difference` first exceeds `bound`, if it does."""
    beyond = np.flatnonzero(np.greater(difference, bound))
    return int(beyond[0]) if beyond.size else None
