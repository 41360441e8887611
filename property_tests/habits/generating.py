"""Hypothesis strategies for models with habits. Each choice shrinks towards its plainest value."""

from dataclasses import replace
from functools import cache

from hypothesis import strategies as st

from property_tests.habits import program as p
from property_tests.habits.habits import HABITS, TRANSFORMS, WRAPPERS
from property_tests.habits.losses import LOSSES
from property_tests.programs.generating import SIZES, hosts, mostly, some, sometimes

_BY_HAND = {"by_hand_keeping", "by_hand_saving"}

# The wrappers in which a habit is not right in one process.
_NOT_IN = {
    "parametrizes_for_one_call": _BY_HAND,  # it hides the weight's earlier uses from autograd.grad
    "freezes_it_for_one_call": _BY_HAND,  # this one is, but is due a refusal
    "takes_a_gradient": {"checkpoint"},  # torch.func.grad refuses saved-tensor hooks
    "hooks_add_up_its_tiles": {"tiled"},
    "shares_a_gradient_that_is_scaled": {"tiled", *_BY_HAND},
    "decays_it_in_a_backward": {"tiled", "by_hand_saving"},
}

# Those that `torch.func` can transform.
_FUNCTIONAL = (
    "linear",
    "marks_it_once",
    "asks_for_its_type",
    "finds_it_by_identity",
    "sums_all_parameters",
    "keeps_a_reference",
    "reads_a_neighbour",
    "keeps_a_neighbours_weight",
    "swaps_it_for_one_call",
    "runs_a_neighbours_child_with_it",
    "maps_over_rows",
)


def _right_in_one_process(layer):
    if layer.around in _BY_HAND and layer.inside in ("reentrant", "tiled"):
        layer = replace(layer, inside="nothing")  # `autograd.grad` cannot reenter
    wrappers = {layer.around, layer.inside}
    habits = tuple(name for name in layer.habits if wrappers.isdisjoint(_NOT_IN.get(name, ())))
    return replace(layer, habits=habits or ("linear",))


def _layers(habits, wrappers):
    return st.builds(
        p.Layer,
        habits=st.lists(st.sampled_from(habits), min_size=1, max_size=4, unique=True).map(tuple),
        around=wrappers,
        inside=wrappers,
        is_unit=mostly(True, False),
        reshard=st.sampled_from([None, True, None, True, False]),
        frozen=sometimes,
        tied_to_first=sometimes,
    ).map(_right_in_one_process)


steps = st.builds(
    p.Step,
    forwards=mostly(1, 2),
    microbatches=mostly(1, 2),
    syncs_early=st.booleans(),
    evaluates_first=sometimes,
    keeps_loss=st.booleans(),
    saves=st.sampled_from([False] * 7 + [True]),
)


@cache
def programs(mesh, device="cpu"):
    def of(layers, transforms):
        return st.builds(
            p.Program,
            layers=some(layers, 3, 1),
            steps=some(steps, 3, 2),
            transform=st.sampled_from(transforms),
            loss=st.just("reads_no_weight") | st.sampled_from(list(LOSSES)),
            head_is_tied=sometimes,
            mesh=st.just(mesh),
            transport=st.sampled_from(["direct", "collective"]),
            sizes=st.sampled_from(SIZES),
            hosts=hosts,
            offload=sometimes,
        )

    wrappers = st.just("nothing") | st.sampled_from(list(WRAPPERS))
    called = of(_layers(list(HABITS), wrappers), ["nothing"])
    # The simulated device has no forward-mode differentiation.
    transforms = [name for name in TRANSFORMS if (name, device) != ("jvp", "sim")]
    transformed = of(_layers(_FUNCTIONAL, st.just("nothing")), transforms)
    return st.sampled_from([called] * 7 + [transformed]).flatmap(lambda chosen: chosen)
