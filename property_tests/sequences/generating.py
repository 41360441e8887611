"""Hypothesis strategies for sequences. Each choice shrinks towards its first, plainest value."""

from hypothesis import strategies as st

from property_tests.programs.generating import mostly, some
from property_tests.sequences import operations
from property_tests.sequences.sequence import Sequence, Step

SHAPES = [(5, 3), (4, 4), (1, 3), (2, 5), (7, 2), (3, 1), (12, 6), (6, 2, 3), (3, 3, 1)]
KINDS = [operations.WRITES, operations.RESULTS, operations.ALIASES | operations.VIEWS]

tensors = st.just(0) | st.integers(0, 7)
names = st.one_of([st.sampled_from(list(kind)) for kind in KINDS])
steps = st.builds(Step, operation=names, x=tensors, y=tensors, n=st.integers(0, 4))


def sequences(mesh):
    return st.builds(
        Sequence,
        steps=st.integers(1, 8).flatmap(lambda least: some(steps, 12, least)),
        shape=st.sampled_from(SHAPES),
        mesh=st.just(mesh),
        shard_dim=mostly(0, 1),
        synced=mostly(True, False),
    )
