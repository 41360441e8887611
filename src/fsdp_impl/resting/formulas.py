"""How a tensor was computed from sharded parameters, so that it can be computed again from wholes.

[Note: Formulas]
DTensor takes every number and index to be the same on all ranks, and a loss does not keep to that:

    penalty = weight.square().sum() * tokens  # this rank's count

Each rank would scale its own shard's term by its own count. So a result that autograd tracks
remembers the calls that made it, but none of the tensors in between. When its whole is wanted, the
ranks compare those calls' numbers. If they differ, each rank repeats the calls, on wholes from the
first difference on. That gives it the value that it would have in one process.

The same record saves messages. What is computed from weights that a forward has left gathered can
be computed from those, by one rank alone. Outside autograd that is its only use, so there it is
forgotten with those weights. A moving average would otherwise hold all its history.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.resting import flatten_call, unflatten_call, with_subclass_functions
from fsdp_impl.errors import FSDPError, by_rank
from fsdp_impl.protocol.meeting import meet_at_users_line
from fsdp_impl.resting import running
from fsdp_impl.resting.calls import Call, Kind, is_tracked, tensors_in
from fsdp_impl.resting.views import FORMULA, view_of

_NOT_REPEATABLE = (Kind.BATCHED, Kind.FRESH, Kind.RANDOM, Kind.SAMPLED)
_REARRANGING = (Kind.ALIAS, Kind.VIEW, Kind.CAST)


@dataclass(frozen=True, eq=False)
class Source:
    """An operand that has no formula, such as a parameter."""

    tensor: DTensor
    after: running.LastForward | None  # the forward that its model had last run

    @classmethod
    def of(cls, tensor: DTensor) -> Source:
        """`tensor` as it is now."""
        param = _param_of(tensor)
        return cls(tensor, param.model.last_forward if param else None)

    @property
    def param(self) -> running.RunningParam | None:
        """What it is a view of, if the last forward's whole of that has the values that it had."""
        param = _param_of(self.tensor) if self.after else None
        return param if param and param.model.last_forward is self.after else None


@dataclass(frozen=True, eq=False)
class Step:
    """One call. Among its flattened arguments, a `Step` or a `Source` stands for each DTensor."""

    function: Any
    name: str
    kind: Kind
    arguments: list[Any]
    nesting: Any
    output: int  # which of the tensors that the call returns
    in_place: bool
    tracked: bool

    @cached_property
    def numbers(self) -> str:
        """Its arguments that may differ by rank unseen, as text. A cast reads none."""
        given = [] if self.kind is Kind.CAST else self.arguments
        found = [each for each in given if isinstance(each, int | float | complex | slice)]
        found += (each.item() for each in given if isinstance(each, Tensor) and each.numel() == 1)
        return ", ".join(map(repr, found))


