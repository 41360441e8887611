"""Telling whether a model has the frozen weights that a checkpoint was saved without.

A checksum would differ for the same weights in another dtype. So the checkpoint holds a *sketch*
of each: its squared norm, and a few sums of its values times pseudo-random factors. A factor
depends only on the value's place in the whole tensor, so the shards' sketches add up to the same on
any mesh. Two sketches differ by about the norm of the difference between the tensors.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fsdp_impl import quantised
from fsdp_impl._torch.checkpoint import local_tensor
from fsdp_impl.boxes import own_box
from fsdp_impl.comm.team import Team
from fsdp_impl.errors import FSDPError, some
from fsdp_impl.state.model import is_weight

_AT_A_TIME = 1 << 20  # elements
_PRIME = 2**31 - 1
_MULTIPLIERS = 1_583_458_089, 784_588_716, 950_706_376, 742_938_285  # one for each sum
_NOISE = 1e-5  # of the norm; a base that is computed, as PiSSA's is, varies a little between runs


def sketches(
    team: Team, task: str, state: Mapping[str, Any], names: Sequence[str]
) -> dict[str, Any]:
    """On the first rank, for each weight among `names`: how its dtype rounds, and its sketch."""
    weights = {name: state[name] for name in names if is_weight(name, state.get(name))}
    if not weights:
        return {}
    with team.together(task):
        boxes = {name: own_box(weight) for name, weight in weights.items()}
        own = {n: (box.offsets, _sketch(weights[n])) for n, box in boxes.items() if box.numel}
    shards: dict[str, dict[Any, list[float]]] = {}
    for held in team.gather(own).values():
        for name, (offsets, sketch) in held.items():
            shards.setdefault(name, {}).setdefault(offsets, sketch)  # replicas count once
    return {
        name: (_rounding(weights[name]), [sum(terms) for terms in zip(*each.values(), strict=True)])
        for name, each in shards.items()
    }


def check(team: Team, task: str, state: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Raise on every rank unless the model has the weights that `saved` are the sketches of."""
    if not saved:
        return
    found = sketches(team, task, state, list(saved))
    with team.together(task):
        if others := [name for name in found if not _agree(found[name], saved[name])]:
            raise FSDPError(
                f"it was saved without the frozen weights, and {some(others, 3)} had other values "
                "then. Load the same base first. To go on with this one, pass "
                "check_frozen_params=False to load_checkpoint"
            )


def _agree(ours: Any, theirs: Any) -> bool:
    (rounding, (square, *sums)), (their_rounding, (their_square, *their_sums)) = ours, theirs
    share = _NOISE + (0 if rounding == their_rounding else 4 * max(rounding, their_rounding))
    return math.dist(sums, their_sums) <= share * math.sqrt(max(square, their_square))


def _rounding(weight: Tensor) -> float:
    is_exact = quantised.is_packed(weight) or not (
        weight.is_floating_point() or weight.is_complex()
    )
    return 0.0 if is_exact else torch.finfo(weight.dtype).eps


def _sketch(weight: Tensor) -> list[float]:
    """That of this rank's shard."""
    local = torch.atleast_1d(quantised.dequantised(local_tensor(weight)).to_dense())
    if quantised.is_packed(weight):
        local = local.view(torch.uint8)
    elif local.is_complex():
        local = torch.view_as_real(local)
    offsets = [*own_box(weight).offsets, 0, 0]
    total = local.new_zeros(1 + len(_MULTIPLIERS), dtype=torch.float64)
    for rows in local.split(max(1, _AT_A_TIME // local[0].numel())):
        values = rows.to(torch.float64, copy=True).nan_to_num_(1e3, 2e3, -2e3)
        factors = [_factors(offsets[dim], n, dim, local.device) for dim, n in enumerate(rows.shape)]
        sums = values @ factors.pop()
        while factors:
            sums = (sums * factors.pop()).sum(-2)
        total += torch.cat([torch.linalg.vector_norm(values).square()[None], sums])
        offsets[0] += len(rows)
    return total.tolist()


def _factors(start: int, count: int, dim: int, device: torch.device) -> Tensor:
    """A row for each place along a dimension, spread evenly, with mean 0 and variance 1."""
    places = torch.arange(start + 1, start + 1 + count, device=device)[:, None] % _PRIME
    mixed = (
        places * torch.tensor(_MULTIPLIERS, device=device) + dim * _MULTIPLIERS[0] // 7
    ) % _PRIME
    return ((mixed * mixed % _PRIME).double() / _PRIME - 0.5) * math.sqrt(12)
