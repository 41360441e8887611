"""Generated models whose layers have habits train on real ranks as they do in one process."""

from functools import partial

import pytest

from fsdp_impl.harness.adapters import Fsdp2Adapter, FsdpImplAdapter
from fsdp_impl.harness.cases.judging import Verdict
from property_tests.habits.found import FOUND
from property_tests.habits.generating import programs
from property_tests.habits.playing import LEFT_WHOLE, play
from property_tests.habits.program import Layer, Program
from property_tests.searching import long_run, outcome_fixture, require_right, search

SHARES = {"1": 5, "2": 45, "2x1": 5, "3": 25, "2x2": 20}  # percent of the programs on each mesh

# An alias, and a graph made under `torch.func`, read a weight's memory with nothing to guard it.
# FSDP2 frees that memory all the same, and this engine does not.
KEPT_ON_PURPOSE = {"keeps_an_alias", "takes_a_gradient", "grad", "vjp"}

compared_with_one_process = outcome_fixture(play)


@pytest.fixture(scope="module")
def outcome(compared_with_one_process):
    """Weights must be freed where FSDP2 frees them, in each program that it gets right."""

    def run(program, engine=FsdpImplAdapter):
        found = compared_with_one_process(program, engine)
        if found.word == "wrong" and found.detail.startswith(LEFT_WHOLE):
            habits = {program.transform, *(h for layer in program.layers for h in layer.habits)}
            if habits & KEPT_ON_PURPOSE:
                return Verdict("right")
            if compared_with_one_process(program, Fsdp2Adapter).word != "right":
                return Verdict("right")
        return found

    return run


def test_seeded_models(outcome, ranks):
    search(outcome, partial(programs, device=ranks.device), "2", 40, seeded=True)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("mesh", SHARES)
def test_new_models(outcome, ranks, mesh):
    count = long_run(ranks) * SHARES[mesh] // 100
    search(outcome, partial(programs, device=ranks.device), mesh, count, seeded=False)


@pytest.mark.parametrize("name", FOUND)
def test_found_model(outcome, name):
    require_right(outcome(FOUND[name]))


def test_another_engine_passes_a_plain_habit_and_fails_a_hard_one(outcome):
    assert outcome(Program((Layer(("function_saves_it",)),)), Fsdp2Adapter).word == "right"
    assert outcome(Program((Layer(("clamps_it",)),)), Fsdp2Adapter).word == "wrong"


class NeverReshards(FsdpImplAdapter):
    def fully_shard(self, module, **options):
        return super().fully_shard(module, **{**options, "reshard_after_forward": False})


def test_an_engine_that_keeps_more_than_fsdp2_fails(outcome):
    found = outcome(Program((Layer(("function_keeps_it",), reshard=True),)), NeverReshards)
    assert found.word == "wrong" and "layers.0.w" in found.detail
