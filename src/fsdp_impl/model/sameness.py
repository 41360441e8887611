"""What the ranks of one tree must have in common."""

from __future__ import annotations

from fsdp_impl.comm.agreement import copy_first_rank
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.index import ModelIndex


def widest_mesh(survey: ModelIndex) -> DataMesh:
    widest = max(survey.names, key=lambda unit: unit.mesh.size)
    ranks = set(widest.mesh.ranks)
    for mesh, unit in {unit.mesh: unit for unit in survey.names}.items():
        if not ranks.issuperset(mesh.ranks):
            raise FSDPError(
                f"{survey.names[unit]} is sharded over ranks that {survey.names[widest]} is not. "
                "One unit's mesh must hold the ranks of all the others."
            )
    return widest.mesh


def structure(survey: ModelIndex, buckets: list[Bucket], transport: str) -> list[str]:
    """In words, so that a difference can be shown."""
    return [
        f"the transport is {transport}",
        *(f"{name} was sharded by call {unit.serial[0]}" for unit, name in survey.names.items()),
        *(
            f"{slot.name} is {slot.param.dtype}{list(slot.param.shape)}, computed in "
            f"{bucket.kind.compute} and sent with {bucket.name}"
            for bucket in buckets
            for slot in bucket.slots
        ),
    ]


def even_out_replicas(survey: ModelIndex) -> None:
    """Weights made after sharding may differ between ranks that should hold the same."""
    newborn = [unit for unit in survey.names if unit.born_on_meta]
    for slot in survey.slots.values() if newborn else ():
        if slot.unit.born_on_meta and not slot.bucket.kind.local:
            dims = slot.unit.mesh.device_mesh.ndim - (not slot.replicated)
            copy_first_rank(slot.param, slot.unit.mesh, slot.name, dims=dims)
    for unit in newborn:
        unit.born_on_meta = False
