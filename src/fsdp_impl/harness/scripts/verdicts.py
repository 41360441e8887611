"""What `check --script` concludes: the comparisons with FSDP2, and the last line."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from fsdp_impl.harness.reports.results import FSDP2S_FAULT, Result
from fsdp_impl.harness.scripts.launching import ScriptRun

HIDDEN = "what equal numbers hide"
MEMORY = "memory against FSDP2"
# The engine may keep 32 MiB of weights for the backward. The rest is for the noise of measuring.
_SPARE_BYTES, _SPARE_SHARE = 48 << 20, 0.02


@dataclass(frozen=True)
class Cost:
    """The peak of a run's fullest rank, and its quickest step. A peak may not be measurable."""

    mesh: str
    engine: str
    peak_bytes: int | None
    step_seconds: float

    @classmethod
    def of(cls, run: ScriptRun) -> "Cost":
        """For a run that has taken a step."""
        peaks = [log.facts.peak_bytes for log in run.logs]
        peak = None if None in peaks else max(peak or 0 for peak in peaks)
        return cls(str(len(run.logs)), run.engine, peak, run.facts.step_seconds)


def compare_costs(ours: Cost, theirs: Cost, asks_for_memory: bool) -> Result:
    """Only memory is judged. Steps are too few, and too disturbed, for more than a guide."""
    times = (
        f"A step takes about {_time(ours.step_seconds)}, and {_time(theirs.step_seconds)} on "
        "FSDP2, as a rough guide."
    )
    if ours.peak_bytes is None or theirs.peak_bytes is None:
        remark = f"This system tells no peak of memory. {times}"
        return Result(ours.mesh, MEMORY, "skipped", remark=remark)
    peaks = (
        f"A rank holds up to {ours.peak_bytes / 2**20:,.0f} MiB, "
        f"and {theirs.peak_bytes / 2**20:,.0f} MiB on FSDP2."
    )
    if asks_for_memory:
        remark = f"keep_gathered asks for more. {peaks} {times}"
        return Result(ours.mesh, MEMORY, "skipped", remark=remark)
    more = ours.peak_bytes > theirs.peak_bytes * (1 + _SPARE_SHARE) + _SPARE_BYTES
    return Result(ours.mesh, MEMORY, "differs" if more else "holds", remark=f"{peaks} {times}")


def _time(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{1e3 * seconds:.0f} ms"


class Opinions(NamedTuple):
    """The comparisons of numbers on one mesh. Each is None if one of its runs is not to be had."""

    ours: Result | None  # against the reference
    theirs: Result | None  # FSDP2 against the reference
    direct: Result | None  # this package against FSDP2

    @property
    def alike(self) -> bool:
        """Whether the two engines give the same numbers."""
        return self.direct is not None and not self.direct.failed

    @property
    def blame_the_script(self) -> bool:
        """Whether the engines agree with each other, and neither with the reference."""
        return self.alike and all(each and each.failed for each in (self.ours, self.theirs))

    def against_fsdp2(self) -> Result:
        """The report's row. It does not fail where FSDP2 alone does."""
        theirs = self.theirs
        if theirs is not None and theirs.failed and not self.alike:
            account = theirs.account(stacks=False).replace(" differs by ", " is off by ")
            how = "does not match the reference" if theirs.verdict == "differs" else theirs.verdict
            remark = " ".join(f"FSDP2 {how}: {account}".split())
            row = Result(theirs.mesh, verdict=FSDP2S_FAULT, remark=remark)
        elif self.direct is not None:
            row = self.direct
        else:
            remark = "fsdp_impl did not take its steps."
            row = Result(self.ours.mesh if self.ours else "", verdict="skipped", remark=remark)
        return replace(row, comparison="against FSDP2")


def last_line(opinions: Opinions, results: list[Result]) -> tuple[int, str]:
    """How grave one mesh's `results` are, and the line. It says "Safe" only if none has failed."""
    ours, theirs, _ = opinions
    if first := next((result for result in results if result.failed), None):
        if first.comparison == MEMORY:
            more = f"fsdp_impl needs more memory than FSDP2 on mesh {first.mesh}"
            return 3, f"Not safe to switch: {more}."
        if first.comparison == HIDDEN or opinions.blame_the_script:
            return 2, "Not safe as it is: the script has a fault of its own, as said above."
        how = f"fsdp_impl {first.verdict} on mesh {first.mesh}"
        if theirs is None:
            return 4, f"Not safe to switch: against FSDP2, {how}."
        return 4, f"Not safe to switch: {how}. FSDP2 {theirs.verdict}{' too' * theirs.failed}."
    if ours is None or theirs is None:
        line = "fsdp_impl matches FSDP2. The reference could not run this script"
    elif not theirs.failed or opinions.alike:
        return 0, "Safe to switch: fsdp_impl and FSDP2 both match the reference."
    elif theirs.verdict == "differs":
        line = "fsdp_impl matches the reference and FSDP2 does not, so results will change"
    else:
        line = f"fsdp_impl matches the reference, where FSDP2 {theirs.verdict}"
    return 1, f"Safe to switch: {line}."
