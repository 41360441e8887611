"""`clip_grad_norm_` for sharded gradients."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.distributed import lost_contact
from fsdp_impl._torch.optimizers import grad_of
from fsdp_impl.comm.handshake import copy_first_rank
from fsdp_impl.comm.team import LostContact
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.sharding import refuse_unplaced_experts
from fsdp_impl.optim.hooks import prepare_to_read_gradients
from fsdp_impl.resting.views import note_writes

_LIMB_BITS, _LIMBS = 22, 3  # a sum of 2**40 such limbs fits an int64
_CHUNK = 1 << 22  # elements that are held in float64 at a time
_CACHED = 1 << 17  # the same, where the CPU's cache is to hold them
_RUN = 256  # elements whose squares the CPU adds in float32


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`. Call it on every rank.

    Returns the norm before clipping, as a plain tensor that is the same on every rank. A
    parameter that is not sharded counts once, as the first rank has it. `foreach` has no effect.
    """
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    order = float(norm_type)
    if math.isnan(order) or not float(max_norm) >= 0:
        raise FSDPError(f"Cannot clip to max_norm={max_norm} with norm_type={norm_type}.")
    refuse_unplaced_experts(params, "clip gradients")
    roots = prepare_to_read_gradients(params, "clip_grad_norm_")
    with internals.without_subclass_functions():
        grads = [grad for grad in map(grad_of, params) if grad is not None]
    if not grads:
        return torch.tensor(0.0)
    groups = _by_mesh(grads)
    try:
        norm = _norm(groups, order, any(each.structure.options.reproducible for each in roots))
    except LostContact as error:
        if roots:
            doing = f"clip the gradients of {roots[0].structure.name}"
            raise roots[0].channel.lost(doing, error) from error
        raise
    if roots and any(group.mesh is None for group in groups):
        # Or the shards of one parameter would get different factors.
        copy_first_rank(norm, roots[0].structure.mesh, "the norm")
    shards = _batches(map(internals.local_or_plain, grads))
    wide = any(dtype in (torch.float64, torch.complex128) for _, dtype in shards)
    total = norm.to(torch.float64 if wide else torch.float32)
    if error_if_nonfinite and not total.isfinite():
        raise FSDPError(f"The norm of the gradients is {total.item()}, so they cannot be clipped.")
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for (device, _), batch in shards.items():
        internals.scale_each(batch, factor.to(device))
    note_writes(grads)
    return total


def _batches(shards: Iterable[Tensor]) -> dict[tuple[torch.device, torch.dtype], list[Tensor]]:
    batches: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for kind, run in groupby(shards, attrgetter("device", "dtype")):
        batches.setdefault(kind, []).extend(run)
    return batches


def _norm(groups: list[_Group], order: float, in_any_order: bool) -> Tensor:
    if math.isinf(order):
        return _extreme(groups, order)
    if order == 0:  # torch counts the gradients that are not all zero
        return _added(group.nonzero_tensors() for group in groups)
    if in_any_order:
        return _norm_in_any_order(groups, order)
    return _added(group.sum_of_powers(order) for group in groups) ** (1 / order)


@dataclass
class _Group:
    """The gradients on one mesh. Of a value that several ranks hold, the first counts it."""

    mesh: DeviceMesh | None
    device: torch.device
    counted: list[Tensor] = field(default_factory=list)

    def reduce(self, value: Tensor, op: dist.ReduceOp.RedOpType) -> Tensor:
        for group in self.mesh.get_all_groups() if self.mesh else ():
            try:
                dist.all_reduce(value, op, group)
            except RuntimeError as error:
                if not lost_contact(error):
                    raise
                message = f"A rank did not take part in clip_grad_norm_: {error}"
                raise LostContact(message) from error
        return value

    def norms(self, order: float) -> Tensor:
        """Of each shard that has elements, or of its chunks."""
        norms = [torch.zeros(0, dtype=torch.float64, device=self.device)]
        for (_, dtype), shards in _batches(filter(Tensor.numel, self.counted)).items():
            # The CPU's float32 sums lose digits on large tensors, and half precision overflows.
            wide = torch.promote_types(dtype, torch.float64 if shards[0].is_cpu else torch.float32)
            if shards[0].is_cpu and max(map(Tensor.numel, shards)) > _CACHED:  # it copies to widen
                shards = [part for shard in shards for part in _in_short_parts(shard, order)]
            norms.append(torch.stack(internals.norm_each(shards, order, wide)).to(norms[0]))
        return torch.cat(norms)

    def sum_of_powers(self, order: float) -> Tensor:
        return self.reduce(self.norms(order).pow(order).sum(), dist.ReduceOp.SUM)

    def sum_of_limbs(self, scale: Tensor, order: int) -> Tensor:
        """The sum of `(x / scale) ** order` in fixed point, its highest digits first."""
        sums = [torch.zeros(_LIMBS, dtype=torch.int64, device=self.device)]
        for device in {shard.device for shard in self.counted}:
            limbs, divisor = sums[0].new_zeros(_LIMBS, device=device), scale.to(device)
            flat = (shard.reshape(-1) for shard in self.counted if shard.device == device)
            for chunk in (chunk for shard in flat for chunk in shard.split(_CHUNK)):
                base = chunk.abs().to(torch.float64, copy=True).div_(divisor)
                rest = base.clone()
                for _ in range(order - 1):
                    rest.mul_(base)  # `pow` rounds differently in its vector loop and its tail
                for limb in limbs.unbind():
                    whole = rest.mul_(1 << _LIMB_BITS).floor()
                    limb.add_(whole.sum().to(limb))
                    rest.sub_(whole)
            sums.append(limbs)
        return _added(sums)

    def nonzero_tensors(self) -> Tensor:
        flags = torch.stack([shard.any().to(self.device, torch.int64) for shard in self.counted])
        return self.reduce(flags, dist.ReduceOp.MAX).sum()


