"""The model that a program describes."""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

from fsdp_impl.harness.cases.programs.kit import WIDTH

COLUMNS = 12  # Even on every mesh, as sharding on a later dimension requires.


class Planted(Exception):
    pass


def _raise(*_):
    raise Planted


@dataclass(frozen=True)
class Route:
    """What one rank does in one forward. It holds no state, so recomputation does the same."""

    operations: dict[int, tuple[int, ...]]
    raise_in: int | None = None
    in_backward: bool = False

    @classmethod
    def of(cls, program, detours, rank, **raising):
        operations = {
            detour.layer % len(program.layers): detour.operations
            for detour in detours
            if detour.rank is None or detour.rank % math.prod(program.mesh) == rank
        }
        return cls(operations, **raising)


def _new_parameter(weight):
    shape = {
        "scalar": (),
        "matrix": (weight.rows, WIDTH),
        "columns": (WIDTH, COLUMNS),
        "transposed": (WIDTH, weight.rows),
        "channels_last": (weight.rows, WIDTH, 2, 2),
    }.get(weight.kind, (WIDTH,))
    values = torch.randn(shape, dtype=torch.float32 if weight.float32 else torch.float64) / 2
    if weight.kind == "transposed":
        values = values.T
    if weight.kind == "channels_last":
        values = values.contiguous(memory_format=torch.channels_last)
    return nn.Parameter(values, requires_grad=not weight.frozen)


def _apply(kind, weight, x):
    """Between them these save the weight itself, views of it, a copy of it, and nothing."""
    weight = weight.to(x.dtype)
    if kind == "bias":
        return x + weight
    if kind in ("gain", "scalar"):
        return x + (x * weight).tanh() / 2
    if kind == "columns":
        weight = weight.T
    if kind == "channels_last":
        weight = weight[:, :, 0, 1] + weight.sum((2, 3)) / 4
    return x + (x @ weight.T).tanh() @ weight / 4


def _maybe_checkpointed(how, function, x):
    if how is None or not torch.is_grad_enabled():
        return function(x)
    return checkpoint(function, x, use_reentrant=how == "reentrant")


class Node(nn.Module):
    def __init__(self, number, layer):
        super().__init__()
        self.number, self.layer = number, layer
        self.operations = []  # Functions of the activation and the route.
        self.first = self.last = None

    def use(self, owner, name, kind):
        def operation(x, route):
            return _maybe_checkpointed(
                self.layer.checkpoint_inside, lambda x: _apply(kind, getattr(owner, name), x), x
            )

        return operation

    def call(self, x, route):
        def region(x):
            y = self(x, route)
            if self.layer.returns == "view":
                y += x / 4
            return y.value if self.layer.returns == "object" else y

        return _maybe_checkpointed(self.layer.checkpoint_around, region, x)

    def forward(self, x, route):
        count = len(self.operations)
        order = route.operations.get(self.number, range(count)) if count else ()
        operations = [self.first, *(self.operations[i % count] for i in order), self.last]
        # The root raises last of all, for ranks whose route avoids the layer that should.
        raises = route.raise_in is not None and self.number in (0, route.raise_in)
        x = x * 1
        for operation in filter(None, operations):
            if raises and route.in_backward and x.requires_grad:
                x.register_hook(_raise)
                raises = False
            x = operation(x, route)
        x = x * 1
        if raises and not route.in_backward:
            raise Planted
        if raises and x.requires_grad:
            x.register_hook(_raise)
            x = x * 1  # A hook on the root's output would raise before the backward has reached it.
        if self.layer.returns == "view":
            return x.view(x.shape)
        return SimpleNamespace(value=x) if self.layer.returns == "object" else x


class Model:
    """The tree of modules: `root`, all `nodes`, and the (module, name, kind) of each weight."""

    def __init__(self, program):
        self.program = program
        self.nodes = [Node(number, layer) for number, layer in enumerate(program.layers)]
        self.root = self.nodes[0]
        self.weights = []
        for node in self.nodes:
            for number, weight in enumerate(node.layer.weights):
                self._add_weight(node, f"w{number}", weight)
        for node in self.nodes[1:]:
            parent = self.nodes[node.layer.parent % node.number]
            parent.add_module(f"layer{node.number}", node)
            parent.operations.append(node.call)
        for node in self.nodes if self.weights else ():
            node.operations += [node.use(*self.weight(read)) for read in node.layer.reads]
        self.root.anchor = nn.Parameter(torch.randn(WIDTH))
        if program.anchor != "input":
            setattr(self.root, program.anchor, lambda x, _: _apply("gain", self.root.anchor, x))

    def weight(self, index):
        return self.weights[index % len(self.weights)]

    def reuses_a_weight(self, route):
        with patch(f"{__name__}._apply", wraps=_apply) as apply, torch.no_grad():
            self.root(torch.zeros(1, WIDTH), route)
        used = [id(call.args[1]) for call in apply.call_args_list]
        return len(set(used)) < len(used)

    def _add_weight(self, node, name, weight):
        if weight.tied_to is not None and self.weights:
            owner, other, kind = self.weight(weight.tied_to)
            parameter = getattr(owner, other)
        else:
            parameter, kind = _new_parameter(weight), weight.kind
        node.register_parameter(name, parameter)
        self.weights.append((node, name, kind))
        node.operations.append(node.use(node, name, kind))

    def shard(self, run):
        self._shard_below(run, self.root)
        whole_tree = {"grad_reduction": "sum"} if self.program.reduction == "sum" else {}
        if self.program.reproducible:
            whole_tree["reproducible"] = True
        run.shard(self.root, **self._options(self.root.layer), **whole_tree)

    def _shard_below(self, run, parent):
        units = []
        for child in parent.children():
            self._shard_below(run, child)
            if child.layer.unit == "listed" and units:
                units[-1].append(child)
            elif child.layer.unit != "none":
                units.append([child])
        for unit in units:
            run.shard(unit if len(unit) > 1 else unit[0], **self._options(unit[0].layer))

    def _options(self, layer):
        options = {
            "reshard_after_forward": layer.reshard,
            "shard_placement_fn": lambda p: Shard(1) if p.shape == (WIDTH, COLUMNS) else None,
        }
        # Units that share a weight must compute in one dtype.
        tied = any(w.tied_to is not None for node in self.nodes for w in node.layer.weights)
        if (self.root.layer if tied else layer).compute_float32:
            options["mp_policy"] = MixedPrecisionPolicy(torch.float32, cast_forward_inputs=False)
        return options