@dataclass(eq=False)
class _Record:
    """What a result has among its attributes."""

    step: Step | None  # None once it is forgotten
    versions: tuple[int, int]  # of the result, when it was made
    forwards: set[running.LastForward]  # of the step's sources

    def forget(self) -> None:
        self.step, self.forwards = None, set()

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A copy of the result has none."""


def recording(call: Call, run: Callable[[Call], Any]) -> Any:
    """`run(call)`, whose results remember the call if they may need it."""
    sharded, target = [each for each in call.tensors if isinstance(each, DTensor)], call.target
    tracked = call.kind is not Kind.ALIAS and any(map(is_tracked, sharded))
    if call.kind in _NOT_REPEATABLE or not (tracked or (running.with_wholes and target is None)):
        return run(call)
    formulas = {id(each): _formula_of(each) for each in sharded}
    if not tracked:
        sources = [each for each in formulas.values() if isinstance(each, Source)]
        is_view_of_parameter = sources and call.kind in (Kind.ALIAS, Kind.VIEW)
        if is_view_of_parameter or not all(source.after for source in sources):
            return run(call)
    forwards = set().union(*(_forwards_of(each, formulas[id(each)]) for each in sharded))
    result = run(call)
    given, nesting = flatten_call((call.args, call.kwargs))
    arguments = [formulas.get(id(each), each) for each in given]
    for output, made in enumerate(tensors_in(result)):
        if isinstance(made, DTensor) and (made is target or id(made) not in formulas):
            what = call.function, call.name, call.kind, arguments, nesting
            step = Step(*what, output, made is target, tracked)
            record = vars(made)[FORMULA] = _Record(step, _versions(made), forwards)
            for forward in () if tracked else forwards:
                forward.records.add(record)
    if call.name == "data":  # a write through it would move no version
        vars(call.tensors[0]).pop(FORMULA, None)
    return result


class Formula:
    """All the steps that made one tensor, each after those that it needs. See [Note: Formulas]."""

    def __init__(self, tensor: DTensor) -> None:
        self._mesh, self._last = tensor.device_mesh, _formula_of(tensor)
        parts = list(_in_order(self._last))
        self.steps = [part for part in parts if isinstance(part, Step)]
        self.sources = [part for part in parts if isinstance(part, Source)]

    @property
    def only_rearranges(self) -> bool:
        """Whether the tensor is its one source, but for views and casts."""
        return all(step.kind in _REARRANGING for step in self.steps)

    @property
    def has_numbers(self) -> bool:
        """Whether any step has an argument that may differ by rank."""
        return any(step.numbers for step in self.steps)

    def params(self) -> list[running.RunningParam] | None:
        """Those of the sources, if the last forward's wholes can stand for them all."""
        found = [param for source in self.sources if (param := source.param)]
        return found if len(found) == len(self.sources) else None

    def compute(
        self,
        read: Callable[[DTensor], Tensor],
        prepare: Callable[[Step, list[Any]], list[Any]] = lambda step, operands: operands,
    ) -> Tensor:
        """Repeat the steps on what `read` gives for each source. `prepare` may change operands."""
        values = {id(source): read(source.tensor) for source in self.sources}
        for step in self.steps:
            places = [at for at, each in enumerate(step.arguments) if id(each) in values]
            with torch.set_grad_enabled(step.tracked and torch.is_grad_enabled()):
                operands = prepare(step, [values[id(step.arguments[at])] for at in places])
                with with_subclass_functions():
                    if step.in_place:
                        operands[0] = operands[0].clone()
                    arguments = list(step.arguments)
                    for at, operand in zip(places, operands, strict=True):
                        arguments[at] = operand
                    args, kwargs = unflatten_call(arguments, step.nesting)
                    values[id(step)] = tensors_in(step.function(*args, **kwargs))[step.output]
        return values[id(self._last)]

    def own_value(self, doing: str, gather: Callable[[DTensor], Tensor]) -> Tensor | None:
        """The whole as this rank's numbers make it. None if all ranks have used the same numbers.

        Every rank must ask. If some do not, the error says that the others were `doing` this.
        """
        ours = [(step.name, step.numbers) for step in self.steps]
        notes = meet_at_users_line(self._mesh, doing, ours)
        if not notes:
            return None
        names = {rank: ", ".join(name for name, _ in note) for rank, note in notes.items()}
        if len(set(names.values())) > 1:
            raise FSDPError(
                f"Cannot {doing}, since the ranks have computed it in different ways:"
                f"{by_rank(names)}\nCall full_tensor() on the weights first, on every rank."
            )
        by_step = zip(self.steps, *notes.values(), strict=True)
        differing = {step for step, *of_ranks in by_step if len(set(of_ranks)) > 1}

        def gathered(step: Step, operands: list[Any]) -> list[Any]:
            if step not in differing and all(isinstance(each, DTensor) for each in operands):
                return operands
            return [gather(each) if isinstance(each, DTensor) else each for each in operands]

        return self.compute(lambda source: source, gathered)


def _versions(tensor: Tensor) -> tuple[int, int]:
    """A write through `to_local()` moves only the shard's."""
    pair = tensor, internals.local_of(tensor)
    outer, inner = (0 if each.is_inference() else internals.version_of(each) for each in pair)
    return outer, inner


def _formula_of(tensor: DTensor) -> Step | Source:
    record = vars(tensor).get(FORMULA)
    if record and record.step and record.versions == _versions(tensor):
        return record.step
    return Source.of(tensor)


def _forwards_of(tensor: DTensor, formula: Step | Source) -> set[running.LastForward]:
    if isinstance(formula, Step):
        return vars(tensor)[FORMULA].forwards
    return {formula.after} if formula.after else set()


def _param_of(tensor: DTensor) -> running.RunningParam | None:
    view = view_of(tensor)
    param = running.param_in(running.memory_of(view.base))
    if param is None or (is_tracked(tensor) and not view.attached):
        return None
    return param if internals.spec_of(view.base) == internals.spec_of(param.parameter) else None


def _in_order(last: Step | Source) -> Iterator[Step | Source]:
    """With no recursion, since a sum over a model's parameters is a long chain."""
    seen, stack = set[int](), [(last, False)]
    while stack:
        part, is_ready = stack.pop()
        if is_ready:
            yield part
        elif id(part) not in seen:
            seen.add(id(part))
            stack.append((part, True))
            needed = part.arguments if isinstance(part, Step) else ()
            stack += ((each, False) for each in needed if isinstance(each, Step | Source))
