"""Has torch's `FSDPMemTracker` follow this engine.

A tracker wraps FSDP2's hooks as it is entered, and so asks `fsdp2_state.py` for them. It gets inert
ones. Until it exits, the model runs with the subclasses below, which take its snapshots and say
what each buffer is for. They change nothing in what the engine gathers, holds or frees.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any, cast

from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook
from torch.utils.hooks import RemovableHandle

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.mem_tracker import AdaptedTracker, Kind, is_adapted, tracker_running
from fsdp_impl.comm.wire import Stages
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.unit import Unit, units_in
from fsdp_impl.ops import gradients
from fsdp_impl.ops.gather import Gathered
from fsdp_impl.protocol.plan import GATHER, Op
from fsdp_impl.protocol.schedule import Schedule
from fsdp_impl.runtime import call
from fsdp_impl.runtime.backward import Backward
from fsdp_impl.runtime.passes import Passes
from fsdp_impl.runtime.roots import passes_of


class _Inert:
    """For a hook of FSDP2's, its handle, and the parameters that the tracker would label itself."""

    def remove(self) -> None:
        """There is no such hook."""

    def __iter__(self) -> Iterator[Any]:
        return iter(())


def read_by_tracker(caller: FrameType) -> _Inert | None:
    """What a tracker gets for a name of FSDP2's runtime. None if `caller` is no tracker."""
    if (tracker := tracker_running(caller)) is None:
        return None
    if not is_adapted(tracker):
        _Tracking(tracker)
    return _Inert()


def is_set_by_tracker(caller: FrameType, value: Any) -> bool:
    """Whether `caller` is a tracker. A hook that it has just registered is removed."""
    if tracker_running(caller) is None:
        return False
    if isinstance(value, RemovableHandle):
        value.remove()
    return True


class _Tracking:
    """One tracker's time with a model."""

    def __init__(self, tracker: Any) -> None:
        self.tracker, self.is_active = AdaptedTracker(tracker, self._end), True
        self._units = units_in(self.tracker.model)
        self._followed: list[Passes] = []
        self.in_backward: dict[nn.Module, set[Bucket]] = {}  # with what they have yet to reduce
        for unit in self._units:
            call.watched[unit] = partial(_TrackedCall, self)
        for param in self.tracker.model.parameters():
            self.tracker.label(param, "SHARDED_PARAM")
            if param.grad is not None:
                self.tracker.label(param.grad, "SHARDED_GRAD")
        for passes in filter(None, map(passes_of, self._units)):
            self.follow(passes)

    def follow(self, passes: Passes) -> None:
        """Count what `passes` holds, now and from now on."""
        if type(passes) is Passes:
            passes.__class__, vars(passes)["tracking"] = _TrackedPasses, self
            self._followed.append(passes)
            for bucket in passes.structure.buckets:
                self.label_gradients(bucket)
                if gathered := passes.residency.current_copy(bucket):
                    self.label_weights(bucket, gathered)

    def label_weights(self, bucket: Bucket, gathered: Gathered) -> None:
        """A shard that serves as the weight stays a shard."""
        for param, whole in zip(bucket.params, gathered.wholes, strict=True):
            if whole is not param.local:
                self.tracker.label(whole, "UNSHARDED_PARAM")

    def label_gradients(self, bucket: Bucket) -> None:
        """Those in the `.grad` of its weights and of its shards."""
        with internals.without_subclass_functions():
            for grad in map(internals.grad_of_weight, bucket.weights()):
                if grad is not None:
                    self.tracker.label(grad, "UNSHARDED_GRAD")
            for param in bucket.params:
                if (grad := internals.grad_of_weight(param.dtensor)) is not None:
                    is_whole = gradients.pending(param) is gradients.Pending.ALL
                    self.tracker.label(grad, "UNSHARDED_GRAD" if is_whole else "SHARDED_GRAD")

    def begin_backward(self, module: nn.Module, buckets: list[Bucket], _: Any) -> None:
        """Autograd has come to the output of `module`."""
        if self.is_active:
            self.in_backward[module] = {bucket for bucket in buckets if bucket.trainable}
            self.tracker.pre_backward(module)

    @contextmanager
    def reducing(self, buckets: Iterable[Bucket]) -> Iterator[None]:
        """Around the start of their reductions, which ends the backward of some modules."""
        for bucket in (buckets := list(buckets)):
            self.label_gradients(bucket)
        for left in self.in_backward.values():
            left.difference_update(buckets)
        ended = [module for module, left in self.in_backward.items() if not left]
        for module in ended:
            del self.in_backward[module]
            self.tracker.snapshot(module, "BEF_POST_BW")
        yield
        for bucket in buckets:
            self.label_gradients(bucket)
        for module in ended:
            self.tracker.snapshot(module, "AFT_POST_BW")

    def labelled(self, stages: Stages[Any], reduced: Bucket | None = None) -> Stages[Any]:
        """The stages of a gather or a reduction, whose new memory counts as its buffers."""
        kind: Kind = "REDUCE_SCATTER" if reduced else "ALL_GATHER"

        def advance() -> Any:
            before, self.tracker.allocating = self.tracker.allocating, kind
            try:
                return next(stages)
            finally:
                self.tracker.allocating = before

        try:
            while True:
                yield advance()  # a variable would keep the work's buffers
        except StopIteration as stop:
            if reduced and self.is_active:
                self.label_gradients(reduced)
            return stop.value

    def _end(self) -> None:
        self.is_active = False
        for unit in self._units:
            call.watched.pop(unit, None)
        for passes in self._followed:
            passes.__class__ = Passes
            del vars(passes)["tracking"]


