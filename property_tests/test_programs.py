"""Generated training jobs give on real ranks what they give in one process."""

import dataclasses

import pytest

from fsdp_impl import FSDPError
from fsdp_impl.harness.adapters import Fsdp2Adapter, FsdpImplAdapter
from property_tests.programs import program as p
from property_tests.programs.found import FOUND
from property_tests.programs.generating import programs
from property_tests.programs.judging import verdict
from property_tests.programs.playing import play
from property_tests.searching import outcome_fixture, require_right, search

# Percent of the programs on each mesh. Left to itself, Hypothesis dwells on a few.
SHARES = {"1": 5, "2": 25, "2x1": 5, "3": 20, "1x3": 5, "4": 15, "2x2": 25}

outcome = outcome_fixture(play, verdict)


@pytest.mark.parametrize("mesh", SHARES)
def test_seeded_programs(outcome, mesh):
    search(outcome, programs, mesh, 60 * SHARES[mesh] // 100, seeded=True)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("mesh", SHARES)
def test_two_thousand_new_programs(outcome, mesh):
    search(outcome, programs, mesh, 2000 * SHARES[mesh] // 100, seeded=False)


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


class RoundsAWeight(FsdpImplAdapter):
    """An engine that takes the root's anchor through float32."""

    def fully_shard(self, module, **options):
        if hasattr(module, "anchor"):
            module.anchor.data.copy_(module.anchor.float())
        return super().fully_shard(module, **options)


class ClipsTooLittle(FsdpImplAdapter):
    def clip(self, parameters, largest, order):
        return super().clip(parameters, largest * 1.0005, order)


@pytest.mark.parametrize(
    ("engine", "actions"), [(RoundsAWeight, ()), (ClipsTooLittle, (p.Backward(), p.Clip()))]
)
def test_one_float32_weight_hides_no_fault_in_the_others(outcome, engine, actions):
    layers = (*PLAIN.layers, p.Layer(weights=(p.Weight(float32=True),)))
    program = dataclasses.replace(PLAIN, layers=layers, actions=actions)
    require_right(outcome(program))
    assert outcome(program, engine).word == "wrong"
