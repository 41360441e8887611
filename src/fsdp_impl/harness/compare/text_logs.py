"""What a trainer prints. Each match of a pattern is a record, and each group a column."""

import itertools
import re
from collections.abc import Iterator, Sequence

from fsdp_impl.harness.compare.columns import Columns
from fsdp_impl.harness.compare.curve import check_record_count
from fsdp_impl.harness.errors import UsageError

READY = {
    # A pipeline stage without the loss prints -1 for each of its microbatches.
    "torchtitan": r"step:(?<!validate step:)\s*(?P<step>\d+)\s+loss:\s*"
    r"(?:-\d+\.0+\b|(?P<loss>\S+))(?:\s+grad_norm:\s*(?P<grad_norm>\S+))?",
    # It leaves out a loss that is NaN, and that of a skipped iteration.
    "megatron": r"iteration\s+(?P<step>\d+)\s*/\s*\d+\s*\|"
    r"(?:.{0,999}?lm loss:\s*(?P<loss>[^\s|]+))?(?:.{0,999}?grad norm:\s*(?P<grad_norm>[^\s|]+))?",
    "nanogpt": r"iter\s+(?P<step>\d+):\s+loss\s+(?P<loss>\S+?)(?=,?\s|,?$)",
}
_WHY_NO_LOSS = {
    "torchtitan": "only the last pipeline stage prints it, so add that rank to LOG_RANK",
    "megatron": "no iteration has an 'lm loss'; for another name, write a pattern of your own",
}
_EXAMPLE = r"'step (?P<step>\d+): loss (?P<loss>\S+)'"
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_LOSS_IN_PROSE = re.compile(r"(?i)loss'?(?: ?[:=] *| +)[-+]?\d")
_SAMPLE = 1 << 22  # characters


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """A ready pattern by its name, or the user's own."""
    try:
        compiled = re.compile(READY.get(pattern.casefold(), pattern), re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"--pattern {pattern!r} is not a regular expression: {error}") from None
    if not compiled.groupindex:
        raise UsageError(
            f"--pattern {pattern!r} is not one of {', '.join(READY)}, and has no named group "
            f"as in {_EXAMPLE}"
        )
    return compiled


def _as_shown(text: str) -> str:
    return _COLOUR.sub("", text).replace("\N{NO-BREAK SPACE}", " ")


def read_text(text: str, pattern: str) -> Columns | None:
    """The log's records, unless the pattern finds none."""
    text, compiled = _as_shown(text), compile_pattern(pattern)
    names = sorted(compiled.groupindex, key=compiled.groupindex.__getitem__)
    starts, rows = [], []
    for match in _without_echoes(compiled.finditer(text)):
        starts.append(match.start())
        rows.append(match.groups())
        check_record_count(len(rows))
    if not rows:
        return None

    def cells(spellings: list[str]) -> list[str | None]:
        place = compiled.groupindex[spellings[0]] - 1
        return [row[place] for row in rows]

    def where(index: int) -> str:
        return "line " + str(text.count("\n", 0, starts[index]) + 1)

    notes = []
    if "loss" in names:
        losses = cells(["loss"])
        if not any(losses) and (why := _WHY_NO_LOSS.get(pattern.casefold())):
            raise UsageError(f"it has steps but no loss: {why}")
        if _is_cut_short(text[starts[-1] :], losses):
            notes.append(f"{where(-1)} is cut short and left out")
            rows.pop()
    return Columns(names, cells, where, notes=notes)


def _without_echoes(matches: Iterator[re.Match[str]]) -> Iterator[re.Match[str]]:
    """Several ranks may print each step's loss, and not in turn, which would pass for restarts."""
    printed: dict[str, str] = {}
    for match in matches:
        found = match.groupdict()
        step, loss = found.get("step"), found.get("loss")
        if step and loss:
            if printed.get(step) == loss:
                continue
            if step in printed:  # a restart, after which every value counts
                printed.clear()
            printed[step] = loss
        yield match


def _is_cut_short(rest: str, losses: Sequence[str | None]) -> bool:
    """Whether the text ends before the last loss, or where that is shorter than all the others."""
    *others, last = losses
    shortest = min(map(len, filter(None, others)), default=0)
    return "\n" not in rest and (last is None or (rest.endswith(last) and len(last) < shortest))


def refuse_free_text(text: str, values: int = 0) -> None:
    """Raise if the text prints far more losses than the `values` that it has as a table."""
    text = _as_shown(text[:_SAMPLE])
    ready = {name: (compile_pattern(name), 1) for name in READY}
    for name, (pattern, least) in {**ready, "": (_LOSS_IN_PROSE, 2)}.items():
        matches = itertools.islice(pattern.finditer(text), max(least - 1, 2 * values), None)
        if next(matches, None) is None:
            continue
        line = text.count("\n", 0, next(pattern.finditer(text)).start()) + 1
        if name:
            raise UsageError(f"line {line} is text as {name} prints it; add --pattern {name}")
        raise UsageError(
            f"line {line} is free text; say how to read it, as in --pattern {_EXAMPLE}"
        )
