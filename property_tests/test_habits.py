"""Generated models whose layers have habits train on real ranks as they do in one process."""

import pytest
from hypothesis import HealthCheck, given, settings

from fsdp_impl.harness.adapters import Fsdp2Adapter, FsdpImplAdapter
from fsdp_impl.harness.cases.catalogue import FLOAT64
from fsdp_impl.harness.cases.judging import judge
from property_tests.habits.found import FOUND
from property_tests.habits.generating import programs
from property_tests.habits.playing import play
from property_tests.habits.program import Layer, Program
from property_tests.programs.running import Pools

SHARES = {"1": 5, "2": 45, "2x1": 5, "3": 25, "2x2": 20}  # percent of the programs on each mesh


@pytest.fixture(scope="module")
def outcome(ranks):
    pools = Pools(ranks, play)

    def outcome(program, engine=FsdpImplAdapter):
        found = None
        try:
            found = judge(*pools.run(program, engine), FLOAT64)
        finally:
            if found is None or found.word != "right":
                pools.discard()
        return found

    yield outcome
    pools.discard()


def search(outcome, mesh, examples, derandomize):
    @settings(
        max_examples=examples,
        derandomize=derandomize,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    @given(programs(tuple(map(int, mesh.split("x")))))
    def every_program_is_right(program):
        found = outcome(program)
        assert found.word == "right", str(found)

    every_program_is_right()


def test_seeded_models(outcome):
    search(outcome, "2", 40, derandomize=True)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("mesh", SHARES)
def test_new_models(outcome, ranks, mesh):
    total = 2000 if ranks.device == "cpu" else 300
    search(outcome, mesh, total * SHARES[mesh] // 100, derandomize=False)


@pytest.mark.parametrize("name", FOUND)
def test_found_model(outcome, name):
    found = outcome(FOUND[name])
    assert found.word == "right", str(found)


def test_another_engine_passes_a_plain_habit_and_fails_a_hard_one(outcome):
    assert outcome(Program((Layer(("function_saves_it",)),)), Fsdp2Adapter).word == "right"
    assert outcome(Program((Layer(("clamps_it",)),)), Fsdp2Adapter).word == "wrong"
