"""CSV and its relatives: finds the separator and the header, and skips what is not data."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter

from fsdp_impl.harness.compare import names
from fsdp_impl.harness.compare.columns import Choices, Columns
from fsdp_impl.harness.compare.curve import check_record_count
from fsdp_impl.harness.compare.numbers import is_logged, looks_numeric
from fsdp_impl.harness.errors import UsageError

_SEPARATORS = "\t;|, "
_HEADER_WITHIN = 200  # lines


@dataclass(frozen=True)
class _Header:
    """A table's column names, and what separates its cells."""

    separator: str
    names: list[str]
    line: int  # 0 if the file has none, and the names are assumed


def read_table(text: str, choices: Choices) -> Columns:
    check_record_count(text.count("\n"))
    lines = text.split("\n")
    header = _find_header(lines[:_HEADER_WITHIN], choices)
    metric = choices.metric
    if metric is None and _is_from_parity(header.names):
        metric = header.names[1]  # the engine under test
    loss = names.choose_loss(header.names, metric)
    step = names.choose_step(header.names, choices.step)
    for spellings in (loss, step):
        if len(spellings) > 1:
            raise UsageError(f"line {header.line}: several columns are named {spellings[0]!r}")
    wanted = [*loss, *step, *names.step_candidates(header.names, "epoch")[:1]]
    wanted += [*names.split_columns(header.names), *names.series_columns(header.names)]
    places = [header.names.index(name) for name in wanted]

    notes = [] if header.line else [f"no header, so the columns are {names.listed(header.names)}"]
    line_numbers: list[int] = []
    columns: list[list[str]] = [[] for _ in places]
    for number, row in _data(lines, header, places[len(step)], places[0], notes):
        line_numbers.append(number)
        for column, place in zip(columns, places, strict=True):
            column.append(row[place])
    if not line_numbers and re.search(r"\d\.\d", loss[0]):
        raise UsageError(
            f"line {header.line} is free text, not a header; say how to read it with --pattern"
        )

    # Spreadsheets separate by semicolons where the comma marks decimals.
    commas = header.separator == ";" and any("," in cell for cell in columns[0])
    return Columns(
        wanted,
        lambda spellings: columns[wanted.index(spellings[0])],
        lambda index: f"line {line_numbers[index]}",
        decimal="," if commas else None,
        notes=notes,
        metric=loss[0],
    )


def _data(
    lines: list[str], header: _Header, key: int, loss: int, notes: list[str]
) -> Iterator[tuple[int, list[str]]]:
    """The rows with a number in column `key`. Text may stand above and below them, not between."""
    width = len(header.names)
    started = False
    footer: tuple[int, str] | None = None
    for number, row in _rows(lines[header.line :], header.separator, header.line):
        if footer or len(row) != width or not row[key].isdigit():
            if _is_filler(row) or _is_header(row, header.names):
                continue
            if len(row) < width and number == len(lines):  # no line end follows
                notes.append(f"line {number} is cut short and left out")
                break
            row += [""] * (width - len(row))
            if not looks_numeric(row[key]):
                if not is_logged(row[key]) and not is_logged(row[loss]):
                    continue
                if started and width > 1:
                    footer = footer or (number, row[key])
                elif started or looks_numeric(row[loss]):
                    raise _not_data(number, row[key], header.names[key])
                else:
                    notes.append(f"line {number} holds no number and is left out")
                continue
            if footer:
                raise _not_data(*footer, header.names[key])
            if any(map(str.strip, row[width:])):
                raise UsageError(
                    f"line {number} has {len(row)} fields where the header has {width}; "
                    "a number with a comma needs quotes, or another separator"
                )
        started = True
        yield number, row
    if footer:
        notes.append(f"the text from line {footer[0]} on ({footer[1].strip()[:40]!r}) is left out")


def _rows(lines: Iterable[str], separator: str, before: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the number of the line that it ends on."""
    if separator == " ":
        lines = map(str.strip, lines)
    # Strictness catches a quote that is never closed, which would swallow the rows after it.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    number = before
    try:
        for row in reader:
            number = before + reader.line_num
            yield number, row
    except csv.Error as error:
        raise UsageError(
            f"line {number + 1} is not valid CSV ({error}); check its quotes"
        ) from None


def _is_from_parity(header: list[str]) -> bool:
    plain = list(map(names.plain, header))
    return plain[:1] == ["step"] and "one process" in plain and "bound" in plain


def _is_filler(row: list[str]) -> bool:
    text = "".join(row).strip()
    return not text.strip("-=: \x1a") or text.startswith(("#", "//"))


def _is_header(row: list[str], header: list[str]) -> bool:
    """A restarted run that appends to its log writes the header again."""
    return [names.plain(cell) for cell in row] == [names.plain(cell) for cell in header]


def _not_data(line: int, cell: str, column: str) -> UsageError:
    return UsageError(f"line {line}: {cell.strip()[:40]!r} under {column!r} is not a number")


def _find_header(lines: list[str], choices: Choices) -> _Header:
    """Try each separator on the first lines, and take the row that looks most like a header."""
    candidates: list[tuple[tuple[bool, ...], _Header]] = []
    numbers_only: list[tuple[str, int]] = []
    for separator in _SEPARATORS:
        rows = [
            (number, row)
            for number, line in enumerate(lines, 1)
            for row in _lenient(re.sub(r"^# +(?=\w)", "", line), separator)  # as numpy writes it
            if not _is_filler([cell.lstrip("#") for cell in row])
        ]
        if rows and all(looks_numeric(cell) for _, row in rows for cell in row):
            numbers_only.append((separator, len(rows[0][1])))
        # Spaces also part the words of a name, so they separate only if nothing else does.
        if separator == " " and any(score[0] and score[-1] for score, _ in candidates):
            continue
        numeric = [any(map(looks_numeric, row)) for _, row in rows]
        for index, (number, row) in enumerate(rows):
            if not numeric[index]:
                below = slice(index + 1, index + 3)  # a row of units may come first
                score = (
                    any(numeric[below]),
                    any(len(other) >= len(row) for _, other in rows[below]),
                    len(row) > 1 and bool(names.loss_candidates(row, choices.metric)),
                    len(row) > 1 and bool(names.step_candidates(row, choices.step)),
                    any(numeric[below][:1]),
                    len(row) > 1,
                )
                candidates.append((score, _Header(separator, row, number)))
    if numbers_only:
        separator, width = numbers_only[0]
        if width > 2 or any(other != width for _, other in numbers_only):
            raise UsageError(
                "it has no header, so its columns are unclear; add one, like step,loss"
            )
        return _Header(separator, ["step", "loss"][-width:], 0)
    if not candidates:
        raise UsageError("no header with column names, such as step,loss, was found")
    return max(candidates, key=itemgetter(0))[1]


def _lenient(line: str, separator: str) -> list[list[str]]:
    try:
        return [row for _, row in _rows([line], separator)]
    except UsageError:
        return []
