"""The list of operations that ranks have agreed on for a pass. Pure: no tensors, no ranks."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

GATHER, REDUCE, VOTE = "gather", "reduce", "vote"
CROSS = "gather across hosts"  # the first stage of a gather. No plan lists it.
_NEGLIGIBLE = 256  # a unit this many times smaller than the next, such as a norm, hides no gather
_PLANS_KEPT = 64


class Op(NamedTuple):
    """One collective operation, with enough for a rank to serve it that has no use for it."""

    action: str
    bucket: int = -1
    unit: int = -1  # the buckets of one unit are gathered in one step, and reduced together
    variant: str = ""
    mask: int = 0  # of a reduction: a bit for each parameter in it


class Lookahead(NamedTuple):
    """What makes a plan prefetch further than one step."""

    depths: tuple[tuple[int, int], ...] = ()  # units, with the steps that the user asks for there
    nbytes: Sequence[int] = ()  # of each bucket
    pairable: frozenset[int] = frozenset()  # buckets of which any two can be gathered as one
    backward: bool = False  # it begins at the peak of memory, and has little room to look further


class Plan:
    """Operations in the order they were last wanted, and the order in which to launch them.

    The two differ by prefetching: each gather is launched one step early, or by `Lookahead`.

        wanted    G3 R3 G2 R2 G1 R1
        launched  G3 G2 R3 G1 R2 R1

    Two gathers that are `partners` are launched as one, when the first is due.
    """

    def __init__(self, ops: Iterable[Op] = (), lookahead: Lookahead = Lookahead()) -> None:  # noqa: B008
        self.ops: list[Op] = []
        self.steps: list[int] = []
        self.order: list[int] = []
        self._gathers: list[list[Op]] = []  # of each step
        self._nbytes: list[int] = []  # likewise
        self._depths, self._lookahead = dict(lookahead.depths), lookahead
        self._append(ops)
        # A unit that was kept has no step here, so what it asks for holds from the start.
        kept = self._depths.keys() - {gathers[0].unit for gathers in self._gathers}
        self._first_depth = max(map(self._depths.__getitem__, kept), default=1)
        gathers = deque(index for index, op in enumerate(self.ops) if op.action == GATHER)
        self.partners = self._pair_up()  # by index in `ops`
        self._paired_steps = {self.steps[index] for index in self.partners}

        def launch_through(step: int) -> None:
            horizon = self._horizon(step)
            while gathers and self.steps[gathers[0]] <= horizon:
                self.order.append(gathers.popleft())

        launch_through(-1)
        for index, op in enumerate(self.ops):
            if op.action == GATHER:
                launch_through(self.steps[index])
            else:
                self.order.append(index)

    def extend(self, ops: Iterable[Op]) -> None:
        """Add operations to be launched last, in the order given."""
        first = len(self.ops)
        self._append(ops)
        self.order += range(first, len(self.ops))

    def find(self, op: Op, cursor: int) -> int | None:
        """The first place in the launch order, from `cursor` on, that holds `op`."""
        places = range(cursor, len(self.order))
        return next((place for place in places if self.ops[self.order[place]] == op), None)

    def is_prefetch(self, place: int, step: int) -> bool:
        """Whether `place` holds a gather that is due once `step` has begun."""
        if place == len(self.order):
            return False
        index = self.order[place]
        return self.ops[index].action == GATHER and self.steps[index] <= self._horizon(step)

    def gathers_from(self, place: int) -> Iterator[Op]:
        """Those that are launched from `place` on."""
        ops = (self.ops[index] for index in islice(self.order, place, None))
        return (op for op in ops if op.action == GATHER)

    def _horizon(self, step: int) -> int:
        """The last step whose gathers are due once `step` has begun."""
        depth = self._first_depth if step < 0 else self._depths.get(self._gathers[step][0].unit, 1)
        horizon = step + depth
        horizon += step in self._paired_steps  # the next is here already
        if not self._lookahead.backward:
            horizon += self._is_negligible(horizon)
        return horizon + (horizon in self._paired_steps)

    def _is_negligible(self, step: int) -> bool:
        nbytes = self._nbytes
        return step + 1 < len(nbytes) and _NEGLIGIBLE * nbytes[step] < nbytes[step + 1]

    def _pair_up(self) -> dict[int, int]:
        """Neighbouring gathers, but not a forward's last, after which the network is idle.

        A backward has no room for a pair at its start, nor while a large unit is being reduced.
        """
        pairable, backward = self._lookahead.pairable, self._lookahead.backward
        first_step, last_step = 2 * backward, len(self._gathers) - (1 if backward else 2)
        partners: dict[int, int] = {}
        waiting = None
        for index, op in enumerate(self.ops if pairable else ()):
            step = self.steps[index]
            if op.action == REDUCE and op.bucket not in pairable:
                waiting, first_step = None, step + 3
            if op.action != GATHER:
                continue
            is_plain = self._gathers[step] == [op] and not op.variant
            if not (is_plain and first_step <= step <= last_step and op.bucket in pairable):
                waiting = None
            elif waiting is None or self.ops[waiting] == op:
                waiting = index
            else:
                partners[waiting], waiting = index, None
        return partners

    def _append(self, ops: Iterable[Op]) -> None:
        nbytes = self._lookahead.nbytes
        for op in ops:
            if op.action == GATHER:
                last = self._gathers[-1] if self._gathers else []
                if not last or last[0].unit != op.unit or op in last:
                    self._gathers.append([])
                    self._nbytes.append(0)
                self._gathers[-1].append(op)
                self._nbytes[-1] += nbytes[op.bucket] if nbytes else 0
            self.ops.append(op)
            self.steps.append(len(self._gathers) - 1)


class PlanBook:
    """The last plan of each kind of pass, so that evaluation does not undo training's."""

    def __init__(self) -> None:
        self._ops: dict[Hashable, list[Op]] = {}

    def open(self, key: Hashable, lookahead: Lookahead) -> Plan:
        """The plan for a pass of kind `key`; empty the first time."""
        return Plan(self._ops.get(key, ()), lookahead)

    def remember(self, key: Hashable, plan: Plan, wanted: Iterable[int]) -> None:
        """Keep the `wanted` operations of `plan` for the next pass of its kind."""
        self._ops.pop(key, None)
        self._ops[key] = [plan.ops[index] for index in sorted(wanted)]
        if len(self._ops) > _PLANS_KEPT:
            del self._ops[next(iter(self._ops))]
