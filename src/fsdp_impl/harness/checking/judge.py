"""The judge of `check`, `check --script` and `parity`: it holds tensors to measured bounds.

Its callers differ only in where expected values and controls come from. For a job, one process
replays each half-step (`replaying.py`). A script is run again (`scripts/rerunning.py`).
"""

import math
import statistics
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fsdp_impl.harness.bounds import MARGIN
from fsdp_impl.harness.checking import causes
from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.records import GRADIENT, Record, to_measure
from fsdp_impl.harness.reports.results import Finding, Measure, Result, nearest_to_bound
from fsdp_impl.harness.tensors import Rows, distance, named_tensors, rounding_of, size_of

# Gradients that are further than this from the reference are not called right, whatever the noise.
_MOST_NOISE = 0.25

Key = tuple[str, str]  # a tensor's kind and name
Distances = dict[Key, float]


def _tensors(record: Record, kinds: Sequence[str]) -> Iterator[tuple[Key, Any]]:
    """The record's tensors, in the order in which a step computes them."""
    for kind in kinds:
        names = list(record.get(kind, {}))
        for name in reversed(names) if kind == GRADIENT else names:
            value = to_measure(record[kind], name)
            if isinstance(value, int | float):
                yield (kind, name), torch.tensor(float(value))
            elif isinstance(value, list | tuple | dict):
                yield from (((kind, name + path), v) for path, v in named_tensors(value))
            elif not isinstance(value, str):
                yield (kind, name), value


def _once_for_ties(measure: Callable[..., float]) -> Callable[..., float]:
    """`measure`, which is not taken again of the same tensors under their other names."""
    found: dict[tuple[int, ...], tuple[float, Any]] = {}

    def remembered(*values: Any) -> float:
        parts = [part for v in values for part in (v.parts if isinstance(v, Rows) else [v])]
        key = tuple(map(id, parts))
        if key not in found or any(each() is None for each in found[key][1]):  # ids are reused
            found[key] = (
                measure(*values),
                [weakref.ref(p) for p in parts if isinstance(p, torch.Tensor)],
            )
        return found[key][0]

    return remembered


class Expected:
    """A reference's tensors of some kinds in one step, and how far its controls have moved each."""

    def __init__(self, step: int, record: Record, kinds: Sequence[str]) -> None:
        self.step, self.record, self.kinds = step, record, kinds
        self.tensors = dict(_tensors(record, kinds))
        size = _once_for_ties(size_of)
        self.sizes = {key: size(value) for key, value in self.tensors.items()}
        self._noise = dict.fromkeys(self.tensors, 0.0)

    def distances(self, seen: Record, other: Record | None = None) -> Distances:
        """How far each tensor of `seen` is from the reference's, or from that of `other`."""
        theirs = self.tensors if other is None else dict(_tensors(other, self.kinds))
        missing = {key: distance(None, value) for key, value in theirs.items()}
        apart = _once_for_ties(distance)
        return missing | {key: apart(v, theirs.get(key)) for key, v in _tensors(seen, self.kinds)}

    def add_control(self, apart: Distances) -> None:
        """Widen the bounds by a control's distances."""
        for key, largest in self._noise.items():
            if math.isfinite(apart[key]):
                self._noise[key] = max(largest, apart[key])

    def bounds(self) -> Distances:
        """They are absolute, since a gradient that is truly zero is all noise."""
        # A small tensor can match its controls by luck, so none is held tighter than is typical
        # of its kind.
        relative: dict[str, list[float]] = {}
        for key, size in self.sizes.items():
            if size and rounding_of(self.tensors[key]):
                relative.setdefault(key[0], []).append(self._noise[key] / size)
        typical = {kind: statistics.median_low(values) for kind, values in relative.items()}
        bounds = {}
        for key, size in self.sizes.items():
            rounding = rounding_of(self.tensors[key])
            floor = rounding and max(rounding, typical.get(key[0], 0.0))
            bounds[key] = MARGIN * max(self._noise[key], floor * size)
        return bounds

    def measures(self, apart: Distances, bounds: Distances) -> list[Measure]:
        """Distances and bounds, relative to each tensor's size."""
        scale = {key: self.sizes.get(key) or 1.0 for key in apart}
        return [
            Measure(self.step, *key, apart[key] / scale[key], bounds.get(key, 0.0) / scale[key])
            for key in apart
        ]


def judge(
    result: Result,
    expected: Expected,
    evidence: causes.Evidence,
    add_control: Callable[[Measure], bool] | None,
    *,
    sums_in_float32: bool = False,
) -> bool:
    """Add the comparison of the evidence's two records to `result`, and return whether it holds.

    Args:
        add_control: Called while a tensor is outside its bound, with the first such. It widens the
            bounds of `expected`, or returns False. With None, no difference is allowed.
        sums_in_float32: Whether gradients that were added in bfloat16 count as wrong.
    """
    other = None if evidence.expected is expected.record else evidence.expected
    apart = expected.distances(evidence.seen, other)
    while True:
        measures = expected.measures(apart, expected.bounds() if add_control else {})
        first = next((measure for measure in measures if not measure.holds), None)
        if first is None or add_control is None or not add_control(first):
            break
    if not conclude(result, measures, evidence):
        return False
    _refuse_loose_bounds(expected, apart)
    return not sums_in_float32 or conclude(result, _added_in_bfloat16(measures, evidence), evidence)


def conclude(result: Result, measures: list[Measure], evidence: causes.Evidence) -> bool:
    """Add the measures to `result`, up to the first kind that differs. Returns whether all hold."""
    by_kind: dict[str, list[Measure]] = {}
    for measure in measures:
        by_kind.setdefault(measure.kind, []).append(measure)
    for group in by_kind.values():
        result.tensors += len(group)
        result.measures.append(nearest_to_bound(group))
        if wrong := [measure for measure in group if not measure.holds]:
            cause = causes.explain(evidence, wrong)
            result.finding = Finding(wrong[0], cause, len(wrong), len(group))
            result.verdict = "differs"
            return False
    return True


def _refuse_loose_bounds(expected: Expected, apart: Distances) -> None:
    moved = math.hypot(*(value for (kind, _), value in apart.items() if kind == GRADIENT))
    size = math.hypot(*(value for (kind, _), value in expected.sizes.items() if kind == GRADIENT))
    if moved > _MOST_NOISE * size > 0:
        raise UsageError(
            f"the training cannot be judged: its gradients move by {moved / size:.0%} with "
            "rounding alone; use a higher precision"
        )


def _added_in_bfloat16(measures: list[Measure], evidence: causes.Evidence) -> list[Measure]:
    """The first such gradient. Its sum hides within bfloat16's noise, but has empty low bits."""
    for measure in measures:
        if measure.kind == GRADIENT:
            seen, theirs = evidence.pair(GRADIENT, measure.name)
            if causes.rounded_to_bfloat16(seen, theirs, evidence.world):
                bound = MARGIN * rounding_of(theirs)
                return [Measure(measure.step, GRADIENT, measure.name, measure.difference, bound)]
    return []
