"""Progress on stderr, and verdict tables on stdout."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from fsdp_impl.harness.records import GRADIENT, WEIGHT
from fsdp_impl.harness.reports.results import (
    FSDP2S_FAULT,
    LOSS,
    Measure,
    Parity,
    Report,
    Result,
    figure,
)
from fsdp_impl.harness.reports.wording import check_verdict, parity_title, printable

_STYLES = {"holds": "bold green", "skipped": "yellow", FSDP2S_FAULT: "yellow"}


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, 140)
    return console


class _Status:
    """Call it with what is being done, as "topic: detail"."""

    def __init__(self) -> None:
        self._console = _console(stderr=True)
        self._topic = ""
        self.spinner = self._console.status("starting")

    def __call__(self, doing: str) -> None:
        self.spinner.update(Text(doing))
        topic = doing.partition(":")[0]
        if not self._console.is_terminal and topic != self._topic:
            self._topic = topic
            _say(self._console, doing)

    def warn(self, notice: str) -> None:
        """Show it above the spinner."""
        _say(self._console, notice, "yellow")

    def verdict(self, result: Result) -> None:
        """Show a result above the spinner."""
        line = f"Mesh {result.mesh}, {result.comparison}: {result.verdict}"
        finding = f" ({result.finding})" if result.finding else ""
        _say(self._console, line + finding, _STYLES.get(result.verdict, "bold red"))


@contextmanager
def status() -> Iterator[_Status]:
    """A spinner with what is being done. In a log, a line for each new topic."""
    shown = _Status()
    with shown.spinner:
        yield shown


@contextmanager
def progress(steps: int) -> Iterator[Callable[[str, int], None]]:
    """A bar for each run. In a log, a line as each begins."""
    console = _console(stderr=True)
    name = TextColumn("{task.description}", markup=False)
    columns = (name, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bars = Progress(*columns, console=console, disable=not console.is_terminal)
    tasks: dict[str, Any] = {}

    def tell(run: str, done: int) -> None:
        if run not in tasks:
            tasks[run] = bars.add_task(run, total=steps)
            if bars.disable:
                console.print(f"training: {run}")
        bars.update(tasks[run], completed=done)

    with nullcontext() if bars.disable else bars:
        yield tell


def _table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, overflow="fold")
    return table


def _verdict(result: Result) -> Text:
    return Text(result.verdict, _STYLES.get(result.verdict, "bold red"))


def _against_bound(measure: Measure | None) -> str:
    if measure is None:
        return "-"
    return f"{figure(measure.difference)} {'<=' if measure.holds else '>'} {figure(measure.bound)}"


def _say(console: Console, text: str, style: str = "") -> None:
    text = printable(text).encode(console.encoding, "backslashreplace").decode(console.encoding)
    console.print(Text(text, style), soft_wrap=True)


def _print_details(console: Console, results: Sequence[Result], notes: Sequence[str]) -> None:
    told = set()
    for result in results:
        account = result.account()
        if result.failed:
            _say(console, f"Mesh {result.mesh}, {result.comparison}: {result.verdict}", "bold red")
            _say(console, account + "\n")
        elif account and account not in told:
            told.add(account)
            label = "Skipped" if result.verdict == "skipped" else f"Mesh {result.mesh},"
            _say(console, f"{label} {result.comparison}: {account}")
    for note in notes:
        _say(console, f"Note: {note}")


def print_check(report: Report, out: str, last_line: str = "") -> None:
    """The verdict comes last, in the words of `last_line` if that is given."""
    console = _console()
    _say(console, f"{report.engine} on {report.job} ({report.precision}, {report.device})", "bold")
    table = _table(
        "mesh", "comparison", "verdict", "tensors", "difference, bound", "nearest to its bound"
    )
    for result in report.results:
        at = result.closest
        exact = at is None or not at.difference
        where = "" if exact or at is None else printable(f"step {at.step}: {at.kind} {at.name}")
        amount = "all identical" if exact and at else _against_bound(at)
        count = str(result.tensors or "-")
        table.add_row(result.mesh, result.comparison, _verdict(result), count, amount, Text(where))
    console.print(table)
    _print_details(console, report.results, report.notes)
    _say(console, f"Reports: {os.path.join(out, 'report.html')}, report.json and junit.xml")
    style = "bold red" if report.failures else "bold green"
    _say(console, last_line or check_verdict(report), style)


def print_parity(found: Parity, out: str) -> None:
    console = _console()
    _say(console, parity_title(found), "bold")
    kinds = {GRADIENT: "first gradients", LOSS: "loss curve"}
    if found.config.reproducible:
        kinds[WEIGHT] = "last weights"
    table = _table("run", "last loss", "ms/step", *kinds.values(), "verdict")

    def run_cells(name: str) -> list[Any]:
        if name not in found.curves:
            return [Text(name), "-", "-"]
        milliseconds = 1e3 * found.seconds_per_step[name]
        return [Text(name), f"{found.curves[name][-1]:.6f}", f"{milliseconds:.0f}"]

    table.add_row(*run_cells(found.engine), style="bold")
    for result in found.results:
        measures = {measure.kind: measure for measure in result.measures}
        cells = [_against_bound(measures.get(kind)) for kind in kinds]
        name = result.comparison.removeprefix("against ")
        table.add_row(*run_cells(name), *cells, _verdict(result))
    console.print(table)
    if found.controls:
        units = "relative for gradients, absolute for the loss"
        _say(console, f"Differences from {found.engine}, and their bounds: {units}.", "dim")
        _say(console, f"Bounds are measured: {', '.join(dict.fromkeys(found.controls))}.", "dim")
    _print_details(console, found.results, found.notes)
    if found.failures:
        _say(console, f"Parity fails: {found.engine} differs.", "bold red")
    else:
        how = ": the difference from one process is exactly zero" * found.config.reproducible
        _say(console, f"Parity holds{how}.", "bold green")
    _say(console, f"Curves: {os.path.join(out, 'curves.png')}, curves.csv and parity.json")