def _in_short_parts(shard: Tensor, order: float) -> Sequence[Tensor]:
    """Tensors with the same joint norm. Float32 will do for the squares of a short run."""
    flat = shard.reshape(-1)
    if order != 2 or flat.dtype != torch.float32 or len(flat) <= _CACHED:
        return flat.split(_CACHED)
    runs, rest = flat.tensor_split([len(flat) - len(flat) % _RUN])
    return [torch.linalg.vector_norm(runs.view(-1, _RUN), dim=1), rest]


def _added(values: Iterable[Tensor]) -> Tensor:
    first, *others = values
    return sum((value.to(first.device) for value in others), first)


def _by_mesh(grads: list[Tensor]) -> list[_Group]:
    groups: dict[DeviceMesh | None, _Group] = {}
    for (mesh, placements), run in groupby(grads, _placing):
        shards = list(map(internals.local_or_plain, run))
        if any(placement.is_partial() for placement in placements):
            raise FSDPError(
                "clip_grad_norm_ was given a Partial gradient of a parameter that fsdp_impl "
                "does not manage. Redistribute it to its parameter's placements first."
            )
        places = zip(placements, (mesh and mesh.get_coordinate()) or (), strict=True)
        if any(placement.is_replicate() and place for placement, place in places):
            shards = [shard.new_empty(0) for shard in shards]
        device = torch.device(mesh.device_type) if mesh else shards[0].device
        groups.setdefault(mesh, _Group(mesh, device)).counted += shards
    return list(groups.values())


def _placing(grad: Tensor) -> tuple[DeviceMesh | None, tuple[Placement, ...]]:
    if not isinstance(grad, DTensor):
        return None, ()
    spec = internals.spec_of(grad)
    return spec.mesh, spec.placements


def _extreme(groups: list[_Group], order: float) -> Tensor:
    """The largest magnitude, or for a negative order the smallest."""
    sign = math.copysign(1, order)
    found = []
    for group in groups:
        signed = torch.nn.functional.pad(group.norms(order) * sign, (0, 1), value=-math.inf).max()
        # Whether a maximum keeps NaN depends on the backend, so it travels as a flag.
        pair = torch.stack([signed.nan_to_num(0, math.inf, -math.inf), signed.isnan().to(signed)])
        value, is_nan = group.reduce(pair, dist.ReduceOp.MAX).to(groups[0].device)
        found.append(torch.where(is_nan > 0, math.nan, value))
    return (torch.stack(found).max() * sign).clamp(min=0)


def _norm_in_any_order(groups: list[_Group], order: float) -> Tensor:
    """Adds the powers as fixed-point integers, whose sum does not depend on the order.

    Each term is exact to 2**-66 of the largest, which is finer than float64.
    """
    if order < 1 or not order.is_integer():
        raise FSDPError(
            f"norm_type={order} has no result that is the same on every mesh. In reproducible mode "
            "use a whole number, or inf."
        )
    largest = _extreme(groups, math.inf)
    usable = (largest > 0) & largest.isfinite()
    scale = torch.where(usable, largest / largest.frexp().mantissa, 1)  # the next power of two
    limbs = _added(
        group.reduce(group.sum_of_limbs(scale, int(order)), dist.ReduceOp.SUM) for group in groups
    )
    total = scale.new_zeros(())
    for limb in reversed(limbs.to(scale).unbind()):
        total = (total + limb) / (1 << _LIMB_BITS)
    return torch.where(usable, scale * total ** (1 / order), largest)
