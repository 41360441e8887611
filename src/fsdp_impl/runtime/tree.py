"""A root unit with the units below it: the scope of one plan, and of one pass at a time."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.agreement import copy_first_rank, describe, digest
from fsdp_impl.errors import FSDPError
from fsdp_impl.runtime import gather, gradients, recovery
from fsdp_impl.runtime.backward import Backward, accumulate_through_autograd
from fsdp_impl.runtime.bucket import Bucket, Part, make_buckets
from fsdp_impl.runtime.graph import Graph
from fsdp_impl.runtime.options import TreeOptions
from fsdp_impl.runtime.plan import GATHER, Op, PlanBook
from fsdp_impl.runtime.reduce import Reducer
from fsdp_impl.runtime.residency import Residency
from fsdp_impl.runtime.schedule import Pass, Schedule
from fsdp_impl.runtime.slot import Slot
from fsdp_impl.runtime.survey import Survey
from fsdp_impl.runtime.unit import Unit
from fsdp_impl.runtime.writes import Audit
from fsdp_impl.transport import choose_transport
from fsdp_impl.transport.channel import Channel
from fsdp_impl.transport.wire import Stages

if TYPE_CHECKING:
    from fsdp_impl.runtime.exposure import Exposure

live_trees: weakref.WeakSet[Tree] = weakref.WeakSet()


class Tree:
    """It is derived from the model, and made anew when the model changes."""

    def __init__(self, root: Unit) -> None:
        self.root = root
        self.survey = survey = Survey(root)
        self.name = survey.names[root]
        self.index_of = {unit: index for index, unit in enumerate(survey.names)}
        self.options = TreeOptions(survey.names)
        self.slots = list(survey.slots.values())
        self.buckets = make_buckets(self.slots, survey.names)
        self.parts = [part for bucket in self.buckets for part in bucket.parts]
        self.parts_of: dict[Unit, list[Part]] = {
            unit: list(dict.fromkeys(s.part for member in members for s in member.slots.values()))
            for unit, members in survey.members.items()
        }
        self.mesh = _widest_mesh(survey)
        self.device = self.buckets[0].device if self.buckets else self.mesh.device
        self.channel = Channel.of(self.mesh)
        self.transport = choose_transport(self.mesh.backend, self.mesh.device)
        self.residency, self.graph = Residency(self), Graph(self)
        self.has_unreduced = any(map(gradients.pending, self.slots))
        self.self_sufficient: set[Unit] = set()  # inside `unsharded`: these need no other rank
        self.exposures: list[Exposure] = []

        self.outdated = False
        self.depth = 0  # of calls into units
        self.saving = False  # whether saved weights are swapped for handles
        self.audit = Audit(survey)
        self.stream: torch.Stream | None = None  # of the forward
        self._schedule: Schedule | None = None
        self._backward: Backward | None = None
        self._forward: tuple[int | None, Callable[[], Schedule]] | None = None
        self._forwards_pending: tuple[int, Hashable] = (0, None)
        self._trainable: list[bool] = []
        self._reducers: dict[tuple[Bucket, int], Reducer] = {}
        self._signature = digest(repr(self._structure()).encode())
        self._plans = root.plans = root.plans or PlanBook()
        live_trees.add(self)

    # Forward

    @property
    def recomputing(self) -> bool:
        task = internals.graph_task()
        return task is not None and (self._forward is None or task != self._forward[0])

    def begin_forward(self, entry: Unit, grad_enabled: bool) -> None:
        self._abandon_backward()
        self._note_trainable()
        self.residency.begin_forward()
        local = entry in self.self_sufficient
        hint = (self.index_of[entry], grad_enabled)
        open_schedule = partial(self._open, "a forward", (), list, hint, local)
        self._schedule = schedule = open_schedule()
        self._forward = internals.graph_task(), open_schedule
        self.stream = internals.current_stream(self.device)
        if self.mesh.backend != "fake":
            self.audit.begin_forward()
        # Without handles each graph holds its own weights: only one small model's are harmless.
        self.saving = grad_enabled and (
            self._forwards_pending[0] > 0 or not self.residency.fits_whole()
        )
        if grad_enabled and not local:
            self._forwards_pending = (min(self._forwards_pending[0] + 1, 3), schedule.key)
        with self.abandoning_on_error():
            if not local:
                self._even_out_replicas()
            with torch.enable_grad():
                self.graph.begin_forward(grad_enabled)
            schedule.prefetch()

    def end_forward(self, output: Any, grad_enabled: bool) -> Any:
        with self.abandoning_on_error():
            self.residency.end_pass(keep=grad_enabled)
            self.audit.conclude()
        schedule, root = self._schedule, self.graph.root if grad_enabled else None
        self._schedule = self._forward = self.graph.root = None
        # A rank whose output owes nothing to any parameter must still serve the others' backward.
        results = internals.tensors_in(output) if root is not None and self.mesh.size > 1 else []
        nodes = {result.grad_fn for result in results if result.grad_fn is not None}
        reports = schedule.close(bool(nodes)) if schedule else {}
        if self.stream is not None and any(bucket.kind.offload for bucket in self.buckets):
            self.stream.synchronize()  # or the host could change shards that are being copied
        for node in nodes:
            node.register_prehook(self._join_whole_backward)
        if root is not None and not nodes and any(reports.values()):
            with torch.enable_grad():
                output = internals.map_tensors(partial(_depending_on, root), output)
        if not self._forwards_pending[0]:
            self._drop_near_copies()
        self._announce_end(False)
        return output

    def read(self, param: Any, by_name: bool) -> Any:
        """What a module gives for a parameter while its unit is not running."""
        slot = self.survey.slots.get(id(param))
        if slot is None:
            return param
        if self.depth or (internals.in_gradient_formula() and (by_name or torch.is_grad_enabled())):
            return self._read_gathered(slot)
        return param if slot.exposed is None else slot.exposed

    @internals.outside_compiler
    def _read_gathered(self, slot: Slot) -> Tensor:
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
    def _join_whole_backward(self, gradients: Any) -> None:
        if internals.backward_fills_every_grad():
            self.join_backward()

    def backward(self) -> Backward:
        if self._backward is None:
            local = self.root in self.self_sufficient and not self.options.reproducible
            backward = self._begin_backward("a backward", local=local, force_sync=False)
            internals.after_backward(_Epilogue(self, backward))
            backward.schedule.prefetch()
            return backward
        return self._backward

    def finish_with(self, bucket: Bucket) -> None:
        backward = self.backward()
        self.residency.release_after_backward(bucket)
        backward.flush(bucket)

    def end_backward(self) -> dict[Slot, Tensor]:
        """Returns the gradients that must reach their parameters through autograd."""
        assert self._backward is not None
        self.residency.end_pass(keep=False)
        try:
            finished = self._backward.finish()
        except FSDPError:
            self._schedule = None  # every rank has heard of it
            self._abandon_backward()
            raise
        self._schedule = self._backward = None
        self._forget_forwards()
        self._announce_end(True)
        if self._forward is not None:  # it was called inside a forward, which goes on
            self._schedule = self._forward[1]()
        return finished

    def settle(self, title: str, *, force_sync: bool) -> None:
        """Reduce what earlier backwards left in `.grad`."""
        with internals.bookkeeping():
            self._abandon_backward()
            self._begin_backward(title, local=False, force_sync=force_sync)
            with self.abandoning_on_error():
                accumulate_through_autograd(self.end_backward())

    def reducer(self, bucket: Bucket, mask: int) -> Reducer:
        if (bucket, mask) not in self._reducers:
            self._reducers[bucket, mask] = Reducer(bucket, mask)
        return self._reducers[bucket, mask]

    def _begin_backward(self, title: str, *, local: bool, force_sync: bool) -> Backward:
        self._note_trainable()
        backward = Backward(self, local=local, force_sync=force_sync)
        if self._schedule is not None:
            forward, self._schedule = self._schedule, None
            forward.close()
        hint = (self._forwards_pending, backward.hint)
        schedule = self._open(title, backward.settings, backward.explain, hint, local, backward)
        self._schedule = backward.schedule = schedule
        self._backward, self.saving = backward, True
        return backward

    def _forget_forwards(self) -> None:
        self._forwards_pending = (0, None)
        self.graph.forget()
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

    def _abandon_backward(self, only: Backward | None = None) -> None:
        if self._backward is not None and only in (None, self._backward):
            self._backward.abandon()
            self._backward = None
            self._forwards_pending = (0, None)
            self.graph.forget()
            self._wind_down()  # last: on autograd's thread, the caller goes on meanwhile

    def _wind_down(self) -> None:
        schedule, self._schedule = self._schedule, None
        self.residency.clear()
        if schedule is not None:
            recovery.wind_down(partial(schedule.close, failed=True), self.channel, self.mesh.device)

    # Communication

    def gather(self, bucket: Bucket, variant: str | None = None) -> gather.Gathered:
        if variant is None:
            if all(slot.exposed is not None for slot in bucket.slots):
                return gather.from_exposed(bucket)
            variant = (gather.NEAR if self._backward else gather.SPLIT) if bucket.near_group else ""
        if bucket.shard_wire is None:
            return _run_here(gather.gather(bucket, self.transport, variant))
        op = Op(GATHER, bucket.index, self.index_of[bucket.units[0]], variant)
        if self._schedule is not None:
            return self._schedule.gather(op)
        with self.gathering():
            return self.gather(bucket, variant)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """A pass for gathers that no forward or backward asked for."""
        self._abandon_backward()
        self._note_trainable()
        self._schedule = schedule = self._open("an unsharding", (), list, None, False)
        with self.abandoning_on_error():
            self._even_out_replicas()
            yield
        self._schedule = None
        schedule.close()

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

        recovery.wait_until_wound_down()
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

    def _structure(self) -> list[str]:
        return [
            f"the transport is {self.transport.name}",
            *(f"{name} was sharded by call {u.serial[0]}" for u, name in self.survey.names.items()),
            *(
                f"{slot.name} is {slot.param.dtype}{list(slot.param.shape)}, computed in "
                f"{bucket.kind.compute} and sent with {bucket.name}"
                for bucket in self.buckets
                for slot in bucket.slots
            ),
        ]

    def _note_trainable(self) -> None:
        trainable = [slot.param.requires_grad for slot in self.slots]
        if trainable != self._trainable:
            self._trainable = trainable
            self._reducers.clear()
            self.graph.forget()
            for bucket in self.buckets:
                bucket.note_trainable()

    def _even_out_replicas(self) -> None:
        """Weights made after sharding may differ between ranks that should hold the same."""
        for unit in self.survey.names:
            if unit.born_on_meta:
                unit.born_on_meta = False
                dims = unit.mesh.device_mesh.ndim
                for slot in (slot for slot in self.slots if slot.unit is unit):
                    if not slot.bucket.kind.local:
                        copies = dims if slot.replicated else dims - 1
                        copy_first_rank(slot.param, unit.mesh, slot.name, dims=copies)

    def _announce_end(self, backward: bool) -> None:
        for exposure in list(self.exposures):
            exposure.after_pass(backward)


class _Epilogue:
    """Autograd calls this when a backward ends, and drops it uncalled when one raises."""

    def __init__(self, tree: Tree, backward: Backward) -> None:
        self._tree, self._backward = tree, backward

    @internals.outside_compiler
    def __call__(self) -> None:
        if self._tree._backward is self._backward:  # Collect was not part of this graph
            with internals.bookkeeping():
                accumulate_through_autograd(self._tree.end_backward())

    def __del__(self) -> None:
        self._tree._abandon_backward(only=self._backward)


def _depending_on(token: Tensor, output: Tensor) -> Tensor:
    return output + token.sum().to(output) if output.is_floating_point() else output


def _run_here(stages: Stages[gather.Gathered]) -> gather.Gathered:
    try:
        next(stages)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("an operation without a wire waited for something")


def _widest_mesh(survey: Survey) -> Any:
    widest = max(survey.names, key=lambda unit: unit.mesh.size)
    ranks = set(widest.mesh.ranks)
    for mesh, unit in {unit.mesh: unit for unit in survey.names}.items():
        if not ranks.issuperset(mesh.ranks):
            raise FSDPError(
                f"{survey.names[unit]} is sharded over ranks that {survey.names[widest]} is not. "
                "One unit's mesh must hold the ranks of all the others."
            )
    return widest.mesh
