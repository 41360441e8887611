"""The guards of compiled code: ranks use the same weights in one order, and write to none.

A rank on another path has compiled another graph, whose collectives would pair up with the wrong
ones. So the ranks compare a graph's gathers before it runs, and its reductions before its backward.
That is done around the compiled function, and adds nothing to the graph. Repeated blocks share one
graph, so the weights are named by the parameters that each call is given.
"""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook

from fsdp_impl._torch import tracing
from fsdp_impl._torch.tracing import GraphFacts
from fsdp_impl.traceable.gather import Route, routes_of
from fsdp_impl.traceable.guards import GATHERS, REDUCES, Guard

_NUMBER = "_fsdp_impl_number"  # on a parameter: that of its route

modules: WeakSet[nn.Module] = WeakSet()  # all that have routes

Places = dict[Guard, list[int]]  # of parameters among a graph's inputs, by who compares them


@tracing.at_trace_time
def note_read(param: Tensor) -> bool:
    """The graph that is being traced gathers `param`."""
    tracing.wrapper_of_graph(_Graph).reads.append(param)
    return True


@tracing.at_trace_time
def note_end(param: Tensor) -> bool:
    """It ends a forward of the model of `param`, so it is compared even if it gathers nothing."""
    tracing.wrapper_of_graph(_Graph).ended.append(param)
    return True


class _Graph:
    """What one graph does with parameters. Calling it wraps the compiled function."""

    def __init__(self) -> None:
        self.reads: list[Tensor] = []
        self.ended: list[Tensor] = []

    def __call__(self, compiled: Callable[..., Any], facts: GraphFacts) -> Callable[..., Any]:
        routes, places = _number_all(), {id(each): at for at, each in enumerate(facts.inputs)}
        speakers: dict[tuple[int, ...], Guard] = {}  # one message for each set of ranks
        gathers: Places = {}
        reductions: Places = {}
        for guard in (routes[id(param)].guard for param in self.ended if id(param) in routes):
            gathers.setdefault(speakers.setdefault(guard.ranks, guard), [])
        lost: list[Route] = []  # writes to copies
        escaping: dict[int, Route] = {}  # copies among the outputs, as where the graph breaks
        for param, written, returned in zip(
            self.reads, facts.written, facts.returned, strict=False
        ):
            route, place = routes.get(id(param)), places.get(id(param))
            if route is None or place is None:
                continue
            guard = speakers.setdefault(route.guard.ranks, route.guard)
            if facts.needed[place] and route.cut is not None:
                gathers.setdefault(guard, []).append(place)
            if facts.tracked[place]:
                reductions.setdefault(guard, []).append(place)
            if route.cut or route.param_dtype not in (None, param.dtype):
                lost += [route] * written
                escaping |= dict.fromkeys(returned if route.watch_writes else (), route)
        self.reads, self.ended = [], []

        def checked(*args: Any) -> Any:
            _agree(GATHERS, _numbers(gathers, args))
            if lost:
                lost[0].guard.refuse_write(lost[0].index)
            outputs = compiled(*args)
            if made := [t for t in outputs if isinstance(t, Tensor) and t.grad_fn and reductions]:
                numbers = _numbers(reductions, args)
                register_multi_grad_hook(made, lambda _: _agree(REDUCES, numbers), mode="any")
            for place, route in escaping.items():
                route.guard.probe(outputs[place], route.index)
            return outputs

        return checked


def _agree(action: str, numbers: dict[Guard, list[int]]) -> None:
    for guard, of_guard in numbers.items():
        guard.agree(action, of_guard)
        if action == REDUCES:
            guard.refuse_writes()


def _numbers(places: Places, args: Sequence[Any]) -> dict[Guard, list[int]]:
    try:
        return {guard: [vars(args[at])[_NUMBER] for at in some] for guard, some in places.items()}
    except KeyError:  # a load or a cast has replaced a parameter
        _number_all()
    return {guard: [vars(args[at])[_NUMBER] for at in some] for guard, some in places.items()}


def _number_all() -> dict[int, Route]:
    """Write each parameter's number on it. Returns the routes by the ids of their parameters."""
    routes = {}
    for module in modules:
        for name, route in routes_of(module).items():
            if (param := tracing.own_parameters(module).get(name)) is not None:
                vars(param)[_NUMBER], routes[id(param)] = route.number, route
    return routes
