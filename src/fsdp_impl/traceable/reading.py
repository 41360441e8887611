"""Makes `module.weight` gather while the model computes, and be the parameter at rest otherwise."""

import functools
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from fsdp_impl._torch import tracing
from fsdp_impl.traceable.gather import Route, gather

_ROUTES = "_data_parallel_routes"
_BASE = "_data_parallel_base"


def routes_of(module: nn.Module) -> dict[str, Route]:
    """The routes of the module's own parameters, by attribute name."""
    return vars(module).get(_ROUTES, {})


def gather_on_read(module: nn.Module, name: str, route: Route) -> None:
    routes = routes_of(module) | {name: route}
    base = vars(type(module)).get(_BASE, type(module))
    setattr(module, _ROUTES, routes)
    module.__class__ = _reading_class(base, tuple(routes))


# Cached, so that repeated blocks keep one type and share their compiled code.
@functools.cache
def _reading_class(base: type, names: tuple[str, ...]) -> type[nn.Module]:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (base, names), self.__getstate__()

    members = {name: _reader(name) for name in names}
    identity = {"__module__": base.__module__, "__doc__": base.__doc__, _BASE: base}
    return type(base.__name__, (base,), {**members, **identity, "__reduce_ex__": reduce})


def _blank(base: type, names: tuple[str, ...]) -> nn.Module:
    return object.__new__(_reading_class(base, names))


def _reader(name: str) -> property:
    def read(module: nn.Module) -> Any:
        stored = tracing.own_parameters(module)
        if name not in stored:
            raise AttributeError(name)
        param = stored[name]
        if isinstance(param, DTensor) and (
            torch.compiler.is_dynamo_compiling() or tracing.computing()
        ):
            return gather(param, getattr(module, _ROUTES)[name])
        return param

    return property(read)
