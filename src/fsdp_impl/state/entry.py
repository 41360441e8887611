"""How every call that saves or loads begins: at a moment when it can, and on all its ranks."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

import torch
from torch import nn

from fsdp_impl import process
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.modules import stored_parameters
from fsdp_impl.comm.team import Team
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.sharding import refuse_unplaced_experts
from fsdp_impl.protocol import recovery
from fsdp_impl.protocol.meeting import meet

_P = ParamSpec("_P")
_R = TypeVar("_R")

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
        meet(team, task, f"call {call}")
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
