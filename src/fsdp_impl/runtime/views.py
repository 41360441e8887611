"""Showing the user whole parameters between passes."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.agreement import copy_first_rank
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.unit import Unit
from fsdp_impl.ops.gather import STORED
from fsdp_impl.runtime.passes import Tree

STANDS_IN_FOR = "_fsdp_impl_stands_in_for"  # on an exposed parameter: the name of the sharded one


class UnshardedView:
    """The parameters of some units, gathered. Making one takes every rank."""

    def __init__(self, tree: Tree, units: Iterable[Unit], *, scoped: bool) -> None:
        """A `scoped` one is `unsharded`'s: stored dtypes, and passes that need no other rank.

        The other kind is `unshard`'s: compute dtypes, and it ends by itself as FSDP2's does.
        """
        self.tree, self.units, self.scoped = tree, list(units), scoped
        parts = dict.fromkeys(part for unit in self.units for part in tree.parts_of[unit])
        buckets = dict.fromkeys(part.bucket for part in parts)
        holders = (holder for unit in self.units for holder in tree.survey.holders[unit])
        # A pass needs no other rank only if it finds whole buckets.
        groups = (b.slots for b in buckets) if scoped else (m.slots.values() for m in holders)
        self.slots = list(dict.fromkeys(slot for group in groups for slot in group))
        self._versions: dict[
            ShardedParam, int
        ] = {}  # of the slots that no outer exposure shows already
        shown: dict[ShardedParam, Tensor] = {}
        with internals.bookkeeping():
            tree.residency.clear()
            missing = {slot for slot in self.slots if slot.exposed is None}
            with tree.gathering() if missing else nullcontext():
                for bucket in buckets:
                    if not missing.isdisjoint(bucket.slots):
                        wholes = tree.gather(bucket, STORED if scoped else "").wholes
                        shown.update((s, wholes[s.position]) for s in bucket.slots if s in missing)
            for slot, whole in shown.items():
                slot.exposed = self._as_parameter(slot, whole)
                self._versions[slot] = internals.version_of(slot.exposed)
        self._trainable = {slot: slot.param.requires_grad for slot in shown}
        self._shard_versions = {slot: internals.version_of(slot.param) for slot in shown}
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

    def end(self, *, compare: bool = False) -> None:
        """With `compare`, writes through `.data` are looked for too, which waits for the device."""
        written = [slot.name for slot in self._versions if self._was_written(slot, compare)]
        for slot, was_trainable in self._trainable.items():
            if slot.exposed is not None and slot.exposed.requires_grad != was_trainable:
                slot.param.requires_grad_(not was_trainable)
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

    def _was_written(self, slot: ShardedParam, compare: bool) -> bool:
        if slot.exposed is None:
            return False
        if internals.version_of(slot.exposed) != self._versions[slot]:
            return True
        updated = internals.version_of(slot.param) != self._shard_versions[slot]
        if not compare or updated or slot.extended or slot.local.is_meta:
            return False
        ours = slot.layout.shard(slot.whole_from(slot.exposed.detach()), slot.rank)
        return not torch.allclose(ours, slot.local.to(ours), 0, 0, equal_nan=True)

    def _as_parameter(self, slot: ShardedParam, whole: Tensor) -> Tensor:
        weight = slot.weight_from(whole.clone() if whole is slot.local else whole)
        param = nn.Parameter(weight, requires_grad=slot.param.requires_grad)
        vars(param).update(internals.user_attributes(slot.param), **{STANDS_IN_FOR: slot.name})
        if param.requires_grad:
            param.register_post_accumulate_grad_hook(partial(_pass_gradient_on, self.tree, slot))
        return param


def _pass_gradient_on(tree: Tree, slot: ShardedParam, exposed: Tensor) -> None:
    """A loss may use an exposed parameter directly, outside any forward."""
    gradient, exposed.grad = exposed.grad, None
    if gradient is not None:
        with internals.bookkeeping():
            tree.backward().receive([slot], [gradient.to(slot.bucket.kind.compute)])
