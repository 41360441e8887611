"""The one exception that this package raises, and how its messages name ranks."""

import sys
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import groupby
from types import FrameType
from typing import Any


class FSDPError(RuntimeError):
    """Sharded training cannot give what one process would; the message names the cause and fix."""


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 3', or 'ranks 0-2, 7'."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run]
        for _, run in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0])
    ]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(spans)}"


def by_rank(statements: Mapping[int, str]) -> str:
    """One indented line for each different statement, with the ranks that it is about."""
    ranks: dict[str, list[int]] = {}
    for rank, statement in sorted(statements.items()):
        ranks.setdefault(statement, []).append(rank)
    return "".join(f"\n  {name_ranks(who)}: {statement}" for statement, who in ranks.items())


def some(names: Iterable[Any], limit: int = 6) -> str:
    """The first few of `names`, for a message."""
    texts = [repr(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def users_line() -> str:
    """'train.py:12': the innermost caller that is neither torch nor the engine."""
    frame: FrameType | None = sys._getframe()
    while frame and _is_library(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


@cache
def _is_library(module: str) -> bool:
    package, _, inside = module.partition(".")
    return package in ("torch", "fsdp_impl") and not inside.startswith("harness.")
