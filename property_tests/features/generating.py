"""Hypothesis strategies for combinations. Each choice shrinks towards its first, plainest value."""

from functools import cache

import torch
from hypothesis import strategies as st

from property_tests.features import program as p
from property_tests.features.optimizers import OPTIMIZERS
from property_tests.features.playing import REFUSALS, WRITES
from property_tests.programs.generating import SIZES, hosts, mostly, some, sometimes

_OLDER_TORCH = torch.__version__ < "2.13"

paths = st.none() | st.integers(0, 99)
backward = st.builds(
    p.Backward,
    paths=paths,
    sync=mostly("on", "off", "off", "no_all_reduce"),
    # Older torch cannot add a penalty's gradient to an unreduced one.
    penalty=st.none() if _OLDER_TORCH else mostly(None, "before", "after"),
)
step = st.builds(p.Step, clip=mostly(None, "engine", "by_hand"), zero_grad=mostly(True, False))
streams = ["drained", "left_early", "around_a_backward", "beside_a_backward"]
others = [
    st.builds(p.Evaluate, paths=paths, alone=sometimes),
    st.builds(p.Stream, st.sampled_from(streams), st.sampled_from([1 << 20, 1500, 600])),
    st.builds(p.Save, st.sampled_from(["checkpoint", "asynchronous", "whole", "state_dict"])),
    *[st.builds(p.RollBack, save=st.integers(0, 2), anew=sometimes)] * 2,
    st.builds(p.Write, st.sampled_from(list(WRITES)), st.integers(0, 1)),
    st.just(p.Unfreeze()),
    st.builds(p.Raise, st.booleans()),
    st.builds(p.Mistake, st.sampled_from(list(REFUSALS))),
]
actions = st.sampled_from([backward] * 5 + [step] * 3 + others).flatmap(lambda chosen: chosen)


def _is_not_due_a_refusal(program):
    """The DTensors of older torch cannot run Adafactor, which then asks for `shard_optimizer`."""
    return not (_OLDER_TORCH and program.optimizer == "adafactor" and not program.shard_optimizer)


@cache
def programs(mesh):
    subgroups = [size for size in range(2, mesh[-1]) if mesh[-1] % size == 0]
    return st.builds(
        p.Program,
        actions=st.integers(1, 8).flatmap(lambda least: some(actions, 12, least)),
        optimizer=st.sampled_from(list(OPTIMIZERS)),
        shard_optimizer=st.sampled_from([None, "plain", "vouched", "offloaded"]),
        keep_gathered=st.sampled_from([None, None, 1 << 20, 400, "auto", 0]),
        masters=st.booleans(),
        frozen=st.booleans(),
        reshard=st.sampled_from([None, True, False, *subgroups]),
        offload=sometimes,
        reproducible=sometimes,
        mesh=st.just(mesh),
        transport=st.sampled_from(["direct", "collective"]),
        sizes=st.sampled_from(SIZES),
        hosts=hosts,
    ).filter(_is_not_due_a_refusal)
