"""Reaching all ranks of a private gloo group in log4(ranks) hops of sends and receives.

Gloo's own collectives would go round a ring. They also have no tag, so two threads could not use
one group at once.
"""

from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Given this rank's numbers and a hop, it sends them ahead and returns those of the ranks behind.
Hear = Callable[[list[int], range], list[list[int]]]


class Hops(NamedTuple):
    """One thread's messages on a group, which its `tag` keeps apart from those of others."""

    group: Any
    timeout: timedelta
    tag: int = 0
    fan_out: int = 4

    def largest(self, numbers: Sequence[int], hear: Hear | None = None) -> list[int]:
        """For each of `numbers`, the largest that any rank has."""
        values = list(numbers)
        for hop in self._distances():
            values = list(map(max, values, *(hear or self._hear)(values, hop)))
        return values

    def collect(self, payload: bytes, longest: int) -> list[bytes]:
        """Every rank's `payload`, padded to the `longest`."""
        me, size = self.group.rank(), self.group.size()
        rows = torch.empty((size, longest), dtype=torch.uint8, device="cpu")  # by how far back
        rows[0] = torch.frombuffer(bytearray(payload.ljust(longest)), dtype=torch.uint8)
        for hop in self._distances():
            self._pass_on(rows, {far: rows[far : far + hop.step] for far in hop})
        data = rows.numpy()
        return [data[(me - rank) % size].tobytes() for rank in range(size)]

    def _distances(self) -> Iterator[range]:
        """For each hop, how far back the ranks are that it hears from."""
        distance, size = 1, self.group.size()
        while distance < size:
            yield range(distance, min(size, distance * self.fan_out), distance)
            distance *= self.fan_out

    def _hear(self, values: list[int], hop: range) -> list[list[int]]:
        ours = torch.tensor(values, dtype=torch.int64, device="cpu")
        theirs = {far: torch.empty_like(ours) for far in hop}
        self._pass_on(ours, theirs)
        return [each.tolist() for each in theirs.values()]

    def _pass_on(self, ours: Tensor, theirs: dict[int, Tensor]) -> None:
        """Send to the ranks so far ahead, and receive from those so far back."""
        group, tag = self.group, self.tag
        me, size = group.rank(), group.size()
        works = [group.recv([room], (me - far) % size, tag) for far, room in theirs.items()]
        works += [group.send([ours[: len(t)]], (me + far) % size, tag) for far, t in theirs.items()]
        for work in works:
            work.wait(self.timeout)
