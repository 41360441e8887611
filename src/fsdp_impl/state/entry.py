"""How every call that saves or loads begins: at a moment when it can, and on all its ranks."""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple, ParamSpec, TypeVar

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.modules import stored_parameters
from fsdp_impl.comm.channel import turns
from fsdp_impl.comm.team import Team
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.sharding import refuse_unplaced_experts
from fsdp_impl.protocol import recovery
from fsdp_impl.protocol.meeting import meet
from fsdp_impl.resting import running

_P = ParamSpec("_P")
_R = TypeVar("_R")

_PASS, _STEP = "a forward or backward", "an optimizer's step"


class _StateCall(NamedTuple):
    name: str
    models: list[nn.Module]
    at_exit: ExitStack


# The calls in progress. A signal handler or a hook may add to them.
_calls: ContextVar[tuple[_StateCall, ...]] = ContextVar("calls", default=())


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
        with ExitStack() as at_exit:
            call = _StateCall(function.__name__, models, at_exit)
            at_exit.callback(_calls.reset, _calls.set((*_calls.get(), call)))
            if leave:
                at_exit.enter_context(torch.inference_mode(False))
            return function(*args, **kwargs)

    return wrapper


def assemble(
    model: nn.Module, task: str, *, loads: bool = False, otherwise: Callable[[], Team] = Team.alone
) -> Team:
    """The ranks that share `model`, once it is at rest and all of them have made this call.

    A bad moment is refused by each rank alone, since the others may be waiting inside a pass.
    """
    if not isinstance(model, nn.Module):
        raise FSDPError(f"expected a model (an nn.Module), got {type(model).__name__}")
    *outer, call = _calls.get()
    with ExitStack() as turn:
        turn.enter_context(turns.lock)  # see [Note: Threads]
        turn.callback(setattr, turns, "caller", turns.caller)
        turns.caller = threading.current_thread()
        team = _at_rest(model, task, outer, loads, otherwise)
        if not team.is_alone:
            call.at_exit.enter_context(turn.pop_all())
            meet(team, task, f"call {call.name}")
    if turns.is_guest and not loads:
        team = replace(team, guard=Changes(model).refuse)
    return team


def _at_rest(
    model: nn.Module, task: str, outer: list[_StateCall], loads: bool, otherwise: Callable[[], Team]
) -> Team:
    holders = {module for module in model.modules() if stored_parameters(module)}
    for call in outer:
        if any(not holders.isdisjoint(each.modules()) for each in call.models):
            raise _bad_moment(task, call.name)
    refuse_unplaced_experts((p for m in holders for p in stored_parameters(m).values()), task)
    for root in list(running.models):
        if not root.put_to_rest(holders):
            raise _bad_moment(task, _PASS)
    if not loads and Changes(model).found():
        raise _bad_moment(task, _STEP)
    stored = (param for module in holders for param in stored_parameters(module).values())
    if loads and (meshes := {p.device_mesh for p in stored if isinstance(p, DTensor)}):
        otherwise = functools.partial(Team.on, meshes)  # `unsharded` shows no DTensor
    team = Team.of(model, otherwise=otherwise)
    if not team.is_alone:  # the collectives would mix
        recovery.wait_until_wound_down()
        in_a_pass = not all(root.at_rest for root in running.models)
        if outer or in_a_pass or internals.graph_task() is not None:
            raise _bad_moment(task, outer[-1].name if outer else _PASS)
        if running.in_step and turns.is_guest:
            raise _bad_moment(task, _STEP)
    return team


class Changes:
    """Watches a model's parameters from now on."""

    def __init__(self, model: nn.Module) -> None:
        params = (p for module in model.modules() for p in stored_parameters(module).values())
        self._params = {id(param): param for param in params if param is not None}
        self._versions = self._read_versions()

    def found(self) -> bool:
        """Whether one has been written to, or an optimizer is updating it."""
        stepped = (id(param) for params in list(running.in_step.values()) for param in params)
        return (
            not self._params.keys().isdisjoint(stepped) or self._read_versions() != self._versions
        )

    def refuse(self) -> None:
        """Raise if there are any."""
        if self.found():
            raise FSDPError(
                "another thread changed the weights meanwhile. Make the call between steps; "
                "save_checkpoint(..., asynchronous=True) then writes beside training"
            )

    def _read_versions(self) -> list[int]:
        with internals.without_subclass_functions():
            return [internals.version_of(p) for p in self._params.values() if not p.is_inference()]


def _bad_moment(task: str, running: str) -> FSDPError:
    if turns.is_guest and running in (_PASS, _STEP) and internals.graph_task() is None:
        return FSDPError(
            f"Cannot {task}: another thread is in the middle of {running}. Make the call on that "
            "thread, between steps. What stream_weights returns may then be read on any thread"
        )
    return FSDPError(
        f"Cannot {task}: the call came in the middle of {running}, as from a signal handler or a "
        "hook. Have that set a flag, agree on the flag with all_reduce, and make the call between "
        "steps"
    )
