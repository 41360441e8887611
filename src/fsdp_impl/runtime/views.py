"""Showing the user whole parameters between passes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fsdp_impl import quantised
from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.handshake import copy_first_rank
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.structure import Structure
from fsdp_impl.model.table import SHOWN_FOR
from fsdp_impl.model.unit import Unit
from fsdp_impl.runtime.streams import HomeStream, Shared

STANDS_IN_FOR = "_fsdp_impl_stands_in_for"  # on a shown parameter: the name of the sharded one

GradientTaker = Callable[[ShardedParam, Tensor], None]


class UnshardedView:
    """Some units whose parameters are shown whole.

    A `scoped` one is `unsharded`'s: it has stored dtypes, and its passes are solo. The other kind
    is `unshard`'s: it has compute dtypes, and ends by itself as FSDP2's does.
    """

    def __init__(self, structure: Structure, units: list[Unit], scoped: bool) -> None:
        self.units, self.scoped = units, scoped
        self.buckets = list(dict.fromkeys(p.bucket for u in units for p in structure.parts_of[u]))
        holders = (holder for unit in units for holder in structure.index.holders[unit])
        # A pass needs no other rank only if it finds whole buckets.
        groups = (
            (b.params for b in self.buckets) if scoped else (h.params.values() for h in holders)
        )
        self.params = list(dict.fromkeys(param for group in groups for param in group))


class _AtStart(NamedTuple):
    """A shown parameter as it was when its view opened."""

    version: int
    shard_version: int
    trainable: bool


class Views:
    """The open views of one root. Each has the parameters that no earlier one showed already."""

    def __init__(self, home: HomeStream) -> None:
        self._home = home
        self._shared: dict[UnshardedView, Shared | None] = {}
        self.shown: dict[ShardedParam, Tensor] = {}
        self.open: dict[UnshardedView, dict[ShardedParam, _AtStart]] = {}
        self.solo_units: set[Unit] = set()  # those inside `unsharded`, which need no other rank

    def show(
        self, view: UnshardedView, wholes: dict[ShardedParam, Tensor], take: GradientTaker
    ) -> None:
        """Open `view`. `take` gets the gradients of a loss that uses a shown parameter directly."""
        shown = {param: _as_parameter(param, whole, take) for param, whole in wholes.items()}
        self.shown.update(shown)
        self._shared[view] = self._home.share([each.detach() for each in shown.values()])
        version = internals.version_of
        self.open[view] = {
            param: _AtStart(version(each), version(param.dtensor), each.requires_grad)
            for param, each in shown.items()
        }
        self._find_solo_units()

    def shows(self, bucket: Bucket) -> bool:
        """Whether all of its parameters are shown."""
        return all(map(self.shown.__contains__, bucket.params))

    def _find_solo_units(self) -> None:
        self.solo_units = {unit for view in self.open if view.scoped for unit in view.units}

    def use_on_current_stream(self) -> None:
        """Make it safe for the current stream to read what is shown."""
        for shared in filter(None, self._shared.values()):
            shared.use_on_current_stream()

    def write_back(self, params: list[ShardedParam]) -> None:
        """Copy the first rank's values into the shards, as sharding a model does."""
        with internals.bookkeeping():
            for param in params:
                whole = param.whole_from(self.shown[param].detach())
                if param.unit.storage != "per_rank":
                    copy_first_rank(whole, param.mesh, param.name)
                param.local.copy_(param.layout.shard(whole, param.rank))

    def after_pass(self, *, backward: bool) -> None:
        """End the views of `unshard` that FSDP2 would end here."""
        for view in list(self.open):
            if not view.scoped and (backward or view.units[0].reshard_after_forward is not False):
                self.end(view)

    def end(self, view: UnshardedView, *, compare: bool = False) -> None:
        """Close `view`. `compare` finds writes through `.data` too, and waits for the device."""
        written = []
        del self._shared[view]
        at_starts = self.open.pop(view)
        self._find_solo_units()
        for param, at_start in at_starts.items():
            shown = self.shown.pop(param)
            if shown.requires_grad != at_start.trainable:
                param.dtensor.requires_grad_(shown.requires_grad)
            if not view.scoped and _was_written(param, shown, at_start, compare):
                written.append(param.name)
        if written:
            raise FSDPError(
                f"{written[0]} was written to after unshard(), and its shards would never learn "
                "of it. Make such changes inside fsdp_impl.unsharded(model, writeback=True)."
            )


def _was_written(param: ShardedParam, shown: Tensor, at_start: _AtStart, compare: bool) -> bool:
    if internals.version_of(shown) != at_start.version:
        return True
    updated = internals.version_of(param.dtensor) != at_start.shard_version
    if not compare or updated or param.extended or param.local.is_meta:
        return False
    ours = param.layout.shard(param.whole_from(shown.detach()), param.rank)
    stored = param.local.to(ours)
    return not (torch.equal(ours, stored) or torch.allclose(ours, stored, 0, 0, equal_nan=True))


def _as_parameter(param: ShardedParam, whole: Tensor, take: GradientTaker) -> Tensor:
    weight = param.weight_from(whole.clone() if whole is param.local else whole)
    shown = nn.Parameter(weight, requires_grad=param.dtensor.requires_grad)
    marks = {STANDS_IN_FOR: param.name, SHOWN_FOR: id(param.dtensor)}
    vars(shown).update(internals.user_attributes(param.dtensor), **marks)
    if shown.requires_grad:
        shown.register_post_accumulate_grad_hook(partial(_pass_gradient_on, take, param))
    return quantised.as_packed(shown) if param.packed else shown


def _pass_gradient_on(take: GradientTaker, param: ShardedParam, shown: Tensor) -> None:
    gradient, shown.grad = shown.grad, None
    if gradient is not None:
        with internals.bookkeeping():
            take(param, gradient)
