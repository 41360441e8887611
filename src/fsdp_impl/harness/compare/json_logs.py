"""JSON logs: JSON Lines, a list of records, Trainer's state, or an object of columns."""

import itertools
import json
import re
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

from fsdp_impl.harness.compare.columns import Columns
from fsdp_impl.harness.compare.curve import check_record_count
from fsdp_impl.harness.compare.names import listed
from fsdp_impl.harness.errors import UsageError

# Records are turned into columns a few at a time: as dicts they take ten times their text.
_BATCH = 256


def is_json(text: str) -> bool:
    """Whether an object or an array comes first, after any lines of comment."""
    return bool(re.match(r'(?:\s|(?:#|//).*\n)*(?:\{|\[\s*[-\d\[\]{"])', text[:100_000]))


def without_title(text: str) -> str:
    """JSON Lines with the few lines of text above them made blank; anything else as it is."""
    title = re.match(r'(?:(?![ \t]*\{).*\n){1,10}(?=[ \t]*\{ ?")', text[:100_000])
    last = text[-100_000:].rstrip().rpartition("\n")[2]
    if title is None or is_json(text) or not last.lstrip().startswith("{"):
        return text
    return "\n" * title[0].count("\n") + text[title.end() :]


def read_json(text: str) -> Columns:
    if "\n#" in text or "\n//" in text or text.startswith(("#", "//")):
        text = re.sub(r"(?m)^(#|//).*", "", text)
    try:
        document = _parse(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" or _starts_with_a_record(text):
            return _read_lines(text)
        cut = "; the file seems cut short" * (error.pos >= len(text.rstrip()))
        raise UsageError(_invalid(error, error.lineno) + cut) from None
    return _columns(enumerate(_records_in(document), 1), "record", [])


def _parse(text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        if isinstance(error, json.JSONDecodeError):
            raise
    # Python converts no integer of thousands of digits.
    longest = max(re.finditer(r"\d+", text), key=lambda match: len(match[0]))
    line = first_line + text.count("\n", 0, longest.start())
    raise UsageError(f"line {line} has a number of {len(longest[0]):,} digits")


def _starts_with_a_record(text: str) -> bool:
    first = text.lstrip()[:100_000].partition("\n")[0].rstrip()
    return first.startswith("{") and first.endswith("}")


def _invalid(error: json.JSONDecodeError, line: int) -> str:
    reason = error.msg.removesuffix(" at")
    return f"line {line} is not valid JSON ({reason} at column {error.colno})"


def _read_lines(text: str) -> Columns:
    check_record_count(text.count("\n"))
    notes = []
    before, _, last = text.rstrip().rpartition("\n")
    if before.strip() and last.lstrip().startswith("{") and last.count("{") > last.count("}"):
        text, number = before, before.count("\n") + 2
        notes.append(f"line {number} is cut short and left out")
    del before
    lines = enumerate((match[0] for match in re.finditer(r"(?m)^.*", text)), 1)
    records = ((number, _line(line, number)) for number, line in lines if line.strip())
    return _columns(records, "line", notes)


def _line(line: str, number: int) -> Any:
    try:
        return _parse(line, number)
    except json.JSONDecodeError as error:
        raise UsageError(_invalid(error, number)) from None


def _records_in(document: Any) -> Iterable[Any]:
    if isinstance(document, list):
        return _emptying(document)
    history = [value for key, value in document.items() if key.casefold() == "log_history"]
    lists = {key: value for key, value in _flat(document).items() if isinstance(value, list)}
    tables = [value for value in lists.values() if value and isinstance(value[0], dict)]
    if isinstance(curves := document.get("curves"), dict) and "engine" in document:
        raise UsageError(f"it is the report of a parity run on {listed(curves)}; name curves.csv")
    if history and isinstance(history[0], list):
        return _emptying(history[0])
    if len(tables) == 1:
        return _emptying(tables[0])
    if not lists:
        return [document]
    if tables or len(set(map(len, lists.values()))) > 1:
        raise UsageError("it holds neither one list of records nor columns of one length")
    return (dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True))


def _emptying(records: list[Any]) -> Iterator[Any]:
    records.reverse()
    while records:
        yield records.pop()


def _flat(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in record.items():
        flat |= (
            _flat(value, f"{prefix}{key}/") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def _columns(numbered: Iterator[tuple[int, Any]], unit: str, notes: list[str]) -> Columns:
    numbers = array("q")
    parts: list[tuple[int, dict[str, list[Any]]]] = []
    while batch := dict(itertools.islice(numbered, _BATCH)):
        if odd := [number for number, record in batch.items() if type(record) is not dict]:
            raise UsageError(f'{unit} {odd[0]} is not an object like {{"step": 1, "loss": 2.5}}')
        records = list(batch.values())
        if dict in map(type, itertools.chain.from_iterable(map(dict.values, records))):
            records = list(map(_flat, records))
        keys = set().union(*records)
        parts.append((len(records), {key: [each.get(key) for each in records] for key in keys}))
        numbers.extend(batch)
        check_record_count(len(numbers))
    if not numbers:
        raise UsageError("it holds no records")

    def column(name: str) -> list[Any]:
        return [cell for count, part in parts for cell in part.get(name) or [None] * count]

    def cells(spellings: list[str]) -> list[Any]:
        found = column(spellings[0])
        for name in spellings[1:]:
            found = [b if a is None else a for a, b in zip(found, column(name), strict=True)]
        return found

    names = sorted({key for _, part in parts for key in part})
    return Columns(names, cells, lambda index: f"{unit} {numbers[index]}", notes=notes)
