"""The far side of `run_ranks`: a fork server, a supervisor per launch, and the ranks.

    caller --control socket--> server --fork--> supervisor --fork--> rank 0, rank 1, ...

The server pays for imports once and never computes, so it has no threads and no CUDA context and
is safe to fork. A supervisor kills its ranks when its channel to the caller closes, for whatever
reason. Ranks answer through files, which cannot block the caller as a half-written pipe would.
"""

import faulthandler
import gc
import importlib
import io
import marshal
import os
import pickle
import shutil
import signal
import socket
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NoReturn, Protocol

import cloudpickle
import numpy
import torch
import torch.distributed as dist

from fsdp_impl.harness._torch.training import adapt_to_shared_card
from fsdp_impl.harness.launch import devices
from fsdp_impl.harness.launch.sharing import RankDevice
from fsdp_impl.process import stop_preempting

POLL_SECONDS = 0.01
DUMP_STACK = signal.SIGUSR1
# A rank that raised stays this long, so that its peers fail of their own errors, not of its exit.
_LINGER_SECONDS = 2.0


class Overseer(Protocol):
    """Watches a launch from its supervisor, which outlives both the ranks and a killed caller."""

    def prepare(self) -> None:
        """Before the ranks are forked."""

    def enter(self, rank: int) -> None:
        """In each rank, before its call."""

    def start(self, report: Callable[[int, Any], None]) -> None:
        """Once they are forked. `report` speaks for a rank."""

    def finish(self) -> Any:
        """Once they are dead. The caller gets what it returns."""


@dataclass(frozen=True)
class Launch:
    """All that the ranks of one launch inherit from the caller."""

    call: bytes
    overseer: bytes
    rank_devices: list[RankDevice]
    device: str
    group_timeout: float
    preload: list[str]
    folder: Path
    cwd: str
    path: list[str]
    environ: dict[str, str]
    join_group: bool

    @property
    def world(self) -> int:
        return len(self.rank_devices)

    def file(self, kind: str, rank: int) -> Path:
        """Where `rank` leaves something of that kind, such as its stack."""
        return self.folder / f"{kind}-{rank}"


_reports: Path | None = None  # in a rank, where its reports go


def report(value: Any) -> None:
    """Hand `value` to the caller's `on_report` and restart its timeout. No effect outside ranks."""
    if _reports is not None:
        _append_report(_reports, value)


def launch_folder() -> Path:
    """In a rank, the folder that it shares with the caller."""
    assert _reports is not None
    return _reports.parent


def pause_since(start: float) -> float:
    """The seconds between two looks. In a long wait, looking often takes a core from the ranks."""
    return min(POLL_SECONDS + (time.monotonic() - start) / 100, 0.25)


def _append_report(path: Path, value: Any) -> None:
    data = _HostPickler.dumps(value)
    with path.open("ab") as file:
        file.write(len(data).to_bytes(8, "little") + data)


