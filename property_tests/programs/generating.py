"""Hypothesis strategies for programs. Each choice shrinks towards its first, plainest value."""

from functools import cache

from hypothesis import strategies as st

from property_tests.programs import program as p

# Bytes at which the engine sends a weight alone, merges units and keeps them: its own, those that
# treat all weights as large, and those that put some of a program's weights on each side.
SIZES = [None, (0, 0, 0), (150, 600, 500), (150, 0, 500), (1000, 300, 0)]


def mostly(usual, *others):
    """`usual` about three times in four."""
    return st.sampled_from([usual] * 3 * len(others) + list(others))


@cache  # Hypothesis validates each new strategy, which takes longer than running the program.
def some(strategy, most, least=0):
    return st.lists(strategy, min_size=least, max_size=most).map(tuple)


index = st.integers(0, 7)
sometimes = mostly(False, True)
hosts = st.sampled_from(["0000", "0011", "0011", "0011", "0123", "0001"])
checkpoints = mostly(None, "plain", "reentrant")
detour = st.builds(
    p.Detour,
    layer=st.just(0) | index,
    operations=some(index, 5),
    rank=st.sampled_from([0, 1, 2, 3, None]),
)


@cache
def weights(float32):
    kinds = ["gain", "matrix", "bias", "scalar", "columns", "transposed", "channels_last"]
    return st.builds(
        p.Weight,
        kind=st.sampled_from(kinds),
        rows=st.sampled_from([5, 1, 2, 12, 7, 0]),
        float32=float32,
        frozen=sometimes,
        tied_to=mostly(None, *range(6)),
    )


@cache
def layers(shards, float32):
    subgroups = [size for size in range(2, shards) if shards % size == 0]
    return st.builds(
        p.Layer,
        parent=st.just(0) | index,
        weights=st.sampled_from([1, 1, 1, 0]).flatmap(lambda n: some(weights(float32), 3, n)),
        reads=mostly(0, 2).flatmap(lambda most: some(index, most)),
        unit=st.sampled_from(["own", "own", "own", "none", "listed"]),
        reshard=st.sampled_from([None, True, False, *subgroups]),
        compute_float32=float32,
        checkpoint_around=checkpoints,
        checkpoint_inside=checkpoints,
        returns=mostly("tensor", "view", "object"),
    )


@cache
def actions(detours):
    backward = st.builds(
        p.Backward,
        detours=detours,
        losses=st.sampled_from(["newest", "oldest", "all"]),
        sync=st.sampled_from(["on", "on", "on", "off", "off", "no_all_reduce"]),
        retain=sometimes,
    )
    careless = st.sampled_from([False] * 9 + [True])
    step = st.builds(p.Step, zero_grad=mostly(True, False), careless=careless)
    others = [
        st.builds(p.Forward, detours=detours),
        st.builds(p.Evaluate, detours=detours, inference_mode=sometimes),
        st.builds(p.ZeroGrad, set_to_none=st.booleans()),
        st.builds(p.Clip, order=st.sampled_from(["2", "inf", "1"]), careless=careless),
        st.builds(p.Raise, detours=detours, layer=index, in_backward=st.booleans()),
        st.builds(p.Toggle, weight=index),
        st.just(p.Save()),
    ]
    return st.sampled_from([backward] * 5 + [step] * 2 + others).flatmap(lambda chosen: chosen)


@st.composite
def programs(draw, mesh):
    reduction, reproducible = draw(
        st.sampled_from(
            [("mean", False), ("sum", False), ("sum", True), ("mean", False), ("mean", True)]
        )
    )
    # Most programs stay in float64, where the bound is tight.
    float32 = sometimes if draw(sometimes) else st.just(False)
    return p.Program(
        layers=draw(some(layers(mesh[-1], float32), 7, least=draw(st.integers(1, 4)))),
        actions=draw(some(actions(some(detour, 3)), 14, least=draw(st.integers(1, 8)))),
        mesh=mesh,
        transport=draw(st.sampled_from(["direct", "collective"])),
        sizes=draw(st.sampled_from(SIZES)),
        hosts=draw(hosts),
        reduction=reduction,
        reproducible=reproducible,
        foreach=draw(st.booleans()),
        anchor=draw(st.sampled_from(["input", "first", "last"])),
    )
