"""The one way in which ranks agree: each offers a note, and all learn whether any differs."""

import hashlib
import pickle
from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import zip_longest
from typing import TypeVar

from torch import Tensor

from fsdp_impl.errors import by_rank

T = TypeVar("T")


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
