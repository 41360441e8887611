"""Running a function on real ranks, for your own tests."""

from fsdp_impl.harness.launch.ranks import (
    Outcome,
    RankError,
    RanksInterrupted,
    rank_outcomes,
    run_ranks,
)
from fsdp_impl.harness.launch.server import report

__all__ = ["Outcome", "RankError", "RanksInterrupted", "rank_outcomes", "report", "run_ranks"]
