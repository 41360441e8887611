"""Where ranks leave word for those that miss them: a key for each in the store.

Nothing is written while all goes well, but for a rank's last word.
"""

import os
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch.distributed as dist

from fsdp_impl._torch import distributed as c10d
from fsdp_impl.comm.connecting import innermost

SILENT = "no answer (dead, stalled or in other code)"
FINISHED = "has finished its program, or called sys.exit"
WAITS = "waits to "
_GONE = "no answer (the store has gone with its host, which has finished or died)"


class Board:
    """This rank's access to it."""

    def __init__(self, store: Any, rank: int) -> None:
        self._store, self.rank, self._pid = store, rank, os.getpid()
        self._has_last_word = self._is_gone = False

    @classmethod
    def of_this_world(cls) -> "Board":
        """The first call wipes what an earlier job has left under this rank's key."""
        world = dist.group.WORLD
        if world not in _boards:
            for earlier in _boards.values():  # they may share a store with this one
                earlier._has_last_word = True
            board = _boards[world] = cls(c10d.default_store(), dist.get_rank())
            board._store.set(_key(board.rank), SILENT)
            weakref.finalize(world, board._sign_off)  # at the latest when Python exits
        return _boards[world]

    @cached_property
    def for_a_thread(self) -> "Board":
        """With a connection of its own. A rank that waits in the store blocks the usual one."""
        return Board(self._store.clone(), self.rank)

    def replace(self, old: str, new: str) -> None:
        """Change this rank's word, unless it has said something else since."""
        self._ask(self._store.compare_set, _key(self.rank), old, new)

    def leave_last_word(self, word: str) -> None:
        """Only the first counts."""
        is_first, self._has_last_word = not self._has_last_word, True
        if is_first:
            self._ask(self._store.set, _key(self.rank), word)

    def read(self, ranks: Sequence[int]) -> dict[int, str]:
        """What each has said last."""
        keys = list(map(_key, ranks))
        is_complete = self._ask(self._store.check, keys)  # or `multi_get` would wait
        if is_complete and (words := self._ask(self._store.multi_get, keys)):
            return dict(zip(ranks, map(bytes.decode, words), strict=True))
        return dict.fromkeys(ranks, _GONE if self._is_gone else SILENT)

    def _ask(self, request: Callable[..., Any], *args: Any) -> Any:
        """None once one has failed, for each of which torch logs a stack."""
        try:
            return None if self._is_gone else request(*args)
        except (RuntimeError, OSError):
            self._is_gone = True
            return None

    def _sign_off(self) -> None:
        path = getattr(innermost(self._store), "path", None)
        is_gone = path and not os.path.exists(path)  # a file store would wait for its folder
        if os.getpid() == self._pid and not is_gone:
            error = getattr(sys, "last_value", None)  # which nothing has caught
            self.leave_last_word(FINISHED if error is None else f"has ended with {error!r:.200}")


def _key(rank: int) -> str:
    return f"fsdp_impl/board/{rank}"


_boards: weakref.WeakKeyDictionary[Any, Board] = weakref.WeakKeyDictionary()  # by the default group
