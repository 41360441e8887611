"""The verdict on one case, from how it ended on each rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fsdp_impl.harness.cases.catalogue import Case
from fsdp_impl.harness.records import Piece, Snapshots

Word = Literal["right", "refused", "wrong", "hung", "skipped"]

# A value that is truly zero has no relative error, so smaller magnitudes are judged as this one.
_FLOOR = 1e-3


@dataclass(frozen=True)
class Failure:
    """A rank's ending without a result. `kind` is an exception's class, "died" or "stalled"."""

    kind: str
    message: str
    stack: str = ""

    @property
    def waited_in_vain(self) -> bool:
        """Whether it is a hang. A backend's timeout, unlike an FSDPError, names no cause."""
        timed_out = "timed out" in self.message.lower() and self.kind != "FSDPError"
        return timed_out or self.kind == "stalled"


@dataclass(frozen=True)
class Verdict:
    """How a case came out on one engine."""

    word: Word
    detail: str = ""
    endings: Sequence[Failure | None] = ()  # By rank, if any rank failed.

    def satisfies(self, case: Case) -> bool:
        """Whether it is the case's verdict. A refusal must be an FSDPError on every rank."""
        if case.refused is None:
            return self.word == "right"
        messages = [e.message for e in self.endings if e and e.kind == "FSDPError"]
        return len(messages) == len(self.endings) and any(case.refused in m for m in messages)

    def __str__(self) -> str:
        stacks = (f"--- rank {r}\n{e.stack}" for r, e in enumerate(self.endings) if e)
        return "\n".join([f"{self.word}: {self.detail}", *stacks])


def judge(ranks: Sequence[Snapshots | Failure], expected: Snapshots, tolerance: float) -> Verdict:
    """An error or abort on any rank is a refusal, since a launcher would then end the job."""
    endings = [ending if isinstance(ending, Failure) else None for ending in ranks]
    failures = [ending for ending in endings if ending]
    if not failures:
        seen = [ending for ending in ranks if not isinstance(ending, Failure)]
        found = _first_difference(seen, expected, tolerance)
        return Verdict("wrong", found) if found else Verdict("right")
    # When one rank dies or gives up, the others' errors only echo that.
    echoes = [f for f in failures if "by peer" in f.message]
    loud = [f for f in failures if not f.waited_in_vain and f not in echoes]
    if not loud and len(echoes) < len(failures):
        waiting = [str(rank) for rank, e in enumerate(endings) if e and e.waited_in_vain]
        return Verdict("hung", f"rank {', '.join(waiting)} waited until the timeout", endings)
    first = (loud or echoes)[0]
    return Verdict("refused", f"{first.kind}: {first.message}", endings)


def _first_difference(ranks: list[Snapshots], expected: Snapshots, tolerance: float) -> str | None:
    for name, value in expected.items():
        holders = [rank for rank, seen in enumerate(ranks) if name in seen]
        if not holders:
            return f"{name} is missing"
        for rank in holders:
            if found := difference(ranks[rank][name], rank, value, tolerance):
                return f"{name} {found} (rank {rank})"
    extra = [name for seen in ranks for name in seen if name not in expected]
    return f"{extra[0]} should not exist" if extra else None


def difference(got: Any, rank: int, expected: Any, tolerance: float) -> str | None:
    """How a rank's value differs from its part of one process's, or None if it does not."""
    if not (isinstance(got, Piece) and isinstance(expected, Piece)):
        same = type(got) is type(expected) and got == expected
        return None if same else f"is {_brief(got)}, not {_brief(expected)}"
    if (got.shape, got.local.dtype) != (expected.shape, expected.local.dtype):
        return f"is {got.local.dtype} {got.shape}, not {expected.local.dtype} {expected.shape}"
    values, whole = got.local.double().numpy(), expected.local.double().numpy()
    part = got.cut_from(whole, rank)
    if values.shape != part.shape:
        return f"has a shard of shape {values.shape}, not {part.shape}"
    if part.size == 0:
        return None
    errors = np.abs(values - part)
    worst = np.argmax(errors)  # The first NaN, if there is one.
    if errors.flat[worst] <= tolerance * max(np.abs(whole).max(), _FLOOR):
        return None
    return f"holds {values.flat[worst]:.12g}, not {part.flat[worst]:.12g}"


def _brief(value: Any) -> str:
    if not isinstance(value, Piece):
        return value if isinstance(value, str) else repr(value)
    distinct = value.local.double().unique()
    return f"{distinct.item():.6g}" if len(distinct) == 1 else "a tensor"
