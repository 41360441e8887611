"""Set-up that all ranks do together: check that they hold one model, and start from one copy."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import zip_longest

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.distributed import lost_contact
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.errors import FSDPError, by_rank, name_ranks


def digest(data: bytes) -> int:
    """A hash that is the same in every process, and whose negative fits an int64."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "big")


def describe(tensors: Mapping[str, Tensor]) -> list[str]:
    return [
        f"{name} is {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        + ("" if tensor.requires_grad else " and not trained")
        for name, tensor in tensors.items()
    ]


def first_difference(facts: Mapping[int, list[str]]) -> str:
    """What each rank says at the first place where the ranks' lists differ."""
    for row in zip_longest(*facts.values(), fillvalue="nothing more"):
        if len(set(row)) > 1:
            return by_rank(dict(zip(facts, row, strict=True)))
    return ""


def agree(
    mesh: DataMesh, what: str, facts: list[str], *, problem: str | None = None, flag: bool = False
) -> bool:
    """Raise on every rank if one has a `problem` or the `facts` differ. True if any has `flag`."""
    if mesh.size > 1 and mesh.backend != "fake":
        mark = digest(repr((problem, facts)).encode())
        marks = torch.tensor([mark, -mark, flag], device=mesh.device)
        with _together(mesh, what):
            for group in mesh.groups:
                dist.all_reduce(marks, dist.ReduceOp.MAX, group)
            highest, negated_lowest, flag = marks.tolist()
            reports = _collect(mesh, (problem, facts)) if highest != -negated_lowest else {}
        if problems := {rank: said for rank, (said, _) in reports.items() if said}:
            raise FSDPError(f"Cannot shard {what}:{by_rank(problems)}")
        if reports:
            difference = first_difference({rank: said for rank, (_, said) in reports.items()})
            raise FSDPError(
                f"Cannot shard {what}, because the ranks disagree:{difference}\n"
                "Build the same model on every rank, and shard it with the same calls and options."
            )
    if problem:
        raise FSDPError(problem)
    return bool(flag)


def copy_first_rank(tensor: Tensor, mesh: DataMesh, what: str, *, dims: int = 2) -> None:
    """Overwrite `tensor` with the first rank's, along the first `dims` mesh dimensions."""
    if mesh.size == 1 or mesh.backend == "fake" or tensor.is_meta:
        return
    for leaf in internals.leaves(tensor):
        if not leaf.numel() or leaf.layout is not torch.strided:
            continue
        target = leaf.detach()
        for dim, stride in enumerate(target.stride()):
            if stride == 0:  # an expanded dimension cannot be written to
                target = target.narrow(dim, 0, 1)
        message = target.to(mesh.device).contiguous()
        with _together(mesh, what):
            for group in mesh.groups[:dims]:
                dist.broadcast(internals.as_bytes(message.view(-1)), group=group, group_src=0)
        if message is not target:
            target.copy_(message)


Report = tuple[str | None, list[str]]


def _collect(mesh: DataMesh, report: Report) -> dict[int, Report]:
    reports = {dist.get_rank(): report}
    for group in mesh.groups:
        parts: list[dict[int, Report]] = [{}] * group.size()
        dist.all_gather_object(parts, reports, group)
        reports = {rank: said for part in parts for rank, said in part.items()}
    return reports


@contextmanager
def _together(mesh: DataMesh, what: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not lost_contact(error):
            raise
        raise FSDPError(
            f"Rank {dist.get_rank()} waited in vain for {name_ranks(mesh.ranks)} to set up {what} "
            f"together. Every rank of the mesh must make the same calls. The cause: {error}"
        ) from error
