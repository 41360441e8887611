"""What happens on entering and leaving the module that `data_parallel` was called on."""

from __future__ import annotations

import functools
from types import MethodType
from typing import Any

import torch
from torch import nn

from fsdp_impl.errors import FSDPError
from fsdp_impl.model.table import ParameterTable
from fsdp_impl.precision import MixedPrecision, cast_floats
from fsdp_impl.traceable import compiled
from fsdp_impl.traceable.gather import routes_of
from fsdp_impl.traceable.guards import Guard
from fsdp_impl.traceable.reading import computing

_BOUNDARY = "_data_parallel_boundary"


def boundary_of(module: nn.Module) -> Boundary | None:
    return vars(module).get(_BOUNDARY)


class Boundary:
    """The hooks that cast a model's inputs and outputs, and run its guard."""

    def __init__(self, policy: MixedPrecision, guard: Guard) -> None:
        self.policy, self.guard, self.is_root = policy, guard, True
        self._last_seen: dict[str, Any] = {}

    def install(self, model: nn.Module) -> None:
        """Hook into `model`."""
        for inner in filter(None, map(boundary_of, model.modules())):
            inner.is_root = False
        vars(model)[_BOUNDARY] = self
        model.register_forward_pre_hook(self.enter, prepend=True, with_kwargs=True)
        model.register_forward_hook(self.leave)
        self._refuse_assigned_data(model)

    def enter(self, model: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Check a root's parameters, and cast the inputs."""
        if self.is_root:
            _refuse_late_parameters(model)
            if not torch.compiler.is_compiling():
                self._refuse_assigned_data(model)
        policy = self.policy
        wanted = policy.cast_forward_inputs or (self.is_root and policy.cast_root_forward_inputs)
        if wanted and policy.param_dtype is not None:
            return cast_floats((args, kwargs), policy.param_dtype)
        return args, kwargs

    def leave(self, model: nn.Module, args: Any, output: Any) -> Any:
        """Check the forward that ends, and cast the output."""
        if not torch.compiler.is_compiling():
            self.guard.end_forward()
        elif torch.compiler.is_dynamo_compiling() and self.guard.sharded:
            compiled.note_end(next(model.parameters()))
        dtype = self.policy.output_dtype
        return output if dtype is None else cast_floats(output, dtype)

    def _refuse_assigned_data(self, model: nn.Module) -> None:
        if not isinstance(self._last_seen, ParameterTable):  # pickling makes it a plain dict
            self._last_seen = ParameterTable()
        self._last_seen.update(model.named_parameters())
        self._last_seen.refuse_lost_writes("")


def register_forward_method(module: nn.Module, method_name: str) -> None:
    """Have a method gather what it reads. Modules not under `data_parallel` are left alone."""
    if not any(map(routes_of, module.modules())):
        return
    method = getattr(type(module), method_name, None)
    if not callable(method):
        raise FSDPError(f"{type(module).__name__} has no method {method_name!r} to register.")

    @functools.wraps(method)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        boundary = getattr(self, _BOUNDARY, None)
        if boundary is None:
            return method(self, *args, **kwargs)
        args, kwargs = boundary.enter(self, args, kwargs)
        return boundary.leave(self, args, method(self, *args, **kwargs))

    setattr(module, method_name, MethodType(computing(forward), module))


def _refuse_late_parameters(model: nn.Module) -> None:
    for name, param in model.named_parameters():
        if type(param) is nn.Parameter and param.requires_grad:
            raise FSDPError(
                f"{name} was added after data_parallel, so its gradient would not be summed and "
                "the ranks would drift apart. Apply data_parallel last, or to the new module too."
            )
