"""A root's side of a loss that reads its weights after the forward, as fused cross-entropy does.

[Note: Weights in a loss]
FSDP2 leaves the root's weights whole from a forward until its backward, and programs rely on that.
So in that time a module gives, by name, the `Weight` of such a parameter. The loss then uses a real
leaf, and autograd brings its gradient to the model's backward. `parameters()` still yields shards.
After an evaluation, which has no backward, the same holds under `no_grad` alone.

A loss may have backwards of its own, one for each chunk, and ranks may have different numbers of
chunks. So a gradient that reaches such a weight opens no pass. It stays in the weight's `.grad`
until the model's backward takes it, or until the shards are looked at. It cannot wait if the shard
has hooks, or if the model's output is of a kind whose backward would go unnoticed.

A loss can also be given a *shard*: that of another unit, or one from `parameters()`. Where that
meets data, `resting/gathering.py` borrows the forward's whole through a `_Param`.
"""

from __future__ import annotations

import weakref
from collections.abc import KeysView
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor, nn

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.structure import Structure
from fsdp_impl.resting import running
from fsdp_impl.resting.tensor import can_rest
from fsdp_impl.runtime.arrivals import Arrivals
from fsdp_impl.runtime.backward import Backward
from fsdp_impl.runtime.residency import Residency
from fsdp_impl.runtime.views import Views


class Root(Protocol):
    """What a `Lender` needs of `Passes`."""

    structure: Structure
    residency: Residency
    arrivals: Arrivals
    views: Views

    @property
    def at_rest(self) -> bool:
        """Whether no pass is running or opening."""

    @property
    def awaits_backward(self) -> bool:
        """Whether a forward's backward is still to come, or under way."""

    @property
    def backward_is_open(self) -> bool:
        """Whether gradients that are received now will be reduced."""

    def current_backward(self) -> Backward:
        """The open backward, which begins now if there is none."""

    def suspend(self) -> None:
        """Close the open pass, which goes on when it is needed again."""

    def add_unreduced(self, param: ShardedParam, gradient: Tensor) -> None:
        """Add this rank's whole gradient to `.grad`."""

    def note_write(self, param: ShardedParam) -> None:
        """Its shard has been written to."""

    def take_stray_gradients(self) -> None:
        """Do so with what is in the weights' `.grad`."""


class _LastForward:
    """A `LastForward`."""

    def __init__(self) -> None:
        self.records: weakref.WeakSet[running.Forgettable] = weakref.WeakSet()


class Lender:
    """A `RunningModel`. See [Note: Weights in a loss]."""

    def __init__(self, passes: Root) -> None:
        self.passes: Root = weakref.proxy(passes)
        # A loop over the running models holds only this, and needs the rest to stay too.
        self._root = passes.structure.root
        self.serial = passes.structure.root.serial
        self.last_forward: running.LastForward | None = None
        self.awaits_backward = False
        self._hears_of_backward = False  # whether a hook on the forward's output will open it
        self._lent: set[ShardedParam] = set()
        # After an evaluation. They show a write through `to_local()`, which the DTensor's do not.
        self._shard_versions: dict[ShardedParam, int] = {}
        self._read_by_compiled: set[ShardedParam] = set()
        running.models.add(self)

    def note_forward(self, *, is_running: bool) -> None:
        """While one is, the model hears of the writes that it makes to shards."""
        (running.in_forward.add if is_running else running.in_forward.discard)(weakref.ref(self))

    def open(self, *, differentiable: bool, hooked: bool) -> None:
        """A forward has ended. One with no graph leaves an earlier one waiting for its backward."""
        self.note_forward(is_running=False)
        self.forget_formulas()
        self.last_forward = _LastForward()
        if differentiable:
            self.awaits_backward, self._hears_of_backward = True, hooked
        params = [] if self.awaits_backward else self.passes.structure.params
        versions = internals.versions_of(each.read(params, "local"))
        self._shard_versions = dict(zip(params, versions, strict=True))
        running.with_wholes.add(self)
        for param in self._read_by_compiled:
            self.weight_of(param)

    def close(self) -> None:
        """Take the last forward's wholes for out of date."""
        self.forget_formulas()
        self.last_forward, self.awaits_backward, self._lent = None, False, set()
        if not (self.passes.residency.has_copies() or self.passes.awaits_backward):
            running.with_wholes.discard(self)

    def forget_formulas(self) -> None:
        """Those that only the last forward's wholes were of use to."""
        while self.last_forward and self.last_forward.records:
            self.last_forward.records.pop().forget()

    @property
    def loss_may_follow(self) -> bool:
        """Whether this is a time at which modules give their weights. It is so on all ranks."""
        evaluates = self.last_forward is not None and not torch.is_grad_enabled()
        return self.awaits_backward or evaluates

    def has(self, param: ShardedParam) -> bool:
        """Whether the last forward has left the weight of `param` for a loss."""
        bucket = self.passes.structure.part_of[param].bucket
        if not (param.unit.stays_whole and self.passes.residency.has(bucket, param)):
            return False
        return self._shard_versions.get(param) in (None, internals.version_of(param.local))

    @internals.outside_compiler
    def weight_of(self, param: ShardedParam) -> Tensor:
        """The weight, for a loss. If that is not there, the shard."""
        if self.last_forward is None or not self.has(param):
            return param.dtensor
        self.note_lent(param)
        bucket = self.passes.structure.part_of[param].bucket
        with internals.bookkeeping():
            return self.passes.residency.weight_for_loss(bucket, param)

    def note_lent(self, param: ShardedParam) -> None:
        """Its weight is in use between passes, where it may be written to or get a gradient."""
        self._lent.add(param)
        running.with_wholes.add(self)
        running.unsettled.add(weakref.ref(self))

    def note_compiled_read(self, param: ShardedParam) -> None:
        """Compiled code will read the weight unseen, so lend it after every forward."""
        self._read_by_compiled.add(param)
        self.weight_of(param)

    def postpones(self, param: ShardedParam) -> bool:
        """Whether a gradient that has reached the weight can wait for the model's backward."""
        if not (param in self._lent and self.awaits_backward and self._hears_of_backward):
            return False
        running.unsettled.add(weakref.ref(self))
        return True

    def settle(self) -> None:
        """Bring to the shards what a loss has written to the weights, and their gradients."""
        if self._lent and self.passes.at_rest:
            self.passes.residency.settle_writes()
            self.passes.take_stray_gradients()

    @property
    def at_rest(self) -> bool:
        """Whether no pass is running or opening."""
        return self.passes.at_rest

    def put_to_rest(self, modules: set[nn.Module]) -> bool:
        """Have those of `modules` that are its own hold their shards. False if a pass is open."""
        by_unit = self.passes.structure.index.modules
        if all(map(modules.isdisjoint, by_unit.values())):
            return True
        if self.at_rest:
            self.settle()
            for unit in by_unit if self.passes.views.shown else ():
                unit.modules[0].reshard()  # type: ignore[operator]
        return self.at_rest

    def make_way(self) -> None:
        """Suspend its backward, if autograd has come to the model."""
        if self.passes.backward_is_open and self.passes.arrivals.has_joined:
            with internals.bookkeeping():
                self.passes.suspend()

    def find(self, memory: running.Memory) -> _Param | None:
        """This root's parameter whose shard lies in `memory`."""
        param = self._by_memory.get(memory)
        found = param is not None and running.memory_of(param.dtensor) == memory
        return _Param(self, param) if param and found else None

    @property
    def memories(self) -> KeysView[running.Memory]:
        """Where its shards lie."""
        return self._by_memory.keys()

    @cached_property
    def _by_memory(self) -> dict[running.Memory, ShardedParam]:
        params = self.passes.structure.params
        return {running.memory_of(p.dtensor): p for p in params if can_rest(p.dtensor)}


