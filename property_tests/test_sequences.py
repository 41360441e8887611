"""Generated operations on weights and gradients at rest give what they give on plain tensors."""

import pytest
import torch

from fsdp_impl.harness.adapters import Fsdp2Adapter, FsdpImplAdapter
from property_tests.searching import long_run, outcome_fixture, require_right, search
from property_tests.sequences.found import FOUND
from property_tests.sequences.generating import sequences
from property_tests.sequences.playing import play
from property_tests.sequences.sequence import Sequence, Step

# Percent of the sequences on each mesh.
SHARES = {"1": 5, "2": 25, "2x1": 5, "3": 25, "4": 15, "2x2": 25}


outcome = outcome_fixture(play)


@pytest.mark.parametrize("mesh", ["3", "2x2"])
def test_seeded_sequences(outcome, mesh):
    search(outcome, sequences, mesh, 18, seeded=True)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("mesh", SHARES)
def test_new_sequences(outcome, ranks, mesh):
    search(outcome, sequences, mesh, long_run(ranks) * SHARES[mesh] // 100, seeded=False)


@pytest.mark.parametrize("name", FOUND)
def test_found_sequence(outcome, name):
    require_right(outcome(FOUND[name]))


def test_a_bare_dtensor_loses_a_write_to_a_row(outcome):
    lost = Sequence((Step("row"), Step("zero_")), mesh=(3,))
    assert outcome(lost, Fsdp2Adapter).word == "wrong"


class ZeroesToNaN(FsdpImplAdapter):
    """An engine under which `zeros_like` gives NaN. Its ranks are replaced afterwards."""

    def fully_shard(self, module, **options):
        torch.zeros_like = lambda tensor: tensor * torch.nan
        return super().fully_shard(module, **options)


def test_nan_does_not_pass_for_zero(outcome):
    found = outcome(Sequence((Step("zeros_like"),), mesh=(2,)), ZeroesToNaN)
    assert found.word == "wrong" and "zeros_like" in found.detail
