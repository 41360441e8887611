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
from fsdp_impl.harness.scripts.guard import Guard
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
    traces: list[RankLog]
    seconds: float

    @property
    def updates(self) -> int:
        """How many every rank recorded."""
        return min(len(trace.updates) for trace in self.traces)

    @property
    def facts(self) -> Facts:
        """The first rank's."""
        return self.traces[0].facts

    @property
    def why_it_ended(self) -> str:
        """Empty if it took its steps."""
        ends = [trace.done for trace in self.traces if trace.done and trace.done.why]
        return max(ends, key=lambda done: done.ends_all, default=Done()).why

    @property
    def error(self) -> RankError | None:
        """If it crashed or hung."""
        if all(trace.done for trace in self.traces):
            return None
        return RankError([trace.outcome for trace in self.traces if trace.outcome])


def run_script(
    launcher: Launcher, world: int, order: RunRequest, timeout: float, tell: Callable[[str], None]
) -> ScriptRun:
    """`timeout` is in seconds without progress. `tell` hears what the first rank is doing."""

    def work_for(ranks: list[int]) -> Callable[[Host], dict[int, RankLog]]:
        guides = {rank: order.guides[rank] for rank in ranks if rank in order.guides}
        return partial(_run_on_host, replace(order, guides=guides), timeout)

    def on_report(rank: int, message: Any) -> None:
        if rank == 0 and isinstance(message, str):
            tell(message)

    started = time.monotonic()
    traces = launcher.on_hosts(world, work_for, on_report)
    return ScriptRun(order.engine, traces, time.monotonic() - started)


def _run_on_host(order: RunRequest, timeout: float, host: Host) -> dict[int, RankLog]:
    store, traces = dist.TCPStore(*host.address), {rank: RankLog() for rank in host.environs}

    tell = host.on_report

    def on_report(rank: int, message: Any) -> None:
        tell(rank, message)
        traces[rank].take(message)
        if isinstance(message, Done) and message.ends_all:
            store.compare_set(_OVER, "", json.dumps([len(traces[rank].updates), message.why]))

    def all_done() -> bool:
        if store.check([_OVER]):
            updates, why = json.loads(store.get(_OVER))
            for trace in traces.values():
                if len(trace.updates) >= updates:
                    trace.take(Done(why))
        return all(trace.done for trace in traces.values())

    host, guard = replace(host, on_report=on_report), Guard(host, order.in_the_kernel, order.aside)
    outcomes, leftovers = host.run(partial(play, order), timeout, all_done, guard)
    return {r: replace(t, outcome=outcomes[r], leftovers=leftovers) for r, t in traces.items()}
