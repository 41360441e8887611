"""Generated models whose layers have habits train on real ranks as they do in one process."""

import pytest

from fsdp_impl.harness.adapters import Fsdp2Adapter
from property_tests.habits.found import FOUND
from property_tests.habits.generating import programs
from property_tests.habits.playing import play
from property_tests.habits.program import Layer, Program
from property_tests.searching import long_run, outcome_fixture, require_right, search

SHARES = {"1": 5, "2": 45, "2x1": 5, "3": 25, "2x2": 20}  # percent of the programs on each mesh


outcome = outcome_fixture(play)


def test_seeded_models(outcome):
    search(outcome, programs, "2", 40, seeded=True)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("mesh", SHARES)
def test_new_models(outcome, ranks, mesh):
    search(outcome, programs, mesh, long_run(ranks) * SHARES[mesh] // 100, seeded=False)


@pytest.mark.parametrize("name", FOUND)
def test_found_model(outcome, name):
    require_right(outcome(FOUND[name]))


def test_another_engine_passes_a_plain_habit_and_fails_a_hard_one(outcome):
    assert outcome(Program((Layer(("function_saves_it",)),)), Fsdp2Adapter).word == "right"
    assert outcome(Program((Layer(("clamps_it",)),)), Fsdp2Adapter).word == "wrong"
