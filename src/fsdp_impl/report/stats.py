"""From the measurements of some steps to their figures, a hint, and a line. Pure."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from statistics import fmean
from typing import NamedTuple

from fsdp_impl.comm.meter import Reading

_FIRST_PACED = 3  # the first step at which a slow rank can be told from a slow link
_WORTH_A_HINT = 0.2  # of a step
_WORTH_KEEPING = 0.1  # of the bytes on the slowest link


class Pace(NamedTuple):
    """What the ranks have told each other of one step. The slowest is the one that waited least."""

    rank: int
    host: str
    lag: float  # the seconds that it worked longer than the quickest
    waited: float  # seconds, which no other rank can have caused


class Sample(NamedTuple):
    """One step of one rank."""

    step: int
    spent: Reading
    inputs: int
    loss: float | None
    peak_bytes: int
    pace: Pace | None  # of the step before
    may_keep: bool  # whether the model has no `keep_gathered`


@dataclass(frozen=True)
class StepStats:
    """The figures of a step, or their means over several. `step_stats` explains them."""

    step: int
    loss: float | None
    seconds: float
    inputs_per_second: float
    peak_bytes: int
    waiting_seconds: float
    bytes_within_hosts: int
    bytes_across_hosts: int
    slowest_rank: int | None
    slowest_host: str | None
    slowest_by: float | None
    hint: str | None


def summarise(samples: Sequence[Sample]) -> StepStats:
    last = samples[-1]
    spent = Reading(*map(fmean, zip(*(sample.spent for sample in samples), strict=True)))
    paces = [sample.pace for sample in samples if sample.pace]
    lags: defaultdict[tuple[int, str], float] = defaultdict(float)
    for pace in paces:
        lags[pace.rank, pace.host] += pace.lag / len(paces)
    (rank, host), lag = max(lags.items(), key=itemgetter(1), default=((None, None), None))
    return StepStats(
        step=last.step,
        loss=last.loss,
        seconds=spent.seconds,
        inputs_per_second=fmean(sample.inputs for sample in samples) / spent.seconds,
        peak_bytes=last.peak_bytes,
        waiting_seconds=spent.waited,
        bytes_within_hosts=round(spent.within),
        bytes_across_hosts=round(spent.across),
        slowest_rank=rank,
        slowest_host=host,
        slowest_by=lag,
        hint=None if last.step < _FIRST_PACED else _hint(spent, paces, rank, last.may_keep),
    )


def _hint(spent: Reading, paces: list[Pace], slowest: int | None, may_keep: bool) -> str | None:
    """For the larger of two losses: waiting for a rank, and waiting that even that rank does."""
    lag = fmean(pace.lag for pace in paces) if paces else 0.0
    waited = fmean(pace.waited for pace in paces) if paces else spent.waited
    if max(lag, waited) < _WORTH_A_HINT * spent.seconds:
        return None
    if lag > waited:
        own = [pace for pace in paces if pace.rank == slowest]
        if sum(pace.lag for pace in own) < 2 / 3 * lag * len(paces):
            return "The ranks are slow in turn. Give them batches that take equally long."
        return (
            f"Rank {slowest} on {own[0].host} holds the others up. Look at its data loader, its "
            "device, and what else runs there."
        )
    link = "The network between hosts" if spent.across else "Communication within the host"
    again = spent.across_again if spent.across else spent.within_again
    if may_keep and again > _WORTH_KEEPING * (spent.across or spent.within):
        return f'{link} is the limit. keep_gathered="auto" would gather fewer weights twice.'
    return f"{link} is the limit. Give each rank more work between optimizer steps."


def line_of(name: str, stats: StepStats) -> str:
    line = (
        f"{name}, step {stats.step}: {_ms(stats.seconds)}, {stats.inputs_per_second:,.0f} "
        f"inputs/s, peak {_size(stats.peak_bytes)}, waiting "
        f"{stats.waiting_seconds / stats.seconds:.0%}, sent {_size(stats.bytes_within_hosts)} "
        f"within hosts and {_size(stats.bytes_across_hosts)} across"
    )
    if stats.slowest_by is None:
        return f"{line}."
    slowest = f"rank {stats.slowest_rank} on {stats.slowest_host}"
    return f"{line}; slowest is {slowest}, by {_ms(stats.slowest_by)}."


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{int(seconds < 0.1)}f} ms"


def _size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{nbytes} B"
