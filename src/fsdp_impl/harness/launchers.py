"""Where a command's work runs: on ranks that it starts here, or on torchrun's hosts.

All work runs in processes of its own. So under torchrun, its own processes never compute or touch
a GPU. The first of them runs the command, and the first on each host starts that host's ranks.
"""

import logging
import os
import pickle
import re
import socket
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.launch import devices
from fsdp_impl.harness.launch.heap import reuse_freed_memory
from fsdp_impl.harness.launch.server import Overseer, Pickler
from fsdp_impl.harness.ranks import Outcome, RankError, run_ranks, start_ranks, values_of
from fsdp_impl.harness.workers import Workers, serve_calls

T = TypeVar("T")
OnReport = Callable[[int, Any], None]
Environs = dict[int, dict[str, str]]  # by rank

# Before a job has been timed, it may be downloading its weights.
_FIRST_TIMEOUT = 900.0
# Waiting for other hosts is not stalling: each watches the progress of its own ranks.
_FOR_EVER = timedelta(days=1)
_TORCHRUNS = re.compile(r"TORCHELASTIC_|((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)$")  # its variables
_FAILED = "fsdp-impl/a rank failed"


def _ignore(rank: int, value: Any) -> None:
    pass


@dataclass(frozen=True)
class Host:
    """One host's share of a piece of work.

    Attributes:
        environs: The variables that torchrun would give each of its ranks.
        address: Of the store at which all ranks of this piece of work meet.
        on_report: The command's listener, which only the first host has.
        group: Of the processes that start ranks, if there are several hosts.
    """

    device: str
    environs: Environs
    address: tuple[str, int]
    on_report: OnReport = _ignore
    group: Any = None

    def run(
        self,
        function: Callable[[], Any],
        timeout: float,
        until: Callable[[], bool] = lambda: False,
        overseer: Overseer | None = None,
    ) -> tuple[dict[int, Outcome], Any]:
        """How this host's ranks end, and what `overseer` returns.

        They are stopped when `until()`, or when a rank of any host fails.
        """
        ranks, store = list(self.environs), dist.TCPStore(*self.address)

        def on_report(index: int, value: Any) -> None:
            self.on_report(ranks[index], value)

        meeting = {"MASTER_ADDR": self.address[0], "MASTER_PORT": str(self.address[1])}
        call = partial(_as_under_torchrun, [e | meeting for e in self.environs.values()], function)
        with start_ranks(
            call,
            len(ranks),
            device=self.device,
            join_group=False,
            on_report=on_report,
            loopback=self.group is None,
            overseer=overseer,
        ) as started:
            status = started.wait(timeout, True, lambda: until() or store.check([_FAILED]))
            outcomes = started.outcomes(status, stacks=not until())
            if any(outcome.status in ("raised", "died") for outcome in outcomes):
                store.set(_FAILED, "")
            if self.group is not None:  # a rank must stay while those of other hosts may need it
                dist.barrier(self.group)
        by_rank = {ranks[each.rank]: replace(each, rank=ranks[each.rank]) for each in outcomes}
        return by_rank, started.last_word


def _as_under_torchrun(environs: list[dict[str, str]], function: Callable[[], T]) -> T:
    os.environ.update(environs[int(os.environ["RANK"])], TORCHELASTIC_USE_AGENT_STORE="True")
    return function()


def _new_store(address: str) -> dist.TCPStore:
    """The launcher holds it, as torchrun's agent does."""
    options: dict[str, Any] = {"is_master": True, "wait_for_workers": False}
    if address not in ("127.0.0.1", "localhost"):
        return dist.TCPStore(address, 0, **options)
    listener = socket.create_server(("127.0.0.1", 0))  # by itself, it listens on every interface
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, master_listen_fd=listener.detach(), **options)


@dataclass
class Launcher:
    """Starts ranks on this machine, over loopback. `timeout` is in seconds without progress."""

    device: str
    timeout: float | None = None
    _one: Workers | None = field(default=None, init=False)
    _ranks: Workers | None = field(default=None, init=False)

    def on_hosts(
        self,
        world: int,
        work_for: Callable[[list[int]], Callable[[Host], dict[int, T]]],
        on_report: OnReport,
    ) -> list[T]:
        """Have each host do the work for its ranks. Returns what that gives, by rank."""
        common = {
            "GROUP_RANK": "0",
            "GROUP_WORLD_SIZE": "1",
            "ROLE_WORLD_SIZE": str(world),
            "TORCHELASTIC_RUN_ID": "fsdp-impl-check",
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_MAX_RESTARTS": "0",
        }
        environs = {rank: {**common, "ROLE_RANK": str(rank)} for rank in range(world)}
        store = _new_store("127.0.0.1")
        host = Host(self.device, environs, (store.host, store.port), on_report)
        return list(work_for(list(environs))(host).values())

    def on_ranks(
        self, world: int, function: Callable[..., T], *args: Any, on_report: OnReport
    ) -> list[T]:
        """What `function(*args)` returns on each of `world` ranks, which have a process group."""
        call, timeout = partial(function, *args), self.timeout or _FIRST_TIMEOUT
        return self._run(self._ranks, world, call, timeout=timeout, on_report=on_report)

    def alone(self, function: Callable[..., T], *args: Any, **options: Any) -> T:
        """Run on one process, where what goes wrong is the job's fault and no engine's."""
        # It does the work of every rank, and in float64.
        timeout = 10 * self.timeout if self.timeout else _FIRST_TIMEOUT
        try:
            return self._run(self._one, 1, partial(function, *args), timeout=timeout, **options)[0]
        except RankError as error:
            if isinstance(error.first.error, UsageError):
                raise error.first.error from None
            raise UsageError(f"in one plain process the job {error.first.how}") from error

    @contextmanager
    def keeping_processes(self, scratch: Sequence[Path]) -> Iterator[None]:
        """A context in which later work runs in the same processes, and reuses their memory.

        That is much quicker on large tensors, and its timings are unlike a user's. The `scratch`
        folders are removed with the process of `alone`.
        """
        serve = partial(_prepare_and_call, self.device, _serve_in_one_heap)
        self._one, self._ranks = Workers(serve, self.device, scratch), Workers(serve, self.device)
        with closing(self._one), closing(self._ranks):
            yield

    def end_ranks(self) -> None:
        """Give the next work new ranks."""
        if self._ranks is not None:
            self._ranks.close()

    def _run(
        self, kept: Workers | None, world: int, call: Callable[[], T], **options: Any
    ) -> list[T]:
        if kept is not None:
            return kept.run(call, world, **options)
        call = partial(_prepare_and_call, self.device, call)
        return run_ranks(call, world, device=self.device, **options)


