"""A step on whole tensors. See [Note: How an optimizer steps].

With owners it goes in waves. While a rank updates one, the next is on its way in and the last on
its way out:

    fetch    0 1 2 3
    update     0 1 2 3
    deliver      0 1 2 3

Before any tensor leaves, the ranks tell each other of errors, so that none is left waiting.
"""

import json
import pickle
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdp_impl._torch import engine as internals
from fsdp_impl.boxes import same_bits
from fsdp_impl.comm.agreement import digest
from fsdp_impl.errors import FSDPError, by_rank
from fsdp_impl.optim import known, offload, owners
from fsdp_impl.optim.calls import Calls, EvaluatedClosure, Traits, Update, settings_of
from fsdp_impl.optim.shards import as_stored
from fsdp_impl.optim.transfer import OwnerGroup, Transfer
from fsdp_impl.resting.wholes import shard_like
from fsdp_impl.state import randomness
from fsdp_impl.state.optimizer_owners import Ownership
from fsdp_impl.state.tree import contains

Ranks = tuple[int, ...]
Wave = dict[Ranks, list[Update]]

_LARGEST_WAVE = 64 << 20  # bytes of weights for a rank, unless one tensor is larger
_WAVES = 32  # about the most for an unknown class, whose every call goes through all its groups


@dataclass(eq=False)
class Assignment:
    """Where a parameter is updated."""

    param: Any
    ranks: Ranks  # that take part; none if each rank updates what it holds
    owner: int | None  # a global rank. None: each of them
    is_mine: bool
    whole: Tensor | None = None  # of the last step, if the optimizer has kept an alias of it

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


