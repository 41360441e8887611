"""Gathering whole parameters between passes, for `unshard()` and `unsharded()`."""

from contextlib import nullcontext
from functools import partial

from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.unit import Unit
from fsdp_impl.ops.gather import STORED
from fsdp_impl.runtime.passes import Passes
from fsdp_impl.runtime.views import UnshardedView


def unshard(passes: Passes, units: list[Unit], *, scoped: bool) -> UnshardedView:
    """Show the user the whole parameters of `units`. Every rank must call it."""
    view = UnshardedView(passes.structure, units, scoped)
    missing = {param for param in view.params if param not in passes.views.shown}
    wholes: dict[ShardedParam, Tensor] = {}
    with internals.bookkeeping():
        passes.lender.settle()
        passes.residency.invalidate()
        with passes.unsharding() if missing else nullcontext():
            for bucket in (b for b in view.buckets if not missing.isdisjoint(b.params)):
                gathered = passes.gather(bucket, STORED if scoped else "").wholes
                wholes.update((p, gathered[p.position]) for p in bucket.params if p in missing)
        passes.views.show(view, wholes, partial(_take_gradient, passes))
        passes.allow_solo(not (scoped or passes.channel.is_alone))
    return view


def _take_gradient(passes: Passes, param: ShardedParam, gradient: Tensor) -> None:
    bucket = passes.structure.part_of[param].bucket
    passes.current_backward().receive(bucket, [param], [gradient.to(bucket.kind.compute)])
