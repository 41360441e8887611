"""Keeps all runs on the first one's path, so that rounding never builds up.

Once a run's gradients are recorded, its optimizer gets the first run's instead. A large gradient
is not kept, so in every run, the first too, it gives way to the same noise of about its size.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_impl.harness.scripts.messages import Guide, RunRequest
from fsdp_impl.harness.scripts.sketches import LocalShard
from fsdp_impl.harness.tensors import NudgedSums, whole


class Steering:
    """Also makes a control's changes to last bits, which draw all rounding errors anew."""

    def __init__(self, request: RunRequest, rank: int) -> None:
        self._guide = request.guides.get(rank)
        self._nudges = request.control or 0
        self._flipped: dict[int, tuple[Tensor, float, str]] = {}

    def steer(self, step: int, name: str, gradient: Tensor) -> Guide:
        """Overwrite a gradient. The first run returns what the others need to do the same."""
        shard = None if gradient.is_sparse or gradient.is_complex() else LocalShard.of(gradient)
        if shard is None:
            return {}
        if self._guide is None:
            given = whole(gradient).detach().cpu().clone() if shard.is_small else _norm(gradient)
        else:
            given = self._guide.get((step, name), 0.0)
        fits = given.shape == shard.shape if isinstance(given, Tensor) else 0 < given < math.inf
        if fits and _adds_to_another_ranks(gradient):
            shard.local.zero_()
        elif fits and isinstance(given, Tensor):
            shard.fill_from(given)
        elif fits:
            shard.fill_with_noise(float(given), f"{step} {name}")
        if self._nudges:
            shard.flip_last_bits(0.0, f"{self._nudges} {step} gradient {name}")
        return {(step, name): given} if self._guide is None else {}

    def nudge(self, step: int, parameters: dict[str, Tensor], spacing: float) -> None:
        """In a control, move weights by the last bit that a forward sees, until `restore`."""
        for name, parameter in parameters.items() if self._nudges else ():
            if id(parameter) not in self._flipped:
                self._flipped[id(parameter)] = parameter, spacing, f"{self._nudges} {step} {name}"
                _flip(*self._flipped[id(parameter)])

    def restore(self) -> None:
        """Undo `nudge`."""
        while self._flipped:
            _flip(*self._flipped.popitem()[1])

    def updating(self) -> AbstractContextManager[Any]:
        """For an optimizer's own arithmetic."""
        flip = partial(_flip, spacing=0.0, label=str(self._nudges))
        return NudgedSums(flip) if self._nudges else nullcontext()


def _flip(tensor: Tensor, spacing: float, label: str) -> None:
    if shard := LocalShard.of(tensor):
        shard.flip_last_bits(spacing, label)


def _adds_to_another_ranks(gradient: Tensor) -> bool:
    """Of an unreduced gradient, which a closure may leave, one rank holds all the new values."""
    if not isinstance(gradient, DTensor):
        return False
    places = zip(gradient.placements, gradient.device_mesh.get_coordinate() or (), strict=True)
    return any(placement.is_partial() and place for placement, place in places)


def _norm(gradient: Tensor) -> float:
    wide = torch.promote_types(gradient.dtype, torch.float32)
    return float(whole(torch.linalg.vector_norm(gradient.detach(), dtype=wide)))
