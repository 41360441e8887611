"""Whether a run fits, and what to change. Every run that is offered has been rehearsed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import torch

from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.plan.rehearsal import Costs, Rehearsal, UnitCost
from fsdp_impl.harness.plan.workload import Workload
from fsdp_impl.harness.timeline import trace

USABLE = 0.9  # of a GPU's memory; CUDA, NCCL and the allocator's waste take the rest
HOST_ROOM = 256 << 30  # for a rank to offload to: an eighth of a host with 2 TiB
MOST_ROWS = 1 << 16
_MOST_SHARDS = 1024
_GUESSES = 4  # of a batch that fits, before the search gives up on memory growing in proportion
_PADDED = 1.5  # times its size
_SHORTEST = 128  # tokens
_LOGITS = 1 / 16  # of the room, for one chunk of the loss
_MOST_CHUNKS = 256
_USUAL_RANK = 16  # of adapters
_COSTLIEST_FIRST = (
    *("compute_dtype", "mesh", "offload", "context_parallel", "offload_activations"),
    *("checkpointing", "loss_chunks", "batch", "optimizer", "keep_gathered"),
)

_Saving = dict[str, Any]  # fields of a run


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

        It makes every cheap saving, and then costlier ones until the run fits. It adds ranks or
        shortens sequences only if those are not enough. Then it takes back each saving that is not
        needed. Against padding, fewer shards are tried first.
        """
        if unit := most_padded(self._rehearse(run).costs):
            fewer = math.gcd(run.mesh[-1], 2 ** round(math.log2(unit.padding_factor)))
            shards = run.mesh[-1] // fewer
            unpadded = replace(run, mesh=(math.prod(run.mesh) // shards, shards))
            if fewer > 1 and (found := self._with_savings(unpadded, same_mesh=True)):
                return found
        return self._with_savings(run, same_mesh=False)

    def with_adapters(self, run: Workload) -> Workload | None:
        """QLoRA on the same ranks and tokens."""
        adapted = replace(run, lora=None, qlora=run.lora or _USUAL_RANK)
        if run.qlora or not run.seq_len or self._tried(adapted) is None:
            return None
        return adapted if self.fits(adapted) else self._with_savings(adapted, same_mesh=True)

    def _with_savings(self, run: Workload, *, same_mesh: bool) -> Workload | None:
        savings = [each for each in self._cheap(run) if not (same_mesh and "mesh" in each)]
        chunks = self._chunks(run)
        if chunks and self._tried(_saving(run, [chunks, *savings])):
            savings.append(chunks)
        while not self.fits(frugal := _saving(run, savings)):
            if further := self._further(run, savings):
                savings = [*(each for each in savings if each.keys() != further.keys()), further]
            elif not same_mesh and (roomier := self._with_more_room(frugal)):
                savings = [each for each in savings if not each.keys() & roomier.keys()]
                run = replace(run, **roomier)
            else:
                return None
        for saving in sorted(savings, key=lambda each: _COSTLIEST_FIRST.index(next(iter(each)))):
            others = [each for each in savings if each is not saving]
            fewer = _saving(run, others)
            savings = others if self._tried(fewer) and self.fits(fewer) else savings
        frugal = _saving(run, savings)
        if frugal.batch == run.batch:
            return frugal
        assert run.batch is not None
        rows = frugal.microbatches  # of one row each
        microbatches = math.ceil(rows / self.largest_batch(frugal, most=run.batch - 1))
        return replace(frugal, batch=math.ceil(rows / microbatches), microbatches=microbatches)

    def _cheap(self, run: Workload) -> list[_Saving]:
        assert run.batch is not None
        costs = self._rehearse(run).costs
        # AdamW's temporaries are as large as the gradients.
        in_step = costs.weights + costs.buffers + costs.optimizer_state + 2 * costs.gradients
        fuse = run.optimizer == "adamw" and in_step > 0.9 * self._room
        savings: list[_Saving] = [
            {"compute_dtype": torch.bfloat16},
            {"mesh": (math.prod(run.mesh),)},
            {"checkpointing": True},
            {"batch": 1, "microbatches": run.batch * run.microbatches},
            {"optimizer": "fused-adamw" if fuse else run.optimizer},
            {"keep_gathered": 0 if run.no_sync else None},
        ]
        return [each for each in savings if replace(run, **each) != run]

    def _chunks(self, run: Workload) -> _Saving | None:
        """As many as make a row's logits small."""
        assert run.batch is not None
        excess = self._rehearse(run).memory.at_most[trace.LOGITS] / (_LOGITS * self._room)
        if not run.seq_len or excess / run.batch <= 1:
            return None
        return {"loss_chunks": min((run.loss_chunks or 1) * _power_of_two(excess), _MOST_CHUNKS)}

    def _further(self, run: Workload, savings: list[_Saving]) -> _Saving | None:
        """The next of the costly savings that the model allows, and that lowers the peak."""
        now = self._rehearse(_saving(run, savings))
        for saving in self._costly(now):
            tried = self._tried(_saving(run, [*savings, saving]))
            if tried and tried.memory.peak < now.memory.peak and tried.costs.on_host <= HOST_ROOM:
                return saving
        return None

    def _costly(self, now: Rehearsal) -> Iterator[_Saving]:
        run, growth = now.run, self._growth(now)
        if growth > 0:  # or else no saving of activations is enough
            yield {"offload_activations": True, "checkpointing": True}  # or all would travel
            ranks = math.gcd(math.prod(run.mesh), (run.seq_len or 2) // 2)
            wanted = (run.context_parallel or 1) * _power_of_two(1 / growth)
            if (sharing := math.gcd(ranks, wanted)) > (run.context_parallel or 1):
                yield {"context_parallel": sharing}
        yield {"offload": True}

    def _tried(self, run: Workload) -> Rehearsal | None:
        """None if the model does not allow it."""
        try:
            return self._rehearse(run)
        except UsageError:
            return None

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

    def _with_more_room(self, run: Workload) -> _Saving | None:
        """More ranks, by the least power of two that may do. Failing that, half the tokens."""
        tried = self._rehearse(run)
        moments = _sharded_and_rest(tried)
        for factor in (2**power for power in range(1, _MOST_SHARDS.bit_length())):
            peak = max(each.sharded / factor + each.rest for each in moments)
            if peak <= self._room and run.mesh[-1] * factor <= _MOST_SHARDS:
                return {"mesh": (run.mesh[-1] * factor,)}
        # Whole units that do not fit by themselves are not helped by shorter sequences either.
        if run.seq_len and run.seq_len >= 2 * _SHORTEST and tried.costs.in_flight < self._room:
            shorter = {"seq_len": run.seq_len // 2}
            return shorter if self._tried(replace(run, **shorter)) else None  # type: ignore[arg-type]
        return None


def most_padded(costs: Costs) -> UnitCost | None:
    """The largest gathered unit, if much of it is padding."""
    largest = max(costs.units, key=lambda unit: unit.padded_bytes)
    return largest if largest.padding_factor >= _PADDED else None


def _saving(run: Workload, savings: list[_Saving]) -> Workload:
    """Ranks that share their rows take more microbatches, so that a step has as many rows."""
    new = replace(run, **{name: value for each in savings for name, value in each.items()})
    more = (new.context_parallel or 1) // (run.context_parallel or 1)
    return replace(new, microbatches=new.microbatches * more)


def _power_of_two(least: float) -> int:
    return 1 << max(0, math.ceil(math.log2(least)))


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
