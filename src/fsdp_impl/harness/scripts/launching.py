"""Starts the ranks of a run, here or beside torchrun's own, and collects what they record."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from fsdp_impl.harness.ranks import Outcome, RankError, rank_outcomes
from fsdp_impl.harness.scripts.guard import remove_made
from fsdp_impl.harness.scripts.messages import Done, Facts, Order, Update
from fsdp_impl.harness.scripts.playing import call_off, play

Tell = Callable[[str], None]


@dataclass
class Trace:
    """All that one rank said. It has an `outcome` only if its run crashed or hung."""

    facts: Facts = field(default_factory=Facts)
    updates: list[Update] = field(default_factory=list)
    doing: str = "starting"
    done: Done | None = None
    outcome: Outcome | None = None

    def take(self, message: Any) -> None:
        """Add a message of the rank's."""
        if isinstance(message, Facts):
            self.facts = message
        elif isinstance(message, Update):
            self.updates.append(message)
        elif isinstance(message, Done):
            self.done = self.done or message
        elif isinstance(message, str):
            self.doing = message


@dataclass
class ScriptRun:
    """One run of the script, by rank."""

    engine: str
    traces: list[Trace]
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
        return next((t.done.why for t in self.traces if t.done and t.done.why), "")

    @property
    def error(self) -> RankError | None:
        """If it crashed or hung."""
        if all(trace.outcome is None for trace in self.traces):
            return None
        return RankError([t.outcome or Outcome(r, "stopped") for r, t in enumerate(self.traces)])


class _AllDone(Exception):
    """Ends a launch, whose ranks never return."""


def _host_store(address: str) -> dist.TCPStore:
    """Each run meets at a new store, which the caller holds as torchrun's agent does."""
    options: dict[str, Any] = {"is_master": True, "wait_for_workers": False}
    if address not in ("127.0.0.1", "localhost"):
        return dist.TCPStore(address, 0, **options)
    listener = socket.create_server(("127.0.0.1", 0))  # by itself, it listens on every interface
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, master_listen_fd=listener.detach(), **options)


def _launch(
    order: Order,
    environ: dict[str, str],
    traces: list[Trace],
    timeout: float,
    tell: Tell,
    when_done: Callable[[], None] | None = None,
) -> None:
    """Fill `traces`. With `when_done` the rank is one of torchrun's, and ends after that call."""

    def on_report(rank: int, message: Any) -> None:
        traces[rank].take(message)
        if isinstance(message, str) and rank == 0:
            tell(message)
        if all(trace.done for trace in traces):
            if when_done:
                when_done()
            raise _AllDone

    options: dict[str, Any] = {"timeout": timeout, "device": order.device, "on_report": on_report}
    with suppress(_AllDone):
        outcomes = rank_outcomes(
            play,
            len(traces),
            order,
            environ,
            when_done is None,
            stop_on_failure=True,
            join_group=False,
            **options,
        )
        for trace, outcome in zip(traces, outcomes, strict=True):
            trace.outcome = outcome


@dataclass(frozen=True)
class Here:
    """Starts `world` ranks on this machine, over loopback."""

    world: int

    def run(self, order: Order, timeout: float, tell: Tell) -> ScriptRun:
        """`timeout` is in seconds without progress."""
        store, started = _host_store("127.0.0.1"), time.time()
        environ = {
            "MASTER_PORT": str(store.port),
            "GROUP_RANK": "0",
            "GROUP_WORLD_SIZE": "1",
            "ROLE_WORLD_SIZE": str(self.world),
            "TORCHELASTIC_RUN_ID": "fsdp-impl-check",
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_MAX_RESTARTS": "0",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
        traces = [Trace() for _ in range(self.world)]
        try:
            _launch(order, environ, traces, timeout, tell)
        finally:
            remove_made(store, range(self.world), started)
        return ScriptRun(order.engine, traces, time.time() - started)


class UnderTorchrun:
    """Each of torchrun's processes starts its rank anew for each run, and never touches a GPU.

    The first gives the orders and gets the records. The others `serve`.
    """

    def __init__(self) -> None:
        # Waiting for the others is not stalling: each watches the progress of its own rank.
        dist.init_process_group("gloo", timeout=timedelta(days=1))
        self.rank, self.world = dist.get_rank(), dist.get_world_size()

    def run(self, order: Order, timeout: float, tell: Tell) -> ScriptRun:
        """On the first rank."""
        store, started = _host_store(os.environ["MASTER_ADDR"]), time.time()
        guides = [{r: order.guides[r]} if order.guides else {} for r in range(self.world)]
        orders = [(replace(order, guides=own), store.host, store.port, timeout) for own in guides]
        traces = self._take_part(self._scatter(orders), tell)
        return ScriptRun(order.engine, traces, time.time() - started)

    def dismiss(self, status: int) -> None:
        """On the first rank: have `serve` return `status`."""
        self._scatter([status] * self.world)
        dist.destroy_process_group()

    def serve(self) -> int:
        """On the other ranks."""
        while not isinstance(message := self._scatter(None), int):
            self._take_part(message, lambda doing: None)
        dist.destroy_process_group()
        return message

    def _scatter(self, messages: list[Any] | None) -> Any:
        mine: list[Any] = [None]
        dist.scatter_object_list(mine, messages, src=0)
        return mine[0]

    def _take_part(self, message: tuple[Order, str, int, float], tell: Tell) -> list[Trace]:
        order, host, port, timeout = message
        environ = {"MASTER_ADDR": host, "MASTER_PORT": str(port)}
        environ = {**os.environ, **environ, "TORCHELASTIC_USE_AGENT_STORE": "True"}
        if order.device == "cpu":
            environ["CUDA_VISIBLE_DEVICES"] = ""
        store, trace, started = dist.TCPStore(host, port), Trace(), time.time()
        try:
            # A rank that is done must stay while the others may still need it.
            _launch(order, environ, [trace], timeout, tell, when_done=dist.barrier)
            if trace.outcome is not None:
                trace.outcome = replace(trace.outcome, rank=self.rank)
                if trace.outcome.status != "stalled":  # or the others' stacks would be lost
                    call_off(store, 0, "")
                dist.barrier()
        finally:
            remove_made(store, [self.rank], started)
        dist.barrier()
        remove_made(store, [self.rank], started)  # folders that held other ranks' files
        traces: Any = [None] * self.world if self.rank == 0 else None
        dist.gather_object(trace, traces, dst=0)
        return traces
