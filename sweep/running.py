"""Judging many models on one pair of ranks."""

import gc
import warnings

import transformers as hf

from fsdp_impl import auto_shard
from fsdp_impl.harness.ranks import rank_outcomes, report
from support import wires
from sweep.judging import RAISES, RIGHT, Verdict, judge

WORLD = 2
# As in a large model: matrices travel alone, vectors are packed, and every unit is resharded.
SIZES = (8192, 0, 0)


def verdicts(cases, shard=auto_shard):
    """By name. A model that kills or stalls its ranks costs a new launch, and no other verdict."""
    by_rank = [{} for _ in range(WORLD)]
    while left := {n: case for n, case in cases.items() if not all(n in own for own in by_rank)}:
        outcomes = rank_outcomes(
            _judge_all,
            WORLD,
            left,
            shard,
            timeout=120,
            stop_on_failure=True,
            on_report=lambda rank, found: by_rank[rank].update(found),
        )
        if unfinished := [name for name in left if not all(name in own for own in by_rank)]:
            ended = Verdict(RAISES, "; ".join(map(str, outcomes)), outcomes[0].stack)
            for own in by_rank:
                own[unfinished[0]] = ended
    return {name: max((own[name] for own in by_rank), key=_is_not_right) for name in cases}


def _is_not_right(verdict):
    return verdict.kind != RIGHT


def _judge_all(cases, shard):
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    warnings.simplefilter("ignore")
    wires.use(wire=wires.HostileWire)
    wires.use_sizes(SIZES)
    for name, case in cases.items():
        report({name: judge(case, shard)})
        gc.collect()
        gc.freeze()  # or every collection would walk all the modules imported so far
