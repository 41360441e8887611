"""The reference: a `fully_shard` that shards nothing. It shares no code with the engine.

Every rank keeps whole weights. After each backward the new gradients are added with plain
all-reduces, and only then handed to autograd, so that hooks see what one process's would. Ranks
may use different parameters, and whether gradient sync is on makes no difference.
"""

from fsdp_impl.harness.scripts.reference.casting import register_fsdp_forward_method
from fsdp_impl.harness.scripts.reference.gradients import Reducer
from fsdp_impl.harness.scripts.reference.modules import tell_whereabouts
from fsdp_impl.harness.scripts.reference.weights import (
    fully_shard,
    join_draws,
    load_weights,
    seeds_differ,
    unsharded,
)

__all__ = [
    "Reducer",
    "fully_shard",
    "join_draws",
    "load_weights",
    "register_fsdp_forward_method",
    "seeds_differ",
    "tell_whereabouts",
    "unsharded",
]
