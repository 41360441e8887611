"""Hypothesis strategies for models with habits. Each choice shrinks towards its plainest value."""

from hypothesis import strategies as st

from property_tests.habits import program as p
from property_tests.habits.habits import HABITS, WRAPPERS
from property_tests.programs.generating import SIZES, mostly, some, sometimes

wrappers = st.just("nothing") | st.sampled_from(list(WRAPPERS))


def _runs_in_one_process(layer):
    """`autograd.grad` cannot reenter, and parametrizing hides a weight's earlier uses from it."""
    reenters = "by_hand" in layer.around and layer.inside == "reentrant"
    by_hand = "by_hand" in layer.around + layer.inside
    return not reenters and not (by_hand and "parametrizes_for_one_call" in layer.habits)


def _is_not_due_a_refusal(layer):
    by_hand = "by_hand" in layer.around + layer.inside
    return not (by_hand and "freezes_it_for_one_call" in layer.habits)


layers = st.builds(
    p.Layer,
    habits=st.lists(st.sampled_from(list(HABITS)), min_size=1, max_size=4, unique=True).map(tuple),
    around=wrappers,
    inside=wrappers,
    is_unit=mostly(True, False),
    reshard=mostly(None, True, False),
    frozen=sometimes,
    tied_to_first=sometimes,
).filter(lambda layer: _runs_in_one_process(layer) and _is_not_due_a_refusal(layer))

steps = st.builds(
    p.Step,
    forwards=mostly(1, 2),
    microbatches=mostly(1, 2),
    syncs_early=st.booleans(),
    evaluates_first=sometimes,
    keeps_loss=st.booleans(),
)


def programs(mesh):
    return st.builds(
        p.Program,
        layers=some(layers, 3, 1),
        steps=some(steps, 3, 2),
        mesh=st.just(mesh),
        transport=st.sampled_from(["direct", "collective"]),
        sizes=st.sampled_from(SIZES),
        offload=sometimes,
    )