@dataclass(frozen=True)
class _Param:
    """A `RunningParam`."""

    model: Lender
    param: ShardedParam

    @property
    def parameter(self) -> Tensor:
        return self.param.dtensor

    @property
    def is_gathered(self) -> bool:
        passes, param = self.model.passes, self.param
        is_the_roots = self._can_lend and param.unit is passes.structure.root
        return is_the_roots and passes.residency.has(passes.structure.part_of[param].bucket, param)

    @property
    def is_rounded(self) -> bool:
        return self.param.compute_dtype != self.param.dtensor.dtype

    def reduction(self) -> tuple[tuple[int, ...], float]:
        param = self.param
        if param.unit.storage == "per_rank":
            return (), 1
        factor = self.model.passes.structure.options.divide_factors().get(param.unit)
        return param.data_dims, factor or param.mesh.size

    def whole(self) -> Tensor | None:
        passes, param = self.model.passes, self.param
        if not self._can_lend:
            return None
        bucket, clock = passes.structure.part_of[param].bucket, passes.residency.clock
        with internals.bookkeeping():
            wholes, versions, *_ = passes.residency.gathered_again(bucket, clock, clock)
        is_current = versions[param.position] == internals.version_of(param.dtensor)
        return wholes[param.position].detach() if is_current else None

    def note_write(self) -> None:
        self.model.passes.note_write(self.param)
        self.model.close()

    def take(self, gradient: Tensor, *, lent: bool) -> bool:
        passes, param = self.model.passes, self.param
        if param.model_parallel or not passes.awaits_backward:
            return False
        bucket = passes.structure.part_of[param].bucket
        if passes.backward_is_open or passes.arrivals.is_reached():
            may_round = lent or passes.structure.options.reproducible
            if gradient.dtype != bucket.kind.compute and not may_round:
                return False  # it would lose what the caller has paid for
            with internals.bookkeeping():
                own = gradient.to(bucket.device, bucket.kind.compute, copy=True)
                passes.current_backward().receive(bucket, [param], [own])
            return True
        # The loss has a backward of its own, perhaps for each chunk. The model's is still to come.
        hooked = internals.needs_autograd(param.dtensor)
        if hooked or not (lent and bucket.shard_wire and internals.backward_fills_every_grad()):
            return False
        passes.add_unreduced(param, gradient)
        return True

    @property
    def _can_lend(self) -> bool:
        """A forward has only a part of a tensor-parallel parameter, and a subclass may convert."""
        is_plain = self.param.model_parallel is None and type(self.param.local) is Tensor
        return self.model.last_forward is not None and is_plain
