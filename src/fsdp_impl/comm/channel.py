"""Small messages by which ranks agree on what to do next. They never touch a GPU."""

from __future__ import annotations

import marshal
import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch.distributed as dist

from fsdp_impl import process
from fsdp_impl._torch import distributed as c10d
from fsdp_impl._torch.engine import graph_task
from fsdp_impl.comm.agreement import Hops, Peers, digest
from fsdp_impl.comm.board import FINISHED, SILENT, WAITS, Board
from fsdp_impl.comm.connecting import anyone_waits, cannot_connect, connect, meet
from fsdp_impl.comm.cpu.links import connect_on_host
from fsdp_impl.comm.hosts import Survey
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.comm.settings import Settings
from fsdp_impl.errors import FSDPError, by_rank

T = TypeVar("T")

WINDS_DOWN = "fsdp_impl recovery"  # the name of the threads that finish passes which raised
_CONNECT_TIMEOUT = timedelta(minutes=2)  # once all ranks are known to be there
_LONGEST_POLL = 2e6  # seconds; the system call counts milliseconds in 32 bits
_ROLL_CALL_SECONDS = 1.0


class Turns:
    """Keeps two threads from using the ranks' groups at once. [Note: Threads]

    Messages pair up by their order, so those of two threads would cross. The *trainer* is the
    thread that ran the last pass, and any other is a *guest*.

    - A call that saves or loads holds the `lock`, and is refused while a pass is open. A pass that
      begins meanwhile waits for it.
    - On one rank a guest's call may come before a pass, and on another after it has begun. The two
      then meet on the channel: the call is refused, and the pass asks again.
    - A guest's stream of weights lasts long, so it takes no turn, and uses a `Line` instead.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.caller: threading.Thread | None = None  # the one that is saving or loading
        self._trainer = threading.main_thread()

    @property
    def is_guest(self) -> bool:
        """Whether this thread is one."""
        return threading.current_thread() is not self._trainer

    @property
    def may_meet_a_pass(self) -> bool:
        """Whether this thread is a guest, beside a trainer that may begin a pass at any time."""
        return self.is_guest and self._trainer.is_alive() and graph_task() is None

    def take(self) -> AbstractContextManager[Any]:
        """Around a message on a channel."""
        thread = threading.current_thread()
        if thread is self.caller or thread.name == WINDS_DOWN:
            return nullcontext()  # a call waits for a pass to be wound down
        if thread is not self._trainer and graph_task() is None:  # autograd has threads of its own
            self._trainer = thread
        return self.lock


turns = Turns()


class _OfGuest(NamedTuple):
    """The note of a guest's call."""

    note: Any


class OpenStream(Protocol):
    """A stream of weights that a rank may have stopped reading."""

    def make_way(self) -> None:
        """Tell the ranks that are waiting for its next batch that this one goes on."""


