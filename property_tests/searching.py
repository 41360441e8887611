"""Drawing programs of any kind, and requiring that each comes out right on real ranks."""

import pytest
from hypothesis import HealthCheck, given, settings

from fsdp_impl.harness.adapters import FsdpImplAdapter
from fsdp_impl.harness.cases.catalogue import FLOAT64
from fsdp_impl.harness.cases.judging import judge
from property_tests.programs.running import Pools


def to_the_last_bits(program, endings, expected):
    return judge(endings, expected, FLOAT64)


def outcome_fixture(play, verdict=to_the_last_bits):
    """A fixture: a function from a program, which `play` carries out, to its verdict."""

    @pytest.fixture(scope="module")
    def outcome(ranks):
        pools = Pools(ranks, play)

        def run(program, engine=FsdpImplAdapter):
            found = None
            try:
                found = verdict(program, *pools.run(program, engine))
            finally:
                if found is None or found.word != "right":
                    pools.discard()
            return found

        yield run
        pools.discard()

    return outcome


def require_right(found):
    assert found.word == "right", str(found)


def search(outcome, programs, mesh, count, *, seeded):
    """Run `count` programs from the strategy `programs(shape of the mesh)`."""

    @settings(
        max_examples=count,
        derandomize=seeded,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    @given(programs(tuple(map(int, mesh.split("x")))))
    def every_program_is_right(program):
        require_right(outcome(program))

    every_program_is_right()


def long_run(ranks):
    """How many new ones to draw. The simulated device is several times slower."""
    return 2000 if ranks.device == "cpu" else 300
