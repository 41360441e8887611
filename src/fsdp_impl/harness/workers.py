"""Ranks that make call after call, where `run_ranks` would start new ones for each."""

import gc
import pickle
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from fsdp_impl.harness.launch.server import POLL_SECONDS, Pickler, launch_folder, report
from fsdp_impl.harness.ranks import Outcome, RankError, Ranks, start_ranks

T = TypeVar("T")


@dataclass(frozen=True)
class _Answer:
    value: Any


def serve_calls() -> None:
    """What each rank runs. An exception ends it, as it ends any rank."""
    file = launch_folder() / f"call-{dist.get_rank()}"
    while True:
        while not file.exists():
            time.sleep(2 * POLL_SECONDS)
        pickled = file.read_bytes()
        file.unlink()
        answer = _Answer(pickle.loads(pickled)())
        gc.collect()  # a model has cycles
        report(answer)


@dataclass(frozen=True)
class _Clearing:
    """An `Overseer` that removes folders after its ranks, even if the caller is killed."""

    folders: Sequence[Path]

    def prepare(self) -> None:
        pass

    def enter(self, rank: int) -> None:
        pass

    def start(self, report: Callable[[int, Any], None]) -> None:
        pass

    def finish(self) -> None:
        for folder in self.folders:
            shutil.rmtree(folder, ignore_errors=True)


@dataclass
class Workers:
    """Keeps its ranks until a call fails or needs another number of them.

    Attributes:
        serve: Prepares a rank, and calls `serve_calls`.
        scratch: Folders that end with the ranks.
    """

    serve: Callable[[], None]
    device: str
    scratch: Sequence[Path] = ()

    def __post_init__(self) -> None:
        self._launch = ExitStack()
        self._ranks: Ranks | None = None

    def close(self) -> None:
        """End the ranks, if there are any."""
        self._ranks = None
        self._launch.close()

    def run(self, call: Callable[[], T], world: int, **options: Any) -> list[T]:
        """As `run_ranks`, with its `timeout`, `on_report` and `meanwhile`."""
        if self._ranks is None or self._ranks.launch.world != world:
            self.close()
            overseer = _Clearing(self.scratch) if self.scratch else None
            started = start_ranks(self.serve, world, device=self.device, overseer=overseer)
            self._ranks = self._launch.enter_context(started)
        try:
            return _run(self._ranks, call, **options)
        except BaseException:
            self._ranks = None
            with self._launch:  # it adds the ranks' stacks to a Ctrl-C
                raise


def _run(
    ranks: Ranks,
    call: Callable[[], T],
    timeout: float,
    on_report: Callable[[int, Any], None] | None = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> list[T]:
    answers: dict[int, Outcome] = {}

    def listen(rank: int, value: Any) -> None:
        if isinstance(value, _Answer):
            answers[rank] = Outcome(rank, "returned", value.value, doing=ranks.doing[rank])
        elif on_report is not None:
            on_report(rank, value)

    ranks.on_report, pickled = listen, Pickler.dumps(call)
    for rank in ranks.ranks:
        unfinished = ranks.launch.file("unfinished-call", rank)
        unfinished.write_bytes(pickled)
        unfinished.rename(ranks.launch.file("call", rank))
    meanwhile()
    status = ranks.wait(timeout, True, until=lambda: len(answers) == len(ranks.ranks))
    if len(answers) < len(ranks.ranks):
        raise RankError([answers.get(each.rank, each) for each in ranks.outcomes(status)])
    return [answers[rank].value for rank in ranks.ranks]
