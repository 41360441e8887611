"""Where the harness's work runs: on ranks that it starts, or on those that torchrun started."""

import faulthandler
import logging
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.launch import devices
from fsdp_impl.harness.launch.heap import reuse_freed_memory
from fsdp_impl.harness.launch.server import set_listener
from fsdp_impl.harness.ranks import RankError, run_ranks

OnReport = Callable[[int, Any], None]
# Before a job has been timed, it may be downloading its weights.
_FIRST_TIMEOUT = 900.0


def _prepared(device: str, function: Callable[..., Any], *args: Any) -> Any:
    # Every rank of every run would repeat the same warnings over the verdict.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    devices.make_deterministic(device)
    return function(*args)


def _reusing_memory(function: Callable[..., Any], *args: Any) -> Any:
    reuse_freed_memory()
    return function(*args)


@dataclass
class Launcher:
    """Starts fresh ranks for each piece of work. `timeout` is in seconds without progress.

    `reuses_memory` makes work on large tensors much quicker, and its timings unlike a user's.
    """

    device: str
    timeout: float | None = None
    reuses_memory: bool = False

    def on_ranks(
        self, world: int, function: Callable[..., Any], *args: Any, on_report: OnReport | None
    ) -> list[Any]:
        """What `function(*args)` returns on each of `world` ranks."""
        timeout = self.timeout or _FIRST_TIMEOUT
        return self._run(world, function, args, timeout=timeout, on_report=on_report)

    def _run(
        self, world: int, function: Callable[..., Any], args: Any, **options: Any
    ) -> list[Any]:
        call = (_reusing_memory, function) if self.reuses_memory else (function,)
        return run_ranks(_prepared, world, self.device, *call, *args, device=self.device, **options)

    def alone(
        self, function: Callable[..., Any], *args: Any, on_report: OnReport | None = None
    ) -> Any:
        """Run on one process, where what goes wrong is the job's fault and no engine's."""
        return self._alone(function, args, on_report=on_report)

    def alongside(
        self, meanwhile: Callable[[], None], function: Callable[..., Any], *args: Any
    ) -> Any:
        """As `alone`, while this process calls `meanwhile`."""
        return self._alone(function, args, meanwhile=meanwhile)

    def _alone(self, function: Callable[..., Any], args: Any, **options: Any) -> Any:
        # It does the work of every rank, and in float64.
        timeout = 10 * self.timeout if self.timeout else _FIRST_TIMEOUT
        try:
            return self._run(1, function, args, timeout=timeout, **options)[0]
        except RankError as error:
            if isinstance(error.first.error, UsageError):
                raise error.first.error from None
            what = f"{error.first.status} {error.first.summary}".strip().splitlines()[0]
            raise UsageError(f"in one plain process the job {what}") from error


class Torchrun(Launcher):
    """A launcher on torchrun's ranks: each runs the caller's code, and gets every answer."""

    @staticmethod
    def world() -> int | None:
        """How many ranks torchrun started, or None outside torchrun."""
        return int(os.environ["WORLD_SIZE"]) if dist.is_torchelastic_launched() else None

    def __init__(self, device: str, timeout: float | None = None) -> None:
        super().__init__(device, timeout)
        devices.take_card(device, int(os.environ["LOCAL_RANK"]))
        dist.init_process_group(devices.backend(device))
        # Waiting for answers is not stalling: whoever is working watches its own progress.
        self._answers = dist.new_group(backend="gloo", timeout=timedelta(days=1))

    def _watched(
        self, function: Callable[..., Any], args: Any, on_report: OnReport | None, timeout: float
    ) -> Any:
        def listen(value: Any) -> None:
            faulthandler.dump_traceback_later(timeout, exit=True, file=sys.__stderr__ or 2)
            if on_report is not None and value is not None:
                on_report(dist.get_rank(), value)

        set_listener(listen)
        listen(None)
        try:
            return _prepared(self.device, function, *args)
        finally:
            set_listener(None)
            faulthandler.cancel_dump_traceback_later()

    def on_ranks(
        self, world: int, function: Callable[..., Any], *args: Any, on_report: OnReport | None
    ) -> list[Any]:
        answers: list[Any] = [None] * world
        answer = self._watched(function, args, on_report, self.timeout or _FIRST_TIMEOUT)
        dist.all_gather_object(answers, answer, group=self._answers)
        return answers

    def alone(
        self, function: Callable[..., Any], *args: Any, on_report: OnReport | None = None
    ) -> Any:
        answer: list[Any] = [None]
        if dist.get_rank() == 0:
            timeout = 10 * self.timeout if self.timeout else _FIRST_TIMEOUT
            try:
                answer[0] = self._watched(function, args, on_report, timeout)
            except UsageError as error:
                answer[0] = error
        dist.broadcast_object_list(answer, src=0, group=self._answers)
        if isinstance(answer[0], UsageError):
            raise answer[0]
        return answer[0]
