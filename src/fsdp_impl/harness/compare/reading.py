"""From a path to a curve: finds the run's files, and tells their format by their content."""

import dataclasses
import itertools
import logging
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from bs4 import UnicodeDammit

from fsdp_impl.harness.compare.columns import Choices, curve_of
from fsdp_impl.harness.compare.curve import MOST_BYTES, Curve
from fsdp_impl.harness.compare.events import is_event_file, read_events
from fsdp_impl.harness.compare.json_logs import is_json, read_json, without_title
from fsdp_impl.harness.compare.names import listed, step_candidates
from fsdp_impl.harness.compare.tables import read_table
from fsdp_impl.harness.compare.text_logs import compile_pattern, read_text, refuse_free_text
from fsdp_impl.harness.errors import UsageError

_EVENTS = "*tfevents*"
_BLOCK = 1 << 20
# Tried in order, after a byte-order mark. Detectors that guess from letter frequencies misread
# short logs. Latin-1 takes any byte, so a title in yet another encoding does no harm.
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"PAR1": "a Parquet file; save it as CSV",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
}

logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # it calls an empty file undecodable


def read_curves(sources: Mapping[str, str], choices: Choices) -> dict[str, Curve]:
    """Read each run. The patterns and the step column must each suit one of them at least."""
    for pattern in choices.patterns:
        compile_pattern(pattern)
    curves = {name: read_curve(source, choices) for name, source in sources.items()}
    if choices.patterns and not any(curve.pattern for curve in curves.values()):
        raise UsageError(f"no line of any log matches --pattern {listed(choices.patterns)}")
    used = [curve.step_column for curve in curves.values() if curve.step_column]
    if choices.step is not None and not step_candidates(used, choices.step):
        raise UsageError(f"no log has a step column {choices.step!r}")
    return curves


def read_curve(source: str, choices: Choices) -> Curve:
    """Read `PATH` or `PATH:METRIC`, where the path is a file or a run's folder."""
    path, colon, metric = source.rpartition(":")
    if colon and not os.path.exists(source) and os.path.exists(path):
        choices = dataclasses.replace(choices, metric=metric)
    else:
        path = source
    try:
        return dataclasses.replace(_read(Path(path), choices), source=source)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror or error}") from None
    except MemoryError:
        raise UsageError(
            f"{path}: there is not enough memory to read it; export the step and the loss as CSV"
        ) from None
    except RecursionError:
        raise UsageError(f"{path}: its JSON is nested too deeply") from None


def _read(path: Path, choices: Choices) -> Curve:
    paths = _files_of_run(path) if path.is_dir() else [path]
    too_large = UsageError(f"it is over {MOST_BYTES >> 20} MiB, the limit; export the loss alone")
    if sum(each.stat().st_size for each in paths) > MOST_BYTES:
        raise too_large
    files = {each.name: _bytes_of(each) for each in paths}
    if any(len(data) > MOST_BYTES for data in files.values()):  # a pipe has no size to ask for
        raise too_large
    if any(map(is_event_file, files.values())):
        return read_events(files, choices.metric)
    return _curve_in(_decode(files.popitem()[1]), choices)


def _curve_in(text: str, choices: Choices) -> Curve:
    if not text.strip():
        raise UsageError("it is empty")
    for pattern in choices.patterns:
        if columns := read_text(text, pattern):
            return dataclasses.replace(curve_of(columns, choices), pattern=pattern)
    data = without_title(text)
    try:
        curve = curve_of(read_json(data) if is_json(data) else read_table(data, choices), choices)
    except UsageError as error:
        refuse_free_text(text)
        if choices.patterns:
            raise UsageError(
                f"no line matches --pattern, and as a table or JSON, {error}"
            ) from None
        raise
    refuse_free_text(text, len(curve.steps))
    return curve


def _bytes_of(path: Path) -> bytes:
    with path.open("rb") as stream:
        # Reading up to the limit at once would reserve that much memory.
        blocks = iter(partial(stream.read, _BLOCK), b"")
        return b"".join(itertools.islice(blocks, MOST_BYTES // _BLOCK + 1))


def _files_of_run(folder: Path) -> list[Path]:
    if own := sorted(folder.glob(_EVENTS)):
        return own
    for name in ("trainer_state.json", "curves.csv", "steps.jsonl"):
        if (folder / name).is_file():
            return [folder / name]
    events = sorted(folder.glob(f"*/{_EVENTS}")) + sorted(folder.glob(f"*/*/{_EVENTS}"))
    runs = sorted({str(each.parent.relative_to(folder)) for each in events})
    if len(runs) == 1:
        return events
    # Each checkpoint holds the history so far. A longer number is a later one.
    if states := list(folder.glob("checkpoint-*/trainer_state.json")):
        return [max(states, key=lambda each: (len(each.parent.name), each.parent.name))]
    if runs:
        raise UsageError(f"it holds several runs ({listed(runs)}); name the folder of one")
    raise UsageError("the folder holds no event file and no trainer_state.json; name a file")


def _decode(data: bytes) -> str:
    for start, what in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise UsageError(f"it is {what}")
    text = UnicodeDammit(data, user_encodings=_ENCODINGS).unicode_markup or ""
    # A machine that lost power leaves zeros; files laid end to end have marks in the middle.
    text = text.rstrip("\0").replace("\ufeff", "")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(
            f"it is neither text nor an event file: line {line} has a zero byte; "
            "if it is UTF-16, save it again with a byte-order mark"
        )
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return re.sub(r"(?m)^```.*", "", text) if "```" in text else text
