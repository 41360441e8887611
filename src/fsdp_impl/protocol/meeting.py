"""Finding out whether all ranks have come to the same call, before any collective is made.

A rank asks on the channel if that is connected, and so meets ranks that begin a pass instead.
Otherwise it holds a roll call in the store.
"""

from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fsdp_impl.comm.channel import Channel, channels, turns
from fsdp_impl.comm.roll_call import absentees
from fsdp_impl.comm.team import Team
from fsdp_impl.errors import FSDPError, name_ranks, users_line
from fsdp_impl.protocol import recovery
from fsdp_impl.protocol.long_waits import warning_of_a_long_wait
from fsdp_impl.protocol.schedule import ControlMessage, out_of_step


def meet(team: Team, task: str, doing: str, body: Any = None, line: str = "") -> dict[int, Any]:
    """Wait until all ranks are `doing` the same. Returns their bodies, or nothing if all are equal.

    It does not wait on the user's groups, where any collective would answer. Ranks that begin a
    pass instead are met on its channel, so nobody waits for the timeout.
    """
    if team.is_alone:
        return {}
    recovery.wait_until_wound_down()
    known = channels.get(dist.group.WORLD, {})
    within = [known[ranks] for ranks in sorted(known) if set(ranks) <= set(team.ranks)]
    message = ControlMessage((), doing, body, line)

    def talk(over: list[Channel]) -> dict[tuple[int, ...], dict[int, Any]]:
        heard = {}
        for channel in over:
            channel.wait_for(team.timeout)
            heard[channel.ranks] = _bodies(channel.exchange(message, task), message)
        return heard

    def in_use() -> list[Channel]:
        return [channel for channel in within if channel.in_use]

    with warning_of_a_long_wait(team.rank, task):
        if team.ranks in (heard := talk(used := in_use())):
            return heard[team.ranks]
        if absent := absentees(team, gone_on=lambda: in_use() != used):
            talk([channel for channel in in_use() if channel not in used])
            raise FSDPError(
                f"Cannot {task}: {name_ranks(absent)} did not make this call, or has died. Every "
                "rank that holds the model must make it"
            )
        with team.together(task):
            notes = team.exchange(message)
    return _bodies(notes, message)


def compare(channel: Channel, message: ControlMessage) -> dict[int, Any]:
    """The same for ranks that have a channel, and that are expected to come."""
    recovery.wait_until_wound_down()
    return _bodies(channel.exchange(message, message.doing), message)


def _bodies(notes: dict[int, ControlMessage], own: ControlMessage) -> dict[int, Any]:
    if any(note[:2] != own[:2] for note in notes.values()):
        raise out_of_step(notes)
    agree = all(note.body == own.body for note in notes.values())
    return {} if agree else {rank: note.body for rank, note in notes.items()}


def meet_at_users_line(mesh: DeviceMesh, doing: str, body: Any = None) -> dict[int, Any]:
    """The same for an operation on a tensor, which does not look like a collective."""
    line = users_line()
    if turns.may_meet_a_pass and _passes_talk():
        raise FSDPError(
            f"Cannot {doing}, at {line}: that takes messages, which would cross those of the "
            "thread that trains. Do it on that thread, and hand this one the result."
        )
    return meet(Team.on([mesh]), f"{doing}, at {line}", doing, body, line)


def meet_unless_trusted(mesh: DeviceMesh, doing: str) -> None:
    """Only so that a rank which goes on to a pass is noticed. A static graph's sends nothing."""
    if _passes_talk():
        meet_at_users_line(mesh, doing)


def _passes_talk() -> bool:
    return any(channel.in_use for channel in channels.get(dist.group.WORLD, {}).values())
