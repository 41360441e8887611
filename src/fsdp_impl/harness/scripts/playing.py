"""One rank of one run: the script, as torchrun would start it, until it has taken its steps."""

import functools
import os
import runpy
import sys
import tempfile
import threading
import time
from typing import IO, Any, NoReturn

import torch
import torch.multiprocessing

from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.launch import devices
from fsdp_impl.harness.launch.server import report
from fsdp_impl.harness.scripts.messages import UNCOMPILED, Done, RunRequest
from fsdp_impl.harness.scripts.probe import Probe
from fsdp_impl.harness.scripts.switching import switch
from fsdp_impl.harness.training.trainer import seed_all
from fsdp_impl.startup.huggingface import shard_on_the_cpu

_FIRST_SEED = 0x5EED_0000  # unlike any that a script would choose


def play(request: RunRequest) -> NoReturn:
    """Never returns, so that none of the script's own cleanup runs: the caller ends the rank."""
    os.environ["WANDB_MODE"] = "disabled"
    with tempfile.TemporaryFile() as output:
        os.dup2(output.fileno(), 1)  # every run would repeat it
        os.dup2(output.fileno(), 2)
        _Rank(request).play(output)


class _Rank:
    def __init__(self, request: RunRequest) -> None:
        self.request, self.rank = request, int(os.environ["RANK"])
        self._sending, self._pid = threading.Lock(), os.getpid()
        self.probe = Probe(request, self.rank, self._send, self._stop)

    def play(self, output: IO[bytes]) -> NoReturn:
        self._send("the script's start")
        self._prepare()
        try:
            _run_as_python(self.request.argv)
        except SystemExit as error:
            if error.code:
                said = error.code if isinstance(error.code, str) else _last_line(output)
                raise RuntimeError(f"it exited with an error: {said or error.code}") from None
        said = "" if self.probe.updates else _last_line(output)
        self._end(f"it printed {said!r} and ended" if said else "it ended")

    def _prepare(self) -> None:
        seed_all(_FIRST_SEED + 100_003 * self.request.seed + self.rank)  # unlike, as under torchrun
        devices.make_deterministic(self.request.device)
        # Graphs break in other places on each engine, and a graph draws other dropout masks.
        torch.compiler.set_stance("force_eager")
        torch.compile = self._noting_compile(torch.compile)
        vars(torch.multiprocessing).update(spawn=_refuse_spawn, start_processes=_refuse_spawn)
        if self.request.device == "cpu":
            torch.Tensor.pin_memory = lambda tensor: tensor  # type: ignore  # FSDP2's offloading
            shard_on_the_cpu(always=True)
        switch(self.request, self.probe)
        self.probe.install()

    def _noting_compile(self, compile_: Any) -> Any:
        @functools.wraps(compile_)
        def noted(*args: Any, **kwargs: Any) -> Any:
            self.probe.facts.notes[UNCOMPILED] = None
            return compile_(*args, **kwargs)

        return noted

    def _send(self, message: Any) -> None:
        if os.getpid() == self._pid:
            with self._sending:
                report(message)

    def _stop(self, why: str) -> NoReturn:
        self._end(why, ends_all=bool(why))

    def _end(self, why: str, ends_all: bool = False) -> NoReturn:
        self._send(self.probe.facts)
        self._send(Done(why, ends_all))
        while True:
            time.sleep(3600)


def _run_as_python(argv: list[str]) -> None:
    if argv[0] == "-m":
        sys.argv = argv[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(argv)
        sys.path.insert(0, os.path.dirname(os.path.realpath(argv[0])))
        runpy.run_path(argv[0], run_name="__main__")


def _last_line(output: IO[bytes]) -> str:
    output.seek(max(0, output.seek(0, os.SEEK_END) - 2000))
    return "".join(output.read().decode(errors="replace").strip().splitlines()[-1:])


def _refuse_spawn(*args: Any, **kwargs: Any) -> NoReturn:
    raise UsageError(
        "the script starts its own ranks: it must be one that torchrun can start on each rank"
    )
