"""Has all runs start from the same weights, however the script fills them."""

import functools
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_impl.harness._torch.scripts import plain_local, replacing_draws
from fsdp_impl.harness.scripts.messages import Facts
from fsdp_impl.harness.scripts.sketches import LocalShard

_SPREAD = 0.02  # of the noise that stands in for a weight


class Starts:
    """One rank's part in that. `given` names the weights that are to start as noise."""

    def __init__(self, given: frozenset[str], facts: Facts) -> None:
        self._given, self._facts = given, facts
        self._drawing, self._drawn = ExitStack(), set[int]()

    def install(self) -> None:
        """For the rest of the process, `to_empty` leaves NaN and not what the memory held."""
        to_empty = nn.Module.to_empty

        @functools.wraps(to_empty)
        def to_nan(module: nn.Module, *, device: Any, recurse: bool = True) -> nn.Module:
            to_empty(module, device=device, recurse=recurse)
            for parameter in module.parameters(recurse):
                if (local := _floats_of(parameter)) is not None:
                    local.fill_(math.nan)
            return module

        nn.Module.to_empty = to_nan  # type: ignore[method-assign,assignment]

    def draw_wholes(self) -> None:
        """Until `complete`, a DTensor gets the random numbers that one process would draw.

        The generator then also ends in one process's state, from which data may be drawn.
        """
        self._drawing.close()
        self._drawing.enter_context(replacing_draws(self._draw))

    def _draw(self, tensor: DTensor, fill: Callable[[Tensor], Any]) -> None:
        if shard := LocalShard.of(tensor):
            whole = shard.local.new_empty_strided(tensor.shape, tensor.stride())
            fill(whole)
            shard.fill_from(whole)
            self._drawn.add(_address(shard.local))

    def complete(self, parameters: dict[str, Tensor]) -> None:
        """Before a model's first use: noise takes the place of what the script never filled."""
        self._drawing.close()
        for name, parameter in {id(p): (n, p) for n, p in reversed(parameters.items())}.values():
            if (local := _floats_of(parameter)) is None or not local.numel():
                continue
            if _address(local) in self._drawn:
                self._facts.drawn.add(name)
            unfilled = local.isnan()
            if name in self._given:
                _fill_with_noise(parameter, name)
            # A frozen weight may be packed bits, some of which read as NaN.
            elif unfilled.any() if parameter.requires_grad else unfilled.all():
                filled = local.clone()
                _fill_with_noise(parameter, name)
                local.copy_(local.where(unfilled, filled))
                self._facts.unfilled.add(name)
        self._facts.redrawn |= bool(self._drawn)


def _floats_of(parameter: Tensor) -> Tensor | None:
    local = plain_local(parameter)
    if local is None or local.is_meta or local.layout != torch.strided:
        return None
    return local if local.is_floating_point() and local.element_size() > 1 else None


def _address(local: Tensor) -> int:
    return local.untyped_storage().data_ptr()


def _fill_with_noise(parameter: Tensor, name: str) -> None:
    if shard := LocalShard.of(parameter):
        shard.fill_with_noise(_SPREAD * math.sqrt(parameter.numel()), f"start {name}")
