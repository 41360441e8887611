"""Adds the ranks' parts up to one record for each step. Step 0 has what the first forward found."""

import functools
from typing import Any

import torch
from torch import Tensor

from fsdp_impl.errors import name_ranks
from fsdp_impl.harness import records
from fsdp_impl.harness.records import (
    BUFFER,
    OUTPUT,
    SLICES,
    START,
    START_BUFFER,
    STATE,
    WEIGHT,
    Inconsistent,
    Record,
)
from fsdp_impl.harness.scripts.launching import ScriptRun
from fsdp_impl.harness.scripts.sketches import RankShare

Key = tuple[int, str, str]  # step, kind, name
Groups = dict[Key, list[list[int]]]  # ranks that should hold the same values


def parts_by_rank(run: ScriptRun) -> dict[Key, list[RankShare | None]]:
    parts: dict[Key, list[RankShare | None]] = {}
    for rank, log in enumerate(run.logs):
        for update in log.updates[: run.updates]:
            for kind, named in update.parts.items():
                at = update.step, kind
                at = {(1, START): (0, WEIGHT), (1, START_BUFFER): (0, BUFFER)}.get(at, at)
                for name, part in named.items():
                    parts.setdefault((*at, name), [None] * len(run.logs))[rank] = part
    return parts


def groups_in(baseline: ScriptRun) -> Groups:
    """Ranks may differ where the baseline's do: in their data, or as stages of a pipeline."""
    groups: Groups = {}
    for key, parts in parts_by_rank(baseline).items():
        alike: dict[Any, list[int]] = {}
        for rank, value in enumerate(_wholes(parts, key[1])):
            values = value.double().numpy().tobytes() if isinstance(value, Tensor) else None
            alike.setdefault(rank if key[1] in (OUTPUT, BUFFER) else values, []).append(rank)
        groups[key] = list(alike.values())
    return groups


def join(run: ScriptRun, groups: Groups) -> list[Record]:
    """As far as every rank got. A tensor has one entry for each of its groups."""
    steps: list[Record] = []
    for key, parts in parts_by_rank(run).items():
        (step, kind, name), everyone = key, list(range(len(parts)))
        steps += [{} for _ in range(step + 1 - len(steps))]
        wholes = _wholes(parts, kind)
        for ranks in groups.get(key, [everyone]):
            label = name if ranks == everyone else f"{name} on {name_ranks(ranks)}"
            value = _agreed({rank: wholes[rank] for rank in ranks}, kind)
            steps[step].setdefault(kind, {})[label] = value
        if kind == WEIGHT:
            steps[step].setdefault(SLICES, {})[name] = _slices(parts)
    return steps


def _wholes(parts: list[RankShare | None], kind: str) -> list[Any]:
    """The tensor as each rank has it, together with its peers."""

    @functools.cache
    def added(peers: tuple[int, ...]) -> Any:
        held = {rank: part for rank in peers if (part := parts[rank]) is not None}
        if len(held) < len(peers) and kind != STATE:
            return records.only_on(held)
        if len({part.values.shape for part in held.values()}) > 1:
            return Inconsistent("it has different shapes on different ranks")
        first, *others = held.values()
        total = torch.as_tensor(sum((part.values for part in others), first.values), device="cpu")
        return total.to(first.dtype) if first.dtype.is_floating_point else _exact(total)

    return [part and added(part.peers) for part in parts]


def _exact(total: Tensor) -> Tensor:
    """Integers, or their sketch, as a tensor that is allowed no rounding."""
    return total.long() if torch.equal(total, total.round()) else (total * 4096).long()


def _agreed(values: dict[int, Any], kind: str) -> Any:
    held = {rank: value for rank, value in values.items() if value is not None}
    if not held:
        return None
    if len(held) < len(values) and kind != STATE:  # state may live on its owner alone
        return records.only_on(held)
    return records.agreed(list(held.items()))


def _slices(parts: list[RankShare | None]) -> list[records.Slice]:
    owners: dict[tuple[int, int, int], list[int]] = {}
    for rank, part in enumerate(parts):
        if part and part.rows:
            owners.setdefault(part.rows, []).append(rank)
    return [records.Slice(tuple(ranks), *rows) for rows, ranks in owners.items()]
