"""The ranks that hold one model, and how they come to one verdict."""

from __future__ import annotations

import pickle
import secrets
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from fsdp_impl import process
from fsdp_impl._torch import distributed as c10d
from fsdp_impl._torch.engine import as_bytes
from fsdp_impl.comm.agreement import Hops, Peers
from fsdp_impl.comm.connecting import cannot_connect, connect, meet
from fsdp_impl.errors import FSDPError, name_ranks

_CONNECT_TIMEOUT = timedelta(minutes=2)  # once all ranks are known to be there
_MOST_REASONS = 6  # in one message; each rank may have its own


class LostContact(FSDPError):
    """A rank of the team did not answer."""


class _Abandoned(FSDPError):
    """Another rank has left a block in which this one waits for it."""


@dataclass(frozen=True)
class Team(Peers):
    """Ranks joined by one group, or by one for each dimension of a mesh. The first one leads.

    Going through the dimensions in turn reaches a whole mesh with no group of our own, whose
    creation would involve the ranks outside it.
    """

    rank: int
    ranks: tuple[int, ...]
    groups: tuple[Any, ...] = ()
    device: str = "cpu"
    background_timeout: timedelta | None = None  # set by `in_background`
    guard: Callable[[], None] | None = field(default=None, compare=False)  # ends each `together`
    _barriers: list[_Barrier] = field(default_factory=list, init=False, compare=False, repr=False)

    @staticmethod
    def alone() -> Team:
        """This process by itself."""
        return Team(0, (0,))

    @staticmethod
    def world() -> Team:
        """All ranks, or this process if there is no process group."""
        return Team.over([dist.group.WORLD]) if dist.is_initialized() else Team.alone()

    @staticmethod
    def of(model: nn.Module, *, otherwise: Callable[[], Team] | None = None) -> Team:
        """The ranks that share `model`; one that nobody shares is this process's own."""
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # or what `unshard` gathered would pass for the parameters
        state = model.state_dict(keep_vars=True)  # detaching a DTensor is slow
        meshes = {t.device_mesh for t in state.values() if isinstance(t, DTensor)}
        if not meshes:
            for module in model.modules():
                if isinstance(module, nn.parallel.DistributedDataParallel):
                    return Team.over([module.process_group])
            return (otherwise or Team.alone)()
        return Team.on(meshes)

    @staticmethod
    def on(meshes: Collection[DeviceMesh]) -> Team:
        """The ranks of `meshes`."""
        largest = max(meshes, key=lambda mesh: (mesh.size(), c10d.ranks_of(mesh), mesh.shape))
        held = {rank for mesh in meshes for rank in c10d.ranks_of(mesh)}
        if len(held) > largest.size() or len(held) == dist.get_world_size():
            return Team.world()
        if dist.get_rank() not in held:
            raise FSDPError(f"rank {dist.get_rank()} is not part of the model's mesh, {largest}")
        return Team.over(largest.get_all_groups(), sorted(held))

    @staticmethod
    def over(groups: Sequence[Any], ranks: Sequence[int] = (), device: str = "") -> Team:
        """The ranks that `groups` join. By default they talk on the CPU, if the backend can."""
        devices = [pair.split(":")[0] for pair in dist.get_backend_config(groups[0]).split(",")]
        device = device or ("cpu" if "cpu" in devices else devices[0])
        return Team(
            dist.get_rank(),
            tuple(ranks or dist.get_process_group_ranks(groups[0])),
            tuple(each for each in groups if each.size() > 1 and c10d.carries_data(each, device)),
            device,
        )

    @cached_property
    def is_alone(self) -> bool:
        return not self.groups

    @property
    def index(self) -> int:
        """This rank's place among the `ranks`."""
        return self.ranks.index(self.rank)

    @property
    def leads(self) -> bool:
        """Whether this rank is the first."""
        return self.index == 0

    @property
    def timeout(self) -> timedelta:
        """For how long a rank waits for another, unless it is alone."""
        if self.background_timeout is not None:
            return self.background_timeout
        return max(c10d.group_timeout(group, torch.device(self.device)) for group in self.groups)

    def in_background(self) -> Team:
        """The same ranks on a group of their own, which another thread may use during training."""
        if self.is_alone:
            return replace(self, guard=None)
        if isinstance(host := self._on_host(), FSDPError):
            raise host
        return replace(host, background_timeout=self.timeout)

    def _on_host(self) -> Team | FSDPError:
        """The same ranks on a private gloo group, or on every rank the reason why there is none."""
        if self.background_timeout is not None:
            return self
        known = _on_hosts.setdefault(self.groups[0], {})
        if self.ranks not in known:
            [name], size = self.largest(secrets.randbits(62)), len(self.ranks)
            # A rank that fails at once waits on the user's groups for those that keep trying.
            timeout, failure = min(self.timeout / 2, _CONNECT_TIMEOUT), None
            try:
                store = dist.PrefixStore(f"fsdp_impl/{name}", c10d.default_store())
                # c10d does not know this group, so `destroy_process_group` cannot cut a save short.
                group = connect(store, self.index, size, meet(store, size, timeout), timeout)
                team = Team(self.rank, self.ranks, (group,), background_timeout=timeout)
                # Each once, since only a peer that is connected is seen to die.
                team.broadcast(team.gather(team.largest(0)))
                Hops(group, timeout).largest([0])
            except RuntimeError as error:
                failure = cannot_connect(error.__cause__ or error)
            if self.largest(failure is not None)[0]:
                failure = failure or cannot_connect(ConnectionError("it failed on another rank"))
                process.log.warning("A slow save or load may now time out. %s", failure)
            known[self.ranks] = failure or team
        return known[self.ranks]

    def largest(self, *numbers: int) -> list[int]:
        if self.is_alone:
            return list(numbers)
        values = torch.tensor(numbers, dtype=torch.int64, device=self.device)
        for group in self.groups:
            _finish(group.allreduce, values, dist.ReduceOp.MAX)
        return values.tolist()

    def broadcast_tensor(self, contiguous: Tensor) -> Tensor:
        """The leader's tensor; the others pass one of its shape and dtype to be written over."""
        if not self.groups or not contiguous.numel():
            return contiguous
        moved = contiguous.to(self.device)
        for group in self.groups:
            _finish(group.broadcast, as_bytes(moved), 0)
        return moved

    def broadcast(self, value: Any) -> Any:
        """The leader's value."""
        if not self.groups:
            return value
        data = self._encode(value if self.leads else None)
        size = int(self.broadcast_tensor(torch.tensor([len(data)], device=self.device)))
        data = self.broadcast_tensor(data if self.leads else data.new_empty(size))
        return value if self.leads else _decode(data)

    def gather(self, value: Any) -> dict[int, Any]:
        """Every rank's value by rank, on the leader; nothing on the others."""
        values = {self.rank: value}
        for group in self.groups:
            data = self._encode(values)
            size = torch.tensor([len(data)], device=self.device)
            sizes = [torch.empty_like(size) for _ in range(group.size())]
            _finish(group.allgather, sizes, size)
            padded = data.new_zeros(int(torch.cat(sizes).max()))
            padded[: len(data)] = data
            parts = [torch.empty_like(padded) for _ in sizes] if group.rank() == 0 else []
            _finish(group.gather, [parts] if parts else [], [padded], dist.GatherOptions())
            values = {rank: item for part in parts for rank, item in _decode(part).items()}
        return dict(sorted(values.items()))

    def _collect(self, payload: bytes, longest: int) -> dict[int, bytes]:
        rows = self._encode((self.rank, payload), longest + 64)[None]  # with room for the rank
        for group in self.groups:
            parts = [torch.empty_like(rows) for _ in range(group.size())]
            _finish(group.allgather, parts, rows)
            rows = torch.cat(parts)
        return dict(sorted(map(_decode, rows.cpu())))

    def _encode(self, value: Any, length: int = 0) -> Tensor:
        data = bytearray(pickle.dumps(value).ljust(length))
        return torch.frombuffer(data, dtype=torch.uint8).to(self.device)

    def agree(self, task: str, failure: Exception | None, note: Any = None) -> dict[int, Any]:
        """Exchange notes, and raise on every rank if some have had a `failure`.

        If all have had the same one, nothing is raised: each caller has its own to raise.
        """
        ours = None if failure is None or isinstance(failure, _Abandoned) else _reason(failure)
        heard = self.exchange((ours, note))
        failed: dict[str, list[int]] = {}
        for rank, (reason, _) in heard.items():
            if reason is not None:
                failed.setdefault(reason, []).append(rank)
        if failed:
            lines = [f"{reason} (on {name_ranks(ranks)})" for reason, ranks in failed.items()]
            raise FSDPError(f"Cannot {task}: " + "\n".join(lines[:_MOST_REASONS])) from failure
        return {rank: theirs for rank, (_, theirs) in heard.items()}

    @contextmanager
    def together(self, task: str) -> Iterator[None]:
        """If the block fails on any rank, raise the same FSDPError on all: "Cannot `task`: ...".

        A rank may take as long as it needs. The others wait for it on the host; see `_Barrier`.
        """
        failure = None
        with _losing_contact(task), _Barrier.of(self) as barrier:
            try:
                yield
                if self.guard is not None:
                    self.guard()
            except LostContact:
                raise
            except Exception as error:
                failure = error
            with _losing_contact(task, failure):
                barrier.wait_for_all(leaving=True, has_failed=failure is not None)
        if barrier.is_troubled:
            with _losing_contact(task, failure):
                self.agree(task, failure)
        if failure is not None:
            raise FSDPError(f"Cannot {task}: {_reason(failure)}") from failure

    def wait_for_all(self) -> None:
        """Inside `together`, before a collective to which a rank may come late.

        If a rank has failed, the others leave the block from here.
        """
        if self._barriers[-1].wait_for_all(leaving=False):
            raise _Abandoned("another rank expects no more of this call")

    def insist_alike(self, task: str, what: str, items: Sequence[Any]) -> None:
        """Raise on every rank unless all have the same `items`."""
        with _losing_contact(task):
            notes = self.exchange("\0".join(sorted(map(repr, items))))
        held = {rank: set(note.split("\0")) for rank, note in notes.items()}
        if ranks := [rank for rank in held if held[rank] != held[self.ranks[0]]]:
            odd = sorted(filter(None, held[ranks[0]] ^ held[self.ranks[0]]))
            rest = f" and {len(odd) - 6} more" if odd[6:] else ""
            raise FSDPError(
                f"Cannot {task}: ranks differ from rank {self.ranks[0]} in {what}: "
                f"{', '.join(odd[:6])}{rest} (on {name_ranks(ranks)})"
            )


