"""The data-parallel mesh, as the engine sees it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fsdp_impl._torch import distributed as c10d
from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.agreement import digest
from fsdp_impl.comm.team import Team
from fsdp_impl.errors import FSDPError, name_ranks


def check_mesh(mesh: Any) -> None:
    """Refuse anything but a 1-D mesh, or a named (replicate, shard) mesh, that holds this rank."""
    _check_is_our_mesh(mesh)
    if mesh.ndim > 2:
        raise FSDPError(
            f"mesh has {mesh.ndim} dimensions, but only its data-parallel ones are sharded over. "
            'Slice them out, as in mesh["shard"] or mesh["replicate", "shard"].'
        )
    if mesh.ndim == 2 and mesh.mesh_dim_names is None:
        raise FSDPError(
            "A 2-D mesh (HSDP) needs mesh_dim_names. Make it with "
            f'init_device_mesh("{mesh.device_type}", {tuple(mesh.shape)}, '
            'mesh_dim_names=("replicate", "shard")).'
        )


def _check_is_our_mesh(mesh: object) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise FSDPError(
            f"mesh must be a DeviceMesh, not {type(mesh).__name__}. Make one with "
            "init_device_mesh, or from a process group with DeviceMesh.from_group."
        )
    if mesh.get_coordinate() is None:
        raise FSDPError(
            f"Rank {dist.get_rank()} is not in {mesh}. Shard the model only on the mesh's ranks."
        )


def ranks_by_place(mesh: DeviceMesh) -> list[int]:
    """The mesh's global ranks, in the order in which they hold shards."""
    grid, here = mesh.mesh, mesh.get_coordinate() or ()
    for axis in range(mesh.ndim):
        along: Any = (*here[:axis], slice(None), *here[axis + 1 :])
        line = mesh.mesh[along].tolist()
        order = list(map(line.index, dist.get_process_group_ranks(mesh.get_group(axis))))
        grid = grid.index_select(axis, grid.new_tensor(order))
    return grid.flatten().tolist()


def default_mesh() -> DeviceMesh:
    """All ranks in one dimension, on the accelerator if there is one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device_type = "cpu" if accelerator is None or accelerator.type == "mps" else accelerator.type
    if not dist.is_initialized() and "RANK" not in os.environ:
        raise FSDPError(
            "There is no process group. Start the script with torchrun, or call "
            "torch.distributed.init_process_group before sharding."
        )
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
    mesh = init_device_mesh(device_type, (world,))
    group, device = mesh.get_group(), torch.device(device_type)
    if c10d.carries_data(group, device) and c10d.backend_name(group, device) != "gloo":
        _leave_a_shared_card(torch.get_device_module(device_type))
    return mesh


def _leave_a_shared_card(cards: Any) -> None:
    """Take card LOCAL_RANK, if this rank is on card 0 together with its host's first rank.

    torch gives each rank its card unless the GPU's runtime has started, which any question about
    a GPU brings about. NCCL refuses ranks that share a card, so nobody has chosen that.
    """
    local, store = int(os.environ.get("LOCAL_RANK", -1)), c10d.default_store()
    key = f"fsdp_impl/card of rank {dist.get_rank() - local}"
    card = f"{cards.current_device()} of {os.environ.get('CUDA_VISIBLE_DEVICES')}"
    if local == 0:
        store.set(key, card)
    elif cards.current_device() == 0 < local < cards.device_count():
        with suppress(dist.DistStoreError):  # sharding goes on to say who is missing
            if store.get(key).decode() == card:
                cards.set_device(local)


def own_group(
    purpose: str, ranks: Sequence[int], like: dist.ProcessGroup, device: torch.device
) -> dist.ProcessGroup:
    """A group of the engine's, with the backend and timeout of `like`. Only `ranks` take part."""
    backend = dist.get_backend(like)
    name = f"fsdp_impl_{purpose}_{digest(repr((backend, *ranks)).encode()):x}"
    made = _own_groups.setdefault(dist.group.WORLD, {})
    if name not in made:
        made[name] = c10d.group_of_members(ranks, name, backend, c10d.group_timeout(like, device))
        # NCCL connects at the first collective, and gives out no registered memory before that.
        Team.over([made[name]], device=str(device)).largest(0)
    return made[name]


class FullMesh(NamedTuple):
    """A mesh of all kinds of parallelism, and the names of its data-parallel dimensions."""

    mesh: DeviceMesh
    replicate: tuple[str, ...]
    shard: tuple[str, ...]

    @classmethod
    def of(cls, mesh: Any, dims: Any) -> FullMesh:
        """From the arguments `mesh` and `dp_mesh_dims`."""
        _check_is_our_mesh(mesh)
        names = [getattr(dims, kind, ()) for kind in ("replicate_names", "shard_names")]
        if not any(names):
            raise FSDPError(f"dp_mesh_dims must be a DataParallelMeshDims, not {dims!r}.")
        for name in chain(*names):
            if name not in (mesh.mesh_dim_names or ()):
                raise FSDPError(
                    f"dp_mesh_dims names {name!r}, but the mesh has {mesh.mesh_dim_names}. Pass "
                    "the full mesh, with its mesh_dim_names."
                )
        return cls(mesh, *map(tuple, names))

    def data_parallel(self) -> DeviceMesh:
        """Its data-parallel part, with one dimension of each kind."""
        kinds = filter(None, (self.replicate, self.shard))
        return internals.concatenate_meshes(*(internals.flattened(self.mesh, k) for k in kinds))


