"""Showing the user whole parameters between passes."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial

from torch import Tensor, nn

from fsdp_impl._torch import engine as internals
from fsdp_impl.agreement import copy_first_rank
from fsdp_impl.errors import FSDPError
from fsdp_impl.runtime.gather import STORED
from fsdp_impl.runtime.slot import Slot
from fsdp_impl.runtime.tree import Tree
from fsdp_impl.runtime.unit import Unit


class Exposure:
    """The parameters of some units, gathered. Making one takes every rank."""

    def __init__(self, tree: Tree, units: Iterable[Unit], *, scoped: bool) -> None:
        """A `scoped` one is `unsharded`'s: stored dtypes, and passes that need no other rank.

        The other kind is `unshard`'s: compute dtypes, and it ends by itself as FSDP2's does.
        """
        self.tree, self.units, self.scoped = tree, list(units), scoped
        parts = dict.fromkeys(part for unit in self.units for part in tree.parts_of[unit])
        buckets = dict.fromkeys(part.bucket for part in parts)
        self.slots = [slot for bucket in buckets for slot in bucket.slots]
        self._versions: dict[Slot, int] = {}  # of the slots that no outer exposure shows already
        shown: dict[Slot, Tensor] = {}
        with internals.bookkeeping():
            tree.residency.clear()
            missing = any(slot.exposed is None for slot in self.slots)
            with tree.gathering() if missing else nullcontext():
                for bucket in buckets:
                    if any(slot.exposed is None for slot in bucket.slots):
                        wholes = tree.gather(bucket, STORED if scoped else "").wholes
                        shown.update(zip(bucket.slots, wholes, strict=True))
            for slot, whole in shown.items():
                slot.exposed = self._as_parameter(slot, whole)
                self._versions[slot] = internals.version_of(slot.exposed)
        self._made_self_sufficient = set(self.units) - tree.self_sufficient if scoped else set()
        tree.self_sufficient |= self._made_self_sufficient
        tree.exposures.append(self)

    def write_back(self) -> None:
        """The first rank's values win, as they do when a model is sharded."""
        with internals.bookkeeping():
            for slot in self.slots:
                assert slot.exposed is not None
                whole = slot.whole_from(slot.exposed.detach())
                if not slot.bucket.kind.local:
                    copy_first_rank(whole, slot.unit.mesh, slot.name)
                slot.local.copy_(slot.layout.shard(whole, slot.rank))

    def after_pass(self, backward: bool) -> None:
        stays = self.units[0].reshard_after_forward is False and not backward
        if not (self.scoped or stays):
            self.end()

    def end(self) -> None:
        written = [
            slot.name
            for slot, version in self._versions.items()
            if slot.exposed is not None and internals.version_of(slot.exposed) != version
        ]
        for slot in self._versions:
            slot.exposed = None
        self.tree.self_sufficient -= self._made_self_sufficient
        self.tree.exposures.remove(self)
        if self.scoped:
            self.tree.residency.clear()
        elif written:
            raise FSDPError(
                f"{written[0]} was written to after unshard(), and its shards would never learn "
                "of it. Make such changes inside fsdp_impl.unsharded(model, writeback=True)."
            )

    def _as_parameter(self, slot: Slot, whole: Tensor) -> Tensor:
        weight = slot.weight_from(whole.clone() if whole is slot.local else whole)
        param = nn.Parameter(weight, requires_grad=slot.param.requires_grad)
        vars(param).update(internals.user_attributes(slot.param))
        if param.requires_grad:
            param.register_post_accumulate_grad_hook(partial(_pass_gradient_on, self.tree, slot))
        return param


def _pass_gradient_on(tree: Tree, slot: Slot, exposed: Tensor) -> None:
    """A loss may use an exposed parameter directly, outside any forward."""
    gradient, exposed.grad = exposed.grad, None
    if gradient is not None:
        with internals.bookkeeping():
            tree.backward().receive([slot], [gradient.to(slot.bucket.kind.compute)])
