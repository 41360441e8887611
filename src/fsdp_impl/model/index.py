"""Walking a model to find its units, and which modules hold which sharded parameters."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.composable import is_replicated
from fsdp_impl._torch.modules import stored_parameters
from fsdp_impl.each import are_same, values_of
from fsdp_impl.errors import FSDPError
from fsdp_impl.model import masters
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.table import Origin, ParameterTable
from fsdp_impl.model.unit import Unit, unit_of
from fsdp_impl.model.weight import Weight, at_rest


@dataclass(eq=False)
class Holder:
    """A module that holds sharded parameters."""

    module: nn.Module
    prefix: str
    table: ParameterTable
    params: dict[str, ShardedParam] = field(default_factory=dict)


def walk(
    modules: list[nn.Module], prefix: str = ""
) -> Iterator[tuple[str, nn.Module, Unit | None]]:
    """Each module down to the next units, with its name prefix and the unit that it starts."""
    seen = set(modules)
    stack = [(f"{prefix}{i}." if len(modules) > 1 else prefix, m) for i, m in enumerate(modules)]
    stack.reverse()
    while stack:
        path, module = stack.pop()
        _tie_assigned_weights(module)
        inner = None if module in modules else unit_of(module)
        yield path, module, inner
        if inner is None:
            children = [(f"{path}{n}.", c) for n, c in module.named_children() if c not in seen]
            seen.update(child for _, child in children)
            stack += (each for each in reversed(children) if not is_replicated(each[1]))


def _tie_assigned_weights(module: nn.Module) -> None:
    """`a.weight = b.weight` after a forward assigns the weight, and means its parameter."""
    for name, param in stored_parameters(module).items():
        if isinstance(param, Weight) and not param.slot.source.in_forward:
            internals.own_parameters(module)[name] = at_rest(param)


def is_sharded(param: Tensor, unit: Unit, origin: Origin | None) -> bool:
    return isinstance(param, DTensor) and (
        (unit.mesh.full is None and param.device_mesh == unit.mesh.device_mesh)
        or (origin is not None and param.device_mesh == origin.mesh)
    )


def _check_device(name: str, param: Tensor, unit: Unit) -> None:
    expected = torch.device("cpu") if unit.offload else unit.mesh.device
    if param.is_meta and not unit.settings.allow_meta:
        raise FSDPError(
            f"{name} is still on the meta device. Pass weights= to auto_shard, or call "
            f'model.to_empty(device="{expected.type}") and then load or initialise the weights.'
        )
    if param.device != expected and not param.is_meta:
        raise FSDPError(
            f"{name} is on {param.device}, but its unit keeps shards on {expected}. Move the "
            "model back, or shard it with offload_policy=CPUOffloadPolicy() to keep it on the CPU."
        )


class ModelIndex:
    """The units below a root, as the model stands now."""

    def __init__(self, root: Unit) -> None:
        self.names: dict[Unit, str] = {}
        self.modules: dict[Unit, list[nn.Module]] = {}
        self.holders: dict[Unit, list[Holder]] = {}
        self.recurrent_layers: dict[Unit, list[nn.RNNBase]] = {}  # among those
        self.params: dict[int, ShardedParam] = {}  # by the parameter's id
        self._outsiders: dict[str, Tensor] = {}
        self._under_ddp: set[nn.Module] = set()  # which reduces their gradients
        self._outdated = False
        self._add(root, "", type(root.modules[0]).__name__.removeprefix("FSDP"))

        modules = [module for each in self.modules.values() for module in each]
        modules = [module for module in modules if not isinstance(module, internals.ScriptModule)]
        self._containers = [*map(internals.own_parameters, modules)]
        self._containers += map(internals.own_children, modules)
        self._contents = values_of(self._containers)
        self.dtensors = [param.dtensor for param in self.params.values()]
        self.has_masters = any(masters.DTYPES in vars(each) for each in self.dtensors)
        self._storages_and_grad_dtypes = self._list_storages_and_grad_dtypes()
        self._specs = list(map(internals.spec_of, self.dtensors))
        self._refuse_outsiders()

    def outdate(self) -> None:
        """Count as out of date from now on, for a change that would not show."""
        self._outdated = True

    def restructured(self) -> bool:
        """Whether a module or a parameter has been added, removed or replaced."""
        return not are_same(values_of(self._containers), self._contents)

    def put_weights_to_rest(self) -> None:
        """Turn each weight that a forward has assigned to a module into a tie to its parameter."""
        for container in self._containers if self.restructured() else ():
            container.update({name: at_rest(each) for name, each in dict.items(container)})

    def is_current(self) -> bool:
        """Whether the model is unchanged. Every forward asks, so the loops are all in C."""
        if self._outdated or self.restructured():
            return False
        self._refuse_outsiders()
        return self._list_storages_and_grad_dtypes() == self._storages_and_grad_dtypes and (
            list(map(internals.spec_of, self.dtensors)) == self._specs
        )

    def _list_storages_and_grad_dtypes(self) -> list[Any]:
        with internals.without_subclass_functions():
            leaves = filter(attrgetter("is_leaf"), self.dtensors)
            return [
                *map(Tensor.untyped_storage, self.dtensors),
                *map(internals.grad_dtype_of, leaves),
            ]

    def _add(self, unit: Unit, prefix: str, name: str) -> None:
        self.names[unit], self.modules[unit], self.holders[unit] = name, [], []
        self._add_modules(unit, unit.modules if unit.parent is None else [], prefix)

    def _add_modules(self, unit: Unit, modules: list[nn.Module], prefix: str) -> None:
        for path, module, inner in walk(modules, prefix):
            if inner is None:
                self.modules[unit].append(module)
                if isinstance(module, nn.parallel.DistributedDataParallel):
                    self._under_ddp.update(module.modules())
                if stored_parameters(module):
                    self._add_holder(unit, module, path)
                continue
            if inner.parent is None and inner is not unit.root:
                inner.parent = unit
            if inner.root is not unit.root:
                continue  # shared with another model, which keeps it
            if inner not in self.names:
                self._add(inner, path, path.removesuffix("."))
            if module not in self.modules[inner]:
                self._add_modules(inner, [module], path)

    def _add_holder(self, unit: Unit, module: nn.Module, prefix: str) -> None:
        holder = Holder(module, prefix, ParameterTable.of(module))
        holder.table.refuse_lost_writes(prefix)
        for name, param in stored_parameters(module).items():
            origin = holder.table.origins.get(name)
            if name in holder.table.ignored:
                continue
            if id(param) in self.params:
                holder.params[name] = self._tie(self.params[id(param)], unit, prefix + name)
            elif is_sharded(param, unit, origin):
                _check_device(prefix + name, param, unit)
                sharded = ShardedParam(prefix + name, param, unit, origin, module)
                holder.params[name] = self.params[id(param)] = sharded
            elif module not in self._under_ddp:
                self._outsiders[prefix + name] = param
        holder.table.residents = {name: each.dtensor for name, each in holder.params.items()}
        if holder.params:
            self.holders[unit].append(holder)
            if isinstance(module, nn.RNNBase):
                self.recurrent_layers.setdefault(unit, []).append(module)

    def _tie(self, sharded: ShardedParam, unit: Unit, name: str) -> ShardedParam:
        ours, theirs = (
            u.precision.param_dtype or sharded.dtensor.dtype for u in (unit, sharded.unit)
        )
        if ours != theirs and sharded.dtensor.is_floating_point():
            raise FSDPError(
                f"{name} and {sharded.name} are one parameter, but their units compute in "
                f"{ours} and {theirs}. Give both the same param_dtype."
            )
        return sharded

    def _refuse_outsiders(self) -> None:
        if trained := [name for name, param in self._outsiders.items() if param.requires_grad]:
            raise FSDPError(
                f"{trained[0]}{f' and {len(trained) - 1} more' if trained[1:] else ''} joined the "
                "model after it was sharded, so each rank would train a copy of its own. Add "
                "adapters and new layers before sharding, or call fully_shard on each new module "
                "and then build the optimizer."
            )
