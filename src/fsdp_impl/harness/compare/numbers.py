"""Numbers as people and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsdp_impl.harness.compare.curve import Losses, Steps
from fsdp_impl.harness.errors import UsageError

Where = Callable[[int], str]

_LAST_STEP = 2**53
_NOT_LOGGED = {"", "-", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "#n/a", "none", "null", "no log"}
_TENSOR = re.compile(r"(?:tensor|np\.float\d+)\(([^,()]+)(?:,.*)?\)")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")
_SPACE_IN_NUMBER = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")


def is_logged(cell: Any) -> bool:
    return cell.strip().lower() not in _NOT_LOGGED if isinstance(cell, str) else cell is not None


def looks_numeric(cell: str) -> bool:
    text = _clean(cell)
    return _value(text, ".") is not None or _value(text, ",") is not None


def read_losses(cells: Sequence[Any], where: Where, decimal: str | None) -> tuple[Losses, str]:
    """The values, and the decimal mark that they use. `decimal` settles a case like 1,234."""
    if decimal != "," and (values := _ordinary(cells)) is not None:
        return values, "."
    mark = _decimal_mark(map(_clean, cells), where, decimal)
    return _convert(cells, [_value(_clean(cell), mark) for cell in cells], where, "loss"), mark


def read_steps(cells: Sequence[Any], where: Where, decimal: str) -> Steps:
    values = _ordinary(cells)
    # 1.000 and 2.000 beside 999, or beside decimal commas, are thousands.
    marked = [type(cell) is str and "." in cell for cell in cells]
    if values is None or (any(marked) and (decimal == "," or not all(marked))):
        texts = list(map(_clean, cells))
        mark = decimal if all("," in text or "." in text for text in texts) else None
        values = _convert(cells, [_step(text, mark) for text in texts], where, "step")
    if not (whole := _is_step(values)).all():
        row = int(np.argmin(whole))
        what = "too large" if abs(values[row]) > _LAST_STEP else "not a whole number"
        raise UsageError(f"{where(row)}: the step {_quote(cells[row])} is {what}")
    return values.astype(np.int64)


def steps_among(cells: Sequence[Any], decimal: str) -> Steps:
    """The steps of rows that need not have one."""
    values = np.array([_step(_clean(cell), decimal) for cell in cells], np.float64)
    return values[_is_step(values)].astype(np.int64)


def _is_step(values: Losses) -> NDArray[np.bool_]:
    with np.errstate(invalid="ignore"):
        return (np.abs(values) <= _LAST_STEP) & (values == np.rint(values))


def _ordinary(cells: Sequence[Any]) -> Losses | None:
    if bool in set(map(type, cells)):
        return None
    try:
        return np.fromiter(map(float, cells), np.float64, len(cells))
    except (ValueError, TypeError, OverflowError):
        return None


def _clean(cell: Any) -> str:
    text = str(cell).strip()
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
        text = text.replace("\N{INFINITY}", "inf").replace("\N{ZERO WIDTH SPACE}", "")
    if text.endswith(")") and (match := _TENSOR.fullmatch(text)):
        return match[1]
    return text if text.isalnum() else _SPACE_IN_NUMBER.sub("", text)


def _decimal_mark(texts: Iterable[str], where: Where, otherwise: str | None) -> str:
    """The mark in the first number that can be read in only one way."""
    doubtful = None
    for row, text in enumerate(texts):
        last = max(text.rfind("."), text.rfind(","))
        if last >= 0 and not _GROUPED.fullmatch(text):
            return text[last]
        if doubtful is None and "," in text:
            doubtful = f"{where(row)}: the comma in {text!r} may mark decimals or thousands"
    if otherwise is None and doubtful is not None:
        raise UsageError(f"{doubtful}; say which with --decimal , or --decimal .")
    return otherwise or "."


def _value(text: str, mark: str) -> float | None:
    group = "," if mark == "." else "."
    if group in text:
        integer = text.partition(mark)[0]
        if not _GROUPED.fullmatch(integer):
            return None
        text = integer.replace(group, "") + text[len(integer) :]
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None


def _step(text: str, mark: str | None) -> float | None:
    if not text.isdigit() and (grouped := _GROUPED.fullmatch(text)) and grouped[1] != mark:
        return float(text.replace(grouped[1], ""))
    return _value(text, "," if text.rfind(",") > text.rfind(".") else ".")


def _convert(cells: Sequence[Any], values: list[float | None], where: Where, what: str) -> Losses:
    if None in values:
        row = values.index(None)
        mixed = " in the style of the others" * looks_numeric(str(cells[row]))
        raise UsageError(f"{where(row)}: the {what} {_quote(cells[row])} is not a number{mixed}")
    return np.array(values, dtype=np.float64)


def _quote(cell: Any) -> str:
    return repr(str(cell)[:40])
