"""Run a function on real ranks: cheaply, and with an answer however they end."""

import atexit
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

from fsdp_impl.harness.launch import devices, sharing
from fsdp_impl.harness.launch.server import (
    DUMP_STACK,
    Launch,
    Overseer,
    Pickler,
    kill_rank,
    pause_since,
    report,
)

__all__ = ["Outcome", "RankError", "RanksInterrupted", "rank_outcomes", "report", "run_ranks"]

_ALWAYS_PRELOADED = (
    "torch._dynamo",
    "torch.distributed.tensor",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint.state_dict",
)
# What the caller has imported of these, its ranks will probably want.
_MIRRORED = ("torch", "fsdp_impl", "transformers", "peft", "accelerate", "pytest", "hypothesis")
# How long the other ranks get to fail too, once one has.
_GRACE_SECONDS = 1.0
_LOOPBACK = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo"
)
_LONGEST_WAIT = 1e8  # seconds; a process group's clock overflows in a few centuries


@dataclass(frozen=True)
class Outcome:
    """How one rank ended.

    Attributes:
        status: "died" is a signal or an exit. "stalled" is still running at the timeout, and
            "stopped" is still running when a peer's failure or Ctrl-C ended the launch.
        value: What the function returned.
        error: What it raised, if that could be pickled.
        summary: What happened, in brief.
        stack: The traceback, or where the rank was when it died or was ended.
        doing: The last string that it reported.
    """

    rank: int
    status: Literal["returned", "raised", "died", "stalled", "stopped"]
    value: Any = None
    error: BaseException | None = None
    summary: str = ""
    stack: str = ""
    exit_code: int | None = None
    ended_at: float = float("inf")
    doing: str = "starting"

    @property
    def how(self) -> str:
        """How it ended, in one line."""
        return f"{self.status} {self.summary}".strip().splitlines()[0]

    def __str__(self) -> str:
        return f"rank {self.rank} {self.status} {self.summary}".rstrip()


def describe(outcomes: Sequence[Outcome]) -> str:
    return "\n\n".join(f"--- {outcome}\n{outcome.stack}".rstrip() for outcome in outcomes)


class RankError(RuntimeError):
    """Not every rank returned. `outcomes` is by rank; `first` is the likely cause of the rest."""

    def __init__(self, outcomes: list[Outcome]) -> None:
        super().__init__(outcomes)
        self.outcomes = outcomes
        failures = (outcome for outcome in outcomes if outcome.status != "returned")
        self.first = min(failures, key=lambda outcome: (outcome.status != "died", outcome.ended_at))

    def __str__(self) -> str:
        return f"{self.first}\n\n{describe(self.outcomes)}"


class RanksInterrupted(KeyboardInterrupt):
    """Ctrl-C, with where each rank was."""

    def __init__(self, outcomes: list[Outcome]) -> None:
        super().__init__(describe(outcomes))
        self.outcomes = outcomes


def run_ranks(fn: Callable[..., Any], world: int, /, *args: Any, **kwargs: Any) -> list[Any]:
    """Return `fn(*args, **kwargs)` from each of `world` processes, or raise `RankError`.

    Takes the options of `rank_outcomes`. The first rank to fail ends the launch.
    """
    return values_of(rank_outcomes(fn, world, *args, stop_on_failure=True, **kwargs))


def values_of(outcomes: list[Outcome]) -> list[Any]:
    if any(outcome.status != "returned" for outcome in outcomes):
        raise RankError(outcomes)
    return [outcome.value for outcome in outcomes]


def rank_outcomes(
    fn: Callable[..., Any],
    world: int,
    /,
    *args: Any,
    timeout: float = 300.0,
    group_timeout: float | None = None,
    join_group: bool = True,
    device: str = "cpu",
    preload: Sequence[str] = (),
    on_report: Callable[[int, Any], None] | None = None,
    stop_on_failure: bool = False,
    meanwhile: Callable[[], None] = lambda: None,
    **kwargs: Any,
) -> list[Outcome]:
    """Run `fn(*args, **kwargs)` on `world` processes, and say how each ended.

    Each has one thread, the default process group, and the caller's environment, working
    directory, `sys.path` and output. None is left when this returns, or if the caller is killed.

    Args:
        timeout: Seconds after the start, or the latest `report`, at which ranks count as stalled.
        group_timeout: The default process group's timeout. By default it never comes first.
        join_group: With False, `fn` must make the process group and choose its card.
        device: "cpu" uses gloo. "cuda" uses NCCL, and another accelerator its own backend.
            Ranks that must share a card use gloo if a probe finds that this backend fails there.
        preload: Modules to import once, rather than in every rank of every launch.
        on_report: Called in the caller with the rank and the value of each `report(value)`.
        stop_on_failure: End the other ranks when one fails, rather than see what they do.
        meanwhile: Called once the ranks have started. Reports and the timeout wait for its return.
    """
    if group_timeout is None:
        group_timeout = min(timeout + 1800, _LONGEST_WAIT)
    with start_ranks(
        partial(fn, *args, **kwargs),
        world,
        device=device,
        join_group=join_group,
        group_timeout=group_timeout,
        preload=preload,
        on_report=on_report,
    ) as ranks:
        meanwhile()
        return ranks.outcomes(ranks.wait(timeout, stop_on_failure))


