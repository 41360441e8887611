"""Who updates which tensor, and when. Nothing here needs a process group.

Tensors of 9, 4, 4, 2 and 2 bytes on two ranks, with room for 9 bytes a wave:

    rank      0     1
    wave 0   [9]   [4 4]
    wave 1   [2]   [2]
"""

import heapq
from collections.abc import Sequence


def assign(sizes: Sequence[int], loads: Sequence[int]) -> list[int]:
    """An owner for each tensor: the largest goes first, to the rank that has least so far.

    Tensors of one shape are dealt out in turn, so work is balanced however it grows with size.
    """
    ranks = sorted((load, rank) for rank, load in enumerate(loads))
    owners = [0] * len(sizes)
    for index in _largest_first(sizes):
        load, owners[index] = ranks[0]
        heapq.heapreplace(ranks, (load + sizes[index], owners[index]))
    return owners


def waves(sizes: Sequence[int], owners: Sequence[int], room: int) -> list[list[int]]:
    """The tensors in each wave, where a rank has one of them, or several that fit `room`."""
    found: list[list[int]] = []
    latest: dict[int, tuple[int, int]] = {}  # by owner, its last wave and what it has there
    for index in _largest_first(sizes):
        wave, taken = latest.get(owners[index], (0, 0))
        if taken and taken + sizes[index] > room:
            wave, taken = wave + 1, 0
        latest[owners[index]] = wave, taken + sizes[index]
        if wave == len(found):
            found.append([])
        found[wave].append(index)
    return found


def _largest_first(sizes: Sequence[int]) -> list[int]:
    return sorted(range(len(sizes)), key=lambda index: -sizes[index])
