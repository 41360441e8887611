"""The list of operations that ranks have agreed on for a pass. Pure: no tensors, no ranks."""

from collections import deque
from collections.abc import Hashable, Iterable
from typing import NamedTuple

GATHER, REDUCE, VOTE = "gather", "reduce", "vote"
_PREFETCH_STEPS = 1
_PLANS_KEPT = 64


class Op(NamedTuple):
    """One collective operation, with enough for a rank to serve it that has no use for it."""

    action: str
    bucket: int = -1
    unit: int = -1  # the buckets of one unit are gathered in one step, and reduced together
    variant: str = ""
    mask: int = 0  # of a reduction: a bit for each parameter in it


class Plan:
    """Operations in the order they were last wanted, and the order in which to launch them.

    The two differ by prefetching: each gather is launched one step early.

        wanted    G3 R3 G2 R2 G1 R1
        launched  G3 G2 R3 G1 R2 R1
    """

    def __init__(self, ops: Iterable[Op] = ()) -> None:
        self.ops: list[Op] = []
        self.steps: list[int] = []
        self.order: list[int] = []
        self._gather_steps = 0
        self._step: list[Op] = []  # the gathers of the last step
        self._append(ops)
        gathers = deque(index for index, op in enumerate(self.ops) if op.action == GATHER)

        def launch_through(step: int) -> None:
            while gathers and self.steps[gathers[0]] <= step + _PREFETCH_STEPS:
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
        return self.ops[index].action == GATHER and self.steps[index] <= step + _PREFETCH_STEPS

    def _append(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if op.action == GATHER:
                if not self._step or self._step[0].unit != op.unit or op in self._step:
                    self._gather_steps, self._step = self._gather_steps + 1, []
                self._step.append(op)
            self.ops.append(op)
            self.steps.append(self._gather_steps - 1)


class PlanBook:
    """The last plan of each kind of pass, so that evaluation does not undo training's."""

    def __init__(self) -> None:
        self._ops: dict[Hashable, list[Op]] = {}

    def open(self, key: Hashable) -> Plan:
        """The plan for a pass of kind `key`; empty the first time."""
        return Plan(self._ops.get(key, ()))

    def remember(self, key: Hashable, plan: Plan, wanted: Iterable[int]) -> None:
        """Keep the `wanted` operations of `plan` for the next pass of its kind."""
        self._ops.pop(key, None)
        self._ops[key] = [plan.ops[index] for index in sorted(wanted)]
        if len(self._ops) > _PLANS_KEPT:
            del self._ops[next(iter(self._ops))]
