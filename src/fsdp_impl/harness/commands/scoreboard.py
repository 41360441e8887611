"""Run awkward programs on this engine and on FSDP2.

Run small, awkward training programs on CPU ranks, on this engine and on the installed FSDP2, and
judge each against one float64 process: right, refused, wrong or hung. The exit status speaks of
this engine alone.
"""

import argparse
import itertools
import json
import math
import re
from collections.abc import Sequence

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fsdp_impl.harness.cases import catalogue
from fsdp_impl.harness.cases.scoreboard import Row, score, totals
from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.training.planning import parse_meshes, require_startable

_COLOURS = {"right": "green", "refused": "yellow", "wrong": "red", "hung": "red", "skipped": "dim"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("words", nargs="*", metavar="WORD", help="only cases with a WORD in the name")
    add("--mesh", default="2", help="ranks, or REPLICASxSHARDS (default: 2)")
    add("--timeout", type=float, default=10.0, help="seconds that make a hang (default: 10)")
    add("--format", choices=("table", "markdown", "json"), default="table")


def run(args: argparse.Namespace) -> int:
    cases, mesh = _chosen(args.words), _mesh(args.mesh)
    if not 0 < args.timeout <= 3600:
        raise UsageError(f"--timeout must be above 0 and at most 3600, not {args.timeout}")
    with Console(stderr=True).status("starting ranks") as status:
        rows = score(cases, mesh, args.timeout, lambda case, _: status.update(case.name))
    {"table": _print_table, "markdown": _print_markdown, "json": _print_json}[args.format](rows)
    return 0 if all(row.holds for row in rows) else 1


def _chosen(words: Sequence[str]) -> list[catalogue.Case]:
    cases = catalogue.all_cases()
    parts = [re.sub(r"\s+", "_", word.strip().lower()) for word in words]
    for word, part in zip(words, parts, strict=True):
        if not any(part in case.name for case in cases):
            raise UsageError(f"no case has {word!r} in its name")
    return [case for case in cases if not parts or any(part in case.name for part in parts)]


def _mesh(text: str) -> tuple[int, ...]:
    mesh, *others = parse_meshes(text)
    if others or math.prod(mesh) < 2:
        raise UsageError(f"--mesh takes one mesh of two ranks or more, not {text!r}")
    require_startable(mesh)
    return mesh


def _print_table(rows: Sequence[Row]) -> None:
    table = Table("Case", "fsdp_impl", "FSDP2", "Note on FSDP2", box=box.SIMPLE_HEAD)
    for group, members in itertools.groupby(rows, lambda row: row.case.group):
        table.add_row(Text(group, "bold"))
        for row in members:
            words = (Text(v.word, _COLOURS[v.word]) for v in (row.own, row.fsdp2))
            note = row.note or row.fsdp2.detail.partition("\n")[0][:80]
            table.add_row(row.title, *words, Text(note, "dim"))
        table.add_section()
    console = Console(markup=False, highlight=False)
    console.print(table)
    for row in rows:
        if not row.holds:
            failure = f"{row.case.name}, which must be {row.case.expectation}: {row.own}"
            console.print(f"fsdp_impl fails {failure}", soft_wrap=True)
    console.print(*totals(rows), sep="\n", soft_wrap=True)


def _print_markdown(rows: Sequence[Row]) -> None:
    print(*(f"- {line}" for line in totals(rows)), sep="\n")
    for group, members in itertools.groupby(rows, lambda row: row.case.group):
        if lines := _not_right(list(members)):
            print(f"\n### {group}\n", *lines, sep="\n")


def _not_right(rows: Sequence[Row]) -> list[str]:
    """A line for each engine's verdicts but "right". What FSDP2's design rules out is counted."""
    verdicts = [("fsdp_impl", row.own.word, row.title) for row in rows]
    verdicts += [("FSDP2", row.fsdp2.word, row.title) for row in rows if not row.by_design]
    titles: dict[str, list[str]] = {}
    for engine, word, title in verdicts:
        if word != "right":
            titles.setdefault(f"{engine}, {word}", []).append(title)
    lines = [f"- **{label}:** {'; '.join(each)}" for label, each in titles.items()]
    if designed := sum(row.by_design for row in rows):
        lines.append(f"- **FSDP2, by design:** {designed} of these {len(rows)} cases")
    return lines


def _print_json(rows: Sequence[Row]) -> None:
    cases = [
        {
            "name": row.case.name,
            "group": row.case.group,
            "fsdp_impl": {"verdict": row.own.word, "detail": row.own.detail, "holds": row.holds},
            "fsdp2": {"verdict": row.fsdp2.word, "detail": row.fsdp2.detail, "note": row.note},
        }
        for row in rows
    ]
    print(json.dumps({"version": 1, "torch": str(torch.__version__), "cases": cases}, indent=2))