@dataclass(frozen=True)
class DataMesh:
    """A checked mesh. Its last dimension shards; the one before it, if any, replicates."""

    device_mesh: DeviceMesh
    device: torch.device = field(compare=False)
    world: Any = field(compare=False, repr=False)
    full: FullMesh | None = field(default=None, compare=False)  # what it was picked from

    @classmethod
    def of(cls, mesh: DeviceMesh | None, dp_mesh_dims: Any = None) -> DataMesh:
        """The one for `mesh`. Units share it, so that set-up does not cost units times ranks."""
        full = None if dp_mesh_dims is None else FullMesh.of(mesh, dp_mesh_dims)
        key = id(dist.group.WORLD), id(mesh), full and full[1:], c10d.is_faking()
        if (made := _meshes.get(key)) is not None:
            return made
        device_mesh = full.data_parallel() if full else default_mesh() if mesh is None else mesh
        check_mesh(device_mesh)
        device = torch.device(device_mesh.device_type)
        if device.type != "cpu":
            device = torch.device(device.type, torch.get_device_module(device).current_device())
        made = cls(device_mesh, device, dist.group.WORLD, full)
        made._refuse_crossed_replicas()
        _meshes[key] = made  # it holds the world and the mesh, so the ids stay theirs
        return made

    def _refuse_crossed_replicas(self) -> None:
        """Only rows that are permuted in different ways can cross, so most meshes send nothing."""
        rows = [self.ranks[at : at + self.shards] for at in range(0, self.size, self.shards)]
        if len({tuple(sorted(range(self.shards), key=row.__getitem__)) for row in rows}) == 1:
            return
        shard_of = self.team.exchange(self.shard_rank)
        for replicas in zip(*rows, strict=True):
            if len(set(map(shard_of.get, replicas))) > 1:
                raise FSDPError(
                    f"In {self.device_mesh}, {name_ranks(replicas)} would hold different "
                    "shards though they are replicas: a process group numbers its ranks in "
                    "ascending order. List each row of the mesh in ascending order."
                )

    @cached_property
    def groups(self) -> tuple[dist.ProcessGroup, ...]:
        """This rank's process group along each dimension."""
        return tuple(self.device_mesh.get_all_groups())

    @cached_property
    def second_group(self) -> dist.ProcessGroup:
        """Another group of the shards' ranks. They must all ask for it at the same point."""
        ranks = dist.get_process_group_ranks(self.groups[-1])
        return own_group("reductions", ranks, self.groups[-1], self.device)

    def near_group(self, size: int) -> dist.ProcessGroup | None:
        """The `size` neighbouring shards that this rank is among, if that many divide the shards.

        They must all first ask for it at the same point.
        """
        if size >= self.shards or self.shards % size:
            return None
        first = self.shard_rank - self.shard_rank % size
        ranks = dist.get_process_group_ranks(self.groups[-1])[first : first + size]
        return own_group("neighbours", ranks, self.groups[-1], self.device)

    @cached_property
    def team(self) -> Team:
        """The mesh's ranks, talking over its own groups on its own device."""
        return Team.over(self.groups, sorted(self.ranks), str(self.device))

    @cached_property
    def shard_mesh(self) -> DeviceMesh:
        """The last dimension, as a mesh of its own."""
        names = self.device_mesh.mesh_dim_names
        return self.device_mesh[names[1]] if names and len(names) == 2 else self.device_mesh

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """Global ranks in data-parallel order."""
        return tuple(c10d.ranks_of(self.device_mesh))

    @cached_property
    def size(self) -> int:
        """The number of ranks."""
        return self.device_mesh.size()

    @cached_property
    def shards(self) -> int:
        """The number of ranks that share one copy of the model."""
        return self.device_mesh.size(self.device_mesh.ndim - 1)

    @cached_property
    def shard_rank(self) -> int:
        """Which of the shards this rank holds."""
        return self.groups[-1].rank()

    @cached_property
    def replica_rank(self) -> int:
        """Which of the copies this rank belongs to."""
        return self.groups[0].rank() if len(self.groups) == 2 else 0

    @cached_property
    def backend(self) -> str:
        """The name of the backend that carries tensors of `device`, such as "nccl"."""
        return c10d.backend_name(self.groups[-1], self.device)

    def __deepcopy__(self, memo: dict[int, object]) -> DataMesh:
        return self


_meshes: WeakValueDictionary[tuple[Any, ...], DataMesh] = WeakValueDictionary()  # by ids
# By the default group, then by name.
_own_groups: WeakKeyDictionary[Any, dict[str, dist.ProcessGroup]] = WeakKeyDictionary()
