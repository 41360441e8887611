"""Runs one pass's operations in the same order on every rank, whatever path each rank takes.

A rank that wants a later entry of the plan serves the entries before it. One that wants something
unlisted, or is done, serves the rest and then exchanges requests with the others. So every rank
launches every operation, in one order, and waits only for operations that it has launched.
"""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.distributed import lost_contact
from fsdp_impl.comm.agreement import first_difference
from fsdp_impl.comm.channel import Channel
from fsdp_impl.comm.meter import meter
from fsdp_impl.comm.wire import Stages, sent_before
from fsdp_impl.errors import FSDPError, by_rank, name_ranks
from fsdp_impl.protocol.plan import CROSS, GATHER, VOTE, Lookahead, Op, PlanBook

REFUSE = "refuse"  # what a rank does that cannot start a pass; the body says why
_CROSSINGS = 3  # in flight, so that the network has work while the first is waited for


class ControlMessage(NamedTuple):
    """A message on the channel. Ranks whose `model` or `doing` differ cannot go on together."""

    model: tuple[int, ...]
    doing: str
    body: Any = None
    line: str = ""  # of the user's code, for an error


@dataclass(frozen=True)
class PassInfo:
    """What a schedule is told about the pass that it runs."""

    model: tuple[int, ...]
    title: str  # such as "a forward of Llama"
    settings: Hashable  # must be the same on every rank
    steps: int  # of optimizers since the last pass; so must this
    explain: Callable[[], list[str]]  # the settings in words
    hint: Hashable  # may differ by rank; it only helps to pick the plan
    launch: Callable[[Op], Stages[Any]]
    launch_pair: Callable[[list[Op]], Stages[dict[Op, Any]]]
    subject: Callable[[Op], str]
    note: Any = None  # for the other ranks to read; it may differ too
    vote: Callable[[], list[Op]] = list
    cross: Callable[[Op], Stages[None] | None] | None = None  # a gather's first stage, if due
    lookahead: Lookahead = Lookahead()  # noqa: RUF009 (a tuple)


class Request(NamedTuple):
    """What a rank says when the plan has run out: the operation that it needs next."""

    op: Op | None  # None: this rank is done, and the other fields hold
    failed: bool = False
    wanted: tuple[int, ...] = ()
    report: Any = None


class _Waiting:
    """Around each wait of a pass for other ranks."""

    def __init__(self, channel: Channel, task: str) -> None:
        self._channel, self._task = channel, task

    def __enter__(self) -> None:
        self._channel.waiting = self._task, time.monotonic()
        if meter.is_on:
            meter.mark(waited=False)

    def __exit__(self, *_: object) -> None:
        self._channel.waiting = None
        if meter.is_on:
            meter.mark(waited=True)


class PendingOp:
    """An operation that has been launched."""

    def __init__(self, op: Op, subject: str, stages: Stages[Any], channel: Channel) -> None:
        self.op, self.done = op, False
        self.result: Any = None
        self._subject, self._stages, self._channel = subject, stages, channel
        self._works: Sequence[Any] = ()
        self._launched, self._turns_to_skip = False, 0
        sent = meter.is_on and op.action in (GATHER, CROSS) and meter.sent.copy()
        with internals.profiled(op.action, subject):
            self._resume()
        if sent:
            meter.note_gather((op.action, op.bucket, subject), sent)
        self._launched = True

    def advance(self) -> None:
        """Wait for the stage in flight, and launch the next."""
        with internals.profiled(f"wait for {self.op.action}", self._subject):
            works, self._works = self._works, ()
            try:
                with _Waiting(self._channel, f"{self.op.action} {self._subject}"):
                    for work in works:
                        work.wait()
            except RuntimeError as error:
                self._drop_out(error)
                raise
            works = work = ()  # they hold on to their buffers
            self._resume()

    def take_turn(self) -> None:
        """Advance a reduction, now that the next is due.

        Its first stage holds whole gradients, and ends at once. Later ones hold only shards. They
        get a turn more, so that the slow link between replicas always has work queued.
        """
        if self._turns_to_skip:
            self._turns_to_skip -= 1
        else:
            self.advance()
            self._turns_to_skip = 1

    def finish(self) -> Any:
        """Wait for every stage, and return the result."""
        while not self.done:
            self.advance()
        return self.result

    def _resume(self) -> None:
        try:
            self._works = next(self._stages)
        except StopIteration as stop:
            self.result, self.done = stop.value, True
        except BaseException as error:
            # An operation of which nothing has gone out is launched again, for the other ranks.
            sent = sent_before(error)
            if sent is not None and (sent or self._launched or lost_contact(error)):
                self._drop_out(error)
            raise

    def _drop_out(self, error: BaseException) -> None:
        """This rank cannot finish the operation, so the ranks are out of step for good."""
        doing = f"{self.op.action} {self._subject}"
        if lost_contact(error):
            raise self._channel.lost(doing, error) from error
        self._channel.failure = f"This rank could not {doing}, because of {error!r}."


