"""JSON logs: JSON Lines, a list of records, Trainer's state, or an object of columns."""

import json
import re
from collections.abc import Sequence
from typing import Any

from fsdp_impl.harness.compare.columns import Columns
from fsdp_impl.harness.compare.curve import check_record_count
from fsdp_impl.harness.compare.names import listed
from fsdp_impl.harness.errors import UsageError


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
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" or _starts_with_a_record(text):
            return _read_lines(text)
        cut = "; the file seems cut short" * (error.pos >= len(text.rstrip()))
        raise UsageError(_invalid(error, error.lineno) + cut) from None
    records = _records_in(document)
    check_record_count(len(records))
    return _columns(records, "record", range(1, len(records) + 1), [])


def _starts_with_a_record(text: str) -> bool:
    first = text.lstrip()[:100_000].partition("\n")[0].rstrip()
    return first.startswith("{") and first.endswith("}")


def _invalid(error: json.JSONDecodeError, line: int) -> str:
    reason = error.msg.removesuffix(" at")
    return f"line {line} is not valid JSON ({reason} at column {error.colno})"


def _read_lines(text: str) -> Columns:
    check_record_count(text.count("\n"))
    lines = text.split("\n")
    numbers = [number for number, line in enumerate(lines, 1) if line.strip()]
    notes = []
    last = lines[numbers[-1] - 1].strip()
    if len(numbers) > 1 and last.startswith("{") and last.count("{") > last.count("}"):
        notes.append(f"line {numbers.pop()} is cut short and left out")
    try:  # one call for all lines is three times as fast
        records = json.loads(f"[{','.join(lines[number - 1] for number in numbers)}]")
    except json.JSONDecodeError:
        records = []
    if len(records) != len(numbers):
        records = [_line(lines[number - 1], number) for number in numbers]
    return _columns(records, "line", numbers, notes)


def _line(line: str, number: int) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise UsageError(_invalid(error, number)) from None


def _records_in(document: Any) -> list[Any]:
    if isinstance(document, list):
        return document
    history = [value for key, value in document.items() if key.casefold() == "log_history"]
    lists = {key: value for key, value in _flat(document).items() if isinstance(value, list)}
    tables = [value for value in lists.values() if value and isinstance(value[0], dict)]
    if isinstance(curves := document.get("curves"), dict) and "engine" in document:
        raise UsageError(f"it is the report of a parity run on {listed(curves)}; name curves.csv")
    if history and isinstance(history[0], list):
        return history[0]
    if len(tables) == 1:
        return tables[0]
    if not lists:
        return [document]
    if tables or len(set(map(len, lists.values()))) > 1:
        raise UsageError("it holds neither one list of records nor columns of one length")
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def _flat(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in record.items():
        flat |= (
            _flat(value, f"{prefix}{key}/") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def _columns(records: list[Any], unit: str, numbers: Sequence[int], notes: list[str]) -> Columns:
    if not records:
        raise UsageError("it holds no records")
    if set(map(type, records)) != {dict}:
        odd = next(index for index, record in enumerate(records) if type(record) is not dict)
        raise UsageError(f'{unit} {numbers[odd]} is not an object like {{"step": 1, "loss": 2.5}}')
    if any(isinstance(value, dict) for record in records[:100] for value in record.values()):
        records = list(map(_flat, records))

    def cells(spellings: list[str]) -> list[Any]:
        found = [record.get(spellings[0]) for record in records]
        for name in spellings[1:]:
            found = [r.get(name) if c is None else c for c, r in zip(found, records, strict=True)]
        return found

    keys = sorted(set().union(*records))
    return Columns(keys, cells, lambda index: f"{unit} {numbers[index]}", notes=notes)
