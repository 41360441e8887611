"""Noticing that a forward wrote to a gathered weight, which its shards would never learn of."""

from __future__ import annotations

import inspect
from functools import cache
from types import CodeType, MethodType

import torch
from torch import Tensor, nn

from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError
from fsdp_impl.runtime.bucket import Bucket
from fsdp_impl.runtime.gather import Gathered
from fsdp_impl.runtime.slot import Slot
from fsdp_impl.runtime.survey import Survey


class WriteWatch:
    def __init__(self, bucket: Bucket, gathered: Gathered, audit: Audit) -> None:
        self._bucket, self._gathered, self._audit = bucket, gathered, audit
        self._versions = list(map(internals.version_of, gathered.wholes))
        self._weights: list[tuple[Slot, Tensor]] = []

    def add(self, weights: dict[Slot, Tensor]) -> None:
        self._weights += weights.items()

    def check(self) -> None:
        wholes = self._gathered.wholes
        for slot, weight in self._weights:
            whole = wholes[slot.position]
            if weight.requires_grad and weight.grad_fn is None:
                raise toggled_in_forward(slot.name)
            if internals.version_of(whole) != self._versions[slot.position]:
                # The only copy of a parameter keeps what is written to it.
                if whole is not slot.local or self._bucket.replica_wires:
                    raise written_in_forward(slot.name)
            elif type(weight) is Tensor:
                if weight.data_ptr() != whole.data_ptr():
                    raise written_in_forward(slot.name)
                if slot in self._audit.due:
                    self._audit.compare(slot, whole, self._gathered.versions[slot.position])


class Audit:
    """Compares weights with their shards, since a write through `.data` leaves no other trace.

    Suspects are due in every forward, and the others in forwards 1, 2, 4, 8 and so on.
    """

    def __init__(self, survey: Survey) -> None:
        self.due: set[Slot] = set()
        self._all, self._suspects = set(survey.slots.values()), _suspects(survey)
        self._forwards = 0
        self._findings: list[tuple[Slot, Tensor]] = []

    def begin_forward(self) -> None:
        self._forwards += 1
        self.due = self._suspects if self._forwards.bit_count() > 1 else self._all
        self._findings = []

    def compare(self, slot: Slot, whole: Tensor, version: int) -> None:
        updated = internals.version_of(slot.param) != version
        if not (updated or slot.extended or slot.exposed is not None or whole.is_meta):
            ours = slot.layout.shard(whole, slot.rank)
            with internals.bookkeeping():
                self._findings.append((slot, ours.ne(slot.local.to(whole)).any()))

    def conclude(self) -> None:
        """All are read at once, so the host waits for the device only here."""
        findings, self._findings = self._findings, []
        flags = torch.stack([flag for _, flag in findings]).tolist() if findings else []
        for (slot, _), differs in zip(findings, flags, strict=True):
            if differs and not slot.local.isnan().any():
                raise written_in_forward(slot.name)


def _suspects(survey: Survey) -> set[Slot]:
    """The parameters below a module whose forward mentions `.data`."""
    modules = (module for each in survey.modules.values() for module in each)
    below = {inner for m in modules if _mentions_data(m) for inner in m.modules()}
    members = (member for each in survey.members.values() for member in each)
    return {slot for member in members if member.module in below for slot in member.slots.values()}


def _mentions_data(module: nn.Module) -> bool:
    """In its forward or hooks, or in the methods and neighbouring functions that those name.

    torch's own layers never write so.
    """
    scopes = [vars(module), *map(vars, type(module).__mro__)]
    unread = [*internals.forward_hooks(module), *(scope.get("forward") for scope in scopes)]
    read = set()
    while unread:
        found = unread.pop()
        function = found.__func__ if isinstance(found, MethodType | staticmethod) else found
        if not inspect.isfunction(function) or function in read:
            continue
        unread.append(vars(function).get("__wrapped__"))
        read.add(function)
        if not (function.__module__ or "").startswith("torch."):
            names = _names_in(function.__code__)
            if "data" in names:
                return True
            unread += (scope[name] for scope in scopes for name in names & scope.keys())
            nearby = filter(inspect.isfunction, map(function.__globals__.get, names))
            unread += (each for each in nearby if each.__module__ == function.__module__)
    return False


@cache
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner)


def toggled_in_forward(name: str) -> FSDPError:
    return FSDPError(
        f"The forward changed requires_grad of {name}, but a weight there is only a gathered copy. "
        "Freeze and unfreeze between passes, or use weight.detach()."
    )


def written_in_forward(name: str) -> FSDPError:
    return FSDPError(
        f"The forward wrote to {name} (as Embedding's max_norm does, for example). It held a "
        "gathered copy, so the write would be lost. Make the change between steps instead, in "
        "place under torch.no_grad(), or compute a new tensor from the weight and use that."
    )
