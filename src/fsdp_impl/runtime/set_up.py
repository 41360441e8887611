"""The set-up that `fully_shard` and `data_parallel` share: check, agree, and only then change."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.modules import stored_parameters
from fsdp_impl._torch.patches import shield_loader_workers
from fsdp_impl.comm.agreement import describe
from fsdp_impl.comm.channel import Channel
from fsdp_impl.comm.cpu.links import link_up
from fsdp_impl.comm.handshake import agreeing, copy_first_rank, waiting
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.sharding import Sharding, cut_all
from fsdp_impl.model.unit import Unit
from fsdp_impl.precision import cast_floats, may_be_cast
from fsdp_impl.resting import old_aliases
from fsdp_impl.resting.replaced import refuse_writes
from fsdp_impl.runtime import roots


class Site(NamedTuple):
    """One attribute that holds a parameter or a buffer. A tied weight has several."""

    name: str
    module: nn.Module
    attribute: str
    tensor: Tensor


def set_up(mesh: DataMesh, what: str, make_draft: Callable[[], Draft]) -> None:
    """Make a draft on every rank, and apply it if all are sound and say the same."""
    with agreeing(mesh, what) as proposal:
        draft = make_draft()
        proposal.facts, proposal.on_meta = draft.facts(), draft.has_meta_tensors()
    for other in draft.other_meshes():
        # The outer exchange tells the ranks of the other experts of a refusal.
        with agreeing(mesh, what), agreeing(other, what) as among_them:
            among_them.facts, among_them.on_meta = draft.facts_on(other), proposal.on_meta
        proposal.on_meta = among_them.on_meta
    with internals.bookkeeping():
        draft.apply(on_meta=proposal.on_meta)


class Draft(ABC):
    """A unit that is not in its model yet. A front end's subclass fills in `shardings`.

    Making one raises for whatever this rank can find wrong, and changes nothing.
    """

    def __init__(self, unit: Unit, prefixes: Mapping[nn.Module, str], options: list[str]) -> None:
        self.unit, self._options = unit, options
        self.params = _sites(prefixes, stored_parameters)
        self.buffers = _sites(prefixes, internals.own_buffers)
        self.shardings: dict[int, Sharding] = {}  # by the parameter's id

    def facts(self) -> list[str]:
        """What every rank's draft must have in common, in words."""
        others = [f"some parameters are on a mesh of {mesh.size}" for mesh in self.other_meshes()]
        return [*self._options, *self.facts_on(self.unit.mesh), *others]

    def facts_on(self, mesh: DataMesh) -> list[str]:
        """What the ranks of one of its meshes must have in common."""
        shardings = [s for s in self.shardings.values() if s.origin.data_mesh.ranks == mesh.ranks]
        buffers = self.buffers if mesh is self._mesh_of_buffers else ()
        return [
            *describe({sharding.name: sharding.param for sharding in shardings}),
            *(f"{sharding.name} is sharded on dimension {sharding.dim}" for sharding in shardings),
            *describe({site.name: site.tensor for site in buffers}),
        ]

    def other_meshes(self) -> list[DataMesh]:
        """Those of parameters that are sharded over other ranks than the unit."""
        meshes = {s.origin.data_mesh.ranks: s.origin.data_mesh for s in self.shardings.values()}
        meshes.pop(self.unit.mesh.ranks, None)
        return list(meshes.values())

    @cached_property
    def _mesh_of_buffers(self) -> DataMesh | None:
        """Experts may have buffers of their own, so only ranks that share every mesh are alike."""
        meshes = [self.unit.mesh, *self.other_meshes()]
        narrowest = min(meshes, key=lambda mesh: mesh.size)
        nested = all(set(narrowest.ranks).issubset(mesh.ranks) for mesh in meshes)
        return narrowest if nested else None

    def has_meta_tensors(self) -> bool:
        """Whether some values do not exist yet, so that there is no first rank's copy to take."""
        params = (sharding.param for sharding in self.shardings.values())
        return any(each.is_meta for each in (*params, *(site.tensor for site in self.buffers)))

    def apply(self, *, on_meta: bool) -> None:
        """Cut the shards and put them in the model. What can fail, such as memory, comes first."""
        unit = self.unit
        pairs = cut_all(self.shardings.values(), unit, from_first_rank=not on_meta).items()
        placed = {id(site.tensor): self._place(site, on_meta) for site in self.buffers}
        old_aliases.watch([(sharding.name, sharding.param, shard) for sharding, shard in pairs])
        for sharding, shard in pairs:
            sharding.succeed(shard)
            if sharding.param.requires_grad:
                sharding.param.register_hook(partial(_refuse_gradient, sharding.name, shard))
            refuse_writes(sharding.param, sharding.name)
        for site in self.buffers:
            internals.own_buffers(site.module)[site.attribute] = placed[id(site.tensor)]
        with waiting(unit.mesh, "their channel"):
            channel = Channel.of(unit.mesh)
            unit.serial, unit.born_on_meta = (channel.count_unit(unit.mesh),), on_meta
            channel.survey(unit.mesh, unit.settings)
            for mesh in (unit.mesh, *self.other_meshes()):
                link_up(mesh, unit.near_group(mesh))
        shield_loader_workers()
        self._install()

    @abstractmethod
    def _install(self) -> None:
        """Give each of `params` its successor, and the modules their way of gathering it."""

    def _place(self, site: Site, on_meta: bool) -> Tensor:
        name, module, _, buffer = site
        if not buffer.is_meta:
            buffer = buffer.to(self.unit.mesh.device)
        if not on_meta and self._mesh_of_buffers:
            copy_first_rank(buffer, self._mesh_of_buffers, name)
        dtype = self.unit.precision.buffer_dtype
        if dtype and buffer.is_floating_point() and not internals.keeps_running_statistics(module):
            return buffer.to(dtype)
        return buffer


def bridge_precision(module: nn.Module, dtype: torch.dtype) -> None:
    """Cast around a normalisation whose kernel cannot mix its statistics' dtype with `dtype`."""
    if not may_be_cast(module, dtype):
        tensors = (*stored_parameters(module).values(), *internals.own_buffers(module).values())
        stored = next((t.dtype for t in tensors if t is not None and t.is_floating_point()), dtype)
        if stored != dtype and not (stored == torch.float32 and dtype.itemsize == 2):
            module.register_forward_pre_hook(lambda _, args: cast_floats(args, stored))
            module.register_forward_hook(lambda _, args, output: cast_floats(output, dtype))


def _sites(prefixes: Mapping[nn.Module, str], table: Callable[[nn.Module], Any]) -> list[Site]:
    return [
        Site(prefix + name, module, name, tensor)
        for module, prefix in prefixes.items()
        for name, tensor in table(module).items()
        if tensor is not None
    ]


def _refuse_gradient(name: str, successor: Tensor, gradient: Tensor) -> None:
    """A hook on a replaced parameter, which a list or a closure in the model may still hold."""
    if any(passes.awaits_backward for passes in roots.holding([successor])):
        raise FSDPError(
            f"A gradient reached {name} as it was before sharding, which is no longer trained. "
            "The model keeps that old tensor somewhere, such as in a list, a closure or a tie to "
            "a module outside every unit. Read it from its module when it is needed."
        )
