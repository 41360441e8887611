"""Generated combinations of features give on real ranks what they give in one process."""

import pytest
import torch.distributed as dist

from fsdp_impl.harness.adapters import FsdpImplAdapter
from property_tests.features import program as p
from property_tests.features.found import FOUND
from property_tests.features.generating import programs
from property_tests.features.playing import play
from property_tests.searching import long_run, outcome_fixture, require_right, search

SHARES = {"1": 5, "2": 25, "2x1": 10, "3": 15, "4": 25, "2x2": 20}  # percent of the programs

outcome = outcome_fixture(play)


@pytest.mark.parametrize(("mesh", "count"), [("2", 12), ("4", 6), ("2x2", 6)])
def test_seeded_combinations(outcome, mesh, count):
    search(outcome, programs, mesh, count, seeded=True)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("mesh", SHARES)
def test_new_combinations(outcome, ranks, mesh):
    search(outcome, programs, mesh, long_run(ranks) * SHARES[mesh] // 100, seeded=False)


@pytest.mark.parametrize("name", FOUND)
def test_found_combination(outcome, name):
    require_right(outcome(FOUND[name]))


class DriftsByABit(FsdpImplAdapter):
    """An engine whose second replica rounds its clipped gradients another way."""

    def clip(self, parameters, largest):
        return super().clip(parameters, largest * (1 + 2**-44 * dist.get_rank()))


def test_replicas_that_differ_in_the_last_bits_fail(outcome):
    program = p.Program((p.Backward(), p.Step(clip="engine")), mesh=(2, 1))
    require_right(outcome(program))
    assert "differs between replicas" in outcome(program, DriftsByABit).detail


class MissesAMistake(FsdpImplAdapter):
    """An engine whose streams never notice a step."""

    def stream_weights(self, model, **options):
        return iter(model.state_dict().items())


def test_a_mistake_that_is_not_refused_fails(outcome):
    found = outcome(p.Program((p.Mistake(),)), MissesAMistake)
    assert found.word == "wrong" and "was refused" in found.detail
