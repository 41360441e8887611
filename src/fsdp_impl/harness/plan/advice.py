"""Whether a run fits, and what to change. Every run that is offered has been rehearsed."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import torch

from fsdp_impl.harness.plan.rehearsal import Costs, Rehearsal, UnitCost
from fsdp_impl.harness.plan.workload import Workload
from fsdp_impl.harness.timeline import trace

USABLE = 0.9  # of a GPU's memory; CUDA, NCCL and the allocator's waste take the rest
MOST_ROWS = 1 << 16
_MOST_SHARDS = 1024
_GUESSES = 4  # of a batch that fits, before the search gives up on memory growing in proportion
_PADDED = 1.5  # times its size
_SHORTEST = 128  # tokens


class Advisor:
    """Searches among runs for those whose peak is within `room` bytes."""

    def __init__(self, rehearse: Callable[[Workload], Rehearsal], room: int) -> None:
        """`rehearse` should remember its answers."""
        self._rehearse, self._room = rehearse, room

    def fits(self, run: Workload) -> bool:
        """Whether the peak of `run` is within the room."""
        return self._rehearse(run).memory.peak <= self._room

    def largest_batch(self, run: Workload, most: int = MOST_ROWS) -> int:
        """The most rows that fit, all else being equal; 0 if none does."""
        fitting, failing, tried = 0, most + 1, self._rehearse(run)
        for tries in count():
            assert tried.run.batch is not None
            if tried.memory.peak <= self._room:
                fitting = max(fitting, tried.run.batch)
            else:
                failing = min(failing, tried.run.batch)
            if fitting + 1 >= failing or self._state_alone_is_too_large(tried):
                break
            if (rows := tried.run.batch * self._growth(tried)) < 0.5 and not fitting:
                break  # not even half a row would fit
            guess = math.floor(rows)
            if tries >= _GUESSES:
                guess = (fitting + failing) // 2 if failing <= most else 2 * fitting
            tried = self._rehearse(replace(run, batch=min(max(guess, fitting + 1), failing - 1)))
        return min(fitting, most)

    def smallest_change(self, run: Workload) -> Workload | None:
        """A run that fits, for one that does not. It has as many rows in a step, or a few more.

        It makes every saving, adds ranks or shortens sequences only if that is not enough, and then
        takes back each saving that is not needed. Against padding, fewer shards are tried first.
        """
        if unit := most_padded(self._rehearse(run).costs):
            fewer = math.gcd(run.mesh[-1], 2 ** round(math.log2(unit.padding_factor)))
            shards = run.mesh[-1] // fewer
            unpadded = replace(run, mesh=(math.prod(run.mesh) // shards, shards))
            if fewer > 1 and (found := self._with_savings(unpadded, same_mesh=True)):
                return found
        return self._with_savings(run, same_mesh=False)

    def _with_savings(self, run: Workload, *, same_mesh: bool) -> Workload | None:
        costs = self._rehearse(run).costs
        # AdamW's temporaries are as large as the gradients.
        in_step = costs.weights + costs.buffers + costs.optimizer_state + 2 * costs.gradients
        savings = _savings(run, fuse=run.optimizer == "adamw" and in_step > 0.9 * self._room)
        savings = [each for each in savings if not (same_mesh and "mesh" in each)]
        frugal: Workload | None = replace(
            run, **{k: v for each in savings for k, v in each.items()}
        )
        while frugal is not None and not self.fits(frugal):
            frugal = None if same_mesh else self._with_more_room(frugal)
        if frugal is None:
            return None
        for saving in savings:
            if "mesh" not in saving or frugal.mesh == saving["mesh"]:
                without = replace(frugal, **{name: getattr(run, name) for name in saving})
                frugal = without if self.fits(without) else frugal
        if frugal.batch == run.batch:
            return frugal
        assert run.batch is not None
        rows = run.batch * run.microbatches
        microbatches = math.ceil(rows / self.largest_batch(frugal, most=run.batch - 1))
        return replace(frugal, batch=math.ceil(rows / microbatches), microbatches=microbatches)

    def keeping_gathered(self, run: Workload) -> Workload | None:
        """A run that fits, with its spare memory spent on fewer gathers. None if it has none."""
        plain = self._rehearse(run)
        sizes = [unit.padded_bytes for unit in plain.costs.units]
        spare = min(self._room - plain.memory.peak, sum(sizes))
        if run.mesh[-1] == 1 or spare < min(sizes[1:], default=math.inf):
            return None
        keeping = replace(run, keep_gathered=spare)
        return keeping if self.fits(keeping) else None

    def _state_alone_is_too_large(self, rehearsal: Rehearsal) -> bool:
        costs = rehearsal.costs
        return costs.weights + costs.gradients + costs.optimizer_state > self._room

    def _growth(self, rehearsal: Rehearsal) -> float:
        """By what factor activations and logits could grow, if nothing else did."""
        factor = float(MOST_ROWS)
        for _, held in trace.holdings(rehearsal.entries):
            growing = max(1, held[trace.ACTIVATIONS] + held[trace.LOGITS])
            factor = min(factor, 1 + (self._room - sum(held.values())) / growing)
        return factor

    def _with_more_room(self, run: Workload) -> Workload | None:
        """More ranks, by the least power of two that may do. Failing that, half the tokens."""
        tried = self._rehearse(run)
        moments = _sharded_and_rest(tried)
        for factor in (2**power for power in range(1, _MOST_SHARDS.bit_length())):
            peak = max(each.sharded / factor + each.rest for each in moments)
            if peak <= self._room and run.mesh[-1] * factor <= _MOST_SHARDS:
                return replace(run, mesh=(run.mesh[-1] * factor,))
        # Whole units that do not fit by themselves are not helped by shorter sequences either.
        if run.seq_len and run.seq_len >= 2 * _SHORTEST and tried.costs.in_flight < self._room:
            return replace(run, seq_len=run.seq_len // 2)
        return None


def most_padded(costs: Costs) -> UnitCost | None:
    """The largest gathered unit, if much of it is padding."""
    largest = max(costs.units, key=lambda unit: unit.padded_bytes)
    return largest if largest.padding_factor >= _PADDED else None


def _savings(run: Workload, *, fuse: bool) -> list[dict[str, Any]]:
    """The fields to change for less memory, what costs the most first."""
    assert run.batch is not None
    rows = run.batch * run.microbatches
    savings: list[dict[str, Any]] = [
        {"compute_dtype": torch.bfloat16},
        {"mesh": (math.prod(run.mesh),)},
        {"checkpointing": True},
        {"batch": 1, "microbatches": rows},
        {"optimizer": "fused-adamw" if fuse else run.optimizer},
        {"keep_gathered": 0 if run.no_sync else None},
    ]
    return [each for each in savings if replace(run, **each) != run]


class _Moment(NamedTuple):
    """The bytes that more ranks would share out, and the others."""

    sharded: int
    rest: int


def _sharded_and_rest(rehearsal: Rehearsal) -> list[_Moment]:
    moments = []
    for _, held in trace.holdings(rehearsal.entries):
        gradients = min(held[trace.GRADIENTS], rehearsal.costs.gradients)
        sharded = held[trace.WEIGHTS] + held[trace.OPTIMIZER] + gradients
        moments.append(_Moment(sharded, sum(held.values()) - sharded))
    return moments