@contextmanager
def start_ranks(
    call: Callable[[], Any],
    world: int,
    *,
    device: str,
    join_group: bool = True,
    group_timeout: float = _LONGEST_WAIT,
    preload: Sequence[str] = (),
    on_report: Callable[[int, Any], None] | None = None,
    loopback: bool = True,
    overseer: Overseer | None = None,
    placing: list[sharing.RankDevice] | None = None,
) -> Iterator["Ranks"]:
    """Ranks that make `call`, and are ended on leaving. `placing` overrides the choice of cards."""
    if world < 1:
        raise ValueError(f"world must be at least 1, not {world}")
    devices.check_device(device)
    if placing is None:
        cards = world if device == "cpu" else devices.count(device)
        backend = shared_card(device).backend if cards < world else devices.backend(device)
        placing = sharing.rank_devices(world, cards, backend)
    launch = Launch(
        call=Pickler.dumps(call),
        overseer=Pickler.dumps(overseer),
        rank_devices=placing,
        device=device,
        group_timeout=group_timeout,
        preload=_modules_to_preload(preload, device),
        cwd=os.getcwd(),
        path=_import_path(),
        environ=_environ_for(device) | (_LOOPBACK if loopback else {}),
        folder=Path(tempfile.mkdtemp(prefix="fsdp-impl-ranks-")),
        join_group=join_group,
    )
    ranks = Ranks(launch, on_report)
    try:
        ranks.start()
        yield ranks
    except RanksInterrupted:
        raise  # those of an inner launch
    except KeyboardInterrupt:
        raise RanksInterrupted(ranks.outcomes("stopped")) from None
    finally:
        ranks.close(None if overseer else 30)


def shared_card(device: str) -> sharing.SharedCard:
    """What ranks that share a card use. One probe serves this process and those it starts later."""
    return sharing.decide(device, _probe)


def _probe(device: str) -> str | None:
    """What goes wrong when two ranks on the first card use the device's own backend."""
    backend, seconds = devices.backend(device), sharing.PROBE_SECONDS
    call, placing = partial(sharing.communicate, device), sharing.rank_devices(2, 1, backend)
    with start_ranks(call, 2, device=device, placing=placing) as ranks:
        outcomes = ranks.outcomes(ranks.wait(seconds, stop_on_failure=True))
    if all(outcome.status == "returned" for outcome in outcomes):
        return None
    first = RankError(outcomes).first
    if first.status == "stalled":
        return f"{backend} did not answer within {seconds:g} s"
    return " ".join(f"with {backend}, {first}".split())


def _modules_to_preload(asked: Sequence[str], device: str) -> list[str]:
    if device == "cuda":  # another library's import may initialise CUDA, which no fork survives
        return []
    mirrored = [name for name in list(sys.modules) if name.partition(".")[0] in _MIRRORED]
    return [*asked, *mirrored]


class _Server:
    """A fork server, which lives until the caller exits."""

    def __init__(self, path: list[str], environ: dict[str, str]) -> None:
        self.control, theirs = socket.socketpair()
        program = (
            f"import sys; sys.path[:] = {path!r}; "
            f"from fsdp_impl.harness.launch.server import serve; "
            f"serve({theirs.fileno()}, {_ALWAYS_PRELOADED!r})"
        )
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Asking NVML whether there is a GPU, unlike asking CUDA, leaves forking safe.
                env={**environ, **threads, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
                start_new_session=True,  # Ctrl-C is for the caller, which wants the ranks' stacks
            )
        atexit.register(self.stop)

    def stop(self) -> None:
        self.control.close()
        self.process.kill()
        self.process.wait()


_servers: dict[tuple[int, str, str | None], _Server] = {}
_servers_lock = threading.Lock()


def _environ_for(device: str) -> dict[str, str]:
    return {**os.environ, **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})}


def _import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def start_server(device: str, **variables: str) -> _Server:
    """The device's server. A new one gets `variables`, and imports while the caller goes on."""
    environ = _environ_for(device) | variables
    key = (os.getpid(), device, environ.get("CUDA_VISIBLE_DEVICES"))
    with _servers_lock:
        if key not in _servers or _servers[key].process.poll() is not None:
            _servers[key] = _Server(_import_path(), environ)
        return _servers[key]


