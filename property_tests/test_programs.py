"""Generated training jobs give on real ranks what they give in one process."""

import dataclasses

import pytest
from hypothesis import HealthCheck, given, settings

from fsdp_impl import FSDPError
from fsdp_impl.harness.adapters import Fsdp2Adapter, FsdpImplAdapter
from property_tests.programs import program as p
from property_tests.programs.found import FOUND
from property_tests.programs.generating import programs
from property_tests.programs.judging import verdict
from property_tests.programs.playing import play
from property_tests.programs.running import Pools

# Percent of the programs on each mesh. Left to itself, Hypothesis dwells on a few.
SHARES = {"1": 5, "2": 25, "2x1": 5, "3": 20, "1x3": 5, "4": 15, "2x2": 25}
ON_RANKS = settings(
    deadline=None, suppress_health_check=list(HealthCheck), report_multiple_bugs=False
)


@pytest.fixture(scope="module")
def outcome(ranks):
    pools = Pools(ranks, play)

    def outcome(program, engine=FsdpImplAdapter):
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


def search(outcome, mesh, total, **options):
    @settings(ON_RANKS, max_examples=total * SHARES[mesh] // 100, **options)
    @given(programs(tuple(map(int, mesh.split("x")))))
    def every_program_is_right(program):
        require_right(outcome(program))

    every_program_is_right()


@pytest.mark.parametrize("mesh", SHARES)
def test_seeded_programs(outcome, mesh):
    search(outcome, mesh, 80, derandomize=True)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("mesh", SHARES)
def test_two_thousand_new_programs(outcome, mesh):
    search(outcome, mesh, 2000, derandomize=False)


@pytest.mark.parametrize("name", FOUND)
def test_found_program(outcome, name):
    require_right(outcome(FOUND[name]))


PLAIN = p.Program(
    layers=(p.Layer(), *[p.Layer(weights=(p.Weight("matrix"),))] * 2),
    actions=(p.Backward(sync="off"), p.Backward(), p.Clip(), p.Step()),
    anchor="first",
)


@pytest.mark.parametrize("action", [p.Clip(careless=True), p.Step(careless=True)], ids=repr)
@pytest.mark.parametrize("sync", ["off", "no_all_reduce"])
@pytest.mark.parametrize("reproducible", [False, True])
def test_unsynced_gradients_are_reduced_for_their_reader(outcome, action, sync, reproducible):
    changes = {"actions": (p.Backward(sync=sync), action), "reproducible": reproducible}
    require_right(outcome(dataclasses.replace(PLAIN, mesh=(2, 2), **changes)))


class RefusesToClip(FsdpImplAdapter):
    def clip(self, *args):
        raise FSDPError("the gradients are not synced")


def test_a_refusal_does_not_pass_for_a_result(outcome):
    careless = (p.Backward(sync="off"), p.Clip(careless=True))
    assert outcome(dataclasses.replace(PLAIN, actions=careless), RefusesToClip).word == "refused"


def test_another_engine_passes_a_plain_program_and_fails_a_hard_one(outcome):
    require_right(outcome(PLAIN, Fsdp2Adapter))
    discarding = (p.Backward(sync="off"), p.ZeroGrad(), p.Backward())
    found = outcome(dataclasses.replace(PLAIN, actions=discarding), Fsdp2Adapter)
    assert found.word == "wrong"
