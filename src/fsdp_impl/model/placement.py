"""Where the shards of a parameter lie, beside whatever other parallelism has split it before."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.mesh import DataMesh, FullMesh
from fsdp_impl.errors import FSDPError


@dataclass(frozen=True)
class ModelParallel:
    """How tensor or expert parallelism had placed a parameter. A forward sees it so again."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: tuple[int, ...]  # over all ranks
    data_dims: tuple[int, ...] = ()  # of a full mesh: those that sharding takes over
    # Of a weight that is a plain tensor with spmd_types' annotations, and no DTensor.
    gradient_placements: tuple[Placement, ...] | None = None

    @classmethod
    def of(cls, name: str, param: Tensor, full: FullMesh | None) -> ModelParallel | None:
        """None for a plain parameter."""
        if full is not None:
            return _on_full_mesh(name, param, full)
        if isinstance(param, DTensor):
            return cls(param.device_mesh, param.placements, tuple(param.shape))
        return None

    @property
    def gives_dtensors(self) -> bool:
        """Whether the weights of a forward are DTensors."""
        return self.gradient_placements is None

    def weight(self, whole: Tensor) -> Tensor:
        """What a forward sees of this rank's part."""
        if not self.gives_dtensors:
            return whole
        return internals.as_dtensor(whole, self.mesh, self.placements, self.shape)

    def own_part(self, tensor: DTensor) -> Tensor:
        """This rank's part of a weight, or its term of the sum that data parallelism makes."""
        placements, copies = list(self.placements), 1
        for dim in self.data_dims:
            if tensor.placements[dim].is_shard():  # a finished sum, which each rank now repeats
                copies *= self.mesh.size(dim)
            else:  # `to_local` labels each rank's own gradient Replicate, so that is a term too
                placements[dim] = tensor.placements[dim]
        local = tensor.redistribute(placements=placements).to_local()
        return local / copies if copies > 1 else local

    def placed_gradient(self, gradient: Tensor) -> Tensor:
        """A weight's gradient as a DTensor."""
        if self.gradient_placements is None:
            return gradient
        return internals.as_dtensor(gradient, self.mesh, self.gradient_placements, self.shape)


class Storage(NamedTuple):
    """The mesh and placements of a sharded parameter, which are those that FSDP2 gives it."""

    mesh: DeviceMesh
    placements: list[Placement]
    data_dims: tuple[int, ...]  # those that replicate, then the one that shards

    @classmethod
    def of(cls, name: str, data: DataMesh, split: ModelParallel | None, dim: int | None) -> Storage:
        """For a parameter that is cut along `dim`, or kept whole."""
        storage = cls._replicated(name, data, split)
        if dim is not None:
            # Later dimensions have cut the tensor already, so this one cuts each of their parts.
            at, (mesh, placements, _) = storage.data_dims[-1], storage
            later = range(at + 1, mesh.ndim)
            cuts = math.prod(
                mesh.size(i) for i in later if getattr(placements[i], "dim", -1) == dim
            )
            placements[at] = (
                Shard(dim) if cuts == 1 else internals.StridedShard(dim, split_factor=cuts)
            )
        return storage

    @classmethod
    def _replicated(cls, name: str, data: DataMesh, split: ModelParallel | None) -> Storage:
        mesh, full = data.device_mesh, data.full
        own: list[Placement] = [Replicate()] * mesh.ndim
        if split is None:
            return cls(mesh, own, tuple(range(mesh.ndim)))
        if full is None:
            try:
                joined = internals.concatenate_meshes(mesh, split.mesh)
            except (RuntimeError, ValueError, AssertionError) as error:
                raise FSDPError(
                    f"{name} is already a DTensor on {split.mesh}, which does not combine with "
                    f"{mesh}. Slice both from one named mesh, or pass it in ignored_params."
                ) from error
            return cls(joined, [*own, *split.placements], tuple(range(mesh.ndim)))
        if len(full.shard) < 2:
            return cls(full.mesh, list(split.placements), split.data_dims)
        # The data-parallel mesh takes the place of the first dimension that shards.
        names, first = full.mesh.mesh_dim_names or (), split.data_dims[len(full.replicate)]
        others = [dim for dim in range(len(names)) if dim not in split.data_dims]
        at = sum(dim < first for dim in others)
        meshes, placements = (
            [full.mesh[names[d]] for d in others],
            [split.placements[d] for d in others],
        )
        meshes[at:at], placements[at:at] = [mesh], own
        return cls(internals.concatenate_meshes(*meshes), placements, (*range(at, at + len(own)),))


def _on_full_mesh(name: str, param: Tensor, full: FullMesh) -> ModelParallel:
    names = full.mesh.mesh_dim_names or ()
    data_dims = tuple(map(names.index, (*full.replicate, *full.shard)))
    if isinstance(param, DTensor) and param.device_mesh == full.mesh:
        split = ModelParallel(full.mesh, param.placements, tuple(param.shape), data_dims)
    elif isinstance(param, DTensor) or not (split := _annotated(param, full.mesh, data_dims)):  # type: ignore[assignment]
        raise FSDPError(
            f"With dp_mesh_dims, {name} must be a DTensor on the whole mesh, or have spmd_types "
            "annotations for its other dimensions. Use distribute_module, or leave dp_mesh_dims "
            "out and pass the data-parallel slice as mesh."
        )
    if not all(split.placements[dim].is_replicate() for dim in data_dims):
        raise FSDPError(
            f"With dp_mesh_dims, {name} must be replicated over its data-parallel dimensions, "
            f"but has {split.placements} on {names}."
        )
    return split


def _annotated(param: Tensor, mesh: DeviceMesh, data_dims: tuple[int, ...]) -> ModelParallel | None:
    """What spmd_types says of a plain tensor, if it says enough."""
    spmd: Any = sys.modules.get("spmd_types")
    if spmd is None:
        return None
    types = dict(spmd.get_local_type(param))
    if (spec := spmd.get_partition_spec(param)) is not None:
        types |= spmd.types.partition_spec_to_shard_types(spec)
    shape, placements, of_gradient = list(param.shape), [], []
    for dim in range(mesh.ndim):
        default = spmd.R if dim in data_dims or mesh.size(dim) == 1 else None
        if (kind := types.get(spmd.MeshAxis.of(mesh.get_group(dim)), default)) is None:
            return None
        placements.append(placement := spmd.spmd_type_to_dtensor_placement(kind))
        of_gradient.append(Partial() if kind is spmd.R else placement)
        if placement.is_shard():
            shape[placement.dim] *= mesh.size(dim)
    return ModelParallel(mesh, tuple(placements), tuple(shape), data_dims, tuple(of_gradient))
