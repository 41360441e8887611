"""One run of a script: each host starts its ranks, collects their records, and ends them."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch.distributed as dist

from fsdp_impl.harness.launchers import Host, Launcher
from fsdp_impl.harness.ranks import Outcome, RankError
from fsdp_impl.harness.scripts.guard import FileGuard
from fsdp_impl.harness.scripts.made import Leftovers
from fsdp_impl.harness.scripts.messages import Done, Facts, RunRequest, UpdateRecord
from fsdp_impl.harness.scripts.playing import play

# In the run's store: after how many updates every rank is to end, and why.
_OVER = "fsdp-impl check/over"


@dataclass
class RankLog:
    """All that one rank said."""

    facts: Facts = field(default_factory=Facts)
    updates: list[UpdateRecord] = field(default_factory=list)
    done: Done | None = None
    outcome: Outcome | None = None
    leftovers: Leftovers | None = None  # of its host

    def take(self, message: Any) -> None:
        """Add a message of the rank's."""
        if isinstance(message, Facts):
            self.facts = message
        elif isinstance(message, UpdateRecord):
            self.updates.append(message)
        elif isinstance(message, Done):
            self.done = message if message.ends_all else self.done or message


@dataclass
class ScriptRun:
    """One run of the script, by rank."""

    engine: str
    logs: list[RankLog]
    seconds: float

    @property
    def updates(self) -> int:
        """How many every rank recorded."""
        return min(len(log.updates) for log in self.logs)

    @property
    def facts(self) -> Facts:
        """The first rank's."""
        return self.logs[0].facts

    @property
    def why_it_ended(self) -> str:
        """Empty if it took its steps."""
        ends = [log.done for log in self.logs if log.done and log.done.why]
        return max(ends, key=lambda done: done.ends_all, default=Done()).why

    @property
    def error(self) -> RankError | None:
        """If it crashed or hung."""
        if all(log.done for log in self.logs):
            return None
        return RankError([log.outcome for log in self.logs if log.outcome])


def run_script(
    launcher: Launcher, world: int, request: RunRequest, timeout: float, tell: Callable[[str], None]
) -> ScriptRun:
    """`timeout` is in seconds without progress. `tell` hears what the first rank is doing."""

    def work_for(ranks: list[int]) -> Callable[[Host], dict[int, RankLog]]:
        guides = {rank: request.guides[rank] for rank in ranks if rank in request.guides}
        return partial(_run_on_host, replace(request, guides=guides), timeout)

    def on_report(rank: int, message: Any) -> None:
        if rank == 0 and isinstance(message, str):
            tell(message)

    started = time.monotonic()
    logs = launcher.on_hosts(world, work_for, on_report)
    return ScriptRun(request.engine, logs, time.monotonic() - started)


def _run_on_host(request: RunRequest, timeout: float, host: Host) -> dict[int, RankLog]:
    store, logs = dist.TCPStore(*host.address), {rank: RankLog() for rank in host.environs}

    tell = host.on_report

    def on_report(rank: int, message: Any) -> None:
        tell(rank, message)
        logs[rank].take(message)
        if isinstance(message, Done) and message.ends_all:
            store.compare_set(_OVER, "", json.dumps([len(logs[rank].updates), message.why]))

    def all_done() -> bool:
        if store.check([_OVER]):
            updates, why = json.loads(store.get(_OVER))
            for log in logs.values():
                if len(log.updates) >= updates:
                    log.take(Done(why))
        return all(log.done for log in logs.values())

    host = replace(host, on_report=on_report)
    guard = FileGuard(host, request.in_the_kernel, request.aside)
    outcomes, leftovers = host.run(partial(play, request), timeout, all_done, guard)
    return {r: replace(t, outcome=outcomes[r], leftovers=leftovers) for r, t in logs.items()}
