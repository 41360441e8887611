"""From a text log's columns to its curve, whichever format they came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fsdp_impl.harness.compare import names, numbers
from fsdp_impl.harness.compare.curve import Curve, Steps, counted
from fsdp_impl.harness.errors import UsageError


@dataclass(frozen=True)
class Choices:
    """What the user said about a log. None means to work it out."""

    metric: str | None = None
    step: str | None = None
    decimal: str | None = None
    patterns: tuple[str, ...] = ()


@dataclass
class Columns:
    """A text log by column. `cells(spellings)` has a cell a record; `where(i)` finds record i."""

    names: Sequence[str]
    cells: Callable[[list[str]], Sequence[Any]]
    where: numbers.Where
    decimal: str | None = None
    notes: list[str] = field(default_factory=list)
    metric: str | None = None  # if the format has settled it


def curve_of(columns: Columns, choices: Choices) -> Curve:
    metric = names.choose_loss(columns.names, columns.metric or choices.metric)
    step = names.choose_step(columns.names, choices.step)
    cells = columns.cells(metric)
    with_a_loss = [row for row, cell in enumerate(cells) if numbers.is_logged(cell)]
    rows = _without_held_out(columns, with_a_loss)

    def logged(column: Sequence[Any]) -> Sequence[Any]:
        return column if len(rows) == len(column) else [column[row] for row in rows]

    def where(index: int) -> str:
        return columns.where(rows[index])

    losses, mark = numbers.read_losses(logged(cells), where, choices.decimal or columns.decimal)
    epoch = names.step_candidates(columns.names, "epoch")
    if step:
        steps = numbers.read_steps(logged(columns.cells(step)), where, mark)
        if epoch and np.any(np.diff(steps) < 0):
            _refuse_steps_per_epoch(steps, logged(columns.cells(epoch)), where)
        for name in names.series_columns(columns.names):
            _refuse_several_series(steps, name, logged(columns.cells([name])), where)
    else:
        steps = np.arange(1, len(losses) + 1)
        columns.notes.append("no step column, so the values are numbered from 1")
    curve = Curve.from_log(metric[0].strip(), steps, losses, columns.notes)
    if step and len(rows) < len(cells):
        blanks = _steps_without_loss(columns.cells(step), cells, mark)
        curve = replace(curve, blanks=np.setdiff1d(blanks, curve.steps))
    return replace(curve, step_column=step[0] if step else None)


def _steps_without_loss(steps: Sequence[Any], losses: Sequence[Any], mark: str) -> Steps:
    pairs = zip(steps, losses, strict=True)
    blank = [step for step, loss in pairs if step is not None and not numbers.is_logged(loss)]
    return numbers.steps_among(blank, mark)


def _without_held_out(columns: Columns, rows: Sequence[int]) -> Sequence[int]:
    """Validation losses in the same column would pass for restarts, and replace the others."""
    for name in names.split_columns(columns.names):
        labels = columns.cells([name])
        kept = [row for row in rows if not names.is_held_out(labels[row])]
        if 0 < len(kept) < len(rows):
            count = counted(len(rows) - len(kept), "row")
            columns.notes.append(f"{count} left out, as validation or test by {name.strip()!r}")
            rows = kept
    return rows


def _refuse_several_series(
    steps: Steps, column: str, labels: Sequence[Any], where: numbers.Where
) -> None:
    """One rank's or metric's values after another's look like a restart too."""
    order = np.argsort(steps, kind="stable")
    for at in np.flatnonzero(np.diff(steps[order]) == 0).tolist():
        first, second = (str(labels[row]).strip() for row in order[at : at + 2])
        if first != second:
            raise UsageError(
                f"{where(order[at + 1])}: step {steps[order[at]]} has several values, for "
                f"{column.strip()!r} {names.listed([first, second])}; keep the rows of one"
            )


def _refuse_steps_per_epoch(steps: Steps, epochs: Sequence[Any], where: numbers.Where) -> None:
    """Such a counter looks like restarts, and all but the last epoch would be dropped."""
    for row in np.flatnonzero(np.diff(steps) < 0).tolist():
        try:
            before, after = (float(str(cell).replace(",", ".")) for cell in epochs[row : row + 2])
        except ValueError:
            continue
        if after > before:
            raise UsageError(
                f"{where(row + 1)}: the step starts again with each epoch; "
                "name a column that counts through the whole run with --step-column"
            )