class _Half:
    """One of two gathers that were launched as one. It takes its own result out of the pair."""

    def __init__(self, op: Op, pair: PendingOp) -> None:
        self.op, self._pair = op, pair
        self.result: Any = None

    def finish(self) -> None:
        if results := self._pair.finish():  # none, if finishing it for the other half has raised
            self.result = results.pop(self.op, self.result)


class Schedule:
    """One rank's way through the plan of one pass."""

    def __init__(
        self, info: PassInfo, channel: Channel, plans: PlanBook, *, trusting: bool
    ) -> None:
        """A `trusting` one exchanges nothing: the ranks are taken to want the same things."""
        self.info, self.trusting = info, trusting
        self._channel, self._plans = channel, plans
        # Whether a reduction is launched before the last is waited for. The link is then busy while
        # its message is packed, which takes the memory of one more. All ranks must set it alike.
        self.reduces_early = False
        self._cursor = 0
        self._wanted: set[int] = set()
        self._fetched: dict[int, PendingOp | _Half] = {}  # unclaimed gathers, by index in the plan
        self._unwanted: PendingOp | _Half | None = None
        self._crossings: dict[int, PendingOp] = {}  # by bucket
        self._reductions: list[PendingOp] = []
        self._early: PendingOp | None = None  # launched, should its turn be tried again
        self._voted: list[Op] = []  # chosen by all ranks, and not launched yet
        self._over = False  # all ranks have said that they are done, and will not talk again

        ours = (info.settings, info.steps), info.hint, info.lookahead.depths, info.note
        differing = self.share(f"start {info.title}", ours)
        self.notes = {rank: note for rank, (*_, note) in differing.items()}  # empty if all agree
        openings = differing.values() or [ours]
        if any(settings != ours[0] for settings, *_ in openings):
            difference = first_difference(self.share("compare settings", info.explain()))
            raise FSDPError(
                f"The ranks disagree at the start of {info.title}:{difference}\n"
                "Every rank must make the same changes to the model, its options and its weights."
            )
        self.hints: frozenset[Any] = frozenset(hint for _, hint, *_ in openings)  # of all ranks
        self.key = (info.title, info.settings, self.hints)
        # All must launch in one order, so the deepest wish of any rank holds.
        depths = tuple(sorted({pair for _, _, wishes, _ in openings for pair in wishes}))
        self._plan = plans.open(self.key, info.lookahead._replace(depths=depths))

    def share(self, doing: str, body: Any, waiting_to: str | None = None) -> dict[int, Any]:
        """Every rank's `body`; empty if all are the same."""
        self._channel.check()
        if self.trusting:
            return {}
        task = waiting_to or doing
        with internals.profiled("agree", doing), _Waiting(self._channel, task):
            notes = self._channel.exchange(ControlMessage(self.info.model, doing, body), task)
        if len({note[:2] for note in notes.values()}) > 1:
            raise out_of_step(notes)
        return {rank: note.body for rank, note in notes.items()}

    def prefetch(self, step: int = -1) -> None:
        """Launch the gathers that are due once `step` has begun."""
        while self._plan.is_prefetch(self._cursor, step):
            self._launch_next(keep=True)

    def gather(self, op: Op) -> Any:
        """The result of a gather, which is launched now unless it was prefetched."""
        index = next((i for i, pending in self._fetched.items() if pending.op == op), None)
        index = self._reach(op) if index is None else index
        self._wanted.add(index)
        pending, step = self._fetched.pop(index), self._plan.steps[index]
        try:
            for passed in [i for i in self._fetched if self._plan.steps[i] < step]:
                self._discard(self._fetched.pop(passed))
            if self._reductions:  # the link has work, so free this message before making the next
                pending.finish()
            self.prefetch(step)
        finally:
            pending.finish()
        return self.gather(op) if pending.result is None else pending.result

    def request(self, op: Op) -> None:
        """Launch a reduction or a vote."""
        self._wanted.add(self._reach(op))

    def close(self, report: Any = None, *, failed: bool = False) -> dict[int, Any]:
        """Serve the others until all are done. Returns their reports; empty if all are the same."""
        self._channel.check()
        done = Request(None, failed, tuple(sorted(self._wanted)), report)
        requests: dict[int, Request] = {}
        failures: list[int] = []
        while not self._over:
            self._serve_rest()
            requests = self._exchange(done)
            if all(request.op is None for request in requests.values()):
                failures = [rank for rank, request in requests.items() if request.failed]
                self._voted = [] if failed or failures else self.info.vote()
                self._over = not self._voted
        if not (failed or failures):
            wanted = self._wanted.union(*(request.wanted for request in requests.values()))
            self._plans.remember(self.key, self._plan, wanted)
        gathers = (*self._crossings.values(), *self._fetched.values(), self._unwanted)
        for pending in (*gathers, *self._reductions):
            if pending is not None:
                pending.finish()
        if failures and not failed:
            raise FSDPError(
                f"An exception ended {self.info.title} early on {name_ranks(failures)}, so it is "
                "void here too. To go on, catch the error on every rank and zero the gradients."
            )
        return {rank: request.report for rank, request in requests.items()}

    def _reach(self, op: Op) -> int:
        """Launch everything up to `op`, and return its index."""
        plan = self._plan
        place = plan.find(op, self._cursor)
        unlisted = place is None
        if place is None:
            self._serve_rest()
            self._exchange(Request(op))
            place = plan.find(op, self._cursor)
            assert place is not None
        target = plan.order[place]
        # Others wait for their requests, so those are all launched now.
        while self._cursor < (len(plan.order) if unlisted else place + 1):
            index = plan.order[self._cursor]
            index = plan.partners.get(index, index)
            ahead = not unlisted and (index > target or plan.steps[index] == plan.steps[target])
            self._launch_next(keep=index == target or ahead)
        return target

    def _serve_rest(self) -> None:
        self._launch_voted()
        if self.trusting:
            self._cursor = len(self._plan.order)
        while self._cursor < len(self._plan.order):
            self._launch_next(keep=False)

    def _exchange(self, request: Request) -> dict[int, Request]:
        title = self.info.title
        purpose = (
            f"{request.op.action} {self.info.subject(request.op)} in" if request.op else "finish"
        )
        requests = self.share(f"go on with {title}", request, f"{purpose} {title}")
        self._plan.extend(sorted({each.op for each in (request, *requests.values()) if each.op}))
        return requests

    def _launch_next(self, *, keep: bool) -> None:
        index = self._plan.order[self._cursor]
        op = self._plan.ops[index]
        if op.action == VOTE:
            self._voted = self.info.vote()
        elif op.action != GATHER:
            self._reduce(op)
        else:
            gathers = self._launch_gathers(index)
            if keep:
                self._fetched.update(gathers)
            else:
                self._discard(gathers[index])
        # Only now: an operation that ran out of memory is tried again.
        self._cursor += 1 + (index in self._plan.partners)
        self._launch_voted()

    def _launch_gathers(self, index: int) -> dict[int, PendingOp | _Half]:
        """The one at `index`, and its partner."""
        plan, info = self._plan, self.info
        if info.cross:
            self._cross(info.cross, plan.ops[index])
        if index not in plan.partners:
            return {index: self._launch(plan.ops[index])}
        ops = {each: plan.ops[each] for each in (index, plan.partners[index])}
        subject = " and ".join(map(info.subject, ops.values()))
        pair = PendingOp(ops[index], subject, info.launch_pair([*ops.values()]), self._channel)
        return {each: _Half(op, pair) for each, op in ops.items()}

    def _cross(self, cross: Callable[[Op], Stages[None] | None], due: Op) -> None:
        """Launch the first stages of the next gathers, and end that of the one which is `due`.

        Both happen at fixed places of the plan, so the second stages too keep one order.
        """
        for op in islice(self._plan.gathers_from(self._cursor), _CROSSINGS):
            if (stages := cross(op)) is not None:
                subject = self.info.subject(op)
                pending = PendingOp(op._replace(action=CROSS), subject, stages, self._channel)
                self._crossings[op.bucket] = pending
        if due.bucket in self._crossings:
            self._crossings[due.bucket].finish()
            del self._crossings[due.bucket]

    def _launch(self, op: Op) -> PendingOp:
        return PendingOp(op, self.info.subject(op), self.info.launch(op), self._channel)

    def _launch_voted(self) -> None:
        while self._voted:
            self._reduce(self._voted[0])
            del self._voted[0]

    def _reduce(self, op: Op) -> None:
        # A reduction's later stages are collectives too, so only the agreed order may move it on.
        due = [p for p in self._reductions if p.op.unit != op.unit or p.op.bucket == op.bucket]
        if self.reduces_early and all(pending.op.bucket != op.bucket for pending in due):
            self._early = self._early or self._launch(op)
        for pending in due:
            if not pending.done:
                pending.take_turn()
        self._reductions = [pending for pending in self._reductions if not pending.done]
        self._reductions.append(self._early or self._launch(op))
        self._early = None

    def _discard(self, pending: PendingOp | _Half) -> None:
        """It must still be waited for, but not before another takes its place."""
        previous, self._unwanted = self._unwanted, pending
        if previous is not None:
            previous.finish()


def out_of_step(notes: dict[int, ControlMessage]) -> FSDPError:
    if refusals := {rank: note.body for rank, note in notes.items() if note.doing == REFUSE}:
        return FSDPError(f"The model cannot run on every rank:{by_rank(refusals)}")
    if not all(note.model for note in notes.values()):  # a message of no model is of no pass
        calls = {
            rank: f"waits to {note.doing}" + (note.line and f", at {note.line}")
            for rank, note in notes.items()
        }
        advice = "Every rank must save and load alike, and take the same optimizer steps."
        if any(note.line for note in notes.values()):
            advice = "Run that line on every rank. One alone may then log or use its result."
        return FSDPError(f"The ranks are out of step:{by_rank(calls)}\n{advice}")
    several = len({note.model for note in notes.values()}) > 1
    where = {
        rank: f"waits to {note.doing}" + (f" (made by sharding call {note.model[0]})" * several)
        for rank, note in notes.items()
    }
    return FSDPError(
        f"The ranks are out of step:{by_rank(where)}\n"
        "Ranks may take any path inside a sharded root, but must call it, and backward, equally "
        "often. To run it on some ranks only, or a different number of times, have all enter "
        "fsdp_impl.unsharded(model)."
    )
