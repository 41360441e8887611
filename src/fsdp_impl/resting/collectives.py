"""The collectives that DTensor makes for an operation at rest, which only some ranks may have run.

[Note: A collective that one rank makes alone]
`weight.std()` and `weight.full_tensor()` communicate, and `weight.sum()` does not. Only DTensor
knows which, and it says so when it redistributes an operand. The ranks of that collective then
meet on their channel first, where ranks that have begun a pass instead answer too, and all raise.

A collective among fewer ranks, such as one replica's under HSDP, has no channel. It may be meant
for just those, so it goes ahead, and the line is logged if it takes long. One for a loss cannot be,
since the replicas would drift apart, and there the whole mesh meets.
"""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.distributed as dist

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.distributed import ranks_along
from fsdp_impl.comm.channel import Channel, turns
from fsdp_impl.errors import users_line
from fsdp_impl.protocol import recovery
from fsdp_impl.protocol.long_waits import warning_of_a_long_wait
from fsdp_impl.protocol.meeting import compare
from fsdp_impl.protocol.schedule import ControlMessage
from fsdp_impl.resting import running
from fsdp_impl.resting.calls import is_tracked, tensors_in

_DOING = "exchange parts of a sharded tensor"


class _Operations(threading.local):
    """`with operation.on(operands)` marks one at rest. Other DTensors are left alone."""

    def __init__(self) -> None:
        self.running: list[Any] = []

    def on(self, operands: Any) -> "_Operations":
        self.running.append(operands)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.running.pop()


operation = _Operations()


def redistributing(source: internals.Spec, target: internals.Spec) -> AbstractContextManager[None]:
    """Meet the ranks that a change of placements needs. Returns the context to make it in."""
    ranks = _ranks_needed(source, target) if operation.running else ()
    if len(ranks) < 2 or not _is_between_passes():
        return nullcontext()
    line, channel = users_line(), Channel.of_ranks(ranks)
    if channel is None and _is_for_a_loss():
        channel = Channel.of_ranks(ranks_along(source.mesh, range(source.mesh.ndim)))
    waiting = warning_of_a_long_wait(dist.get_rank(), f"{_DOING}, at {line}")
    if not (channel and channel.is_connected):
        return waiting
    with waiting:
        compare(channel, ControlMessage((), _DOING, line=line))
    return nullcontext()


def _ranks_needed(source: internals.Spec, target: internals.Spec) -> tuple[int, ...]:
    pairs = enumerate(zip(source.placements, target.placements, strict=True))
    axes = [axis for axis, (old, new) in pairs if old != new and not old.is_replicate()]
    return ranks_along(source.mesh, axes)


def _is_for_a_loss() -> bool:
    with internals.without_subclass_functions():
        is_in_graph = any(map(is_tracked, tensors_in(operation.running)))
    return is_in_graph and any(model.awaits_backward for model in running.with_wholes)


def _is_between_passes() -> bool:
    """On the thread that trains. In a pass, a step or a save, the ranks have met already."""
    if internals.graph_task() is not None or running.in_step:
        return False
    if turns.may_meet_a_pass or turns.caller is threading.current_thread():
        return False
    recovery.wait_until_wound_down()
    return all(model.at_rest for model in running.models)
