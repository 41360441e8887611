"""A root unit with the units below it: the scope of one plan, and of one pass at a time."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.agreement import describe, digest
from fsdp_impl.comm.channel import Channel
from fsdp_impl.comm.transport import choose_transport
from fsdp_impl.comm.wire import Stages
from fsdp_impl.errors import FSDPError
from fsdp_impl.model import sameness
from fsdp_impl.model.bucket import Bucket, Part, make_buckets
from fsdp_impl.model.index import ModelIndex
from fsdp_impl.model.options import TreeOptions
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.unit import Unit
from fsdp_impl.ops import gather, gradients
from fsdp_impl.ops.gather import Gathered
from fsdp_impl.ops.offload import pin_shards
from fsdp_impl.ops.reduce import Reducer
from fsdp_impl.protocol import recovery
from fsdp_impl.protocol.plan import GATHER, Op, PlanBook
from fsdp_impl.protocol.schedule import Pass, Schedule
from fsdp_impl.runtime import outputs
from fsdp_impl.runtime.audit import Audit
from fsdp_impl.runtime.backward import Backward, accumulate_through_autograd
from fsdp_impl.runtime.graph import Graph
from fsdp_impl.runtime.residency import Residency
from fsdp_impl.runtime.streams import HomeStream

if TYPE_CHECKING:
    from fsdp_impl.runtime.views import UnshardedView

live_trees: weakref.WeakSet[Tree] = weakref.WeakSet()
_last_to_run: weakref.WeakValueDictionary[Channel, Tree] = weakref.WeakValueDictionary()


class _Report(NamedTuple):
    """What a rank tells the others when it closes a forward's schedule."""

    last: bool = False  # the forward ends, and does not just make way for another pass
    differentiable: bool = False
    large_activations: bool = False
    audited: bool = False


