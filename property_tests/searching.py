"""Drawing programs of any kind, and requiring that each comes out right on real ranks."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings

from fsdp_impl.harness.adapters import FsdpImplAdapter
from fsdp_impl.harness.cases.catalogue import FLOAT64
from fsdp_impl.harness.cases.judging import Verdict, judge
from fsdp_impl.harness.records import Piece
from property_tests.programs.running import Pools


def to_the_last_bits(program, endings, expected):
    return judge(endings, expected, FLOAT64)


def drifted(endings):
    """The verdict if ranks that hold the same part of a recorded tensor differ in a bit."""
    first = {}
    for rank, records in enumerate(endings):
        for name, piece in records.items():
            if isinstance(piece, Piece):
                bits = piece.local.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
                other, theirs = first.setdefault((name, _part(piece, rank)), (rank, bits))
                if bits != theirs:
                    return Verdict("wrong", f"{name} differs between replicas {other} and {rank}")
    return None


def _part(piece, rank):
    place = np.argwhere(np.array(piece.ranks) == rank)[0] if piece.dims else ()
    return tuple(at for at, dim in zip(place, piece.dims, strict=True) if dim is not None)


def save(run, model, optimizer):
    """Write a checkpoint, which fails if the replicas have drifted. Returns its path."""
    path = run.folder / ("of one process" if run.mesh is None else "of the ranks")
    run.adapter.save(path, model, optimizer)
    return path


def outcome_fixture(play, verdict=to_the_last_bits):
    """A fixture: a function from a program, which `play` carries out, to its verdict.

    Beside `verdict`, replicas must agree bit for bit in all that was recorded.
    """

    @pytest.fixture(scope="module")
    def outcome(ranks):
        pools = Pools(ranks, play)

        def run(program, engine=FsdpImplAdapter):
            found = None
            try:
                endings, expected = pools.run(program, engine)
                found = verdict(program, endings, expected)
                if not found.endings:  # no rank has failed
                    found = drifted(endings) or found
            finally:
                if found is None or found.endings or engine is not FsdpImplAdapter:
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