def serve(control_fd: int, preload: Iterable[str]) -> NoReturn:
    _preload(preload)
    control = socket.socket(fileno=control_fd)
    while True:
        _, fds, _, _ = socket.recv_fds(control, 1, 3)
        if not fds:
            os._exit(0)
        channel = Connection(fds[0])
        with suppress(EOFError, ConnectionError):
            launch = channel.recv()
            sys.path[:] = launch.path
            _preload(launch.preload)
            if os.fork() == 0:
                control.close()
                os.dup2(fds[1], 1)
                os.dup2(fds[2], 2)
                _run_and_exit(_supervise, launch, channel)
        channel.close()
        os.close(fds[1])
        os.close(fds[2])
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _preload(names: Iterable[str]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in names:
            # A rank that really needs a broken module imports it again, and reports why it fails.
            with suppress(Exception):
                if name not in sys.modules:
                    importlib.import_module(name)
    gc.freeze()  # or each rank's first collection would copy every page it shares with the server


def _run_and_exit(function: Callable[..., None], *args: Any) -> NoReturn:
    try:
        function(*args)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _supervise(launch: Launch, channel: Connection) -> None:
    pids: list[int] = []
    running: dict[int, int] = {}
    overseer: Overseer | None = pickle.loads(launch.overseer)
    try:
        if overseer:
            overseer.prepare()
        for rank in range(launch.world):
            pid = os.fork()
            if pid == 0:
                os.setpgid(0, 0)  # so that what a rank starts, such as data workers, ends with it
                channel.close()
                _run_and_exit(_be_rank, launch, rank, overseer)
            with suppress(OSError):
                os.setpgid(pid, pid)
            pids.append(pid)
            running[pid] = rank
        # A scheduler signals every process of a job, and this one has to clear up.
        for ending in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
            signal.signal(ending, signal.SIG_IGN)
        if overseer:
            overseer.start(lambda rank, value: _append_report(launch.file("reports", rank), value))
        with suppress(ConnectionError):
            channel.send(pids)
            start = time.monotonic()
            while not channel.poll(pause_since(start)):
                while running and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    pid, status = ended
                    kill_rank(pid)
                    channel.send((running.pop(pid), os.waitstatus_to_exitcode(status)))
    finally:
        for pid in running:
            kill_rank(pid)
        for pid in running:
            os.waitpid(pid, 0)
        shutil.rmtree(launch.folder, ignore_errors=True)
        if overseer:
            with suppress(ConnectionError):
                channel.send(overseer.finish())


def kill_rank(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _be_rank(launch: Launch, rank: int, overseer: Overseer | None) -> None:
    global _reports
    _reports = launch.file("reports", rank)
    stack_fd = os.open(launch.file("stack", rank), os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack_fd)
    faulthandler.register(DUMP_STACK, stack_fd)
    try:
        _inherit(launch, rank)
        call = pickle.loads(launch.call)
        if launch.join_group:
            _join_group(launch, rank)
        if overseer:
            overseer.enter(rank)
        answer, failed = _HostPickler.dumps(call()), False
    except BaseException as error:
        answer, failed = _describe(error), True
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError):
            stream.flush()
    unfinished = launch.file("unfinished", rank)
    unfinished.write_bytes(answer)
    unfinished.rename(launch.file("raised" if failed else "returned", rank))
    if failed:
        time.sleep(_LINGER_SECONDS)
        return
    supervisor = os.getppid()
    while os.getppid() == supervisor:  # peers may still be reading what this rank sent
        time.sleep(1)


def _inherit(launch: Launch, rank: int) -> None:
    os.chdir(launch.cwd)
    os.environ.clear()
    os.environ.update({k: v for k, v in launch.environ.items() if "TORCHELASTIC" not in k})
    os.environ.update(
        launch.rank_devices[rank].environ,  # NCCL reads its variables once, when it is first used
        RANK=str(rank),
        LOCAL_RANK=str(launch.rank_devices[rank].card),
        WORLD_SIZE=str(launch.world),
        LOCAL_WORLD_SIZE=str(launch.world),
        MASTER_ADDR="127.0.0.1",
        OMP_NUM_THREADS="1",
    )
    importlib.invalidate_caches()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    torch.set_num_threads(1)
    stop_preempting(0)  # ranks share cores here, and threads started later inherit it
    # Unlike each other, as separate processes are, but the same in every launch.
    torch.manual_seed(1000 + rank)
    numpy.random.seed(1000 + rank)


def _join_group(launch: Launch, rank: int) -> None:
    timeout = timedelta(seconds=launch.group_timeout)
    card, backend, _ = launch.rank_devices[rank]
    devices.take_card(launch.device, card)
    if backend != devices.backend(launch.device):
        adapt_to_shared_card(timeout)
    # Meet first, so that a short group timeout is not spent on a peer's imports.
    launch.file("ready", rank).touch()
    while not all(launch.file("ready", peer).exists() for peer in range(launch.world)):
        time.sleep(POLL_SECONDS / 5)
    dist.init_process_group(
        backend,
        store=dist.FileStore(str(launch.folder / "store"), launch.world),
        rank=rank,
        world_size=launch.world,
        timeout=timeout,
    )


def _describe(error: BaseException) -> bytes:
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = b""
    summary = f"{type(error).__name__}: {error}"
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    text = "".join(traceback.format_exception(type(error), error, frames))
    return pickle.dumps((time.time(), summary, text, pickled))


class Pickler(cloudpickle.CloudPickler):
    """A cloudpickle that keeps the file names of closures, which tracebacks need."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        # It knows plain modules only, and torch's `config` modules are of a subclass.
        if isinstance(obj, ModuleType) and type(obj) is not ModuleType:
            return importlib.import_module, (obj.__name__,)
        return super().reducer_override(obj)

    @classmethod
    def dumps(cls, value: Any) -> bytes:
        """`value`, pickled by this class."""
        buffer = io.BytesIO()
        cls(buffer).dump(value)
        return buffer.getvalue()


class _HostPickler(Pickler):
    """Brings tensors to the CPU, so that the caller needs no CUDA context."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) in (torch.Tensor, torch.nn.Parameter) and not (obj.is_cpu or obj.is_meta):
            return obj.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(obj)
