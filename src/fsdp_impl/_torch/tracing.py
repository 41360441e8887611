"""Private torch names that the traceable front end needs."""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed._functional_collectives  # registers the operators' tracing rules
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_leaves

T = TypeVar("T")
Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])

_AUGMENTED = (operator.iadd, operator.isub, operator.imul, operator.itruediv)

# In the backward of `to_local`. Some ranks alone then gather the gradient, to lay it out again.
MISJUDGES_UNEVEN_STRIDES = torch.__version__ < "2.13"


def all_gather(piece: Tensor, size: int, group: str) -> Tensor:
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_gather_into_tensor(piece.contiguous(), size, group))


def reduce_scatter(whole: Tensor, size: int, group: str) -> Tensor:
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.reduce_scatter_tensor(whole.contiguous(), "sum", size, group))


def all_reduce(part: Tensor, group: str) -> Tensor:
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_reduce(part.contiguous(), "sum", group))


def own_parameters(module: nn.Module) -> dict[str, Tensor | None]:
    """A plain function, because the compiler traces it."""
    return module._parameters  # type: ignore[return-value]


def at_trace_time(function: Callable[..., T]) -> Callable[..., T]:
    """Have the compiler call `function` once, with real tensors, and leave it out of the graph."""
    # What `torch.compiler.assume_constant_result` does, which would import the compiler now.
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def watched_in_graph(tensor: Tensor) -> Tensor:
    """`tensor`, which the compiler is tracing. `GraphFacts.written` will have an entry for it."""
    from torch._dynamo.comptime import comptime

    comptime(_watch)
    return tensor


def _watch(context: Any) -> None:
    fake = context.get_local("tensor").as_proxy().node.meta["example_value"]
    _traced_graph().fsdp_impl_watched.append(getattr(fake, "_local_tensor", fake))


class GraphFacts(NamedTuple):
    """What a traced graph does."""

    inputs: Sequence[Any]
    needed: list[bool]  # for each input: whether an output or an effect depends on it
    tracked: list[bool]  # and whether it gets a gradient
    written: list[bool]  # for each tensor given to `watched_in_graph`
    returned: list[list[int]]  # and the places among the outputs that are on its memory


def _traced_graph() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


def wrapper_of_graph(make: Callable[[], Wrapper]) -> Wrapper:
    """That of the graph being traced. It gets the compiled function and the `GraphFacts`."""
    output = _traced_graph()
    if not hasattr(output, "fsdp_impl_wrapper"):
        compile_graph, wrapper = output.call_user_compiler, make()
        watched = output.fsdp_impl_watched = []

        def compile_and_wrap(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
            # First, since a backend may change the graph.
            facts = GraphFacts(
                inputs,
                *_uses(graph.graph),
                _written(graph, watched),
                _returned(graph.graph, watched),
            )
            return wrapper(compile_graph(graph, inputs), facts)

        output.call_user_compiler, output.fsdp_impl_wrapper = compile_and_wrap, wrapper
    return output.fsdp_impl_wrapper


def _uses(graph: fx.Graph) -> tuple[list[bool], list[bool]]:
    inputs = graph.find_nodes(op="placeholder")
    needed = {node for node in graph.nodes if node.op != "placeholder" and _has_effect(node)}
    tracked = set(needed)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
        if node in tracked:
            tracked.update(filter(_requires_grad, node.all_input_nodes))
    return [node in needed for node in inputs], [node in tracked for node in inputs]


def _written(graph: fx.GraphModule, watched: list[Tensor]) -> list[bool]:
    """Tracing moves the versions of fake tensors. `.data` has its own, on the same storage."""
    parts = (each for each in graph.modules() if isinstance(each, fx.GraphModule))
    values = tree_leaves([n.meta.get("example_value") for g in parts for n in g.graph.nodes])
    fakes = (each for each in values if isinstance(each, FakeTensor) and not each.is_inference())
    changed = {id(t.untyped_storage()) for t in fakes if t.layout is torch.strided and t._version}
    return [id(fake.untyped_storage()) in changed for fake in watched]


def _returned(graph: fx.Graph, watched: list[Tensor]) -> list[list[int]]:
    places = defaultdict(list)
    for place, node in enumerate(graph.output_node().args[0]):  # type: ignore[arg-type]
        value = getattr(node, "meta", {}).get("example_value")
        if isinstance(value, FakeTensor) and value.layout is torch.strided:
            places[id(value.untyped_storage())].append(place)
    return [places[id(fake.untyped_storage())] for fake in watched]


def _has_effect(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    in_place = name == "setitem" or name.endswith("_") or node.target in _AUGMENTED
    return in_place or node.is_impure()


def _requires_grad(node: fx.Node) -> bool:
    values = tree_leaves(node.meta.get("example_value"))
    return any(getattr(value, "requires_grad", False) for value in values)


def are_disjoint_slices(one: DeviceMesh, other: DeviceMesh) -> bool:
    """Whether two meshes are different dimensions of one named mesh."""
    names, other_names = one.mesh_dim_names, other.mesh_dim_names
    if not names or not other_names or set(names) & set(other_names):
        return False
    return one._get_root_mesh() == other._get_root_mesh()


def is_plain(tensor: Tensor) -> bool:
    return type(tensor.detach()) in (Tensor, FakeTensor) and tensor.layout is torch.strided


class PlainSubclass(Tensor):
    """A base for subclasses that operators treat as a plain tensor, as they do `nn.Parameter`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, tensor: Tensor) -> Tensor:
        return Tensor._make_subclass(cls, tensor)


class WriteProbe:
    """Tells whether a tensor has been written in place, without keeping its memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._alias = tensor.detach()  # shares the version counter, and keeps it past `.data =`
        self._alias.data = tensor.new_empty(0)
        self.reset()

    def reset(self) -> None:
        self._version = self._alias._version

    def written(self) -> bool:
        return self._alias._version != self._version
