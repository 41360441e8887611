"""How every call that saves or loads begins: at a moment when it can, and on all its ranks."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from fsdp_impl import process
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.modules import stored_parameters
from fsdp_impl.comm.channel import Channel
from fsdp_impl.comm.roll_call import absentees
from fsdp_impl.comm.team import Team
from fsdp_impl.errors import FSDPError, name_ranks
from fsdp_impl.model.sharding import refuse_unplaced_experts
from fsdp_impl.protocol import recovery
from fsdp_impl.protocol.schedule import ControlMessage, out_of_step

_P = ParamSpec("_P")
_R = TypeVar("_R")

_WARN_SECONDS = 30.0
_PASS = "a forward or backward"

# The names and models of the calls in progress. A signal handler or a hook may add to them.
_calls: ContextVar[tuple[tuple[str, list[nn.Module]], ...]] = ContextVar("calls", default=())


def state_call(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Mark a function that calls `assemble`, and run it outside inference mode.

    In that mode a DTensor cannot be detached, and what is loaded could not be trained.
    """

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        models = [each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module)]
        # A model that was built in that mode can be written to only there.
        leave = torch.is_inference_mode_enabled() and not any(
            parameter.is_inference() for model in models for parameter in model.parameters()
        )
        token = _calls.set((*_calls.get(), (function.__name__, models)))
        try:
            with torch.inference_mode(False) if leave else nullcontext():
                return function(*args, **kwargs)
        finally:
            _calls.reset(token)

    return wrapper


def assemble(
    model: nn.Module, task: str, *, loads: bool = False, otherwise: Callable[[], Team] = Team.alone
) -> Team:
    """The ranks that share `model`, once it is at rest and all of them have made this call.

    A bad moment is refused by each rank alone, since the others may be waiting inside a pass.
    """
    if not isinstance(model, nn.Module):
        raise FSDPError(f"expected a model (an nn.Module), got {type(model).__name__}")
    *outer, (call, _) = _calls.get()
    holders = {module for module in model.modules() if stored_parameters(module)}
    for name, models in outer:
        if any(not holders.isdisjoint(each.modules()) for each in models):
            raise _bad_moment(task, name)
    refuse_unplaced_experts((p for m in holders for p in stored_parameters(m).values()), task)
    _put_to_rest(holders, task)
    if not loads and _is_being_stepped(holders):
        raise _bad_moment(task, "an optimizer's step")
    team = Team.of(model, otherwise=otherwise)
    if not team.is_alone:
        recovery.wait_until_wound_down()
        in_a_pass = not all(passes.at_rest for passes in process.running_models)
        if outer or in_a_pass or internals.graph_task() is not None:  # the collectives would mix
            raise _bad_moment(task, outer[-1][0] if outer else _PASS)
        with _warning_of_a_long_wait(team, task):
            _meet(team, task, call)
    return team


def _put_to_rest(holders: set[nn.Module], task: str) -> None:
    """Modules that show gathered weights, in the dtype of computing, hide the stored ones."""
    for passes in list(process.running_models):
        if not passes.at_rest or passes.views.shown:
            modules = passes.structure.index.modules
            if any(not holders.isdisjoint(each) for each in modules.values()):
                if not passes.at_rest:
                    raise _bad_moment(task, _PASS)
                for unit in modules:  # also those around a model that is a part of a unit
                    unit.modules[0].reshard()


def _is_being_stepped(holders: set[nn.Module]) -> bool:
    stepped = {id(param) for params in process.in_step.values() for param in params}
    return any(id(p) in stepped for each in holders for p in stored_parameters(each).values())


def _bad_moment(task: str, running: str) -> FSDPError:
    return FSDPError(
        f"Cannot {task}: the call came in the middle of {running}, as from a signal handler or a "
        "hook. Have that set a flag, agree on the flag with all_reduce, and make the call between "
        "steps"
    )


def _meet(team: Team, task: str, call: str) -> None:
    """Wait for all ranks, but not on the user's groups, where any collective would answer.

    Ranks that begin a pass instead are met on its channel, so nobody waits for the timeout.
    """
    known = process.channels.get(dist.group.WORLD, {})
    channels = [known[ranks] for ranks in sorted(known) if set(ranks) <= set(team.ranks)]
    message = ControlMessage((), f"call {call}")

    def talk(over: list[Channel]) -> None:
        for channel in over:
            channel.wait_for(team.timeout)
            if notes := channel.exchange(message, task):
                raise out_of_step(notes)

    def in_use() -> list[Channel]:
        return [channel for channel in channels if channel.in_use]

    talk(used := in_use())
    if any(channel.ranks == team.ranks for channel in used):
        return
    if absent := absentees(team, gone_on=lambda: in_use() != used):
        talk([channel for channel in in_use() if channel not in used])
        raise FSDPError(
            f"Cannot {task}: {name_ranks(absent)} did not make this call, or has died. Every rank "
            "that holds the model must make it"
        )
    with team.together(task):
        notes = team.exchange(message)
    if notes:
        raise out_of_step(notes)


@contextmanager
def _warning_of_a_long_wait(team: Team, task: str) -> Iterator[None]:
    """A rank that is late cannot be told from one that waits in a collective of the user's."""
    text = "Rank %d has waited %g s for the other ranks to %s. Every rank must make this call."
    timer = threading.Timer(
        _WARN_SECONDS, process.log.warning, (text, team.rank, _WARN_SECONDS, task)
    )
    with suppress(RuntimeError):  # from an exit hook, Python may start no thread
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
