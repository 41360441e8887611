"""Generated training jobs give on real ranks what they give in one process."""

import dataclasses

import pytest
from hypothesis import HealthCheck, given, settings

from fsdp_impl.harness.cases.engines import Fsdp2Run, OwnRun
from property_tests.programs import program as p
from property_tests.programs.found import FOUND
from property_tests.programs.generating import programs
from property_tests.programs.judging import verdict
from property_tests.programs.running import Pools

ON_RANKS = settings(
    deadline=None, suppress_health_check=list(HealthCheck), report_multiple_bugs=False
)


@pytest.fixture(scope="module")
def outcome(ranks):
    pools = Pools(ranks)

    def outcome(program, engine=OwnRun):
        found = None
        try:
            found = verdict(program, *pools.run(program, engine))
        finally:
            if found is None or found.word != "right":
                pools.discard()
        return found

    yield outcome
    pools.discard()


def require_right(found):
    assert found.word == "right", str(found)


@settings(ON_RANKS, max_examples=100, derandomize=True)
@given(program=programs())
def test_seeded_programs(outcome, program):
    require_right(outcome(program))


@pytest.mark.slow
@pytest.mark.timeout(3600)
@settings(ON_RANKS, max_examples=2000, derandomize=False)
@given(program=programs())
def test_two_thousand_new_programs(outcome, program):
    require_right(outcome(program))


@pytest.mark.parametrize("name", FOUND)
def test_found_program(outcome, name):
    require_right(outcome(FOUND[name]))


PLAIN = p.Program(
    layers=(p.Layer(), *[p.Layer(weights=(p.Weight("matrix"),))] * 2),
    actions=(p.Backward(sync="off"), p.Backward(), p.Clip(), p.Step()),
    anchor="first",
)


def test_another_engine_passes_a_plain_program_and_fails_a_hard_one(outcome):
    require_right(outcome(PLAIN, Fsdp2Run))
    discarding = (p.Backward(sync="off"), p.ZeroGrad(), p.Backward())
    found = outcome(dataclasses.replace(PLAIN, actions=discarding), Fsdp2Run)
    assert found.word == "wrong"