class Tree:
    """It is derived from the model, and made anew when the model changes."""

    def __init__(self, root: Unit) -> None:
        self.root = root
        self.survey = survey = ModelIndex(root)
        self.name = survey.names[root]
        self.index_of = {unit: index for index, unit in enumerate(survey.names)}
        self.options = TreeOptions(survey.names)
        self.slots = list(survey.slots.values())
        self.buckets = make_buckets(self.slots, survey.names)
        self.parts = [part for bucket in self.buckets for part in bucket.parts]
        self.parts_of: dict[Unit, list[Part]] = {
            unit: list(dict.fromkeys(s.part for holder in holders for s in holder.slots.values()))
            for unit, holders in survey.holders.items()
        }
        self.mesh = sameness.widest_mesh(survey)
        self.device = self.buckets[0].device if self.buckets else self.mesh.device
        self.channel = Channel.of(self.mesh)
        self.transport = choose_transport(self.mesh.backend, self.mesh.device)
        self.residency, self.graph = Residency(self), Graph(self)
        self.has_unreduced = any(map(gradients.pending, self.slots))
        self.self_sufficient: set[Unit] = set()  # inside `unsharded`: these need no other rank
        self.exposures: list[UnshardedView] = []

        self.outdated = False
        self.depth = 0  # of calls into units
        self.saving = False  # whether saved weights are swapped for handles
        self.home = HomeStream(self.device)
        self.audit = Audit(survey, self.mesh, self.home)
        self._pinned = [param for b in self.buckets if b.kind.pinned for param in b.params]
        pin_shards(self._pinned)
        self._schedule: Schedule | None = None
        self._backward: Backward | None = None
        self._forward: tuple[int | None, Callable[[], Schedule]] | None = None
        # Backwards that ended to let another model run, with what they have yet to hand over.
        self._gave_way: dict[Backward, dict[ShardedParam, Tensor]] = {}
        self._forwards_pending: tuple[int, Hashable] = (0, None)
        self._trainable: list[bool] = []
        self._reducers: dict[tuple[Bucket, int], Reducer] = {}
        self._structure = partial(sameness.structure, survey, self.buckets, self.transport.name)
        self._signature = digest(repr(self._structure()).encode())
        self._plans = root.plans = root.plans or PlanBook()
        live_trees.add(self)
        recovery.watch_autograd()

    # Forward

    @property
    def recomputing(self) -> bool:
        task = internals.graph_task()
        return task is not None and (self._forward is None or task != self._forward[0])

    def begin_forward(self, entry: Unit, grad_enabled: bool) -> None:
        self._abandon_backward()
        self._gave_way.clear()
        self._note_trainable()
        self.home.move_here()
        self.residency.begin_forward()
        local = entry in self.self_sufficient
        hint = (self.index_of[entry], grad_enabled)
        turns = count()

        def open_schedule() -> Schedule:
            return self._open("a forward", (), list, (hint, next(turns)), local)

        self._schedule = schedule = open_schedule()
        self._forward = internals.graph_task(), open_schedule
        if self.mesh.backend != "fake":
            self.audit.begin_forward(local, self.options.static_graph())
        # Without handles each graph holds its own weights: only one small model's are harmless.
        self.saving = grad_enabled and (
            self._forwards_pending[0] > 0 or not self.residency.fits_whole()
        )
        if grad_enabled and not local:
            self._forwards_pending = (min(self._forwards_pending[0] + 1, 3), schedule.key)
        with self.abandoning_on_error():
            if not local:
                sameness.even_out_replicas(self.survey)
            with torch.enable_grad():
                self.graph.begin_forward(grad_enabled)
            schedule.prefetch()

    def end_forward(self, output: Any, grad_enabled: bool) -> Any:
        with self.abandoning_on_error():
            self.residency.end_pass(keep=grad_enabled)
            audited = self.audit.end_forward()
            self._resume_forward()
        schedule, root = self._schedule, self.graph.root if grad_enabled else None
        self._schedule = self._forward = self.graph.root = None
        # A rank whose output owes nothing to any parameter must still serve the others' backward.
        joins = grad_enabled and self.mesh.size > 1
        nodes = outputs.nodes_of(output) if joins else set()
        report = _Report(True, bool(nodes), self.residency.has_large_activations(), audited)
        try:
            reports = (schedule.close(report) if schedule else {}).values() or [report]
        finally:
            self.wait_for_host_copies()
        if all(each.last for each in reports) and any(each.audited for each in reports):
            self.audit.send_home()
        if self.saving and not self.self_sufficient and self.options.may_adapt():
            self.residency.note_crowding(any(each.large_activations for each in reports))
        if root is not None and not nodes and any(each.differentiable for each in reports):
            output = outputs.depending_on(root, output)
            nodes = outputs.nodes_of(output)
        for node in nodes:
            node.register_prehook(partial(self._join_whole_backward, root))
        if not self._forwards_pending[0]:
            self._drop_near_copies()
        self._announce_end(False)
        return output

    def _resume_forward(self) -> None:
        """After a backward, or another model's pass, that was called inside it."""
        if self._schedule is None and self._forward is not None:
            self._schedule = self._forward[1]()

    def give_way(self) -> None:
        """Models on the same ranks share groups, so only one has a pass open at a time.

        Ranks switch where a root is called, or its backward begins, which all do in one order.
        """
        backward = self._backward
        if self._schedule is None or self._schedule.alone:
            return
        if backward is None:
            schedule, self._schedule = self._schedule, None
            with self.home.entered():
                schedule.close(_Report())
        elif internals.graph_task() is None:
            self._abandon_backward()
        else:
            self._gave_way[backward] = self.end_backward(giving_way=True)

    def read(self, param: Any, by_name: bool) -> Any:
        """What a module gives for a parameter while its unit is not running."""
        slot = self.survey.slots.get(id(param))
        if slot is None:
            return param
        if self.depth or (internals.in_gradient_formula() and (by_name or torch.is_grad_enabled())):
            return self._read_gathered(slot)
        return param if slot.exposed is None else slot.exposed

    @internals.outside_compiler
    def _read_gathered(self, slot: ShardedParam) -> Tensor:
        grad_enabled = torch.is_grad_enabled()
        with internals.bookkeeping():
            self.join_backward()
            return self.residency.weights(slot.part, grad_enabled)[slot]

    # Backward

    def join_backward(self) -> None:
        """Called at every sign of a backward, which may be one that needs weights only."""
        if self._schedule is None and internals.graph_task() is not None:
            with internals.bookkeeping():
                self.backward()

    @property
    def awaits_backward(self) -> bool:
        return self._forwards_pending[0] > 0 or self._backward is not None

    @internals.outside_compiler
    def _join_whole_backward(self, root: Tensor | None, gradients: Any) -> None:
        """Holding `root` makes later forwards share it, so that it runs after this hook."""
        if internals.backward_fills_every_grad():
            self.join_backward()

    def backward(self) -> Backward:
        if self._backward is None:
            local = self.root in self.self_sufficient and not self.options.reproducible
            with self.home.entered():
                backward = self._begin_backward("a backward", local=local, force_sync=False)
                ends = (partial(end, backward) for end in (self._epilogue, self._after_failure))
                recovery.after_backward(self.device, *ends)
                backward.schedule.prefetch()
            return backward
        return self._backward

    def finish_with(self, bucket: Bucket) -> None:
        if self._backward is not None or not self._gave_way:
            backward = self.backward()
            self.residency.release_after_backward(bucket)
            with self.home.entered():
                backward.flush(bucket)

    def outlast_backward(self, weights: Iterable[Tensor]) -> None:
        if self._backward is not None:
            self._backward.lingering += weights

    @internals.outside_compiler
    def _epilogue(self, backward: Backward) -> None:
        """It runs on the stream that backward was called on, which must see the gradients.

        Nothing else is left to do if Collect was part of the graph.
        """
        with internals.bookkeeping(), self.home.entered():
            if self._backward is backward:
                accumulate_through_autograd(self.end_backward())
            accumulate_through_autograd(self._gave_way.pop(backward, {}))
        backward.lingering.clear()

    def _after_failure(self, backward: Backward) -> None:
        self._gave_way.pop(backward, None)
        if self._backward is backward:
            self._abandon_backward()

    def collect(self) -> dict[ShardedParam, Tensor]:
        """At the last node of a graph: end its backward, and return what `end_backward` does."""
        task = internals.graph_task()
        ended = [self._gave_way.pop(each) for each in list(self._gave_way) if each.task == task]
        if (self._backward is not None or not ended) and self.backward().task == task:
            ended.append(self.end_backward())
        finished: dict[ShardedParam, Tensor] = {}
        for slot, gradient in (pair for each in ended for pair in each.items()):
            finished[slot] = finished[slot] + gradient if slot in finished else gradient
        return finished

    def end_backward(self, *, giving_way: bool = False) -> dict[ShardedParam, Tensor]:
        """Returns the gradients that must reach their parameters through autograd."""
        assert self._backward is not None
        self.residency.end_pass(keep=False)
        try:
            with self.home.entered():
                finished = self._backward.finish()
        except FSDPError:
            self._schedule = None  # every rank has heard of it
            self._abandon_backward()
            raise
        self._schedule = self._backward = None
        self._forget_forwards()
        self._announce_end(True)
        if self._forward is not None and not giving_way:
            self._resume_forward()
        return finished

    def settle(self, title: str, *, force_sync: bool) -> None:
        """Reduce what earlier backwards left in `.grad`."""
        with internals.bookkeeping():
            self._abandon_backward()
            self.home.move_here()
            self._begin_backward(title, local=False, force_sync=force_sync)
            with self.abandoning_on_error():
                accumulate_through_autograd(self.end_backward())

    def reducer(self, bucket: Bucket, mask: int) -> Reducer:
        if (bucket, mask) not in self._reducers:
            self._reducers[bucket, mask] = Reducer(bucket, mask)
        return self._reducers[bucket, mask]

    def _begin_backward(self, title: str, *, local: bool, force_sync: bool) -> Backward:
        self._note_trainable()
        if self.options.reproducible and any(each.reduced for each in self._gave_way):
            raise FSDPError(
                f"The backward returns to {self.name} after another sharded model, so its bits "
                "would depend on the mesh. Put both in one parent module, shard that, and call it."
            )
        backward = Backward(self, local=local, force_sync=force_sync)
        if self._schedule is not None:
            forward, self._schedule = self._schedule, None
            forward.close(_Report())
        hint = (self._forwards_pending, backward.hint, len(self._gave_way), self.residency.crowded)
        schedule = self._open(title, backward.settings, backward.explain, hint, local, backward)
        self._schedule = backward.schedule = schedule
        self._backward, self.saving = backward, True
        return backward

    def _forget_forwards(self) -> None:
        self._forwards_pending = (0, None)
        # A retained graph may meet a later forward's in one backward, which must end only once.
        self.graph.forget(but_root=internals.backward_retains_graph())
        self._drop_near_copies()

    def _drop_near_copies(self) -> None:
        for bucket in self.buckets:
            bucket.near_pieces = None

    # Exceptions

    @contextmanager
    def abandoning_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        """Leave the pass that an exception has cut short."""
        self._forward = self.graph.root = None
        self._abandon_backward()
        self._wind_down()

    def _abandon_backward(self) -> None:
        if self._backward is not None:
            self._backward.abandon()
            self._backward = None
            self._forwards_pending = (0, None)
            self.graph.forget()
            self._wind_down()

    def _wind_down(self) -> None:
        schedule, self._schedule = self._schedule, None
        self.residency.clear()
        if schedule is not None:
            recovery.wind_down(partial(schedule.close, failed=True), self.channel, self.home.stream)
        self.wait_for_host_copies()

    # Communication

    def wait_for_host_copies(self) -> None:
        """At the end of a pass, or the host could change shards that are still being read."""
        if self._pinned and self.home.stream is not None:
            self.home.stream.synchronize()

    def gather(self, bucket: Bucket, variant: str | None = None) -> Gathered:
        with self.home.entered():
            return self._gather(bucket, variant)

    def _gather(self, bucket: Bucket, variant: str | None) -> Gathered:
        if variant is None:
            if all(slot.exposed is not None for slot in bucket.slots):
                return gather.from_exposed(bucket)
            variant = (gather.NEAR if self._backward else gather.SPLIT) if bucket.near_group else ""
        if bucket.shard_wire is None:
            return _run_here(gather.gather(bucket, self.transport, variant))
        op = Op(GATHER, bucket.index, self.index_of[bucket.units[0]], variant)
        self._resume_forward()
        if self._schedule is not None:
            return self._schedule.gather(op)
        with self.gathering():
            return self.gather(bucket, variant)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """A pass for gathers that no forward or backward asked for."""
        self._abandon_backward()
        self._note_trainable()
        self.home.move_here()
        self._schedule = schedule = self._open("an unsharding", (), list, None, False)
        with self.abandoning_on_error():
            sameness.even_out_replicas(self.survey)
            yield
        self._schedule = None
        schedule.close()
        self.wait_for_host_copies()

    def _open(
        self,
        title: str,
        settings: Hashable,
        explain: Callable[[], list[str]],
        hint: Hashable,
        local: bool,
        backward: Backward | None = None,
    ) -> Schedule:
        def launch(op: Op) -> Stages[Any]:
            if backward is not None and op.action != GATHER:
                return backward.reduce(op)
            return gather.gather(self.buckets[op.bucket], self.transport, op.variant)

        steps = self.root.steps
        if not local:
            self.root.steps = 0

        def explain_all() -> list[str]:
            return [
                f"{steps} optimizer steps were taken since the last pass",
                *self._structure(),
                *describe({s.name: s.param for s in self.slots}),
                *explain(),
            ]

        if not local:
            last, _last_to_run[self.channel] = _last_to_run.get(self.channel), self
            if last is not None and last is not self:
                last.give_way()
        recovery.wait_until_wound_down()
        self.channel.follow_timeout(self.mesh)
        job = Pass(
            model=self.root.serial,
            title=f"{title} of {self.name}",
            settings=(self._signature, tuple(b.trainable for b in self.buckets), settings),
            steps=steps,
            explain=explain_all,
            hint=hint,
            launch=launch,
            subject=lambda op: self.buckets[op.bucket].name if op.bucket >= 0 else "on reductions",
            vote=backward.vote if backward else list,
        )
        trusting = self.mesh.size == 1 or self.mesh.backend == "fake" or self.options.static_graph()
        plans = PlanBook() if local else self._plans
        return Schedule(job, self.channel, plans, alone=local or trusting)

    def _note_trainable(self) -> None:
        trainable = [slot.param.requires_grad for slot in self.slots]
        if trainable != self._trainable:
            self._trainable = trainable
            self._reducers.clear()
            self.graph.forget()
            for bucket in self.buckets:
                bucket.note_trainable()

    def _announce_end(self, backward: bool) -> None:
        for exposure in list(self.exposures):
            exposure.after_pass(backward)


def _run_here(stages: Stages[Gathered]) -> Gathered:
    try:
        next(stages)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("an operation without a wire waited for something")
