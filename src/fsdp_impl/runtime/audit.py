"""Noticing that a forward wrote to a gathered weight, which its shards would never learn of."""

from __future__ import annotations

import inspect
from collections import deque
from functools import cache
from types import CodeType, MethodType

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.index import ModelIndex
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.structure import Structure
from fsdp_impl.ops.gather import Gathered
from fsdp_impl.runtime.streams import HomeStream
from fsdp_impl.runtime.views import Views


class WriteWatch:
    """Looks for writes to the weights of one gathered bucket, when a forward lets it go."""

    def __init__(self, bucket: Bucket, gathered: Gathered, audit: Audit) -> None:
        self._bucket, self._gathered, self._audit = bucket, gathered, audit
        self._versions = list(map(internals.version_of, gathered.wholes))
        self._weights: list[tuple[ShardedParam, Tensor]] = []
        self._shards = audit.shards_on_device(bucket, gathered) if bucket.kind.offload else {}

    def add(self, weights: dict[ShardedParam, Tensor]) -> None:
        """Watch these weights too."""
        self._weights += weights.items()

    def check(self) -> None:
        """Raise for a write that has left a trace, and have the audit look for others."""
        wholes = self._gathered.wholes
        for param, weight in self._weights:
            whole = wholes[param.position]
            if weight.requires_grad and weight.grad_fn is None:
                raise toggled_in_forward(param.name)
            if internals.version_of(whole) != self._versions[param.position]:
                # The only copy of a parameter keeps what is written to it.
                if whole is not param.local or self._bucket.replica_wires:
                    raise written_in_forward(param.name)
            elif type(weight) is Tensor:
                if weight.data_ptr() != whole.data_ptr():
                    raise written_in_forward(param.name)
                if param in self._audit.due:
                    version = self._gathered.versions[param.position]
                    self._audit.compare(param, whole, self._shards.get(param, param.local), version)


class Audit:
    """Compares weights with their shards, since a write through `.data` leaves no other trace.

    Suspects are due in every forward, and the others in forwards 1, 2, 4, 8 and so on. The host
    does not wait for a device's verdict: a later forward picks it up, or else `state_dict`.
    """

    def __init__(self, structure: Structure, home: HomeStream, views: Views) -> None:
        self.due: set[ShardedParam] = set()
        self._structure, self._home, self._views = structure, home, views
        self._params, self._suspects = structure.params, _suspects(structure.index)
        self._forwards = 0
        self._flags: Tensor  # this rank's findings in the last forward, by parameter
        self._deferred = self._capturing = False
        self._differs: dict[ShardedParam, Tensor] = {}
        self._verdicts: deque[tuple[torch.Event, Tensor]] = deque()  # on their way to the host

    def begin_forward(self, solo: bool) -> None:
        """Choose the parameters that are due."""
        if not self._structure.settings.audit:
            return
        static_graph = self._structure.options.static_graph()
        on_device = self._home.stream is not None
        self._forwards += 1
        self._deferred, self._differs = on_device and not solo, {}
        self._capturing = on_device and internals.is_capturing(self._home.device)
        if self._capturing or (on_device and static_graph and self._forwards > 1):
            self.due = set()
        else:
            self.due = self._suspects if self._forwards.bit_count() > 1 else set(self._params)

    def shards_on_device(self, bucket: Bucket, gathered: Gathered) -> dict[ShardedParam, Tensor]:
        """Copies to compare with, made before the forward: offloaded shards are far away."""
        pairs = zip(bucket.params, gathered.wholes, strict=True)
        with internals.bookkeeping(), self._home.entered():
            return {
                param: param.layout.shard(whole, param.rank).clone()
                for param, whole in pairs
                if param in self.due and not param.extended
            }

    def compare(self, param: ShardedParam, whole: Tensor, shard: Tensor, version: int) -> None:
        """Note, on the device, whether this rank's rows of `whole` differ from `shard`."""
        updated = internals.version_of(param.dtensor) != version
        if updated or param.extended or param in self._views.shown or whole.is_meta:
            return
        with internals.bookkeeping(), self._home.entered():
            ours, shard = param.layout.shard(whole, param.rank), shard.to(whole)
            differs = ours.ne(shard).logical_and_(shard.eq(shard)).any()  # NaN equals nothing
            self._differs[param] = (
                differs | self._differs[param] if param in self._differs else differs
            )

    def end_forward(self) -> bool:
        """Raise for any write that is known by now. True if there is a verdict to send."""
        while self._verdicts and not self._capturing and self._verdicts[0][0].query():
            self._judge(self._verdicts.popleft()[1])
        audited = bool(self._differs)
        if self._deferred:  # now, since running out of memory later would strand the other ranks
            self._flags = self._take_flags()
        elif audited:
            self._judge(self._take_flags())
        return audited and self._deferred

    def send_verdict_to_host(self) -> None:
        """Join all ranks' findings, since only a row's owner sees a write and all must raise."""
        for group in self._structure.mesh.team.groups:
            dist.all_reduce(self._flags, dist.ReduceOp.MAX, group)
        assert self._home.stream is not None
        verdict = self._flags.to("cpu", non_blocking=True)
        self._verdicts.append((self._home.stream.record_event(), verdict))

    def wait_for_verdicts(self) -> None:
        """Wait for the device, and raise for any write that it has found."""
        while self._verdicts:
            arrival, verdict = self._verdicts.popleft()
            arrival.synchronize()
            self._judge(verdict)

    def _take_flags(self) -> Tensor:
        differs, self._differs = self._differs, {}
        flags = torch.zeros(len(self._params), dtype=torch.bool, device=self._home.device)
        if differs:
            same = flags[0]
            flags = torch.stack([differs.get(param, same) for param in self._params])
        return flags.view(torch.uint8)

    def _judge(self, flags: Tensor) -> None:
        for param, written in zip(self._params, flags.tolist(), strict=True):
            if written:
                self._verdicts.clear()
                raise written_in_forward(param.name)


def _suspects(index: ModelIndex) -> set[ShardedParam]:
    """The parameters below a module whose forward mentions `.data`."""
    modules = (module for each in index.modules.values() for module in each)
    below = {inner for m in modules if _mentions_data(m) for inner in m.modules()}
    holders = (holder for each in index.holders.values() for holder in each)
    return {
        param for holder in holders if holder.module in below for param in holder.params.values()
    }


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
