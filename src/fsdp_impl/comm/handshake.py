"""What ranks do together to shard a model: check that they hold one, and start from one copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.agreement import digest, first_difference
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.comm.team import LostContact
from fsdp_impl.errors import FSDPError, by_rank, name_ranks


@dataclass
class Proposal:
    """What a rank is about to shard. Once agreed, `on_meta` says whether any rank's model is."""

    facts: list[str] = field(default_factory=list)
    on_meta: bool = False


@contextmanager
def agreeing(mesh: DataMesh, what: str) -> Iterator[Proposal]:
    """Raise on every rank if the block refuses on one, or if the facts that it proposes differ."""
    try:
        yield (proposal := Proposal())
    except FSDPError as error:
        _agree(mesh, what, Proposal(), str(error))
        raise
    _agree(mesh, what, proposal, None)


def _agree(mesh: DataMesh, what: str, proposal: Proposal, problem: str | None) -> None:
    with waiting(mesh, what):
        mark = digest(ascii(proposal.facts).encode())
        notes = mesh.team.exchange((problem, mark, proposal.on_meta))
        if problems := {rank: said for rank, (said, _, _) in notes.items() if said}:
            raise FSDPError(f"Cannot shard {what}:{by_rank(problems)}")
        if len({mark for _, mark, _ in notes.values()}) > 1:
            difference = first_difference(mesh.team.exchange(proposal.facts))
            raise FSDPError(
                f"Cannot shard {what}, because the ranks disagree:{difference}\n"
                "Build the same model on every rank, and shard it with the same calls and options."
            )
    proposal.on_meta |= any(on_meta for _, _, on_meta in notes.values())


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