class _TrackedCall(call.UnitCall):
    """A call that opens its pass only in `enter`, so that the first snapshot comes before."""

    def __init__(
        self, tracking: _Tracking, unit: Unit, module: nn.Module, called: bool, inputs: Any
    ) -> None:
        self._tracking, self._unit, self._module = tracking, unit, module
        self._begin: Callable[[], None] | None = partial(
            super().__init__, unit, module, called, inputs
        )
        # As on FSDP2, a unit with no parameters of its own gets no snapshots.
        self._is_shown = called and cast(Any, module)._get_fsdp_state()._fsdp_param_group

    @internals.outside_compiler
    def enter(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        enter = partial(self._begin_and_enter, args, kwargs)
        if not self._is_shown:
            return enter()
        return self._tracking.tracker.pre_forward(self._module, enter)

    def _begin_and_enter(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        passes = passes_of(self._unit)
        is_inside = passes is not None and passes.computing
        self._tracking.follow(passes if passes and is_inside else call.current_passes(self._unit))
        cast(Callable[[], None], self._begin)()
        self._begin = None
        return super().enter(args, kwargs)

    @internals.outside_compiler
    def leave(self, output: Any) -> Any:
        if not self._is_shown:
            return super().leave(output)
        self._is_shown = False  # should this raise
        tracking, parts = self._tracking, self._passes.structure.parts_of[self._unit]
        output = tracking.tracker.post_forward(self._module, partial(super().leave, output))
        tensors = [t for t in internals.flatten(output) if isinstance(t, Tensor) and t.grad_fn]
        if tensors and not self._passes.recomputing:
            hook = partial(tracking.begin_backward, self._module, [part.bucket for part in parts])
            register_multi_grad_hook(tensors, hook, mode="any")
        return output

    @internals.outside_compiler
    def abandon(self) -> None:
        """A checkpoint ends its recomputation with an exception, too."""
        if self._begin is not None:
            return
        if self._is_shown:
            self._tracking.tracker.post_forward(self._module, super().abandon)
        else:
            super().abandon()


class _TrackedPasses(Passes):
    tracking: _Tracking

    def _open(self, *args: Any, **kwargs: Any) -> Schedule:
        schedule = super()._open(*args, **kwargs)
        info, labelled, buckets = schedule.info, self.tracking.labelled, self.structure.buckets

        def launch(op: Op) -> Stages[Any]:
            return labelled(info.launch(op), None if op.action == GATHER else buckets[op.bucket])

        def cross(op: Op) -> Stages[None] | None:
            stages = info.cross(op) if info.cross else None
            return None if stages is None else labelled(stages)

        schedule.info = replace(
            info,
            launch=launch,
            launch_pair=lambda ops: labelled(info.launch_pair(ops)),
            cross=cross if info.cross else None,
        )
        return schedule

    def gather(self, bucket: Bucket, variant: str | None = None) -> Gathered:
        gathered = super().gather(bucket, variant)
        self.tracking.label_weights(bucket, gathered)
        return gathered

    def finish_with(self, bucket: Bucket, *, even_if_empty: bool = False) -> None:
        with self.tracking.reducing([bucket]):
            super().finish_with(bucket, even_if_empty=even_if_empty)

    def _after_autograd(self, backward: Backward) -> None:
        with self.tracking.reducing(self.structure.buckets):
            super()._after_autograd(backward)
