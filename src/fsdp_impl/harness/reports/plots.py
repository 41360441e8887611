"""The pictures: loss curves above, and their difference against the bound below."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from fsdp_impl.harness.reports.results import Measure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#000000")
ALARM = "#D55E00"
ALLOWED = "#E8EDF0"
_BOUND_BAR = "#D0D9DF"
_DASHES = ("-", "--", "-.", ":")
_MOST_POINTS = 4000


@contextmanager
def picture(target: str | Path | IO[bytes], height: float) -> Iterator[Figure]:
    """A figure in the house style, saved as a PNG on leaving. Its text is never read as maths."""
    import matplotlib
    from matplotlib.figure import Figure

    style = {
        "text.parse_math": False,
        "text.usetex": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "grid.alpha": 0.25,
        "legend.framealpha": 0.9,
        "legend.edgecolor": "none",
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        figure = Figure(figsize=(9, height), layout="constrained")
        yield figure
        figure.savefig(target, format="png", dpi=130)


def plot_curves(
    target: str | Path | IO[bytes],
    steps: ArrayLike,
    curves: Mapping[str, ArrayLike],
    differences: Mapping[str, ArrayLike],
    bound: ArrayLike,
    *,
    title: str = "",
    parted_at: float | None = None,
) -> None:
    """Write a PNG. Every series has a value for each of `steps`; NaN leaves a gap.

    A difference that has a curve's name gets its colour. `parted_at` is a step to mark.
    """
    from matplotlib.ticker import MaxNLocator

    x = np.asarray(steps)
    colours = dict(zip({**curves, **differences}, itertools.cycle(COLOURS)))
    with picture(target, 6.5) as figure:
        above, below = figure.subplots(2, sharex=True, height_ratios=(3, 2))
        above.set_title(title, loc="left", wrap=True)
        above.set_ylabel("loss")
        lines = []
        # Equal curves lie on each other, so each is thinner than the last, and dashed otherwise.
        widths = np.linspace(3.0, 1.0, len(curves)) if len(x) < 1000 else np.ones(len(curves))
        for (name, curve), width, dash in zip(curves.items(), widths, itertools.cycle(_DASHES)):
            lines += above.plot(*_thin(x, curve), dash, color=colours[name], linewidth=width)
        above.legend(lines, list(curves), loc="upper right")

        limit = np.broadcast_to(np.asarray(bound, dtype=float), x.shape)
        below.fill_between(*_thin(x, limit), color=ALLOWED, linewidth=0)
        lines = below.plot(*_thin(x, limit), color="#555555", linewidth=1)
        labels = ["bound", *differences]
        for (name, difference), dash in zip(differences.items(), itertools.cycle(_DASHES)):
            lines += below.plot(*_thin(x, difference), dash, color=colours[name], linewidth=1.3)
        if parted_at is not None:
            above.axvline(parted_at, color=ALARM, linewidth=1)
            lines.append(below.axvline(parted_at, color=ALARM, linewidth=1))
            labels.append(f"parted at step {parted_at:.12g}")
        scale_with_zero(below, np.concatenate([limit, *map(np.ravel, differences.values())]))
        below.set(xlabel="step", ylabel="absolute difference")
        below.xaxis.set_major_locator(MaxNLocator(integer=True, steps=(1, 2, 5, 10)))
        figure.legend(lines, labels, loc="outside lower center", ncols=min(len(labels), 5))


def scale_with_zero(axes: Axes, values: ArrayLike) -> None:
    """Give `axes` a logarithmic y axis that fits `values` and still shows an exact zero."""
    array = np.asarray(values, dtype=float)
    positive = array[np.isfinite(array) & (array > 0)]
    if not positive.size:
        axes.set(ylim=(-1, 1), yticks=[0])
        return
    high = int(np.clip(np.floor(np.log10(positive.max())) + 1, -200, 200))
    low = int(np.clip(np.floor(np.log10(positive.min())), high - 18, high - 1))
    powers = range(high, low - 1, -(1 + (high - low) // 8))
    axes.set_yscale("symlog", linthresh=10.0**low, linscale=0.6)
    axes.set_ylim(-0.3 * 10.0**low, 10.0**high)
    axes.set_yticks([0, *(10.0**power for power in powers)], ["0", *(f"1e{p}" for p in powers)])
    axes.minorticks_off()


def _thin(x: np.ndarray, values: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Keep each stretch's lowest and highest point, so that a long run keeps its spikes."""
    y = np.asarray(values, dtype=float)
    y = np.where(np.isfinite(y), y, np.nan)
    if len(x) <= _MOST_POINTS:
        return x, y
    starts = np.linspace(0, len(x), _MOST_POINTS // 2, endpoint=False).astype(int)
    extremes = np.stack([np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts)], axis=1)
    return np.repeat(x[starts], 2), extremes.ravel()


def plot_measures(target: str | Path | IO[bytes], measures: Sequence[tuple[str, Measure]]) -> None:
    """Write a PNG of `check`'s measures, each with its comparison: a panel per kind of tensor."""
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch
    from matplotlib.ticker import MaxNLocator

    kinds = list(dict.fromkeys(m.kind for _, m in sorted(measures, key=lambda x: x[1].step == 0)))
    comparisons = list(dict.fromkeys(comparison for comparison, _ in measures))
    styles = dict(zip(comparisons, zip(COLOURS, "osD^", strict=False), strict=False))
    width = 0.8 / len(comparisons)
    finite = [v for _, m in measures for v in (m.difference, m.bound) if math.isfinite(v)]
    ceiling = max(finite) if all(math.isfinite(m.difference) for _, m in measures) else 1.0
    rows = math.ceil(len(kinds) / 4)
    columns = math.ceil(len(kinds) / rows)
    with picture(target, 0.6 + 2.3 * rows) as figure:
        panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
        for comparison, measure in measures:
            axes = panels[kinds.index(measure.kind)]
            x = measure.step + width * (comparisons.index(comparison) + 0.5) - 0.4
            colour, marker = styles[comparison]
            axes.bar(x, measure.bound, width * 0.9, color=_BOUND_BAR)
            height = measure.difference if math.isfinite(measure.difference) else ceiling
            if measure.holds:
                axes.plot(x, height, marker, color=colour, markersize=4)
            else:
                axes.plot(x, height, "X", color=ALARM, markersize=10, clip_on=False)
        for axes, kind in zip(panels, kinds, strict=False):
            axes.set_title(kind, loc="left", fontsize=10)
            axes.set(xlabel="step", xlim=(-0.6, max(m.step for _, m in measures) + 0.6))
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
            axes.grid(axis="x", visible=False)
        for axes in panels[len(kinds) :]:
            axes.remove()
        scale_with_zero(panels[0], [*finite, ceiling])
        figure.supylabel("relative difference", fontsize=10)
        marks = [Line2D([], [], color=c, marker=m, linestyle="") for c, m in styles.values()]
        keys = [Patch(color=_BOUND_BAR), *marks]
        figure.legend(keys, ["bound", *styles], loc="outside lower center", ncols=5)
