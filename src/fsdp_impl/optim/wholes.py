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
from fsdp_impl.optim.shards import as_stored
from fsdp_impl.optim.transfer import Owner, OwnerGroup, Transfer, shards_of
from fsdp_impl.optim.trial import OptimizerTraits
from fsdp_impl.state import randomness
from fsdp_impl.state.optimizer_owners import Ownership

Ranks = tuple[int, ...]

_LARGEST_WAVE = 64 << 20  # bytes of weights for a rank, unless one tensor is larger


@dataclass(eq=False)
class Assignment:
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


Wave = dict[Ranks, list[Assignment]]


class OwnerStep:
    """If the optimizer's code raises, this rank goes on sending, and then all ranks raise."""

    def __init__(
        self,
        optimizer: Optimizer,
        sharding: Ownership,
        traits: OptimizerTraits,
        body: Callable[[Optimizer], Any],
    ) -> None:
        self._optimizer, self._sharding, self._traits = optimizer, sharding, traits
        self._calls = Calls(optimizer, body, traits.drops_empty_groups)
        self._seed = int(torch.randint(1 << 30, (), device="cpu")) if traits.random else None
        self._positions: dict[int, int] = {}
        self._has_called = False
        self._error: Exception | None = None

    def run(self, assignments: list[Assignment], owner_groups: dict[Ranks, OwnerGroup]) -> Any:
        """Returns what the optimizer's step has."""
        doing = f"step {type(self._optimizer).__name__}"
        self._positions = {
            id(assignment.param): position for position, assignment in enumerate(assignments)
        }
        for ranks, owner_group in owner_groups.items():
            owner_group.insist_alike(
                doing,
                self._facts(
                    [assignment for assignment in assignments if assignment.ranks == ranks]
                ),
            )
        due = [s for s in assignments if self._traits.visits_idle or s.param.grad is not None]
        self._pipeline(self._waves(due), owner_groups)
        if not self._has_called:
            self._update([])  # for what it counts
        torch.autograd.graph.increment_version([assignment.param for assignment in due])
        self._close(doing, owner_groups)
        self._calls.commit()
        if self._traits.clears:
            Optimizer.zero_grad(self._optimizer, set_to_none=self._traits.clears == "none")
        return self._calls.result

    def _facts(self, assignments: list[Assignment]) -> list[str]:
        facts = [
            f"{s.fact}, with {'no' if s.param.grad is None else 'a'} gradient" for s in assignments
        ]
        return facts + [
            f"{key}={value!r}"
            for group in self._optimizer.param_groups
            for key, value in sorted(settings_of(group).items())
            if isinstance(value, int | float)
        ]

    def _waves(self, due: list[Assignment]) -> list[Wave]:
        by_ranks: Wave = defaultdict(list)
        for assignment in sorted(due, key=lambda assignment: assignment.ranks):
            by_ranks[assignment.ranks].append(assignment)
        if not self._traits.separable:
            return [by_ranks]
        found: list[Wave] = []
        for ranks, assignments in by_ranks.items():
            sizes = [assignment.nbytes for assignment in assignments]
            room = min(max(sizes), _LARGEST_WAVE)
            for wave in owners.waves(
                sizes, [assignment.owner or 0 for assignment in assignments], room
            ):
                found.append({ranks: [assignments[index] for index in wave]})
        return found

    def _pipeline(self, waves: list[Wave], owner_groups: dict[Ranks, OwnerGroup]) -> None:
        leaving: list[Transfer] = []
        arriving, upcoming = _fetch(waves[0] if waves else {}, owner_groups)
        for wave, following in zip(waves, [*waves[1:], {}], strict=False):
            _finish(arriving)
            updates = upcoming
            arriving, upcoming = _fetch(following, owner_groups)
            if updates:
                self._update(updates)
            _finish(leaving)
            leaving = _deliver(wave, updates, owner_groups)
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

    def _close(self, doing: str, owner_groups: dict[Ranks, OwnerGroup]) -> None:
        error, self._error = self._error, None
        if error is not None and not owner_groups:
            raise error
        own = "" if error is None else f"{type(error).__name__}: {error}"
        failures = {}
        for owner_group in owner_groups.values():
            notes = owner_group.compare(f"finish a {doing}", [own])
            failures.update({rank: lines[0] for rank, lines in notes.items() if lines[0]})
        if failures or own:
            raise FSDPError(
                f"{type(self._optimizer).__name__}.step raised on whole tensors, and only some "
                f"parameters were updated:{by_rank(failures) or f' {own}'}"
            ) from error


def _fetch(
    wave: Wave, owner_groups: dict[Ranks, OwnerGroup]
) -> tuple[list[Transfer], list[Update]]:
    transfers, updates = [], []
    for ranks, assignments in wave.items():
        if ranks:
            transfer, owned = owner_groups[ranks].fetch(
                [(assignment.param, assignment.owner) for assignment in assignments]
            )
            transfers.append(transfer)
            updates += owned
        else:
            updates += [_in_place(assignment.param) for assignment in assignments]
    return transfers, updates


def _in_place(param: Tensor) -> Update:
    if not isinstance(param, DTensor):
        return Update(param, param, param.grad, None)
    weight, *grads = shards_of(param)
    return Update(param, weight, grads[0] if grads else None, None)


def _deliver(
    wave: Wave, updates: Sequence[Update], owner_groups: dict[Ranks, OwnerGroup]
) -> list[Transfer]:
    wholes, transfers = {id(update.param): update.weight.data for update in updates}, []
    for ranks, assignments in wave.items():
        if ranks:
            transfers.append(
                owner_groups[ranks].deliver([(s.param, s.owner) for s in assignments], wholes)
            )
            continue
        for assignment in assignments:  # the optimizer may have assigned to the stand-in's `.data`
            shard, whole = (
                internals.local_or_plain(assignment.param).data,
                wholes[id(assignment.param)],
            )
            if shard.data_ptr() != whole.data_ptr():
                shard.copy_(whole)
    return transfers


def _finish(transfers: list[Transfer]) -> None:
    for transfer in transfers:
        transfer.finish()
