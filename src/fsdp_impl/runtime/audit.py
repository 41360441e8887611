"""Finding the writes to weights that leave no trace, and those that differ between ranks."""

from collections import deque
from itertools import product, zip_longest
from math import inf

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.structure import Structure
from fsdp_impl.ops.gather import Gathered
from fsdp_impl.runtime.streams import HomeStream
from fsdp_impl.runtime.views import Views

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NO_CHECKSUM = -1  # lower than any checksum
_HIGHEST = 2**63 - 1

_Column = tuple[bool, ShardedParam]  # of the findings: whether in a forward, and which


class Audit:
    """Compares weights with their shards and between ranks, without making the host wait.

    A weight that shows a sign of a write is compared in every pass, and the others in forwards 1,
    2, 4, 8 and so on. The ranks join their findings at the end of a forward. A later forward picks
    up a device's verdict, or else `state_dict` does.
    """

    def __init__(self, structure: Structure, home: HomeStream, views: Views) -> None:
        self._structure, self._home, self._views = structure, home, views
        self._params, self._mode = structure.params, structure.settings.audit_mode()
        self._forwards = 0
        self._may_talk = self._looks_at_suspects = self._looks_at_all = False  # in this forward
        self._deferred = self._capturing = False
        self._in_forward = False  # a write in one and a write before it are compared separately
        self._columns = list(product((False, True), self._params))
        self._lost: dict[ShardedParam, list[Tensor]] = {}  # whether rows of this rank have changed
        self._kept: dict[_Column, Tensor] = {}  # the same, where the shard has followed
        self._checksums: dict[_Column, Tensor] = {}
        self._findings: Tensor | None = None  # of the last forward, for the other ranks
        self._verdicts: deque[tuple[torch.Event, Tensor]] = deque()  # on their way to the host

    def begin_forward(self, may_wait: bool) -> None:
        """Choose what to compare. Inside `unsharded` the host `may_wait` for the answer."""
        on_device, always = self._home.stream is not None, self._mode == "always"
        self._forwards += 1
        self._deferred, self._in_forward = on_device and not may_wait, True
        self._capturing = on_device and internals.is_capturing(self._home.device)
        static = on_device and self._forwards > 1 and self._structure.options.static_graph()
        self._may_talk = not self._capturing and (always or not static)
        self._looks_at_suspects = self._may_talk and self._mode != "off"
        self._looks_at_all = self._looks_at_suspects and (always or self._forwards.bit_count() == 1)

    def looks_at(self, *, suspected: bool) -> bool:
        """Whether this forward compares a weight."""
        return self._looks_at_suspects if suspected else self._looks_at_all

    def compare(
        self,
        params: list[ShardedParam],
        gathered: Gathered,
        rows: dict[ShardedParam, Tensor],
        *,
        exactly: bool,
    ) -> None:
        """Note whether this rank's rows of the wholes differ from its shards, or from `rows`."""
        wholes = {
            param: gathered.wholes[param.position]
            for param in params
            if internals.version_of(param.dtensor) == gathered.versions[param.position]
            and not (param.extended or param in self._views.shown or param.dtensor.is_meta)
            and param.local.numel()
        }
        with internals.bookkeeping(), self._home.entered():
            if wholes and not exactly and all(map(Tensor.is_floating_point, wholes.values())):
                found = _differ_in_few_kernels(wholes, rows)
            else:
                found = [_differs(param, wholes[param], rows.get(param)) for param in wholes]
        for param, differs in zip(wholes, found, strict=True):
            self._lost.setdefault(param, []).append(differs)

    def compare_assigned(
        self, param: ShardedParam, new: Tensor, old: Tensor, roundings: int
    ) -> None:
        """Note whether `new`, which is dropped, differs from `old` by more than `roundings`."""
        if self._may_talk and old.numel() and not old.is_meta:
            with internals.bookkeeping(), self._home.entered():
                eps = torch.finfo(old.dtype).eps if old.is_floating_point() else 0
                differs = (new.to(old) - old).abs().max() > roundings * eps * old.abs().max()
                self._lost.setdefault(param, []).append(differs)

    def compare_between_ranks(
        self, param: ShardedParam, whole: Tensor, gathers: int, written: bool
    ) -> None:
        """Note what the shard is about to be set from, which must be the same on every rank.

        So must the `gathers` of it so far, or one of them has joined old shards and new ones.
        """
        is_everywhere = not whole.is_meta and param.mesh.size == self._structure.mesh.size
        if is_everywhere and (self._may_talk if written else self._looks_at_suspects):
            column = self._in_forward, param
            self._kept[column] = _differs(param, whole) | self._kept.get(column, False) | written
            checksum = _checksum(whole)
            self._checksums[column] = torch.stack([checksum, torch.full_like(checksum, gathers)])

    def end_forward(self, *, solo: bool) -> bool:
        """Raise for any write that is known by now. True if there are findings to join.

        After a `solo` forward, what must be compared between ranks waits for the next that talks.
        """
        waiting = (self._kept, self._checksums) if solo else ({}, {})
        if solo:
            self._kept, self._checksums = {}, {}
        while self._verdicts and not self._capturing and self._verdicts[0][0].query():
            self._judge(self._verdicts.popleft()[1])
        if not self._deferred:
            self._raise_if_lost()
        joining = bool(self._checksums or self._lost)
        # Now, since running out of memory later would strand the other ranks.
        self._findings = self._tabulate() if joining or self._deferred else None
        self.forget()
        self._kept, self._checksums = waiting
        return joining

    def join_findings(self, *, solo: bool) -> None:
        """Have all ranks reach one verdict, since only a row's owner sees a write to it."""
        findings = self._tabulate() if self._findings is None else self._findings
        for group in () if solo else self._structure.mesh.team.groups:
            dist.all_reduce(findings, dist.ReduceOp.MAX, group)
        if self._home.stream is None:
            self._judge(findings)
        else:
            verdict = findings.to("cpu", non_blocking=True)
            self._verdicts.append((self._home.stream.record_event(), verdict))

    def wait_for_verdicts(self) -> None:
        """Wait for the device, and raise for any write that it has found."""
        while self._verdicts:
            arrival, verdict = self._verdicts.popleft()
            arrival.synchronize()
            self._judge(verdict)
        self._raise_if_lost()

    def forget(self) -> None:
        """Drop the findings that the ranks have not joined."""
        self._in_forward, self._lost, self._kept, self._checksums = False, {}, {}, {}

    def _raise_if_lost(self) -> None:
        lost, self._lost = self._lost, {}
        for param, found in lost.items():
            if any(found):
                raise written_in_forward(param.name)

    def _tabulate(self) -> Tensor:
        """A column for each parameter, such that a maximum over the ranks loses nothing."""
        shape, device = (7, len(self._columns)), self._home.device
        table = torch.full(shape, _NO_CHECKSUM, dtype=torch.int64, device=device)
        table[2] = 1  # this rank has no checksum
        if self._lost or self._kept:
            no = table[2, 0] < 0
            looks = zip_longest(*(self._lost.get(p, ()) for p in self._params), fillvalue=no)
            for look in looks:
                table[0, : len(look)].clamp_(min=torch.stack(look).long())
            table[1] = torch.stack([self._kept.get(column, no) for column in self._columns])
        for index, column in enumerate(self._columns if self._checksums else ()):
            if (sums := self._checksums.get(column)) is not None:
                table[2:, index] = torch.cat([sums.new_zeros(1), sums, _HIGHEST - sums])
        return table

    def _judge(self, table: Tensor) -> None:
        lost, kept, absent = table[:3] > 0
        highest, lowest = table[3:5], _HIGHEST - table[5:]
        values_differ, gathers_differ = (highest != lowest) & (highest != _NO_CHECKSUM)
        uneven = values_differ | kept & (absent | gathers_differ)
        for found, error in (lost, written_in_forward), (uneven, _written_differently):
            if found.any():
                self._verdicts.clear()
                raise error(self._columns[found.tolist().index(True)][1].name)


