"""The verdict on one case, from how it ended on each rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fsdp_impl.harness.cases.catalogue import Case
from fsdp_impl.harness.cases.records import Records, first_difference

Word = Literal["right", "refused", "wrong", "hung", "skipped"]


@dataclass(frozen=True)
class Failure:
    """A rank's ending without a result. `kind` is an exception's class, "died" or "stalled"."""

    kind: str
    message: str
    stack: str = ""

    @property
    def waited_in_vain(self) -> bool:
        # A backend's timeout ends a hang, and says nothing about the program. FSDPError does.
        timed_out = "timed out" in self.message.lower() and self.kind != "FSDPError"
        return timed_out or self.kind == "stalled"


@dataclass(frozen=True)
class Verdict:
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


def judge(ranks: Sequence[Records | Failure], expected: Records, tolerance: float) -> Verdict:
    """An error or abort on any rank is a refusal, since a launcher would then end the job."""
    endings = [ending if isinstance(ending, Failure) else None for ending in ranks]
    failures = [ending for ending in endings if ending]
    if not failures:
        records = [ending for ending in ranks if not isinstance(ending, Failure)]
        found = first_difference(records, expected, tolerance)
        return Verdict("wrong", found) if found else Verdict("right")
    # When one rank dies or gives up, the others' errors only echo that.
    echoes = [f for f in failures if "by peer" in f.message]
    loud = [f for f in failures if not f.waited_in_vain and f not in echoes]
    if not loud and len(echoes) < len(failures):
        waiting = [str(rank) for rank, e in enumerate(endings) if e and e.waited_in_vain]
        return Verdict("hung", f"rank {', '.join(waiting)} waited until the timeout", endings)
    first = (loud or echoes)[0]
    return Verdict("refused", f"{first.kind}: {first.message}", endings)
