"""What each `fully_shard` call asked for, and the parameters that it applies to."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fsdp_impl._torch.modules import stored_parameters
from fsdp_impl.harness._torch import scripts as internals

UNIT, MESHES = "_reference_unit", "_reference_meshes"
live_units: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()  # by id, inner ones first


class Unsupported(NotImplementedError):
    """The script asks for something that has no plain equivalent."""


@dataclass
class Unit:
    """The options of one `fully_shard` call that change results."""

    mesh: DeviceMesh
    policy: Any
    sums: bool
    divide_factor: float | None = None
    is_root: bool = True

    def __deepcopy__(self, memo: Any) -> "Unit":
        return copy.copy(self)


class Meshes(dict[str, DeviceMesh | None]):
    """A module's parameters that are not on their unit's mesh. An ignored one is on none."""

    def __deepcopy__(self, memo: Any) -> "Meshes":
        return self


class Site(NamedTuple):
    """An attribute that holds a parameter, with the options that apply to it."""

    holder: nn.Module
    name: str
    parameter: Tensor
    unit: Unit


def current_sites() -> list[Site]:
    """The parameters that are in a unit now, whenever they came there."""
    sites: list[Site] = []
    seen: set[nn.Module] = set()

    def visit(module: nn.Module, outer: Unit) -> None:
        seen.add(module)
        unit = vars(module).get(UNIT, outer)
        unit = replace(unit, divide_factor=unit.divide_factor or outer.divide_factor)
        for name, parameter in stored_parameters(module).items():
            if (mesh := vars(module).get(MESHES, {}).get(name, unit.mesh)) is not None:
                sites.append(Site(module, name, parameter, replace(unit, mesh=mesh)))
        for child in module.children():
            if child not in seen:
                visit(child, unit)

    for module in reversed(list(live_units.values())):
        if module not in seen:
            sums = any(vars(m)[UNIT].sums for m in module.modules() if UNIT in vars(m))
            visit(module, replace(vars(module)[UNIT], divide_factor=1.0 if sums else None))
    return sites


def by_mesh(sites: Iterable[Site]) -> dict[DeviceMesh, list[Site]]:
    """With one site for each parameter."""
    found: dict[DeviceMesh, list[Site]] = {}
    for site in {id(site.parameter): site for site in sites}.values():
        found.setdefault(site.unit.mesh, []).append(site)
    return found


def local_values(tensor: Tensor) -> Tensor:
    if (local := internals.plain_local(tensor)) is None:
        raise Unsupported(f"a weight is a {type(tensor).__name__}, whose values cannot be read")
    return local


def all_reduce(tensor: Tensor, mesh: DeviceMesh, op: Any = dist.ReduceOp.SUM) -> None:
    for group in mesh.get_all_groups():
        dist.all_reduce(tensor, op, group)