class Ranks:
    """The caller's view of one launch."""

    def __init__(self, launch: Launch, on_report: Callable[[int, Any], None] | None) -> None:
        self.launch = launch
        self.on_report = on_report
        self.ranks = range(launch.world)
        self.socket, self.far_end = socket.socketpair()
        self.channel = Connection(os.dup(self.socket.fileno()))
        self.pids: list[int] = []
        self.last_word: Any = None  # of the supervisor: in the end, what the overseer returned
        self.exit_codes: dict[int, int] = {}
        self.reports_read = [0] * launch.world
        self.doing = ["starting"] * launch.world

    def start(self) -> None:
        """Have the server fork the ranks."""
        with self._supervised():
            with self.far_end:
                server = start_server(self.launch.device)
                socket.send_fds(server.control, [b"L"], [self.far_end.fileno(), 1, 2])
            self.channel.send(self.launch)
            self.pids = self.channel.recv()

    def wait(
        self, timeout: float, stop_on_failure: bool, until: Callable[[], bool] = lambda: False
    ) -> Literal["stalled", "stopped"]:
        """Wait for the ranks' end, or `until()`. Returns the status of any that still run."""
        with self._supervised():
            start = time.monotonic()
            deadline, failed = start + timeout, False
            while True:
                while self.channel.poll():
                    rank, code = self.channel.recv()
                    self.exit_codes[rank] = code
                statuses = {self._status(rank) for rank in self.ranks}
                if self._deliver_reports() and not failed:
                    deadline = time.monotonic() + timeout
                if stop_on_failure and not failed and statuses & {"raised", "died"}:
                    deadline, failed = time.monotonic() + _GRACE_SECONDS, True
                if None not in statuses or time.monotonic() > deadline:
                    return "stopped" if failed else "stalled"
                if until():
                    return "stopped"
                time.sleep(pause_since(start))

    @contextmanager
    def _supervised(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError) as error:
            for rank, pid in enumerate(self.pids):
                if rank not in self.exit_codes:
                    kill_rank(pid)
            raise RuntimeError("the process that starts ranks ended unexpectedly") from error

    def _status(self, rank: int) -> str | None:
        for status in "returned", "raised":
            if self.launch.file(status, rank).exists():
                return status
        return "died" if rank in self.exit_codes else None

    def _deliver_reports(self) -> bool:
        before = sum(self.reports_read)
        for rank in self.ranks:
            data = self._read("reports", rank, self.reports_read[rank])
            while len(data) >= (end := 8 + int.from_bytes(data[:8], "little")):
                self.reports_read[rank] += end
                if isinstance(value := pickle.loads(data[8:end]), str):
                    self.doing[rank] = value
                if self.on_report is not None:
                    self.on_report(rank, value)
                data = data[end:]
        return sum(self.reports_read) > before

    def _read(self, kind: str, rank: int, start: int = 0) -> bytes:
        with suppress(FileNotFoundError), self.launch.file(kind, rank).open("rb") as file:
            file.seek(start)
            return file.read()
        return b""

    def outcomes(
        self, unfinished: Literal["stalled", "stopped"], stacks: bool = True
    ) -> list[Outcome]:
        """How each rank has ended. One that still runs is asked for its stack, if `stacks`."""
        statuses = [self._status(rank) for rank in self.ranks]
        if stacks:
            self._dump_stacks([rank for rank in range(len(self.pids)) if statuses[rank] is None])
        outcomes = []
        for rank, status in enumerate(statuses):
            stack = self._read("stack", rank).decode(errors="replace")
            if status == "returned":
                outcome = Outcome(rank, "returned", pickle.loads(self._read("returned", rank)))
            elif status == "raised":
                when, summary, stack, pickled = pickle.loads(self._read("raised", rank))
                error = None
                with suppress(Exception):
                    error = pickle.loads(pickled)
                outcome = Outcome(rank, "raised", None, error, summary, stack, ended_at=when)
            elif status == "died":
                code = self.exit_codes[rank]
                how = f"({signal.strsignal(-code)})" if code < 0 else f"(exit code {code})"
                order = list(self.exit_codes).index(rank)
                outcome = Outcome(rank, "died", None, None, how, stack, code, order)
            else:
                outcome = Outcome(rank, unfinished, stack=stack)
            outcomes.append(replace(outcome, doing=self.doing[rank]))
        return outcomes

    def _dump_stacks(self, ranks: list[int]) -> None:
        for rank in ranks:
            with suppress(ProcessLookupError):
                os.kill(self.pids[rank], DUMP_STACK)
        deadline, sizes = time.monotonic() + 5, [0] * len(ranks)
        while ranks and time.monotonic() < deadline:
            time.sleep(0.1)
            before, sizes = sizes, [len(self._read("stack", rank)) for rank in ranks]
            if all(sizes) and sizes == before:
                return

    def close(self, patience: float | None) -> None:
        """Have the supervisor end the ranks, and wait until it has."""
        with self.socket, self.channel, self.far_end, suppress(EOFError, OSError):
            self.socket.shutdown(socket.SHUT_WR)
            while self.pids and self.channel.poll(patience):
                self.last_word = self.channel.recv()
        shutil.rmtree(self.launch.folder, ignore_errors=True)
