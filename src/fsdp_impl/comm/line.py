"""Messages that a thread may send while others train: over gloo, from host memory, with own tags.

On the user's groups they would pair with those of a pass or of the user. A second NCCL group would
not do either: two of them deadlock if ranks launch on them in different orders.
"""

import secrets
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from fsdp_impl._torch.engine import as_bytes
from fsdp_impl.comm.agreement import Hops
from fsdp_impl.comm.team import Team, noticing_loss
from fsdp_impl.comm.wire import Stages, Wire


class Line:
    """Two tags on a team's private group: one for numbers, and one for tensors."""

    def __init__(self, host: Team) -> None:
        """All ranks of `host`, which `Team.in_background` gave, make one at the same point."""
        self._ranks, self._group = host.ranks, host.groups[0]
        with noticing_loss():
            [number] = Hops(self._group, host.timeout).largest([secrets.randbits(29)])
        self._hops = Hops(self._group, host.timeout, tag=2 + 2 * number)

    def largest(self, *numbers: int) -> list[int]:
        """For each of `numbers`, the largest that any rank has."""
        with noticing_loss():
            return self._hops.largest(numbers)

    def wire(self, ranks: Sequence[int]) -> Wire:
        """One that joins some of the ranks, and can only `exchange`."""
        places = [self._ranks.index(rank) for rank in ranks]
        members: Any = _Members(self._group, places, self._hops.tag + 1)
        return Wire(members, "gloo")

    def broadcast(self, contiguous: Tensor) -> Stages[None]:
        """Overwrite a tensor with the first rank's."""
        wire, data = self.wire(self._ranks), as_bytes(contiguous)
        to_all = [(peer, data) for peer in range(1, wire.size)]
        yield wire.exchange([], [(0, data)]) if wire.rank else wire.exchange(to_all, [])


class _Members:
    """What a `Wire` needs of a process group, for some ranks of another and on one tag."""

    def __init__(self, group: Any, places: list[int], tag: int) -> None:
        self._group, self._places, self._tag = group, places, tag

    def size(self) -> int:
        return len(self._places)

    def rank(self) -> int:
        return self._places.index(self._group.rank())

    def send(self, tensors: list[Tensor], peer: int, _: int) -> dist.Work:
        return self._group.send(tensors, self._places[peer], self._tag)

    def recv(self, tensors: list[Tensor], peer: int, _: int) -> dist.Work:
        return self._group.recv(tensors, self._places[peer], self._tag)
