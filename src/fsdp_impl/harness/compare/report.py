"""What `fsdp-impl compare` prints and writes."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fsdp_impl.harness.bounds import curve_difference
from fsdp_impl.harness.compare.comparison import Comparison
from fsdp_impl.harness.compare.curve import Curve
from fsdp_impl.harness.reports.plots import plot_curves
from fsdp_impl.harness.reports.wording import printable


def headline(found: Comparison) -> str:
    if (at := found.parted) is None:
        count = int(np.isfinite(found.difference).sum())
        return f"The curves agree at all {count:,} compared step{'s' * (count != 1)}."
    return (
        f"The curves part at step {found.steps[at]}: "
        f"A is {found.a[at]:.8g} and B is {found.b[at]:.8g}."
    )


def show(runs: Mapping[str, Curve], found: Comparison) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    logs = Table("run", "log", "metric", "steps", "values", box=None, pad_edge=False)
    for column in logs.columns:
        column.overflow = "fold"
    for name, run in runs.items():
        cells = run.source, run.metric, f"{run.steps[0]} to {run.steps[-1]}", f"{len(run.steps):,}"
        logs.add_row(name, *map(printable, cells))
    points = Table("", box=None, pad_edge=False)
    for title in ("step", "A", "B", "difference", "bound"):
        points.add_column(title, justify="right", overflow="fold")
    for name, at in _landmarks(found).items():
        point = _point(found, at)
        losses = (f"{point[key]:.8g}" for key in ("a", "b"))
        sizes = (f"{point[key]:.2g}" for key in ("difference", "bound"))
        points.add_row(name.replace("_", " "), str(point["step"]), *losses, *sizes)
    console.print(logs, "", points, "")
    for line in f"Bound: {found.bound_source}.", *(f"Note: {n}." for n in _notes(runs, found)):
        console.print(printable(line), soft_wrap=True)
    word = ("HOLDS", "bold green") if found.parted is None else ("DIFFERS", "bold red")
    console.print(Text.assemble(word, "  ", headline(found)), soft_wrap=True)


def write(folder: Path, runs: Mapping[str, Curve], found: Comparison) -> list[Path]:
    picture, data = folder / "compare.png", folder / "compare.json"
    series = {"A": found.a, "B": found.b, "control": found.control}
    labels = {name: f"{name}: {_tail(printable(run.source))}" for name, run in runs.items()}
    differences = {labels["B"]: found.difference}
    if found.control is not None:
        differences[labels["control"]] = curve_difference(found.a, found.control)
    parted_at = None if found.parted is None else int(found.steps[found.parted])
    plot_curves(
        picture,
        found.steps,
        {labels[name]: losses for name, losses in series.items() if losses is not None},
        differences,
        found.bound,
        title=headline(found),
        parted_at=parted_at,
    )
    summary = {
        "format": 1,
        "holds": parted_at is None,
        "parted_at": parted_at,
        "shared_steps": len(found.steps),
        "runs": {name: {"log": run.source, "metric": run.metric} for name, run in runs.items()},
        "bound": found.bound_source,
        "points": {
            name: {k: v if math.isfinite(v) else str(v) for k, v in _point(found, at).items()}
            for name, at in _landmarks(found).items()
        },
        "notes": _notes(runs, found),
    }
    data.write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
    return [picture, data]


def _tail(text: str) -> str:
    return text if len(text) <= 24 else f"...{text[-21:]}"


def _notes(runs: Mapping[str, Curve], found: Comparison) -> list[str]:
    reading = [f"in {name}, {note}" for name, run in runs.items() for note in run.notes]
    return [*reading, *found.notes]


def _landmarks(found: Comparison) -> dict[str, int]:
    parted = {} if found.parted is None else {"parted": found.parted}
    largest = int(np.nanargmax(found.difference))
    return {"first": 0, **parted, "largest_difference": largest, "last": len(found.steps) - 1}


def _point(found: Comparison, at: int) -> dict[str, Any]:
    columns = {"a": found.a, "b": found.b, "difference": found.difference}
    values = {name: float(column[at]) for name, column in columns.items()}
    return {"step": int(found.steps[at]), **values, "bound": float(found.bound[at])}
