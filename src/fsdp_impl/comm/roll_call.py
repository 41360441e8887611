"""Finding out through the store, and so with no collective, whether all ranks have come."""

import json
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from fsdp_impl._torch import distributed as c10d
from fsdp_impl._torch.checkpoint import probe_connection
from fsdp_impl.comm.agreement import digest
from fsdp_impl.comm.team import Team
from fsdp_impl.comm.wire import abandoned_works

_PROBE_SECONDS = 1.0
_PROBED_RANKS = 4  # each probe leaves a receive pending for good


def absentees(team: Team, gone_on: Callable[[], bool]) -> list[int]:
    """The ranks that have ended, or do not come before the timeout or before `gone_on()`."""

    def given_up(awaited: list[int]) -> list[int]:
        return awaited if gone_on() else [r for r in awaited[:_PROBED_RANKS] if _has_ended(team, r)]

    try:
        return RollCall(team.ranks, team.rank).wait(team.timeout.total_seconds(), given_up)
    except dist.DistError:  # the store's host has ended; a collective shows if it was one of us
        return []


def _has_ended(team: Team, rank: int) -> bool:
    for group in team.groups:
        if rank in (members := dist.get_process_group_ranks(group)):
            try:
                abandoned_works.extend(probe_connection(group, members.index(rank)))
            except RuntimeError:
                return True
    return False


class RollCall:
    """One rank's part in a roll call, which the first of `ranks` opens and the others answer.

    The key "state" has the call's number and its outcome, which is set once and so is the same for
    all. Ranks keep no count of calls: one may have made a call alone, and a store may outlive a
    job that is restarted.
    """

    def __init__(self, ranks: Sequence[int], rank: int) -> None:
        self._ranks, self._rank, self._leads = ranks, rank, rank == ranks[0]
        prefix = f"fsdp_impl/roll call/{digest(repr(ranks).encode())}"
        self._store: Any = dist.PrefixStore(prefix, c10d.default_store())
        self._number = uuid.uuid4().hex if self._leads else None
        if self._leads:
            self._store.set("here", f"{self._number}:{rank} ")
            self._store.set("state", f"{self._number}:null")
        else:
            self._store.compare_set("state", "", "none:[]")  # `get` waits for a missing key

    def wait(self, patience: float, given_up: Callable[[list[int]], list[int]]) -> list[int]:
        """The ranks that did not come within `patience` seconds, or that were given up before."""
        start, probe_at = time.monotonic(), _PROBE_SECONDS
        try:
            while (absent := self._outcome()) is None:
                waited = time.monotonic() - start
                if waited > patience:
                    return self._close(self._awaited())
                if waited > probe_at:
                    probe_at = waited * 1.5
                    if lost := given_up(self._awaited()):
                        return self._close(lost)
                time.sleep(min(0.0005 + waited / 20, 0.5))
        except BaseException:  # such as Ctrl-C: the others must not count on this rank
            with suppress(dist.DistError):
                self._close([self._rank])
            raise
        return absent

    def _outcome(self) -> list[int] | None:
        """Who was absent, or None while the call is open. Answers a call that is new."""
        number, outcome = self._store.get("state").decode().split(":")
        if number != self._number:
            if outcome == "null":
                self._store.append("here", f"{number}:{self._rank} ")
                self._number = number
            return None
        if outcome == "null" and self._leads and not self._silent():
            return self._close([])
        return json.loads(outcome)

    def _silent(self) -> list[int]:
        here = set(self._store.get("here").decode().split())
        return [rank for rank in self._ranks if f"{self._number}:{rank}" not in here]

    def _awaited(self) -> list[int]:
        """Only the first rank may find that all are here: its call may be a dead job's."""
        silent = self._silent() if self._number else []
        return silent if silent or self._leads else [self._ranks[0]]

    def _close(self, absent: list[int]) -> list[int]:
        """Propose an outcome. Returns the one that was proposed first."""
        ours = f"{self._number}:{json.dumps(absent)}"
        state = self._store.compare_set("state", f"{self._number}:null", ours)
        number, outcome = state.decode().split(":")
        return json.loads(outcome) if number == self._number else absent
