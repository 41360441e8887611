"""What ranks do together to shard a model: check that they hold one, and start from one copy."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.agreement import digest, disagreement
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.comm.team import LostContact
from fsdp_impl.errors import FSDPError, name_ranks

_FIX = "Build the same model on every rank, and shard it with the same calls and options."


@dataclass
class Proposal:
    """What a rank is about to shard. Once agreed, `on_meta` says whether any rank's model is."""

    facts: list[str] = field(default_factory=list)
    on_meta: bool = False


@contextmanager
def agreeing(mesh: DataMesh, what: str) -> Iterator[Proposal]:
    """Raise on every rank if the block fails on one, or if the facts that it proposes differ.

    Sharding reads no disk, so this takes one exchange and not the heartbeat of `Team.together`.
    """
    team, task = mesh.team, f"shard {what}"
    try:
        yield (proposal := Proposal())
    except Exception as error:
        with waiting(mesh, what):
            team.agree(task, error)
        raise
    with waiting(mesh, what):
        mark = digest(ascii(proposal.facts).encode())
        notes = team.agree(task, None, (mark, proposal.on_meta)).values()
        if any(theirs != mark for theirs, _ in notes):
            raise disagreement(task, team.exchange(proposal.facts), _FIX)
    proposal.on_meta |= any(on_meta for _, on_meta in notes)


def copy_first_rank(tensor: Tensor, mesh: DataMesh, what: str, *, dims: int | None = None) -> None:
    """Overwrite `tensor` with the first rank's, along the first `dims` mesh dimensions or all."""
    if mesh.team.is_alone or tensor.is_meta:
        return
    team = replace(mesh.team, groups=tuple(g for g in mesh.groups[:dims] if g.size() > 1))
    for leaf in internals.leaves(tensor):
        if not leaf.numel() or leaf.layout is not torch.strided:
            continue
        target = leaf.detach()
        for dim, stride in enumerate(target.stride()):
            if stride == 0:  # an expanded dimension cannot be written to
                target = target.narrow(dim, 0, 1)
        with waiting(mesh, what):
            message = team.broadcast_tensor(target.contiguous())
        if message is not target:
            target.copy_(message)


def copy_first_ranks(tensors: Mapping[str, Tensor], mesh: DataMesh) -> None:
    """`copy_first_rank` for small tensors by name. Ordinary ones of a dtype share a message."""
    alike: dict[object, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        alike.setdefault(tensor.dtype if _can_share(tensor) else name, {})[name] = tensor
    for group in () if mesh.team.is_alone else alike.values():
        name, members = next(iter(group)), list(group.values())
        if len(members) == 1:
            copy_first_rank(members[0], mesh, name)
            continue
        copy_first_rank(message := internals.concatenate_flat(members), mesh, name)
        pieces = message.split(list(map(Tensor.numel, members)))
        internals.copy_each(members, list(map(Tensor.view_as, pieces, members)))


def _can_share(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.is_floating_point() and tensor.itemsize > 1
    return is_plain and not (tensor.is_meta or tensor.is_inference() or 0 in tensor.stride())


@contextmanager
def waiting(mesh: DataMesh, what: str) -> Iterator[None]:
    try:
        yield
    except LostContact as error:
        raise FSDPError(
            f"Rank {mesh.team.rank} waited in vain for {name_ranks(mesh.ranks)} to set up {what} "
            "together. Every rank of the mesh must make the same calls. "
            f"The cause: {error.__cause__}"
        ) from error.__cause__