def _differs(param: ShardedParam, whole: Tensor, rows: Tensor | None = None) -> Tensor:
    ours = param.layout.shard(whole, param.rank)
    shard = param.local if rows is None else rows
    shard = shard.to(whole.device, non_blocking=True).to(whole.dtype)
    return ours.ne(shard).logical_and_(shard.eq(shard)).any()  # NaN equals nothing


def _differ_in_few_kernels(
    wholes: dict[ShardedParam, Tensor], rows: dict[ShardedParam, Tensor]
) -> list[Tensor]:
    """`_differs` for a bucket that is compared in every pass. It misses what a NaN hides."""
    ours = [param.layout.shard(whole, param.rank) for param, whole in wholes.items()]
    differences = list(map(torch.empty_like, ours))
    internals.copy_each(differences, [rows.get(p, p.local) for p in wholes], non_blocking=True)
    internals.subtract_each(differences, ours)
    return list(torch.stack(internals.norm_each(differences, inf)) > 0)


def _checksum(whole: Tensor) -> Tensor:
    """Of the bits and their places. Integers wrap around, so the order of additions is free."""
    bits = whole.reshape(len(whole) if whole.ndim and whole.numel() else 1, -1)
    bits = bits.contiguous().view(_INTEGERS[min(whole.element_size(), 8)])
    sums = torch.cat([bits.sum(dim, dtype=bits.dtype) for dim in (0, 1)]).long()
    mixed = sums + torch.arange(len(sums), device=sums.device) * 0x632BE59BD9B4E019
    for _ in range(2):  # odd constants and shifts, which spread each bit over all
        mixed = (mixed ^ mixed >> 29) * 0x2545F4914F6CDD1D
    return mixed.sum() & _HIGHEST


def written_in_forward(name: str) -> FSDPError:
    return FSDPError(
        f"The forward wrote to {name}, and the shards cannot take the write from the gathered "
        "copy, as under mixed precision. Make the change between steps instead, in place under "
        "torch.no_grad(), or compute a new tensor from the weight and use that."
    )


def _written_differently(name: str) -> FSDPError:
    return FSDPError(
        f"The forward wrote to {name}, but not the same on every rank (as Embedding's max_norm "
        "does, for example), so the parameter is now a mixture. Make the change between steps "
        "instead, or keep what depends on a rank's data in a buffer."
    )