class _Barrier:
    """One rank's stay in `Team.together`, where slow ranks are told from dead ones.

    A collective on a device is timed from its launch, and the host does not wait for it. So ranks
    first meet on the host, in rounds that last until none is busy. A thread answers for a busy
    rank, which leaves the timeout to a rank that has died or frozen. Ranks that cannot connect
    over gloo have a single round on the user's groups.
    """

    def __init__(self, team: Team) -> None:
        self._team, self._host = team, None if team.is_alone else team._on_host()
        self._turn, self._over = threading.Lock(), threading.Event()
        self.is_troubled = False  # once it is over: whether a rank has failed, or expected more

    @classmethod
    @contextmanager
    def of(cls, team: Team) -> Iterator[_Barrier]:
        """Around one `together` block of `team`."""
        barrier = cls(team)
        thread = threading.Thread(target=barrier._answer, name="fsdp_impl heartbeat", daemon=True)
        team._barriers.append(barrier)
        try:
            if isinstance(barrier._host, Team):
                with suppress(RuntimeError):  # from an exit hook, Python may start no thread
                    thread.start()
            yield barrier
        finally:
            team._barriers.pop()
            barrier._over.set()
            if thread.is_alive():
                thread.join()

    def wait_for_all(self, *, leaving: bool, has_failed: bool = False) -> bool:
        """Wait until no rank is busy. Returns whether any has left, which ends it for all."""
        with self._turn:
            busy = not self._over.is_set()
            while busy:
                heard = self._round(False, leaving, has_failed or not leaving)
                busy, left, self.is_troubled = map(bool, heard)
                if left and not busy:
                    self._over.set()
        return self._over.is_set()

    def _answer(self) -> None:
        with suppress(LostContact):  # the next round fails too
            while not self._over.wait(min(self._team.timeout.total_seconds() / 8, 1)):
                with self._turn:
                    if not self._over.is_set():
                        self._round(busy=True, leaving=False, troubled=False)

    def _round(self, busy: bool, leaving: bool, troubled: bool) -> list[int]:
        if not isinstance(self._host, Team):
            return self._team.largest(busy, leaving, troubled)
        tag = int(self._host is self._team)  # a save in the background runs beside other calls
        with noticing_loss():
            return Hops(self._host.groups[0], self._team.timeout, tag).largest(
                [busy, leaving, troubled]
            )


@contextmanager
def _losing_contact(task: str, cause: Exception | None = None) -> Iterator[None]:
    try:
        yield
    except LostContact as error:
        raise FSDPError(f"Cannot {task}: {error}") from cause or error


def _finish(collective: Callable[..., Any], *args: Any) -> None:
    with noticing_loss():
        collective(*args).wait()


@contextmanager
def noticing_loss() -> Iterator[None]:
    """Turn a backend's error about a peer into `LostContact`."""
    try:
        yield
    except RuntimeError as error:
        if not c10d.lost_contact(error):
            raise
        raise LostContact(
            f"another rank that holds the model has died, or did not make this call ({error})"
        ) from error


def _decode(data: Tensor) -> Any:
    return pickle.loads(data.cpu().numpy().data)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, FSDPError) else f"{type(error).__name__}: {error}"


# By a team's first group, then by its ranks: what `Team._on_host` has found.
_on_hosts: WeakKeyDictionary[Any, dict[tuple[int, ...], Team | FSDPError]] = WeakKeyDictionary()
