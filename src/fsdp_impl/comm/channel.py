"""Small messages by which ranks agree on what to do next. They never touch a GPU."""

from __future__ import annotations

import pickle
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any, ClassVar, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_impl._torch import distributed as c10d
from fsdp_impl.comm.agreement import copy_first_rank, digest
from fsdp_impl.comm.connecting import cannot_connect, connect, meet
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.errors import FSDPError, by_rank
from fsdp_impl.process import calm_gloo

T = TypeVar("T")

_FAN_OUT = 4
_CONNECT_TIMEOUT = timedelta(minutes=2)  # once all ranks are known to be there
_ROLL_CALL_SECONDS = 1.0
_ROLL_CALL_RANKS = 256  # each costs every waiting rank a request to the store


class Channel:
    """A private CPU group of one set of ranks.

    All models on those ranks share it, so ranks that are in different models find out.
    """

    # By default group. One that outlived its group would keep the store, and its keys, alive.
    _open: ClassVar[WeakKeyDictionary[Any, dict[tuple[int, ...], Channel]]] = WeakKeyDictionary()

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.ranks = ranks
        self.failure: str | None = None
        self._units_made = 0
        self._timeout = dist.default_pg_timeout
        self._nonce = 0
        self._me = ranks.index(dist.get_rank())
        self._group: Any = None

    @classmethod
    def of(cls, mesh: DataMesh) -> Channel:
        ranks = tuple(sorted(mesh.ranks))
        of_this_world = cls._open.setdefault(dist.group.WORLD, {})
        if ranks not in of_this_world:
            of_this_world[ranks] = cls(ranks)
        channel = of_this_world[ranks]
        channel.follow_timeout(mesh)
        return channel

    def follow_timeout(self, mesh: DataMesh) -> None:
        self._timeout = mesh.timeout

    def count_unit(self, mesh: DataMesh) -> int:
        """Every rank calls it for each new unit, and gets the same number."""
        if not self._units_made:  # a store may outlive a job that is restarted, with its keys
            nonce = torch.tensor([secrets.randbits(62)], device="cpu")
            copy_first_rank(nonce, mesh, "their channel")
            self._nonce = 0 if mesh.backend == "fake" else int(nonce)
        self._units_made += 1
        return self._units_made

    def exchange(self, note: T, doing: str) -> dict[int, T] | None:
        """Every rank's note, or None if all are this one: that costs 24 bytes at any size."""
        self.check()
        payload = pickle.dumps(note)
        mark = digest(payload)
        try:
            if self._group is None:
                self._connect()
            highest, negated_lowest, longest = self._maximum([mark, -mark, len(payload)])
            if highest == -negated_lowest:
                return None
            return dict(zip(self.ranks, self._gather(payload, longest), strict=True))
        except BaseException as error:
            if isinstance(error, FSDPError):
                self.failure = str(error)
            elif c10d.lost_contact(error):
                raise self.lost(doing, error) from error
            else:
                self.failure = f"{error!r} cut short a message between the ranks."
            raise

    def check(self) -> None:
        if self.failure is not None:
            raise FSDPError(f"The ranks lost each other earlier; restart the job. {self.failure}")

    def lost(self, doing: str, cause: BaseException) -> FSDPError:
        """Give the channel up, and find out through the store what the other ranks wait for."""
        statements = {self.ranks[self._me]: f"waited to {doing}"}
        with suppress(RuntimeError, OSError):  # the store may have died with its rank
            self._roll_call(statements)
        self.failure = (
            f"A rank died, or did not arrive within {self._timeout.total_seconds():g} s:"
            f"{by_rank(statements)}\n"
            "Every rank must run the same number of forwards and of backwards. To run a model on "
            f"some ranks only, have all enter fsdp_impl.unsharded(model). The cause: {cause}"
        )
        return FSDPError(self.failure)

    def _store(self) -> dist.Store:
        prefix = f"fsdp_impl/{digest(repr(self.ranks).encode())}/{self._nonce}"
        return dist.PrefixStore(prefix, c10d.default_store())

    def _connect(self) -> None:
        store, size = self._store(), len(self.ranks)
        address, timeout = meet(store, size, self._timeout), min(self._timeout, _CONNECT_TIMEOUT)
        self._group = connect(store, self._me, size, address, timeout)
        calm_gloo()
        try:
            self._maximum([0])  # it makes every connection that is ever used
        except RuntimeError as error:
            raise cannot_connect(error) from error

    def _hops(self) -> Iterator[range]:
        """How far back the ranks are that each hop hears from: log4(ranks) hops reach them all.

        Gloo's own collectives would go round a ring.
        """
        distance, size = 1, len(self.ranks)
        while distance < size:
            yield range(distance, min(size, distance * _FAN_OUT), distance)
            distance *= _FAN_OUT

    def _pass_on(self, ours: Tensor, theirs: dict[int, Tensor]) -> None:
        """Send to the ranks so far ahead, and receive from those so far back."""
        me, size, group = self._me, len(self.ranks), self._group
        works = [group.recv([room], (me - far) % size, 0) for far, room in theirs.items()]
        works += [group.send([ours[: len(t)]], (me + far) % size, 0) for far, t in theirs.items()]
        for work in works:
            work.wait(self._timeout)

    def _maximum(self, values: list[int]) -> list[int]:
        for hop in self._hops():
            ours = torch.tensor(values, device="cpu")
            theirs = {far: torch.empty_like(ours) for far in hop}
            self._pass_on(ours, theirs)
            values = list(map(max, values, *(each.tolist() for each in theirs.values())))
        return values

    def _gather(self, payload: bytes, length: int) -> list[Any]:
        size = len(self.ranks)
        rows = torch.empty((size, length), dtype=torch.uint8, device="cpu")  # by how far back
        rows[0] = torch.frombuffer(bytearray(payload.ljust(length)), dtype=torch.uint8)
        for hop in self._hops():
            self._pass_on(rows, {far: rows[far : far + hop.step] for far in hop})
        return [pickle.loads(rows[(self._me - rank) % size].numpy().data) for rank in range(size)]

    def _roll_call(self, statements: dict[int, str]) -> None:
        me = self.ranks[self._me]
        silent = [rank for rank in self.ranks[:_ROLL_CALL_RANKS] if rank != me]
        statements.update(dict.fromkeys(silent, "no answer (dead, stalled or in other code)"))
        store = self._store()
        store.set(f"waiting/{me}", statements[me])
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        while silent and time.monotonic() < deadline:
            time.sleep(_ROLL_CALL_SECONDS / 10)
            for rank in [rank for rank in silent if store.check([f"waiting/{rank}"])]:
                statements[rank] = store.get(f"waiting/{rank}").decode()
                silent.remove(rank)