class WholeStep:
    """One step. `assignments` are by the parameter's id, in the optimizer's order."""

    def __init__(
        self,
        optimizer: Optimizer,
        sharding: Ownership,
        traits: Traits,
        assignments: dict[int, Assignment],
        groups: dict[Ranks, OwnerGroup],
    ) -> None:
        self._optimizer, self._sharding, self._traits = optimizer, sharding, traits
        self._assignments, self._groups = assignments, groups
        self._doing = f"step {type(optimizer).__name__}"
        self._positions = {key: position for position, key in enumerate(assignments)}
        self._grads = {key: _finished_grad(each.param) for key, each in assignments.items()}
        self._closure: EvaluatedClosure | None = None
        self._seed: int | None = None
        self._reseeded: set[str] = set()  # generators, by their names in `randomness`
        self._error: Exception | None = None
        self._failures: dict[int, str] = {}  # by rank
        self._news: list[str] = []  # what this rank's calls have done that all ranks must do
        self._has_called = False
        self._traffic = offload.StateTraffic()

    def insist_alike(self, arguments: dict[Any, Any]) -> None:
        """Raise on every rank unless all are about to take the same step."""
        numbers = [
            f"{key}={value.item() if isinstance(value, Tensor) else value!r}"
            for settings in (*map(settings_of, self._optimizer.param_groups), arguments)
            for key, value in sorted(settings.items(), key=lambda item: str(item[0]))
            if isinstance(value, int | float)
            or (
                type(value) is Tensor and not value.ndim and (value.is_cpu or settings is arguments)
            )
        ]
        facts: defaultdict[Ranks, list[str]] = defaultdict(list)
        for key, each in self._assignments.items():
            fact = f"{each.fact}, with {'no' if self._grads[key] is None else 'a'} gradient"
            is_sharded = each.ranks and contains(self._optimizer.state.get(each.param), DTensor)
            facts[each.ranks].append(fact + (" and sharded state" if is_sharded else ""))
        for ranks, group in self._groups.items():
            group.insist_alike(self._doing, facts[ranks] + numbers)

    def run(self, body: Callable[[], Any], closure: EvaluatedClosure | None) -> Any:
        """Returns what `body` has, which is the optimizer's own code."""
        self._calls, self._closure = Calls(self._optimizer, body, self._traits), closure
        self._choose_seed()
        due: Wave = {ranks: [] for ranks in ((), *self._groups)}
        for key, each in self._assignments.items():
            if (grad := self._grads[key]) is not None or not self._traits.skips_idle:
                due[each.ranks].append(Update(each.param, each.owner, _shards(each.param, grad)))
        updates = [update for each in due.values() for update in each]
        try:
            for update in updates:  # the optimizer may have a list of its own of all parameters
                update.param.grad = None
            self._take_waves(due)
            self._close()
        finally:
            self._traffic.end()
            for update in updates:
                update.param.grad = self._grads[id(update.param)]
            torch.autograd.graph.increment_version([update.param for update in updates])
        self._calls.commit()
        return self._calls.result

    def _take_waves(self, due: Wave) -> None:
        if not self._traits.per_tensor:
            self._pipeline([due], list(self._groups.values()))
            return
        for ranks, updates in due.items():
            sizes = [self._assignments[id(update.param)].nbytes for update in updates]
            chosen = [update.owner or 0 for update in updates]
            room = min(max(sizes, default=0), _LARGEST_WAVE)
            if updates and not self._traits.is_known:
                loads: Counter[int] = Counter()
                for owner, size in zip(chosen, sizes, strict=True):
                    loads[owner] += size
                room = max(room, max(loads.values()) // _WAVES)
            waves = [[updates[at] for at in wave] for wave in owners.waves(sizes, chosen, room)]
            self._pipeline([{ranks: w} for w in waves], [self._groups[ranks]] if ranks else [])
        if not self._has_called:
            self._update([])  # for what it counts

    def _pipeline(self, waves: list[Wave], groups: list[OwnerGroup]) -> None:
        arriving = self._launch(groups, [partial(self._fetch, wave) for wave in waves[:2]])
        leaving: list[Transfer] = []
        for number, wave in enumerate(waves):
            if self._failures:
                break
            _finish(arriving.pop(0))
            if own := [update for each in wave.values() for update in each if update.wholes]:
                following = waves[number + 1].values() if waves[number + 1 :] else ()
                self._update(own, [update for each in following for update in each])
            _finish(leaving)
            later = [partial(self._fetch, each) for each in waves[number + 2 : number + 3]]
            leaving, *fetched = self._launch(groups, [partial(self._deliver, wave), *later]) or [[]]
            arriving += fetched
        for transfers in (*arriving, leaving):
            _finish(transfers)

    def _launch(
        self, groups: list[OwnerGroup], preparations: list[Callable[[], list[Transfer]]]
    ) -> list[list[Transfer]]:
        """Allocate for some transfers, and start them unless any rank has had an error."""
        prepared = []
        try:
            prepared = [prepare() for prepare in preparations if not self._has_failed]
        except Exception as error:
            self._error = error
        self._tell(groups, [])
        if self._failures:
            return []
        for transfers in prepared:
            for transfer in transfers:
                transfer.start()
        return prepared

    @property
    def _has_failed(self) -> bool:
        return self._error is not None or bool(self._failures)

    def _tell(self, groups: Sequence[OwnerGroup], news: list[str]) -> dict[Ranks, set[str]]:
        """Exchange errors and `news`. Returns all that was told in each group."""
        if self._error is not None:
            self._failures[_rank()] = f"{type(self._error).__name__}: {self._error}"
        told = {}
        for group in groups:
            lines = [json.dumps(sorted(self._failures.items())), *news]
            notes = group.compare(f"go on with a {self._doing}", lines)
            for failures, *_ in notes.values():
                self._failures.update(json.loads(failures))
            told[group.ranks] = {line for each in notes.values() for line in each[1:]}
        return told

    def _fetch(self, wave: Wave) -> list[Transfer]:
        for update in wave.get((), ()):
            update.wholes = list(update.shards)
        for ranks in filter(None, wave):
            for update in wave[ranks]:
                kept = self._assignments[id(update.param)].whole
                fits = kept is not None and kept.dtype == update.param.dtype
                update.wholes = [kept] if kept is not None and fits else []
        return [self._groups[ranks].fetch(updates) for ranks, updates in wave.items() if ranks]

    def _deliver(self, wave: Wave) -> list[Transfer]:
        """With the gradients too, unless the optimizer is known to leave them alone."""
        for ranks, updates in wave.items():
            for update in updates:
                if self._traits.is_known:
                    del update.shards[1:]
                if not ranks:
                    _copy_back(update)
        transfers = [self._groups[ranks].deliver(each) for ranks, each in wave.items() if ranks]
        for updates in wave.values():
            for update in updates:
                update.wholes = []
        return transfers

    def _update(self, updates: list[Update], upcoming: Sequence[Update] = ()) -> None:
        if self._has_failed:
            return
        self._has_called = True
        try:
            stored = [self._stored_state(update.param) for update in updates]
            for update in upcoming:
                if self._assignments[id(update.param)].is_mine:
                    self._stored_state(update.param)
            for update, state in zip(updates, stored, strict=True):
                is_away = state and self._sharding.offloads(update.param)
                update.state = self._traffic.take(update.param) if is_away else state
            given = [update.wholes[1:] for update in updates]
            if self._closure:
                checked = [] if self._traits.is_known else updates
                self._closure.is_first_use = lambda: all(map(_is_as_fetched, checked))
            with self._own_random_numbers(updates):
                self._calls.call(updates)
            self._traffic.free_what_has_left()
            for update, earlier, grads in zip(updates, stored, given, strict=True):
                self._store_state(update, earlier)
                if not self._traits.is_known:
                    self._note_habits(update, grads)
        except Exception as error:
            self._error = error

    def _note_habits(self, update: Update, grads: list[Tensor]) -> None:
        """An optimizer may clear or make a gradient, and keep an alias of a weight."""
        key, (weight, *left) = id(update.param), update.wholes
        assignment = self._assignments[key]
        if grads and not left:
            update.wholes += grads
            self._news.append(f"{assignment.ranks} clears {self._positions[key]}")
        elif left and not grads and assignment.owner is None:
            is_sharded = isinstance(update.param, DTensor)
            self._grads[key] = shard_like(left[0], update.param) if is_sharded else left[0]
        if assignment.ranks:
            assignment.whole = weight if internals.has_aliases(weight, but=None) else None

    def _stored_state(self, param: Tensor) -> Any:
        """The state as it rests, in plain tensors. From the host, it sets out for the device."""
        stored = self._optimizer.state.get(param)
        if stored and not self._sharding.keeps_whole:
            stored = {name: internals.local_or_plain(value) for name, value in stored.items()}
        if stored and self._sharding.offloads(param):
            self._traffic.prefetch(param, stored, self._assignments[id(param)].device)
        return stored

    def _store_state(self, update: Update, earlier: Any) -> None:
        param, state, update.state = update.param, update.state, None
        if not state:
            self._optimizer.state.pop(param, None)
            return
        if self._sharding.offloads(param):
            state = self._traffic.send_back(state, earlier)
        if not self._sharding.keeps_whole:
            state = {name: as_stored(name, value, param) for name, value in state.items()}
        self._optimizer.state[param] = state

    def _choose_seed(self) -> None:
        """Ranks that update one tensor must draw the same numbers, and two owners must not."""
        if not self._groups or (
            self._traits.is_known and not known.draws_random_numbers(self._optimizer)
        ):
            return
        own = [f"{name} {digest(pickle.dumps(x))}" for name, x in randomness.capture().items()]
        group = self._groups[max(self._groups, key=len)]
        notes = group.compare(f"draw numbers for a {self._doing}", own) or {0: own}
        alike = set() if self._traits.per_tensor else set(own).intersection(*notes.values())
        self._reseeded = {line.split()[0] for line in own if line not in alike}
        self._seed = digest(repr(notes[min(notes)]).encode())

    @contextmanager
    def _own_random_numbers(self, updates: list[Update]) -> Iterator[None]:
        if self._seed is None:
            yield
            return
        before = {k: v for k, v in randomness.capture().items() if k in self._reseeded}
        seed = (self._seed + (self._positions[id(updates[0].param)] if updates else 0)) % 2**32
        seeders = {"cpu": torch.default_generator.manual_seed, "python": random.seed}
        for name in before:
            seeder: Any = np.random.seed if name == "numpy" else seeders.get(name)
            (seeder or torch.get_device_module(name).manual_seed)(seed)
        seeded = randomness.capture()
        try:
            yield
        finally:
            now = randomness.capture()
            self._news += ["draws" for name in before if now[name] != seeded[name]]
            randomness.restore(before)

    def _close(self) -> None:
        told = self._tell(list(self._groups.values()), self._news)
        error, self._error = self._error, None
        if error is not None and not self._groups:
            raise error
        if self._failures:
            raise FSDPError(
                f"{type(self._optimizer).__name__}.step raised on whole tensors, and only some "
                f"parameters were updated:{by_rank(self._failures)}"
            ) from error
        if news := set(self._news).union(*told.values()):
            for key, each in self._assignments.items():
                if f"{each.ranks} clears {self._positions[key]}" in news:
                    self._grads[key] = None
        if "draws" in news:
            torch.rand((), device="cpu")  # so that the next step has another seed


def _rank() -> int:
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def _finished_grad(param: Any) -> Tensor | None:
    """Tensor parallelism may leave it as a sum that is yet to be taken."""
    grad = param.grad
    if isinstance(grad, DTensor) and grad.placements != param.placements:
        return grad.redistribute(placements=param.placements)
    return grad


def _shards(*tensors: Any) -> list[Tensor]:
    given = [each for each in tensors if each is not None]
    return [internals.local_of(t).data if isinstance(t, DTensor) else t for t in given]


def _is_as_fetched(update: Update) -> bool:
    """During a call, when the parameter is the whole tensor."""
    if update.own_part is ... or type(shard := update.shards[0]) is not Tensor:
        return True
    return same_bits(update.param.data[update.own_part].to(shard.device), shard)


def _copy_back(update: Update) -> None:
    """The optimizer was given the shards, but may have assigned to `.data` or `.grad`."""
    stored = [internals.local_or_plain(update.param), *update.shards[1:]]
    for shard, result in zip(stored, update.wholes, strict=False):
        if shard is not result and shard.data_ptr() != result.data_ptr():
            shard.data.copy_(result.data)


def _finish(transfers: list[Transfer]) -> None:
    for transfer in transfers:
        transfer.finish()