def _serve_in_one_heap() -> None:
    reuse_freed_memory()
    serve_calls()


def _prepare_and_call(device: str, call: Callable[[], T]) -> T:
    # Every rank of every run would repeat the same warnings over the verdict.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    devices.make_deterministic(device)
    if not dist.is_initialized():
        devices.take_card(device, int(os.environ["LOCAL_RANK"]))
        dist.init_process_group(devices.backend(device), timeout=_FOR_EVER)
    return call()


@dataclass
class _Torchrun(Launcher):
    """`hosts` has, by the rank of the process that starts them, the ranks of each host."""

    hosts: dict[int, Environs] = field(default_factory=dict)
    group: Any = None  # as for a `Host`

    def on_hosts(
        self,
        world: int,
        work_for: Callable[[list[int]], Callable[[Host], dict[int, T]]],
        on_report: OnReport,
    ) -> list[T]:
        store = _new_store(os.environ["MASTER_ADDR"])
        shares: list[Any] = [None] * world
        for first, environs in self.hosts.items():
            host = Host(self.device, environs, (store.host, store.port))
            shares[first] = Pickler.dumps((work_for(list(environs)), host))
        by_host = _take_part(_scatter(shares), self.group, on_report)
        found = {rank: value for each in by_host for rank, value in pickle.loads(each).items()}
        return [found[rank] for rank in range(world)]

    def on_ranks(
        self, world: int, function: Callable[..., T], *args: Any, on_report: OnReport
    ) -> list[T]:
        call = partial(_prepare_and_call, self.device, partial(function, *args))
        timeout = self.timeout or _FIRST_TIMEOUT

        def work(host: Host) -> dict[int, Outcome]:
            return host.run(call, timeout)[0]

        return values_of(self.on_hosts(world, lambda ranks: work, on_report))


def _scatter(messages: list[Any] | None) -> Any:
    mine: list[Any] = [None]
    dist.scatter_object_list(mine, messages, src=0)
    return mine[0]


def _take_part(share: bytes | None, group: Any, on_report: OnReport = _ignore) -> list[bytes]:
    """Do a share of the work, if there is one. The first process gets what all have found."""
    found = {}
    if share is not None:
        work, host = pickle.loads(share)
        found = work(replace(host, on_report=on_report, group=group))
    values: list[Any] = [None] * dist.get_world_size() if dist.get_rank() == 0 else []
    dist.gather_object(Pickler.dumps(found), values or None, dst=0)
    return values


def torchrun_world() -> int | None:
    """How many ranks torchrun started, or None outside torchrun."""
    return int(os.environ["WORLD_SIZE"]) if dist.is_torchelastic_launched() else None


def launch(command: Callable[[Launcher], int], device: str, timeout: float | None) -> int:
    """The exit status of `command`, which is given the launcher that suits this process."""
    if torchrun_world() is None:
        return command(Launcher(device, timeout))
    dist.init_process_group("gloo", timeout=_FOR_EVER)
    hosts: dict[int, Environs] = {}
    own = {name: value for name, value in os.environ.items() if _TORCHRUNS.match(name)}
    environs: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(environs, own)
    for rank, environ in enumerate(environs):
        hosts.setdefault(rank - int(environ["LOCAL_RANK"]), {})[rank] = environ
    group = dist.new_group(list(hosts), timeout=_FOR_EVER) if len(hosts) > 1 else None
    if dist.get_rank() != 0:
        while not isinstance(share := _scatter(None), int):
            _take_part(share, group)
        dist.destroy_process_group()
        return share
    try:
        status = command(_Torchrun(device, timeout, hosts=hosts, group=group))
    except (UsageError, RankError):
        _dismiss(0)  # or torchrun might end this process before it has said why
        raise
    return _dismiss(status)


def _dismiss(status: int) -> int:
    _scatter([status] * dist.get_world_size())
    dist.destroy_process_group()
    return status
