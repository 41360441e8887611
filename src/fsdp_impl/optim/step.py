"""One step of a sharded optimizer, in waves.

While a rank updates one wave, the next is on its way in and the last on its way out:

    fetch    0   1   2
    update       0   1   2
    deliver          0   1   2
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError, by_rank
from fsdp_impl.optim import offload, owners
from fsdp_impl.optim.calls import Calls, Update, settings_of
from fsdp_impl.optim.elementwise import as_stored
from fsdp_impl.optim.transfer import Crew, Owner, Transfer, shards_of
from fsdp_impl.optim.trial import Recipe
from fsdp_impl.state import randomness
from fsdp_impl.state.optimizer_owners import Sharding

Ranks = tuple[int, ...]

_LARGEST_WAVE = 64 << 20  # bytes of weights for a rank, unless one tensor is larger


@dataclass(eq=False)
class Seat:
    """Where a parameter is updated."""

    param: Any
    ranks: Ranks  # that take part; none if each rank updates what it holds
    owner: Owner
    is_mine: bool

    @property
    def device(self) -> torch.device:
        local = internals.local_or_plain(self.param)
        if isinstance(self.param, DTensor) and (self.ranks or local.is_meta):
            return torch.device(self.param.device_mesh.device_type)
        return local.device

    @property
    def nbytes(self) -> int:
        """Of the tensor that is updated."""
        tensor = self.param if self.ranks else internals.local_or_plain(self.param)
        return tensor.numel() * tensor.dtype.itemsize

    @cached_property
    def fact(self) -> str:
        return f"a parameter of shape {tuple(self.param.shape)} for owner {self.owner}"


Wave = dict[Ranks, list[Seat]]


class Step:
    """If the optimizer's code raises, this rank goes on sending, and then all ranks raise."""

    def __init__(
        self,
        optimizer: Optimizer,
        sharding: Sharding,
        recipe: Recipe,
        body: Callable[[Optimizer], Any],
    ) -> None:
        self._optimizer, self._sharding, self._recipe = optimizer, sharding, recipe
        self._calls = Calls(optimizer, body, recipe.drops_empty_groups)
        self._seed = int(torch.randint(1 << 30, (), device="cpu")) if recipe.random else None
        self._positions: dict[int, int] = {}
        self._has_called = False
        self._error: Exception | None = None

    def run(self, seats: list[Seat], crews: dict[Ranks, Crew]) -> Any:
        """Returns what the optimizer's step has."""
        doing = f"step {type(self._optimizer).__name__}"
        self._positions = {id(seat.param): position for position, seat in enumerate(seats)}
        for ranks, crew in crews.items():
            crew.insist_alike(doing, self._facts([seat for seat in seats if seat.ranks == ranks]))
        due = [s for s in seats if self._recipe.visits_idle or s.param.grad is not None]
        self._pipeline(self._waves(due), crews)
        if not self._has_called:
            self._update([])  # for what it counts
        torch.autograd.graph.increment_version([seat.param for seat in due])
        self._close(doing, crews)
        self._calls.commit()
        if self._recipe.clears:
            Optimizer.zero_grad(self._optimizer, set_to_none=self._recipe.clears == "none")
        return self._calls.result

    def _facts(self, seats: list[Seat]) -> list[str]:
        facts = [f"{s.fact}, with {'no' if s.param.grad is None else 'a'} gradient" for s in seats]
        return facts + [
            f"{key}={value!r}"
            for group in self._optimizer.param_groups
            for key, value in sorted(settings_of(group).items())
            if isinstance(value, int | float)
        ]

    def _waves(self, due: list[Seat]) -> list[Wave]:
        by_ranks: Wave = defaultdict(list)
        for seat in sorted(due, key=lambda seat: seat.ranks):
            by_ranks[seat.ranks].append(seat)
        if not self._recipe.separable:
            return [by_ranks]
        found: list[Wave] = []
        for ranks, seats in by_ranks.items():
            sizes = [seat.nbytes for seat in seats]
            room = min(max(sizes), _LARGEST_WAVE)
            for wave in owners.waves(sizes, [seat.owner or 0 for seat in seats], room):
                found.append({ranks: [seats[index] for index in wave]})
        return found

    def _pipeline(self, waves: list[Wave], crews: dict[Ranks, Crew]) -> None:
        leaving: list[Transfer] = []
        arriving, upcoming = _fetch(waves[0] if waves else {}, crews)
        for wave, following in zip(waves, [*waves[1:], {}], strict=False):
            _finish(arriving)
            updates = upcoming
            arriving, upcoming = _fetch(following, crews)
            if updates:
                self._update(updates)
            _finish(leaving)
            leaving = _deliver(wave, updates, crews)
        _finish(leaving)

    def _update(self, updates: list[Update]) -> None:
        if self._error is not None:
            return
        self._has_called = True
        try:
            stored = [self._bring_state(update) for update in updates]
            with self._own_random_numbers(updates):
                self._calls.call(updates)
            for update, earlier in zip(updates, stored, strict=True):
                self._store_state(update, earlier)
        except Exception as error:
            self._error = error

    def _bring_state(self, update: Update) -> Any:
        """Returns the state as it rests, in plain tensors."""
        stored = self._optimizer.state.get(update.param)
        if stored and not self._sharding.keeps_whole:
            stored = {name: internals.local_or_plain(value) for name, value in stored.items()}
        update.state = stored
        if stored and self._sharding.offloads(update.param):
            update.state = offload.to_device(stored, update.weight.device)
        return stored

    def _store_state(self, update: Update, earlier: Any) -> None:
        param, state, update.state = update.param, update.state, None
        if not state:
            self._optimizer.state.pop(param, None)
            return
        if self._sharding.offloads(param):
            state = offload.to_host(state, earlier)
        if not self._sharding.keeps_whole:
            state = {name: as_stored(name, value, param) for name, value in state.items()}
        self._optimizer.state[param] = state

    @contextmanager
    def _own_random_numbers(self, updates: list[Update]) -> Iterator[None]:
        """Owners with one seed would draw the same noise, and leave their generators unlike."""
        if self._seed is None or not updates:
            yield
            return
        before, device = randomness.capture(), updates[0].weight.device
        seed = self._seed + self._positions[id(updates[0].param)]
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        try:
            yield
        finally:
            randomness.restore(before)

    def _close(self, doing: str, crews: dict[Ranks, Crew]) -> None:
        error, self._error = self._error, None
        if error is not None and not crews:
            raise error
        own = "" if error is None else f"{type(error).__name__}: {error}"
        failures = {}
        for crew in crews.values():
            notes = crew.compare(f"finish a {doing}", [own])
            failures.update({rank: lines[0] for rank, lines in notes.items() if lines[0]})
        if failures or own:
            raise FSDPError(
                f"{type(self._optimizer).__name__}.step raised on whole tensors, and only some "
                f"parameters were updated:{by_rank(failures) or f' {own}'}"
            ) from error


