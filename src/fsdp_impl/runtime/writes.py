"""Noticing that a forward wrote to a gathered weight, which its shards would never learn of."""

from __future__ import annotations

import torch
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError
from fsdp_impl.runtime.bucket import Bucket
from fsdp_impl.runtime.gather import Gathered
from fsdp_impl.runtime.slot import Slot


class WriteWatch:
    def __init__(self, bucket: Bucket, gathered: Gathered, audit: bool) -> None:
        """An `audit` also compares values: a write through `.data` leaves no other trace."""
        self._bucket, self._gathered, self._audit = bucket, gathered, audit
        self._versions = list(map(internals.version_of, gathered.wholes))
        self._weights: list[tuple[Slot, Tensor]] = []

    def add(self, weights: dict[Slot, Tensor]) -> None:
        self._weights += weights.items()

    def check(self) -> None:
        wholes = self._gathered.wholes
        for slot, weight in self._weights:
            whole = wholes[slot.position]
            if internals.version_of(whole) != self._versions[slot.position]:
                # The only copy of a parameter keeps what is written to it.
                if whole is not slot.local or self._bucket.replica_wires:
                    raise written_in_forward(slot.name)
            elif type(weight) is Tensor and (
                weight.data_ptr() != whole.data_ptr() or (self._audit and self._differs(slot))
            ):
                raise written_in_forward(slot.name)

    def _differs(self, slot: Slot) -> bool:
        whole = self._gathered.wholes[slot.position]
        updated = internals.version_of(slot.param) != self._gathered.versions[slot.position]
        if updated or slot.extended or slot.exposed is not None or whole.is_meta:
            return False
        ours, expected = slot.layout.shard(whole, slot.rank), slot.local.to(whole)
        return not (torch.equal(ours, expected) or expected.isnan().any())


def written_in_forward(name: str) -> FSDPError:
    return FSDPError(
        f"The forward wrote to {name} (as Embedding's max_norm does, for example). It held a "
        "gathered copy, so the write would be lost. Make the change between steps instead, in "
        "place under torch.no_grad(), or compute a new tensor from the weight and use that."
    )
