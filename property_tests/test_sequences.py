"""Generated operations on weights and gradients at rest give what they give on plain tensors."""

import pytest
from hypothesis import HealthCheck, given, settings

from fsdp_impl.harness.adapters import Fsdp2Adapter, FsdpImplAdapter
from fsdp_impl.harness.cases.catalogue import FLOAT64
from fsdp_impl.harness.cases.judging import judge
from property_tests.programs.running import Pools
from property_tests.sequences.found import FOUND
from property_tests.sequences.generating import sequences
from property_tests.sequences.playing import play
from property_tests.sequences.sequence import Sequence, Step

# Percent of the sequences on each mesh.
SHARES = {"1": 5, "2": 25, "2x1": 5, "3": 25, "4": 15, "2x2": 25}


@pytest.fixture(scope="module")
def outcome(ranks):
    pools = Pools(ranks, play)

    def outcome(sequence, engine=FsdpImplAdapter):
        found = None
        try:
            found = judge(*pools.run(sequence, engine), FLOAT64)
        finally:
            if found is None or found.word != "right":
                pools.discard()
        return found

    yield outcome
    pools.discard()


def require_right(found):
    assert found.word == "right", str(found)


def search(outcome, mesh, count, **options):
    @settings(
        max_examples=count,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
        **options,
    )
    @given(sequences(tuple(map(int, mesh.split("x")))))
    def every_sequence_is_right(sequence):
        require_right(outcome(sequence))

    every_sequence_is_right()


@pytest.mark.parametrize("mesh", ["3", "2x2"])
def test_seeded_sequences(outcome, mesh):
    search(outcome, mesh, 18, derandomize=True)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("mesh", SHARES)
def test_two_thousand_new_sequences(outcome, mesh):
    search(outcome, mesh, 2000 * SHARES[mesh] // 100, derandomize=False)


@pytest.mark.parametrize("name", FOUND)
def test_found_sequence(outcome, name):
    require_right(outcome(FOUND[name]))


def test_a_bare_dtensor_loses_a_write_to_a_row(outcome):
    lost = Sequence((Step("row"), Step("zero_")), mesh=(3,))
    assert outcome(lost, Fsdp2Adapter).word == "wrong"
