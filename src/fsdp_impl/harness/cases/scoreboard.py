"""This engine beside the installed FSDP2, case by case."""

import functools
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fsdp_impl.harness.adapters import Fsdp2Adapter, FsdpImplAdapter
from fsdp_impl.harness.cases.catalogue import Case
from fsdp_impl.harness.cases.judging import Verdict
from fsdp_impl.harness.cases.running import OnVerdict, run_cases

_WORDS = ("right", "refused", "wrong", "hung", "skipped")


@dataclass(frozen=True)
class Row:
    """One case. `fsdp2_option` is what FSDP2 needed to get it right, if anything."""

    case: Case
    own: Verdict
    fsdp2: Verdict
    fsdp2_option: str | None = None

    @property
    def title(self) -> str:
        """The case's name, in words."""
        return self.case.name.replace("_", " ")

    @property
    def by_design(self) -> bool:
        """Whether FSDP2 fails for a reason that it documents."""
        return self.fsdp2.word not in ("right", "skipped") and self.case.fsdp2_limit is not None

    @property
    def note(self) -> str:
        """The option that FSDP2 needed, or the limit that it met."""
        if self.fsdp2_option:
            return f"with {self.fsdp2_option}"
        return f"by design: {self.case.fsdp2_limit}" if self.by_design else ""

    @property
    def holds(self) -> bool:
        """Whether this engine's verdict is the one that the case states."""
        return self.own.word == "skipped" or self.own.satisfies(self.case)


def score(
    cases: Sequence[Case], mesh: tuple[int, ...], timeout: float, on_verdict: OnVerdict
) -> list[Row]:
    """Run the cases on both engines. FSDP2 gets the best of its ways to reshard."""
    run = functools.partial(
        run_cases, mesh=mesh, timeout=timeout, prepare=_silence, on_verdict=on_verdict
    )
    own, theirs = run(cases, FsdpImplAdapter()), run(cases, Fsdp2Adapter())
    options: dict[str, str] = {}
    for reshard in True, False:
        failed = [case for case in cases if theirs[case.name].word not in ("right", "skipped")]
        for name, verdict in run(failed, Fsdp2Adapter(reshard)).items():
            if verdict.word == "right":
                theirs[name] = verdict
                options[name] = f"reshard_after_forward={reshard}"
    return [Row(case, own[case.name], theirs[case.name], options.get(case.name)) for case in cases]


def totals(rows: Sequence[Row]) -> list[str]:
    """A sentence for each engine."""
    own = Counter(row.own.word for row in rows)
    theirs = Counter(row.fsdp2.word for row in rows)
    designed = Counter(row.fsdp2.word for row in rows if row.by_design)
    return [
        f"fsdp_impl: {_counts(own, Counter())}.",
        f"FSDP2 of torch {torch.__version__}: {_counts(theirs, designed)}.",
    ]


def _counts(counts: Counter, designed: Counter) -> str:
    return ", ".join(
        f"{counts[word]} {word}" + (f" ({designed[word]} by design)" if designed[word] else "")
        for word in _WORDS
        if counts[word] or word != "skipped"
    )


def _silence() -> None:
    """Aborts and logged errors are verdicts here; their text would only break up the report."""
    for stream in 1, 2:  # FSDP2 prints some of its errors to stdout
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