class Channel(Peers):
    """A private CPU group of one set of ranks.

    All models on those ranks share it, so ranks that are in different models find out.
    """

    def __init__(self, mesh: DataMesh, fan_out: int = 4) -> None:
        self.ranks, self._fan_out = mesh.team.ranks, fan_out
        self.failure: str | None = None  # why the ranks are out of step for good
        self.talking = False  # while an exchange is under way
        self.waiting: tuple[str, float] | None = None  # what a pass waits to do, and since when
        # What this rank adds to each message, and the largest that any has. See `report/steps.py`.
        self.riders: Sequence[int] = (0, 1, 0)
        self.heard: Sequence[int] = self.riders
        # By id, and in the order of their making, which is the same on every rank.
        self.streams: WeakValueDictionary[int, OpenStream] = WeakValueDictionary()
        self.index = mesh.team.index
        self._units_made = self._nonce = 0
        self._surveys: dict[object, Survey] = {}
        self._group: Any = None
        self._on_host: dict[int, Connection] = {}  # by the peer's index
        self.follow(mesh)
        if not self._alone:
            self.board = Board.of_this_world()

    @classmethod
    def of(cls, mesh: DataMesh) -> Channel:
        """The channel of the mesh's ranks."""
        of_this_world = channels.setdefault(dist.group.WORLD, {})
        key = () if mesh.backend == "fake" else mesh.team.ranks  # one rank alone may rehearse
        if (channel := of_this_world.get(key)) is None:
            channel = of_this_world[key] = cls(mesh)
        channel.follow(mesh)
        return channel

    @property
    def is_alone(self) -> bool:
        return self._alone

    @property
    def is_connected(self) -> bool:
        """Whether it works, and ranks have talked on it. They all give the same answer."""
        return self.failure is None and self._group is not None

    @property
    def in_use(self) -> bool:
        """Whether it works and is connected, or another rank has begun to connect it."""
        return self.failure is None and (self._group is not None or anyone_waits(self._store()))

    @staticmethod
    def of_ranks(ranks: tuple[int, ...]) -> Channel | None:
        """Their channel, if a model has been sharded over just them."""
        return channels.get(dist.group.WORLD, {}).get(ranks)

    def wait_for(self, timeout: timedelta) -> None:
        """Use this timeout until the next pass."""
        self._timeout = timeout

    def follow(self, mesh: DataMesh) -> None:
        """Take on the timeout that `mesh` has now, which scripts shorten after the first step."""
        self._timeout = c10d.group_timeout(mesh.groups[-1], mesh.device)
        self._trains_on_cpu, self._alone = mesh.device.type == "cpu", mesh.team.is_alone

    def count_unit(self, mesh: DataMesh) -> int:
        """A number for a new unit. Every rank calls it, and gets the same."""
        self.choose_keys(mesh)
        self._units_made += 1
        return self._units_made

    def choose_keys(self, mesh: DataMesh) -> None:
        """Once, on every rank: a store may outlive a job that is restarted, with its keys."""
        if not self._nonce:
            [self._nonce] = mesh.team.largest(1 + secrets.randbits(62))

    def survey(self, mesh: DataMesh, settings: Settings) -> Survey:
        """The ranks' hosts and devices. The first call must be on every rank."""
        key = mesh.team.ranks, mesh.device, settings.memory, settings.host_of
        if key not in self._surveys:
            self._surveys[key] = Survey.take(mesh, settings)
        return self._surveys[key]

    def exchange(self, note: T, doing: str = "agree") -> dict[int, T]:
        """As for all `Peers`. If a rank stays away, the error says what each was `doing`."""
        with turns.take():
            self.check()
            for stream in list(self.streams.values()):
                stream.make_way()
            is_call = turns.caller is threading.current_thread()
            while notes := self._exchange(
                _OfGuest(note) if is_call and turns.is_guest else note, doing
            ):
                if is_call:
                    notes = {r: n.note if type(n) is _OfGuest else n for r, n in notes.items()}
                    return notes if any(each != note for each in notes.values()) else {}
                if _OfGuest not in map(type, notes.values()):
                    return notes
            return {}

    def _exchange(self, note: Any, doing: str) -> dict[int, Any]:
        try:
            self.talking = True
            if self._group is None and not self._alone:
                self._connect()
            return super().exchange(note)
        except BaseException as error:
            if isinstance(error, FSDPError):
                self.failure = str(error)
            elif c10d.lost_contact(error):
                raise self.lost(doing, error) from error
            else:
                self.failure = f"{error!r} cut short a message between the ranks."
            raise
        finally:
            self.talking = False

    def check(self) -> None:
        """Wait for this thread's turn, and raise if the ranks are out of step for good."""
        with turns.take():
            if self.failure is not None:
                raise FSDPError(
                    f"The ranks lost each other earlier; restart the job. {self.failure}"
                )

    def lost(self, doing: str, cause: BaseException) -> FSDPError:
        """Give the channel up, and find out through the store what the other ranks wait for."""
        self.board.leave_last_word(ours := f"waited to {doing}")
        statements = self._roll_call() | {self.board.rank: ours}
        headline = f"A rank died, or did not arrive within {self._timeout.total_seconds():g} s"
        if FINISHED in statements.values():
            headline = "Some ranks have finished, while others still need them"
        self.failure = (
            f"{headline}:{by_rank(statements)}\n"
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
        self._group = connect(store, self.index, size, address, timeout)
        if self._trains_on_cpu:
            process.calm_gloo()
        try:
            self.largest(0)  # it makes every connection that is ever used
        except RuntimeError as error:
            raise cannot_connect(error) from error
        if self._trains_on_cpu:  # where gloo's thread would wait for a core that is computing
            ends = connect_on_host(self, self.index, size)
            self._on_host, self.talking = {peer.rank: end for peer, end in ends.items()}, True

    def _hops(self) -> Hops:
        return Hops(self._group, self._timeout, fan_out=self._fan_out)

    def largest(self, *numbers: int) -> list[int]:
        hear = self._hear_on_host if self._on_host else None
        found = self._hops().largest((*numbers, *self.riders), hear)
        self.heard = found[len(numbers) :]
        return found[: len(numbers)]

    def _hear_on_host(self, values: list[int], hop: range) -> list[list[int]]:
        me, size, ends = self.index, len(self.ranks), self._on_host
        senders, seconds = [ends[(me - far) % size] for far in hop], self._timeout.total_seconds()
        try:
            for far in hop:
                ends[(me + far) % size].send_bytes(marshal.dumps(values))
            if not all(end.poll(seconds if seconds < _LONGEST_POLL else None) for end in senders):
                raise TimeoutError(f"Timed out after {seconds:g} s.")
            return [marshal.loads(end.recv_bytes()) for end in senders]
        except (OSError, EOFError) as error:
            for end in ends.values():  # so that a rank which comes late does not go on alone
                end.close()
            raise dist.DistNetworkError(repr(error)) from error

    def _collect(self, payload: bytes, longest: int) -> dict[int, bytes]:
        return dict(zip(self.ranks, self._hops().collect(payload, longest), strict=True))

    def _roll_call(self) -> dict[int, str]:
        """The ranks' last words. Those that have lost contact too are given a moment."""
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        while True:
            words = self.board.read(self.ranks)
            are_final = not any(word.startswith((SILENT, WAITS)) for word in words.values())
            if are_final or time.monotonic() > deadline:
                return words
            time.sleep(_ROLL_CALL_SECONDS / 10)


# By the default group, then by ranks. One that outlived its group would keep the store alive.
channels: WeakKeyDictionary[Any, dict[tuple[int, ...], Channel]] = WeakKeyDictionary()
