"""Makes `module.weight` gather while the model computes, and be the parameter at rest otherwise."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch import tracing
from fsdp_impl.resting.gathering import SUMMED
from fsdp_impl.traceable import compiled
from fsdp_impl.traceable.gather import ROUTES, Route, gather, routes_of

_BASE = "_data_parallel_base"

_computing = ContextVar("inside a model under data_parallel", default=False)


def gather_on_read(module: nn.Module, name: str, route: Route) -> None:
    setattr(module, ROUTES, routes_of(module) | {name: route})
    _give_reading_class(module)
    compiled.modules.add(module)


def gather_in_calls(model: nn.Module) -> None:
    """Have reads gather inside a call of `model`, or of any part of it that has weights."""
    for module in model.modules():
        if any(map(routes_of, module.modules())):
            _give_reading_class(module)


def computing(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, inside which a read of a weight gathers it."""

    @functools.wraps(function)
    def method(*args: Any, **kwargs: Any) -> Any:
        # Traced code needs no flag. The compiler cannot resume inside a `try`, so if the graph
        # breaks, this frame runs eagerly and sets it for the parts that do too.
        token = None if torch.compiler.is_dynamo_compiling() else _computing.set(True)
        try:
            return function(*args, **kwargs)
        finally:
            if token is not None:
                _computing.reset(token)

    return method


def _give_reading_class(module: nn.Module) -> None:
    base = vars(type(module)).get(_BASE, type(module))
    module.__class__ = _reading_class(base, tuple(routes_of(module)))


# Cached, so that repeated blocks keep one type and share their compiled code.
@functools.cache
def _reading_class(base: Any, names: tuple[str, ...]) -> type[nn.Module]:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (base, names), self.__getstate__()

    members = {name: _reader(name) for name in names}
    calls = {name: computing(getattr(base, name)) for name in ("__call__", "forward")}
    identity = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace = {**members, **calls, **identity, _BASE: base, "__reduce_ex__": reduce}
    return type(base)(base.__name__, (base,), namespace)


def _blank(base: type, names: tuple[str, ...]) -> nn.Module:
    compiled.modules.add(module := object.__new__(_reading_class(base, names)))
    return module


def _reader(name: str) -> property:
    def read(module: nn.Module) -> Any:
        stored = tracing.own_parameters(module)
        if name not in stored:
            raise AttributeError(name)
        param = stored[name]
        if not isinstance(param, DTensor):
            return param
        route = getattr(module, ROUTES)[name]
        if torch.compiler.is_dynamo_compiling():
            compiled.note_read(param)
            return tracing.watched_in_graph(gather(param, route))
        if _computing.get() or internals.in_gradient_formula():
            return gather(param, route)
        split = route.tensor_parallel
        vars(param)[SUMMED] = param.device_mesh.ndim - (split.mesh.ndim if split else 0)
        return param

    return property(read)
