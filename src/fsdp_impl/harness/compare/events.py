"""TensorBoard event files.

A file is a row of records: length (8 bytes), its checksum (4), an `Event`, its checksum (4).
TensorBoard's own reader checksums in pure Python, which takes minutes on a long run, so only its
message types are used here.
"""

import functools
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import google_crc32c
import numpy as np

from fsdp_impl.harness.compare import names
from fsdp_impl.harness.compare.curve import Curve, check_record_count
from fsdp_impl.harness.errors import UsageError

_HEAD, _TAIL = 12, 4
_LONGEST_SCALAR = 2**16  # longer records are images, graphs and the like
_LONGEST_CHECKED = 512  # what holds a scalar, in practice
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")


def is_event_file(data: bytes) -> bool:
    return len(data) >= _HEAD and _is_intact(data, 0, _LENGTH.size)


def read_events(files: Mapping[str, bytes], wanted: str | None) -> Curve:
    """One curve from the files of one run, which writes a new file when it restarts."""
    notes: list[str] = []
    framed = [_records(name, data, notes) for name, data in files.items()]
    framed = sorted(filter(None, framed), key=lambda records: next(_events(records)).wall_time)
    records = [record for each in framed for record in each]

    # Most tags are not losses, and passing over their records unparsed saves most of the time.
    words = names.plain(wanted or "loss").split()
    clue = max(filter(str.isascii, words), key=len, default="").encode()
    series = _scalars([record for record in records if clue in record.lower()])
    if not names.loss_candidates(series, wanted):
        series = _scalars(records[:10_000]) if wanted else _scalars(records)
    tag = names.choose_loss(sorted(series), wanted)[0]
    check_record_count(len(series[tag]))
    steps, losses = zip(*series[tag], strict=True)
    return Curve.from_log(tag, np.array(steps, np.int64), np.array(losses, np.float64), notes)


def _records(name: str, data: bytes, notes: list[str]) -> list[bytes]:
    starts, lengths = [], []
    position, end = 0, len(data)
    while position + _HEAD <= end:
        (length,) = _LENGTH.unpack_from(data, position)
        following = position + _HEAD + length + _TAIL
        if following > end or not length:
            break
        if length <= _LONGEST_SCALAR:
            starts.append(position + _HEAD)
            lengths.append(length)
        position = following
    if position < end:
        rest = data[position:]
        if len(rest) >= _HEAD and not is_event_file(rest) and rest.strip(b"\0"):
            raise UsageError(f"{name} is damaged at byte {position}")
        notes.append(f"the last record of {name} is cut short and left out")
    for start, length in zip(starts, lengths, strict=True):
        if length <= _LONGEST_CHECKED and not _is_intact(data, start, length):
            raise UsageError(f"{name} is damaged at byte {start - _HEAD}")
    return [data[start : start + length] for start, length in zip(starts, lengths, strict=True)]


def _is_intact(data: bytes, start: int, length: int) -> bool:
    """Whether the `length` bytes at `start` match the masked CRC-32C that follows them."""
    crc = google_crc32c.value(data[start : start + length])
    masked = (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF
    return masked == _CHECKSUM.unpack_from(data, start + length)[0]


@functools.cache
def _event_type() -> Any:
    try:
        from tensorboard.compat.proto.event_pb2 import Event
    except ImportError:
        raise UsageError("event files need TensorBoard: pip install tensorboard") from None
    return Event


def _events(records: Sequence[bytes]) -> Iterator[Any]:
    parse = _event_type().FromString
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    try:
        yield from map(parse, records)
    except DecodeError:
        raise UsageError("it holds a record that is not a TensorBoard event") from None


def _scalars(records: Sequence[bytes]) -> dict[str, list[tuple[int, float]]]:
    _event_type()
    from tensorboard.util.tensor_util import make_ndarray

    series = defaultdict(list)
    for event in _events(records):
        for value in event.summary.value:
            if value.HasField("simple_value"):
                series[value.tag].append((event.step, value.simple_value))
            elif value.HasField("tensor"):
                array = make_ndarray(value.tensor)
                if array.size == 1 and array.dtype.kind in "fiu":
                    series[value.tag].append((event.step, array.item()))
    return series
