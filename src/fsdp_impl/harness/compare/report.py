"""What `fsdp-impl compare` prints and writes."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fsdp_impl.harness.bounds import curve_difference
from fsdp_impl.harness.compare.comparison import Verdict
from fsdp_impl.harness.compare.curve import Curve
from fsdp_impl.harness.reports.plots import plot_curves
from fsdp_impl.harness.reports.wording import printable


@dataclass(frozen=True)
class Run:
    source: str
    curve: Curve


def headline(verdict: Verdict) -> str:
    if (at := verdict.parted) is None:
        count = int(np.isfinite(verdict.difference).sum())
        return f"The curves agree at all {count:,} compared step{'s' * (count != 1)}."
    return (
        f"The curves part at step {verdict.steps[at]}: "
        f"A is {verdict.a[at]:.8g} and B is {verdict.b[at]:.8g}."
    )


def show(runs: Mapping[str, Run], verdict: Verdict) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(markup=False, emoji=False, highlight=False)
    logs = Table("run", "log", "metric", "steps", "values", box=None, pad_edge=False)
    for column in logs.columns:
        column.overflow = "fold"
    for name, run in runs.items():
        curve = run.curve
        cells = run.source, curve.metric, curve.span(), f"{len(curve.steps):,}"
        logs.add_row(name, *map(printable, cells))
    points = Table("", box=None, pad_edge=False)
    for title in ("step", "A", "B", "difference", "bound"):
        points.add_column(title, justify="right", overflow="fold")
    for name, at in _landmarks(verdict).items():
        point = _point(verdict, at)
        losses = (f"{point[key]:.8g}" for key in ("a", "b"))
        sizes = (f"{point[key]:.2g}" for key in ("difference", "bound"))
        points.add_row(name.replace("_", " "), str(point["step"]), *losses, *sizes)
    console.print(logs, "", points, "")
    for line in (
        f"Bound: {verdict.bound_source}.",
        *(f"Note: {n}." for n in _notes(runs, verdict)),
    ):
        console.print(printable(line), soft_wrap=True)
    word = ("HOLDS", "bold green") if verdict.parted is None else ("DIFFERS", "bold red")
    console.print(Text.assemble(word, "  ", headline(verdict)), soft_wrap=True)


def write(folder: Path, runs: Mapping[str, Run], verdict: Verdict) -> list[Path]:
    picture, data = folder / "compare.png", folder / "compare.json"
    series = {"A": verdict.a, "B": verdict.b, "control": verdict.control}
    labels = {name: f"{name}: {_tail(printable(run.source))}" for name, run in runs.items()}
    differences = {labels["B"]: verdict.difference}
    if verdict.control is not None:
        differences[labels["control"]] = curve_difference(verdict.a, verdict.control)
    parted_at = None if verdict.parted is None else int(verdict.steps[verdict.parted])
    plot_curves(
        picture,
        verdict.steps,
        {labels[name]: losses for name, losses in series.items() if losses is not None},
        differences,
        verdict.bound,
        title=headline(verdict),
        parted_at=parted_at,
    )
    summary = {
        "format": 1,
        "holds": parted_at is None,
        "parted_at": parted_at,
        "shared_steps": len(verdict.steps),
        "runs": {
            name: {"log": run.source, "metric": run.curve.metric} for name, run in runs.items()
        },
        "bound": verdict.bound_source,
        "points": {
            name: {k: v if math.isfinite(v) else str(v) for k, v in _point(verdict, at).items()}
            for name, at in _landmarks(verdict).items()
        },
        "notes": _notes(runs, verdict),
    }
    data.write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
    return [picture, data]


def _tail(text: str) -> str:
    return text if len(text) <= 24 else f"...{text[-21:]}"


def _notes(runs: Mapping[str, Run], verdict: Verdict) -> list[str]:
    reading = [f"in {name}, {note}" for name, run in runs.items() for note in run.curve.notes]
    return [*reading, *verdict.notes]


def _landmarks(verdict: Verdict) -> dict[str, int]:
    parted = {} if verdict.parted is None else {"parted": verdict.parted}
    largest = int(np.nanargmax(verdict.difference))
    return {"first": 0, **parted, "largest_difference": largest, "last": len(verdict.steps) - 1}


def _point(verdict: Verdict, at: int) -> dict[str, Any]:
    columns = {"a": verdict.a, "b": verdict.b, "difference": verdict.difference}
    values = {name: float(column[at]) for name, column in columns.items()}
    return {"step": int(verdict.steps[at]), **values, "bound": float(verdict.bound[at])}