def _fetch(wave: Wave, crews: dict[Ranks, Crew]) -> tuple[list[Transfer], list[Update]]:
    transfers, updates = [], []
    for ranks, seats in wave.items():
        if ranks:
            transfer, owned = crews[ranks].fetch([(seat.param, seat.owner) for seat in seats])
            transfers.append(transfer)
            updates += owned
        else:
            updates += [_in_place(seat.param) for seat in seats]
    return transfers, updates


def _in_place(param: Tensor) -> Update:
    if not isinstance(param, DTensor):
        return Update(param, param, param.grad, None)
    weight, *grads = shards_of(param)
    return Update(param, weight, grads[0] if grads else None, None)


def _deliver(wave: Wave, updates: Sequence[Update], crews: dict[Ranks, Crew]) -> list[Transfer]:
    wholes, transfers = {id(update.param): update.weight.data for update in updates}, []
    for ranks, seats in wave.items():
        if ranks:
            transfers.append(crews[ranks].deliver([(s.param, s.owner) for s in seats], wholes))
            continue
        for seat in seats:  # the optimizer may have assigned to the stand-in's `.data`
            shard, whole = internals.local_or_plain(seat.param).data, wholes[id(seat.param)]
            if shard.data_ptr() != whole.data_ptr():
                shard.copy_(whole)
    return transfers


def _finish(transfers: list[Transfer]) -> None:
    for transfer in transfers:
        transfer.finish()
