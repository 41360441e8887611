"""Checks that turn a silent difference or a hang into an error."""

from collections import Counter, deque
from collections.abc import Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Any, NoReturn

import torch
from torch import Tensor

from fsdp_impl._torch import tracing
from fsdp_impl.comm.channel import Channel
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.errors import FSDPError
from fsdp_impl.protocol import meeting
from fsdp_impl.protocol.schedule import ControlMessage

ENDS, GATHERS, REDUCES = _ACTIONS = ("ends its forward", "gathers", "reduces the gradient of")
_WRITE_FIX = (
    "What a forward reads is a gathered copy, so the write would be lost. "
    "Change the parameter outside the forward, or make it a buffer."
)


class _GatheredWeight(tracing.PlainSubclass):
    """A gathered weight, whose `.data` offers no way around the check for writes."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        raise FSDPError(f"A forward assigned to a weight's .data. {_WRITE_FIX}")


class Guard:
    """Watches the reads of the weights that one `data_parallel` call placed."""

    def __init__(self, mesh: DataMesh, names: list[str], *, sharded: bool) -> None:
        self._names, self.sharded, self._device_mesh = names, sharded, mesh.device_mesh
        # Calls on one mesh share its collectives, so their weights are numbered on.
        self.first = _weights_numbered[mesh.ranks]
        _weights_numbered[mesh.ranks] += len(names)
        self.ranks, self._alone = mesh.ranks, mesh.team.is_alone
        # Bounded, for callers who only ever run submodules and so never end a forward.
        self._probes: deque[tuple[int, tracing.WriteProbe]] = deque(maxlen=16 * len(names))

    @cached_property
    def _mesh(self) -> DataMesh:
        return DataMesh.of(self._device_mesh)

    def __getstate__(self) -> dict[str, Any]:
        """Process groups cannot be pickled."""
        return {name: value for name, value in vars(self).items() if name != "_mesh"}

    def agree(self, action: str, numbers: Sequence[int]) -> None:
        """Raise on every rank unless all are about to do the same to the weights so numbered.

        Collectives pair up by order alone, so two ranks that chose different experts of one shape
        would otherwise join each other's shards.
        """
        if self._alone:
            return
        steps = [number * len(_ACTIONS) + _ACTIONS.index(action) for number in numbers]
        note = ControlMessage((0,), "go on under data_parallel", steps)
        if not (notes := meeting.compare(Channel.of(self._mesh), note)):
            return
        columns = zip_longest(*notes.values(), fillvalue=0)  # 0: it ends
        first_difference = next(column for column in columns if len(set(column)) > 1)
        (one, one_rank), *_, (other, other_rank) = sorted(zip(first_difference, notes, strict=True))
        raise FSDPError(
            f"Ranks take different paths: rank {one_rank} {self._describe(one)} while rank "
            f"{other_rank} {self._describe(other)}. Under data_parallel every rank must use "
            "the same weights in the same order; fully_shard has no such limit."
        )

    def _describe(self, step: int) -> str:
        number, action = divmod(step, len(_ACTIONS))
        name = dict(enumerate(self._names, self.first)).get(number, "another module's weight")
        return f"{_ACTIONS[action]} {name}" if action else _ACTIONS[action]

    def watch(self, weight: Tensor, index: int, *, is_copy: bool) -> Tensor:
        """`weight` in a form that shows writes to it."""
        weight = _GatheredWeight.of(weight)
        if is_copy:
            self.probe(weight, index)
        return weight

    def probe(self, copy: Tensor, index: int) -> None:
        """Have `refuse_writes` look at the version of a gathered copy."""
        if not copy.is_inference():  # an inference tensor counts no writes
            self._probes.append((index, tracing.WriteProbe(copy)))

    def end_forward(self) -> None:
        """Raise if the ranks took different paths, or a weight was written to."""
        if self.sharded:  # or one rank may evaluate alone
            self.agree(ENDS, [])
        self.refuse_writes()

    def before_reduction(self, grad: Tensor, index: int) -> None:
        """Raise unless this gradient can be summed now, and on every rank."""
        self.agree(REDUCES, [self.first + index])
        self.refuse_writes()
        if grad.requires_grad and torch.is_grad_enabled():
            raise FSDPError(
                f"The summed gradient of {self._names[index]} cannot be differentiated again. "
                "With create_graph=True, ask torch.autograd.grad for the inputs' gradients only."
            )

    def refuse_writes(self) -> None:
        """Raise if a watched weight has been written to."""
        written = [index for index, probe in self._probes if probe.written()]
        self._probes.clear()
        if written:
            self.refuse_write(written[0])

    def refuse_write(self, index: int) -> NoReturn:
        """Raise for a write to a gathered copy."""
        raise FSDPError(f"A forward wrote to {self._names[index]} in place. {_WRITE_FIX}")


_weights_numbered: Counter[tuple[int, ...]] = Counter()  # so far, for each mesh's ranks
