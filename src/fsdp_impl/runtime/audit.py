"""Noticing that a forward wrote to a gathered weight, which its shards would never learn of."""

from __future__ import annotations

from collections import deque

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.structure import Structure
from fsdp_impl.model.weight import Weight, toggled_in_forward
from fsdp_impl.ops.gather import Gathered
from fsdp_impl.runtime.streams import HomeStream
from fsdp_impl.runtime.views import Views


class WriteWatch:
    """Looks for writes to the weights of one gathered bucket, when a forward lets it go."""

    def __init__(self, bucket: Bucket, gathered: Gathered, audit: Audit) -> None:
        self._bucket, self._gathered, self._audit = bucket, gathered, audit
        self._weights: list[tuple[ShardedParam, Tensor, int]] = []

    def add(self, weights: dict[ShardedParam, Tensor]) -> None:
        """Watch these weights too."""
        self._weights += (
            (p, weight, internals.version_of(weight)) for p, weight in weights.items()
        )

    def check(self) -> None:
        """Raise for a write that has left a trace, and have the audit look for others."""
        audit, (wholes, versions) = self._audit, self._gathered
        for param, weight, version in self._weights:
            whole, is_plain = wholes[param.position], type(weight) is Weight
            if not is_plain and weight.requires_grad and weight.grad_fn is None:
                raise toggled_in_forward(param.name)
            if internals.version_of(weight) != version:
                # The only copy of a parameter keeps what is written to it.
                if whole is not param.local or self._bucket.replica_wires:
                    raise written_in_forward(param.name)
            elif is_plain:
                if weight.data_ptr() != whole.data_ptr():
                    raise written_in_forward(param.name)
                if audit.compares_all or (param.identity.gave_data and audit.compares_any):
                    audit.compare(param, whole, versions[param.position])


class Audit:
    """Compares weights with their shards, since a write through `.data` leaves no other trace.

    When it samples, a weight that has given out its `.data` is compared in every forward, and the
    others in forwards 1, 2, 4, 8 and so on. The host does not wait for a device's verdict: a later
    forward picks it up, or else `state_dict`.
    """

    def __init__(self, structure: Structure, home: HomeStream, views: Views) -> None:
        self.compares_any = self.compares_all = False  # in this forward
        self._structure, self._home, self._views = structure, home, views
        self._params, self._mode = structure.params, structure.settings.audit_mode()
        self._forwards = 0
        self._flags: Tensor  # this rank's findings in the last forward, by parameter
        self._deferred = self._capturing = False
        self._differs: dict[ShardedParam, Tensor] = {}
        self._verdicts: deque[tuple[torch.Event, Tensor]] = deque()  # on their way to the host

    def begin_forward(self, solo: bool) -> None:
        """Choose what to compare."""
        if self._mode == "off":
            return
        on_device, always = self._home.stream is not None, self._mode == "always"
        self._forwards += 1
        self._deferred, self._differs = on_device and not solo, {}
        self._capturing = on_device and internals.is_capturing(self._home.device)
        static = on_device and self._forwards > 1 and self._structure.options.static_graph()
        self.compares_any = not self._capturing and (always or not static)
        self.compares_all = self.compares_any and (always or self._forwards.bit_count() == 1)

    def compare(self, param: ShardedParam, whole: Tensor, version: int) -> None:
        """Note, on the device, whether this rank's rows of `whole` differ from its shard."""
        updated = internals.version_of(param.dtensor) != version
        if updated or param.extended or param in self._views.shown or whole.is_meta:
            return
        with internals.bookkeeping(), self._home.entered():
            ours = param.layout.shard(whole, param.rank)
            shard = param.local.to(whole.device, non_blocking=True).to(whole.dtype)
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


def written_in_forward(name: str) -> FSDPError:
    return FSDPError(
        f"The forward wrote to {name} (as Embedding's max_norm does, for example). It held a "
        "gathered copy, so the write would be lost. Make the change between steps instead, in "
        "place under torch.no_grad(), or compute a new tensor from the weight and use that."
    )
