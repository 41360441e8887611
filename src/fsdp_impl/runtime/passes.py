"""The state machine of a sharded root: which pass is open, and every way from one to the next.

docs/architecture.md has the diagram.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter
from typing import Any, cast
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.resting import in_custom_forward
from fsdp_impl.comm.agreement import describe
from fsdp_impl.comm.channel import Channel
from fsdp_impl.comm.wire import Stages
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.structure import Structure
from fsdp_impl.model.unit import Unit
from fsdp_impl.ops import gather, gradients
from fsdp_impl.ops.columns import Columns
from fsdp_impl.ops.gather import Gathered
from fsdp_impl.ops.reduce import Reducer
from fsdp_impl.protocol import recovery
from fsdp_impl.protocol.plan import GATHER, Lookahead, Op, PlanBook
from fsdp_impl.protocol.schedule import PassInfo, Schedule
from fsdp_impl.runtime import outputs
from fsdp_impl.runtime.arrivals import Arrivals
from fsdp_impl.runtime.audit import Audit
from fsdp_impl.runtime.backward import (
    Backward,
    Finished,
    ReproducibleBackward,
    after_backward,
    divisor_of,
    take_gradients,
)
from fsdp_impl.runtime.keeping import Keeper, Proposal
from fsdp_impl.runtime.lending import Lender
from fsdp_impl.runtime.records import Forward, Graph, Hint, History, Phase, Report
from fsdp_impl.runtime.residency import Residency
from fsdp_impl.runtime.solo import WholeModel
from fsdp_impl.runtime.streams import HomeStream
from fsdp_impl.runtime.uploads import Uploads
from fsdp_impl.runtime.views import Views


@dataclass
class _Launcher:
    """Starts the operations of one pass. It outlasts one that is being wound down."""

    buckets: list[Bucket]
    near_pieces: dict[Bucket, list[Tensor]]
    uploads: Uploads
    backward: Backward | None
    columns: Columns | None = None

    def launch(self, op: Op) -> Stages[Any]:
        if self.backward is not None and op.action != GATHER:
            return self.backward.reduce(op)
        if self.columns and op.variant == gather.COLUMN:
            return self.columns.spread(self.buckets[op.bucket])
        bucket = self.buckets[op.bucket]
        return gather.gather(bucket, op.variant, self.near_pieces, self.uploads.shards_of)

    def launch_pair(self, ops: list[Op]) -> Stages[dict[Op, Gathered]]:
        first, second = (self.buckets[op.bucket] for op in ops)
        results = yield from gather.gather_pair(first, second, self.uploads.shards_of)
        return dict(zip(ops, results, strict=True))

    def cross(self, op: Op) -> Stages[None] | None:
        bucket = self.buckets[op.bucket]
        if self.columns and op.variant == gather.COLUMN:
            return self.columns.cross(bucket, self.uploads.shards_of)
        if bucket.shard_wire and op.variant in ("", gather.SPLIT):
            self.uploads.start(bucket)
        return None

    def subject(self, op: Op) -> str:
        return self.buckets[op.bucket].name if op.bucket >= 0 else "on reductions"


class Passes:
    """Runs the passes of one root, one at a time.

    A *solo* pass finds all its weights gathered, and talks to no other rank. Those inside
    `unsharded` are so, and those of [Note: Solo passes].
    """

    def __init__(self, structure: Structure, history: History) -> None:
        self.structure, self.history = structure, history
        self.channel = Channel.of(structure.mesh)
        self.channel.choose_keys(structure.mesh)
        structure.place(self.channel.survey(structure.mesh, structure.settings))
        self._uploads = Uploads(structure)
        self.home = HomeStream(structure.device)
        self.views, self.arrivals = Views(self.home), Arrivals(structure, self, self.home)
        self.audit = Audit(structure, self.home, self.views)
        self.residency = Residency(structure, self, self.arrivals, self.audit, self.home)
        self._keeper = Keeper(structure, self.residency, self._uploads, history.headroom)
        self._whole: WholeModel | None = None
        self._differentiable = False  # on any rank, in the last forward that could tell
        self.lender = Lender(self)
        history.has_unreduced = any(map(gradients.pending, structure.params))
        self.depth = 0  # of calls into units
        self.unfinished: Unit | None = None  # a list whose output is still to be cast

        self.phase = Phase.IDLE
        self._schedule: Schedule | None = None  # unless IDLE
        self._launcher: _Launcher | None = None  # likewise
        self._ran_solo = False  # whether the last pass to open did
        self.is_static = False  # whether it had the promise of a static graph
        self._backward: Backward | None = None  # in BACKWARD
        self._forward: Forward | None = None
        self._suspended: dict[Backward, Finished] = {}  # with what they have yet to hand over
        # Forwards whose backward is to come, and the last one's plan. They pick a backward's plan;
        # counting only to 3 keeps the plans few.
        self._forwards_pending: tuple[int, Hashable] = (0, None)
        self._reducer = cache(Reducer)
        self._hand_over: Callable[[Finished], None] = _accumulate_through_autograd

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A copy of the model makes its own."""

    @property
    def recomputing(self) -> bool:
        """Whether a unit that is called now is called from a backward, as checkpointing does."""
        task = internals.graph_task()
        return task is not None and (self._forward is None or task != self._forward.task)

    @property
    def computing(self) -> bool:
        """Whether the caller is inside the model's forward, or a backward."""
        return self.depth > 0 or self.recomputing

    @property
    def at_rest(self) -> bool:
        """Whether no pass is running or opening, which a signal handler may have interrupted."""
        opening = self.channel.talking and not recovery.wind_downs
        return self.phase is Phase.IDLE and not (self.computing or opening)

    @property
    def awaits_backward(self) -> bool:
        """Whether a forward's backward is still to come, or under way."""
        return self._forwards_pending[0] > 0 or self.phase is Phase.BACKWARD

    @property
    def backward_is_open(self) -> bool:
        """Whether gradients that are received now will be reduced."""
        return self.phase is Phase.BACKWARD

    def count_call(self, step: int) -> None:
        """Count a call into a unit, with 1, or its return, with -1."""
        self.depth += step

    def prepare_for_step(self) -> None:
        """Let go of all that an optimizer is about to make stale."""
        history, keeper, self._whole = self.history, self._keeper, None
        if not history.steps:
            history.accumulating, history.skipped_sync = False, (history.skipped_sync[1], False)
            history.backwards = history.backwards[1], 0
        for view in list(self.views.open):
            self.views.end(view)
        if keeper.is_active:
            keeper.end_allowance()
            keeper.drop_columns(stepping=True)
        self.residency.invalidate(keeper.outlasts_step if keeper.is_active else None)
        if self.structure.has_bus:
            self._uploads.drop(spare=lambda bucket: not bucket.trainable)
        self.lender.close()

    def note_write(self, param: ShardedParam) -> None:
        """Its shard has been written to, perhaps in a way that moves no version."""
        bucket = self.structure.part_of[param].bucket
        bucket.write_backs += 1
        if self.at_rest:
            self._whole = None
            if self.awaits_backward:
                self.residency.outdated.add(bucket)
            else:
                self.residency.release(bucket)
        elif self.depth and not param.unit.active:
            self.residency.note_write(bucket, param)

    def release(self, bucket: Bucket) -> None:
        """Let go of its weights. Between steps, that is in whatever form they were kept."""
        self.residency.release(bucket)
        if self.at_rest and self.awaits_backward:
            self.residency.outdated.add(bucket)  # the script may write to the shards next, unseen
        elif self.at_rest:
            self._keeper.release(bucket)

    def drop_copies(self) -> None:
        """Let go of all gathered weights."""
        self._keeper.columns = self._whole = None
        self.residency.invalidate()
        self.lender.forget_formulas()
        self._uploads.free_device()

    def count_optimizer_step(self) -> None:
        """Count a step of an optimizer. Ranks compare their counts when the next pass opens."""
        self.history.steps += 1

    # The two transitions

    def _open(
        self, phase: Phase, title: str, hint: Hashable, solo: bool, backward: Backward | None = None
    ) -> Schedule:
        """From IDLE to `phase`, once all ranks have said that they start the same pass."""
        assert self.phase is Phase.IDLE, f"{title} cannot begin in {self.phase}"
        structure, steps = self.structure, self.history.steps
        if not solo:
            self.history.steps = 0
            # Models on the same ranks share groups, so only one has a pass open at a time.
            last, _last_to_run[self.channel] = _last_to_run.get(self.channel), self
            if last not in (None, self):
                last.suspend()
        if recovery.wind_downs:
            recovery.wait_until_wound_down()
        self.channel.follow(structure.mesh)
        trainable = tuple(bucket.trainable for bucket in structure.buckets)
        launcher = _Launcher(structure.buckets, self.residency.near_pieces, self._uploads, backward)
        proposes = phase is Phase.FORWARD and self._forward is None  # which covers the columns
        columns = None if solo or proposes else self._keeper.columns
        has_spare = backward is not None and self._keeper.has_spare
        info = PassInfo(
            model=structure.root.serial,
            title=f"{title} of {structure.name}",
            settings=(structure.signature, trainable, backward.settings if backward else ()),
            steps=steps,
            explain=partial(self._explain, steps, backward),
            hint=Hint(hint, structure.per_host, columns.stock() if columns else None, has_spare),
            launch=launcher.launch,
            launch_pair=launcher.launch_pair,
            subject=launcher.subject,
            note=backward.irregular if backward else None,
            vote=backward.vote if backward else list,
            cross=launcher.cross if structure.has_tier or structure.has_bus else None,
            lookahead=Lookahead(
                structure.prefetch_depths(backward=backward is not None),
                [bucket.nbytes for bucket in structure.buckets],
                structure.pairable,
                backward=backward is not None,
            ),
        )
        self.is_static = structure.options.static_graph()
        trusting = solo or self.channel.is_alone or self.is_static
        plans = PlanBook() if solo else self.history.plans
        schedule = Schedule(info, self.channel, plans, trusting=trusting)
        schedule.reduces_early = all(each.read(schedule.hints, "has_spare"))
        if len(per_host := set(each.read(schedule.hints, "per_host"))) > 1:
            structure.settle_hosts(per_host)
        if columns:
            launcher.columns = self._keeper.columns = columns.common(
                each.read(schedule.hints, "columns")
            )
        self.phase, self._schedule, self._backward = phase, schedule, backward
        self._launcher, self._ran_solo = launcher, solo
        return schedule

    def _leave(self) -> Schedule | None:
        """From any phase to IDLE. Returns the schedule, which the caller closes or winds down."""
        schedule = self._schedule
        self.phase, self._schedule, self._backward, self._launcher = Phase.IDLE, None, None, None
        return schedule

    def _close(self, report: Report | None = None) -> dict[int, Any]:
        try:
            return self._schedule.close(report) if self._schedule else {}
        except BaseException as error:
            if not isinstance(error, FSDPError):  # of which every rank has heard
                self.abandon()
            raise
        finally:
            self._leave()

    def suspend(self) -> None:
        """Make way for another root's pass. All ranks switch between roots in one order."""
        if self._schedule is None or self._schedule.trusting:
            return
        if (backward := self._backward) is None:
            with self.home.entered():
                self._close(Report())
        elif internals.graph_task() is None:
            self._abandon_backward()
        else:
            self._suspended[backward] = self._end_backward(suspended=True)

    # Forward

    def begin_forward(self, entry: Unit, grad_enabled: bool, inputs: Any) -> None:
        """Open a forward, for a call of `entry` from outside the model."""
        self._start_afresh()
        self._suspended.clear()
        is_shown, graphs_alive = entry in self.views.solo_units, self._forwards_pending[0] > 0
        if self._whole:
            self.lender.settle()
        if self._whole and (is_shown or not self._whole.is_still_whole()):
            self._whole = None
        solo, keeper = is_shown or self._whole is not None, self._keeper
        proposal = None if solo else self._propose(inputs, grad_enabled, graphs_alive)
        number = self.structure.number_of[entry]
        forward = Forward(number, grad_enabled, solo, internals.graph_task(), proposal)
        self._forward = None
        schedule, self._forward = self._open_forward(forward), forward
        if not solo and (proposal or keeper.is_active):
            keeper.settle(Proposal.least([hint.of_pass[-1] for hint in schedule.hints]))
            cast(_Launcher, self._launcher).columns = keeper.columns
        if self.views.solo_units:  # a cast of a shown weight would miss a write to it
            each.call(self.residency.release, filter(self.views.shows, self.structure.buckets))
        checked = self._whole is not None
        self.residency.begin_forward(grad_enabled, graphs_alive=graphs_alive, checked=checked)
        self.audit.begin_forward(may_wait=is_shown)
        self.lender.note_forward(is_running=True)
        if grad_enabled and not is_shown:
            self._forwards_pending = (min(self._forwards_pending[0] + 1, 3), schedule.key)
        with self._abandoning_on_error():
            if not solo:
                self.structure.even_out_replicas()
            self.arrivals.begin_forward(grad_enabled)
            schedule.prefetch()
            # What a rank still holds may depend on its garbage collector.
            if not self.is_static:
                self.residency.renew_lingering(grad_enabled)

    def _propose(self, inputs: Any, grad_enabled: bool, overlaps: bool) -> Proposal | None:
        """What this rank could keep. A script may enter `no_sync` only for the backward."""
        options, history = self.structure.options, self.history
        may_skip = grad_enabled and (any(history.skipped_sync) or options.skips_sync())
        may_talk = options.keep_gathered is None and not options.static_graph()
        accumulates = bool(
            (history.accumulating or may_skip) and (options.keep_gathered or may_talk)
        )
        if not (accumulates or options.keep_gathered):
            return None
        repeats = accumulates or history.backwards[0] > 1
        return self._keeper.propose(
            inputs, grad_enabled, accumulates=accumulates, repeats=repeats, overlaps=overlaps
        )

    def end_forward(self, output: Any, grad_enabled: bool) -> Any:
        """Close the forward. Returns `output`, whose backward will find its way here."""
        structure, forward = self.structure, self._forward
        may_go_solo = not (self.channel.is_alone or self.views.solo_units)
        leaves_whole = may_go_solo and structure.leaves_weights_whole()
        with self._abandoning_on_error():
            if leaves_whole and (not grad_enabled or structure.retains_weights()):
                self.residency.gather_rest()  # the next forward may take another path
            self.structure.index.put_weights_to_rest()
            self.residency.end_pass(keep=grad_enabled, for_loss=True)
            self.arrivals.end_forward()
            audited = self.audit.end_forward(solo=forward is not None and forward.solo)
            self.take_stray_gradients()
            self._resume_forward()
        self._forward, solo = None, forward is not None and forward.solo
        trains = grad_enabled and any(each.read(self.structure.buckets, "trainable"))
        # A rank whose output owes nothing to any parameter must still serve the others' backward.
        nodes = outputs.nodes_of(output) if grad_enabled else set()
        report = Report(True, bool(nodes), self.residency.has_large_activations(), audited)
        is_whole = leaves_whole and all(map(self.residency.current_copy, structure.sharded))
        report = report._replace(
            large_output=self.residency.is_large_output(output), whole=is_whole
        )
        try:
            reports = self._close(report).values() or [report]
        finally:
            self._end_uploads()
        self.allow_solo(all(each.read(reports, "whole")))
        if self._keeper.is_active and not solo:
            self._keeper.end_forward()
        if trains and not solo:
            self._differentiable = any(each.read(reports, "differentiable"))
        if not (solo or self.views.solo_units) and self.structure.options.may_adapt():
            large_output = any(each.read(reports, "large_output"))
            self.residency.adapt(any(each.read(reports, "large_activations")), large_output)
        if trains and not nodes and self._differentiable and not self.views.solo_units:
            output = outputs.depending_on(self.arrivals.token, output)
            nodes = outputs.nodes_of(output)
        if nodes:
            live_graphs.add(graph := Graph(self.arrivals.versions))
            for node in nodes:
                node.register_prehook(partial(self._join_from_output, graph))
                node.metadata[outputs.OUTPUT] = True
        if not self._forwards_pending[0]:
            self.residency.drop_near_copies()
        if self.views.open:
            self.views.after_pass(backward=False)
        if all(each.read(reports, "last")) and any(each.read(reports, "audited")):
            self.audit.join_findings(solo=solo)
        differentiable = bool(nodes) or any(each.read(reports, "differentiable"))
        self.lender.open(differentiable=differentiable, hooked=bool(nodes))
        return output

    def _open_forward(self, forward: Forward) -> Schedule:
        forward.turns += 1
        proposal = forward.proposal
        if proposal and forward.turns == 1 and self.structure.options.static_graph():
            # A write may be on one rank alone, which no promise of equal paths rules out.
            recovery.wait_until_wound_down()
            theirs = self.channel.exchange(proposal).values()
            proposal = forward.proposal = Proposal.least([proposal, *theirs])
        hint = (forward.entry, forward.grad_enabled, forward.turns, proposal)
        return self._open(Phase.FORWARD, "a forward", hint, forward.solo)

    def allow_solo(self, is_whole: bool) -> None:
        """Say whether every rank has all weights now. See [Note: Solo passes]."""
        self._whole = WholeModel(self.structure, self.residency, self.views) if is_whole else None

    def _stop_going_solo(self) -> None:
        self._whole = None
        if self._forward is not None:
            self._forward.solo = False

    def _resume_forward(self) -> None:
        """Go on after a backward, or another root's pass, that was called inside it."""
        if self.phase is Phase.IDLE and self._forward is not None:
            self._open_forward(self._forward)

    # Backward

    def join_backward(self) -> None:
        """Open a backward at any sign of one, since it may need weights and give no gradients.

        `autograd.grad` through a model whose weights are all here may need no other rank. Then no
        rank opens one, whatever it recomputes, until it has a parameter's gradient.
        """
        if self.phase is not Phase.IDLE or internals.graph_task() is None:
            return
        residency = self.residency
        if residency.saving or residency.outdated or internals.backward_fills_every_grad():
            with internals.bookkeeping():
                self.current_backward()

    @internals.outside_compiler
    def _join_from_output(self, graph: Graph, gradients: Any) -> None:
        if not (keeps_graph := internals.backward_keeps_graph()):
            live_graphs.discard(graph)
        self.join_backward()
        if self._backward is not None:
            self._backward.keeps_graph |= keeps_graph
            self.arrivals.join(graph.versions)

    def enter_in_backward(self, unit: Unit) -> None:
        """Note that a backward, if one is running, has come to `unit`."""
        self.join_backward()
        if self._backward is not None:
            self.residency.unit_in_backward = unit
            self.arrivals.move_on(unit, is_outermost=internals.graph_task() == self._backward.task)

    def current_backward(self) -> Backward:
        """The open backward. If there is none, one begins, and ends with autograd's."""
        if self._backward is not None:
            return self._backward
        structure = self.structure
        solo = structure.root in self.views.solo_units and not structure.options.reproducible
        with self.home.entered():
            backward = self._begin_backward("a backward", solo=solo, force_sync=False)
            ends = (partial(end, backward) for end in (self._after_autograd, self._after_failure))
            after_backward(structure.device, *ends)
            backward.schedule.prefetch()
        if self.residency.outdated and not backward.solo:
            with internals.bookkeeping():
                self.residency.renew_outdated()
        return backward

    def finish_with(self, bucket: Bucket, *, even_if_empty: bool = False) -> None:
        """Free a bucket that autograd is through with, and start to reduce its gradients."""
        if bucket not in (backward := self.current_backward()).lockstep:
            self.residency.release_after_backward(bucket)
            with self.home.entered():
                backward.flush(bucket, even_if_empty=even_if_empty)

    def add_unreduced(self, param: ShardedParam, gradient: Tensor) -> None:
        """Add this rank's whole gradient to `.grad`, for a later backward or step to reduce."""
        with internals.bookkeeping():
            whole = param.term_from(gradient).to(param.dtensor.device)
            divisor = divisor_of(param, self.structure.options.divide_factors())
            gradients.add(param, whole, gradients.Pending.ALL, 1 / divisor)
        self.history.has_unreduced = True

    def take_stray_gradients(self) -> None:
        """Take over what a forward or a loss has put in the weights' `.grad`."""
        for bucket in self.structure.buckets:
            each.call(self.add_unreduced, *take_gradients(bucket))

    def postpones(self, param: ShardedParam) -> bool:
        """Whether the gradient of `param` opens no backward. See [Note: Weights in a loss]."""
        if self.phase is Phase.FORWARD:  # a fused loss, which may have a backward for each tile
            is_tile = in_custom_forward() and internals.backward_fills_every_grad()
            may_wait = is_tile and not self.structure.options.reproducible
        else:
            may_wait = self.phase is Phase.IDLE and self.lender.postpones(param)
        return may_wait and param.layout.world > 1 and not internals.needs_autograd(param.dtensor)

    @contextmanager
    def handing_over_to(self, taker: Callable[[Finished], None]) -> Iterator[None]:
        """Give `taker` the reduced gradients that cannot be put straight into `.grad`."""
        before, self._hand_over = self._hand_over, taker
        try:
            yield
        finally:
            self._hand_over = before

    def outlast_backward(self, weights: Iterable[Tensor]) -> None:
        """Hold `weights` until autograd has joined its streams, if a backward is open."""
        if self._backward is not None:
            self._backward.lingering += weights

    def reduce_unsynced(self, title: str, *, force_sync: bool) -> None:
        """Reduce what earlier backwards left in `.grad`, in a backward of no graph."""
        with internals.bookkeeping():
            self._abandon_backward()
            self.home.move_here()
            self._begin_backward(title, solo=False, force_sync=force_sync)
            with self._abandoning_on_error():
                _accumulate_through_autograd(self._end_backward())

    def _begin_backward(self, title: str, *, solo: bool, force_sync: bool) -> Backward:
        self._refresh_trainable()
        make: Callable[..., Backward] = Backward
        if self.structure.options.reproducible:
            make = partial(ReproducibleBackward, self.arrivals.recomputed, self._suspended)
        options = {
            "solo": solo,
            "force_sync": force_sync,
            "has_unreduced": self.history.has_unreduced,
            "parks": self._keeper.parks_gradients,
            "on_device": self._keeper.gradients if self._expects_more_backwards() else (),
        }
        backward = make(self.structure, self.home, self._reducer, **options)
        if self._whole and not self.structure.retains_weights():
            self._stop_going_solo()
        if not solo and backward.skips_sync is not None:
            self._note_sync(skipped=backward.skips_sync)
            if self._whole and backward.task is not None and backward.sends_nothing:
                solo = backward.solo = True
        self._close(Report())  # suspends the forward that this backward was called in
        large = self.residency.large_activations, self.residency.large_output
        hint = (self._forwards_pending, backward.hint, len(self._suspended), large)
        backward.begin(self._open(Phase.BACKWARD, title, hint, solo, backward))
        self.residency.begin_backward()
        for other in list(running_roots):  # such as a teacher, whose loss has been computed
            is_through = other.lender.last_forward and other.at_rest and not other.awaits_backward
            if is_through and not other._whole:
                other.residency.end_pass(keep=False)
        return backward

    def _expects_more_backwards(self) -> bool:
        """Whether the one that begins is not the last before a step, as far as can be told."""
        before, since = self.history.backwards
        is_last = self.history.accumulating or since + 1 >= before
        return self.structure.options.skips_sync() or not is_last

    def _note_sync(self, *, skipped: bool) -> None:
        history = self.history
        before, since = history.skipped_sync
        history.accumulating, history.skipped_sync = skipped, (before, since or skipped)
        history.backwards = history.backwards[0], history.backwards[1] + 1
        if self._keeper.is_active and not skipped:
            self._keeper.end_allowance()

    def _end_backward(self, *, suspended: bool = False) -> Finished:
        backward = self._backward
        assert backward is not None
        closing = False
        try:
            self.residency.end_pass(keep=False)
            closing = True
            with self.home.entered():
                finished = backward.finish()
            self._end_uploads()
        except BaseException as error:
            all_have_heard = closing and isinstance(error, FSDPError)
            self._abandon_backward(wind_down=not all_have_heard)
            raise
        self._leave()
        self.history.has_unreduced = backward.leaves_unreduced
        self._forwards_pending = (0, None)
        self.arrivals.end_backward(suspended=suspended)
        self.residency.drop_near_copies()
        if backward.keeps_graph and not suspended:
            self.residency.outdate_retained_graph()
        if (
            self._keeper.columns
            and backward.skips_sync is False
            and not (suspended or backward.solo)
        ):
            self._keeper.drop_columns()
        if self.views.open:
            self.views.after_pass(backward=True)
        self.lender.close()
        if not suspended:
            self._resume_forward()
        return finished

    @internals.outside_compiler
    def _after_autograd(self, backward: Backward) -> None:
        """End a backward, and have its caller's stream see the gradients."""
        with internals.bookkeeping(), self.home.entered():
            if self._backward is backward:
                self._hand_over(self._end_backward())
            elif backward in self._suspended:
                self._hand_over(self._suspended.pop(backward))
                if self._backward is None:
                    self.arrivals.end_backward()
        backward.lingering.clear()

    # Gathering

    def gather(self, bucket: Bucket, variant: str | None = None) -> Gathered:
        """A bucket's whole tensors, as an operation of the open pass or of one made for it."""
        if variant is None:
            if self.phase is Phase.IDLE and self.recomputing:
                self.current_backward()
            if self.views.shown and self.views.shows(bucket):
                with self.home.entered():
                    self.views.use_on_current_stream()
                    return gather.from_shown(bucket, self.views.shown)
        with self.home.entered():
            is_planned = bucket.is_scheduled and self._schedule and not self._ran_solo
            if not (bucket.shard_wire or is_planned):
                return _run_here(gather.gather(bucket, variant or "", {}, self._uploads.shards_of))
            if self._whole and self.phase is Phase.FORWARD:  # a write has made a weight stale
                self._stop_going_solo()
                self._close()
            self._resume_forward()
            with self.unsharding() if self.phase is Phase.IDLE else nullcontext():
                assert self._schedule is not None
                unit = self.structure.number_of[bucket.units[0]]
                variant = self._variant_for(bucket) if variant is None else variant
                return self._schedule.gather(Op(GATHER, bucket.index, unit, variant))

    def _variant_for(self, bucket: Bucket) -> str:
        columns = cast(_Launcher, self._launcher).columns
        is_kept = bucket in self.residency.kept or (columns and bucket in columns.kept)
        if bucket.near_wire and not is_kept:
            return gather.NEAR if self.phase is Phase.BACKWARD else gather.SPLIT
        if columns and columns.serves(bucket):
            return gather.COLUMN
        return ""

    @contextmanager
    def unsharding(self) -> Iterator[None]:
        """A pass for gathers that no forward or backward has asked for."""
        self._start_afresh()
        self._open(Phase.UNSHARDING, "an unsharding", None, False)
        with self._abandoning_on_error():
            self.structure.even_out_replicas()
            yield
        self._close()
        self._end_uploads()

    def _end_uploads(self) -> None:
        if self.structure.has_bus:
            self._uploads.end_pass(self.home.stream)

    def _explain(self, steps: int, backward: Backward | None) -> list[str]:
        return [
            f"{steps} optimizer steps were taken since the last pass",
            *self.structure.describe(),
            *describe({param.name: param.dtensor for param in self.structure.params}),
            *(backward.explain() if backward else ()),
        ]

    def _start_afresh(self) -> None:
        if self.phase is not Phase.IDLE:  # an exception that nothing here saw has left it open
            self.abandon()
        self._refresh_trainable()
        self.home.move_here()
        if self.structure.has_bus:
            self._uploads.begin_pass()

    def _refresh_trainable(self) -> None:
        if self.structure.refresh_trainable():
            self._reducer.cache_clear()

    # Exceptions

    def abandon(self) -> None:
        """Leave the pass that an exception has cut short."""
        self._forward = self.unfinished = None
        self.lender.note_forward(is_running=False)
        self.audit.forget()
        self.structure.index.put_weights_to_rest()
        self._abandon_backward()
        self._wind_down(self._launcher, self._leave())

    @contextmanager
    def _abandoning_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abandon()
            raise

    def _after_failure(self, backward: Backward) -> None:
        self._suspended.pop(backward, None)
        if self._backward is backward:
            self._abandon_backward()

    def _abandon_backward(self, *, wind_down: bool = True) -> None:
        if (backward := self._backward) is not None:
            backward.abandon()
            self.history.has_unreduced |= backward.leaves_unreduced
            self._forwards_pending, launcher, schedule = (0, None), self._launcher, self._leave()
            self.arrivals.end_backward()
            self._wind_down(launcher, schedule if wind_down else None)

    def _wind_down(self, launcher: _Launcher | None, schedule: Schedule | None) -> None:
        uploads, stream = self._uploads, self.home.stream
        if self._whole and self._ran_solo:  # no other rank has heard of it, and they stay solo
            weights = self.residency.invalidate(spare=attrgetter("shard_wire"))
        else:
            weights, self._keeper.columns, self._whole = self.residency.invalidate(), None, None
            uploads = uploads.hand_over()
        self.lender.close()
        if stream is None or internals.is_capturing(self.home.device):
            weights.clear()  # there is no device to wait for, or waiting is forbidden
        if launcher is None or schedule is None:
            return uploads.end_pass(stream)
        launcher.uploads = uploads

        def serve() -> None:
            try:
                schedule.close(failed=True)
            finally:
                uploads.end_pass(stream)

        recovery.wind_down(serve, self.channel, self.structure.settings.patience, stream, weights)


running_roots: WeakSet[Passes] = WeakSet()  # those of each root that has run
live_graphs: WeakSet[Graph] = WeakSet()  # that a backward may yet run through
_last_to_run: WeakValueDictionary[Channel, Passes] = WeakValueDictionary()


def _accumulate_through_autograd(finished: Finished) -> None:
    if finished:
        torch.autograd.backward([param.dtensor for param in finished], list(finished.values()))


def _run_here(stages: Stages[Gathered]) -> Gathered:
    try:
        next(stages)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("an operation without a wire waited for something")
