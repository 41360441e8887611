"""The one way in which ranks agree: each sends a note, and all learn whether any differs."""

import hashlib
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fsdp_impl.errors import FSDPError, by_rank

T = TypeVar("T")
# Given this rank's numbers and a hop, it sends them ahead and returns those of the ranks behind.
Hear = Callable[[list[int], range], list[list[int]]]


class Peers(ABC):
    """Ranks that exchange notes: a `Team` over the user's groups, or a `Channel` over our own."""

    @property
    @abstractmethod
    def is_alone(self) -> bool:
        """Whether there is no other rank to talk to."""

    def exchange(self, note: T) -> dict[int, T]:
        """Every rank's note. Empty if all are this one, which costs 24 bytes at any size."""
        if self.is_alone:
            return {}
        mark = digest(payload := pickle.dumps(note))
        highest, negated_lowest, longest = self.largest(mark, -mark, len(payload))
        if highest == -negated_lowest:
            return {}
        return {rank: pickle.loads(data) for rank, data in self._collect(payload, longest).items()}

    @abstractmethod
    def largest(self, *numbers: int) -> list[int]:
        """For each of `numbers`, the largest that any rank has."""

    @abstractmethod
    def _collect(self, payload: bytes, longest: int) -> dict[int, bytes]: ...


class Hops(NamedTuple):
    """Reaches all ranks of a private gloo group in log4(ranks) hops of sends and receives.

    Gloo's own collectives would go round a ring. They also have no `tag`, which keeps one thread's
    messages apart from another's.
    """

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


def digest(data: bytes) -> int:
    """A hash that is the same in every process, and whose negative fits an int64."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "big")


def describe(tensors: Mapping[str, Tensor]) -> list[str]:
    return [
        f"{name} is {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        + ("" if tensor.requires_grad else " and not trained")
        for name, tensor in tensors.items()
    ]


def first_difference(facts: Mapping[int, list[str]]) -> str:
    """What each rank says at the first place where the ranks' lists differ."""
    for row in zip_longest(*facts.values(), fillvalue="nothing more"):
        if len(set(row)) > 1:
            return by_rank(dict(zip(facts, row, strict=True)))
    return ""


def disagreement(task: str, facts: Mapping[int, list[str]], fix: str) -> FSDPError:
    return FSDPError(f"Cannot {task}, because the ranks disagree:{first_difference(facts)}\n{fix}")
