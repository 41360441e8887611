"""CPU ranks on one host read each other's memory, and use sockets where any of them cannot."""

import gc
import os
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fsdp_impl import FSDPError
from fsdp_impl.comm.agreement import Hops
from fsdp_impl.comm.channel import Channel
from fsdp_impl.comm.cpu import links, peer_memory
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.comm.wire import Wire
from perf.instruments import bytes_written_by
from support import wires
from support.engine import (
    LIKE_A_LARGE_MODEL,
    Block,
    Stack,
    assert_same_gradients,
    backward_both,
    batch,
    meshes,
    on_mesh,
    sharded_twins,
)

YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.skipif(
        sys.platform != "linux" or (YAMA.exists() and int(YAMA.read_text()) > 0),
        reason="this system keeps a process from reading its siblings' memory",
    ),
]


def share_sent_through_sockets(mesh=None):
    """Of the model's bytes, in a step whose gradients are those of one process."""
    model, plain = sharded_twins(mesh, lambda: Stack(block=lambda: Block(hidden=5001)))
    backward_both(model, plain)
    sent = bytes_written_by(lambda: backward_both(model, plain, 1))
    assert_same_gradients(model, plain)
    return sent / sum(param.nbytes for param in plain.parameters())


def linked_wire():
    links.link_up(mesh := DataMesh.of(None))
    return Wire(mesh.groups[0], "gloo")


@meshes
def test_weights_and_gradients_pass_through_no_socket(ranks, shape):
    assert max(on_mesh(ranks, shape, share_sent_through_sockets)) < 0.01


def forbidden(*arguments):
    raise PermissionError


OBSTACLES = {
    "switched off": lambda patch: patch.setenv("FSDP_IMPL_SHARED_MEMORY", "0"),
    "may not read": lambda patch: patch.setattr(peer_memory, "read", forbidden),
    "on another host": lambda patch: patch.setattr(links, "_path", lambda to: b"\0" + to.name),
    "in another container": lambda patch: patch.setattr(os, "getpid", lambda: 1),
}


@pytest.mark.parametrize(
    ("obstacle", "rank"), [*((name, 0) for name in OBSTACLES), ("may not read", 2)]
)
def test_an_obstacle_on_one_rank_sends_all_through_sockets(ranks, obstacle, rank):
    def body():
        with pytest.MonkeyPatch.context() as patch:
            if dist.get_rank() == rank:
                OBSTACLES[obstacle](patch)
            linked_wire()
        return share_sent_through_sockets()

    assert min(ranks(3, body)) > 1


def test_a_send_ends_while_the_receiver_waits_in_a_collective_of_the_users(ranks):
    def body():
        wire, values = linked_wire(), torch.arange(1 << 20) * (dist.get_rank() == 0)
        if dist.get_rank() == 0:
            wire.exchange([(1, values)], [])[0].wait()
            values.zero_()
            dist.barrier()
        else:
            [work] = wire.exchange([], [(0, values)])
            dist.barrier()
            work.wait()
            assert torch.equal(values, torch.arange(1 << 20))

    ranks(2, body)


def test_more_messages_than_one_system_call_or_the_socket_takes(ranks):
    def body():
        wire, peer, count = linked_wire(), 1 - dist.get_rank(), 30_000
        ours, theirs = torch.arange(count) + dist.get_rank(), torch.zeros(count, dtype=torch.int64)
        sends, receives = ([(peer, one) for one in each.split(1)] for each in (ours, theirs))
        wire.exchange(sends, receives)[0].wait()
        assert torch.equal(theirs, torch.arange(count) + peer)

    ranks(2, body)


def test_a_message_of_another_size_is_an_error_on_both_sides(ranks):
    def body():
        wire, peer = linked_wire(), 1 - dist.get_rank()
        room = torch.zeros(4 + peer)
        with pytest.raises(dist.DistNetworkError, match="broke"):
            wire.exchange([(peer, torch.ones(4))], [(peer, room)])[0].wait()

    ranks(2, body)


@pytest.mark.slow
def test_a_message_of_over_two_gibibytes():
    source = torch.arange((1 << 28) + 1000)
    target = torch.zeros_like(source)
    spans = ([(t.data_ptr(), t.nbytes) for t in (all_[:3], all_[3:])] for all_ in (source, target))
    peer_memory.read(os.getpid(), *spans)
    assert torch.equal(source, target)


@pytest.mark.parametrize("fate", ["dies", "stalls"])
def test_a_peer_that_is_lost_in_a_forward_is_named(ranks, fate):
    def body():
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        model, _ = sharded_twins()
        model(batch(0))
        if dist.get_rank() == 1:
            end = {"dies": lambda: os._exit(0), "stalls": lambda: time.sleep(60)}[fate]
            model.blocks[0].register_forward_hook(lambda *_: end())
        with pytest.raises(FSDPError, match=r"(?s)waited to gather blocks.*rank 1: no answer"):
            model(batch(0))
        raise RuntimeError("noticed")

    outcomes = ranks.outcomes(2, body, group_timeout=2, stop_on_failure=fate == "stalls")
    assert "noticed" in str(outcomes[0])


def test_ranks_that_agree_send_no_control_message_through_gloo(ranks):
    def body():
        channel = Channel.of(DataMesh.of(None))
        assert channel.exchange(dist.get_rank()) == {rank: rank for rank in range(5)}
        Hops._pass_on = forbidden
        channel.wait_for(timedelta(days=365))
        assert channel.exchange("the same") == {}
        assert channel.largest(dist.get_rank(), -dist.get_rank()) == [4, 0]  # over two hops

    ranks(5, body)


@pytest.mark.parametrize("shared", ["0", "1"])
def test_a_rank_that_comes_after_the_timeout_does_not_go_on_alone(ranks, shared):
    def body():
        os.environ["FSDP_IMPL_SHARED_MEMORY"] = shared
        channel, store = Channel.of(DataMesh.of(None)), dist.group.WORLD.get_group_store()
        channel.exchange("on time")
        channel.wait_for(timedelta(seconds=0.5))
        if dist.get_rank() == 1:
            store.wait(["gave up"])
        with pytest.raises(FSDPError, match=r"did not arrive within 0\.5 s"):
            channel.exchange("late")
        store.set("gave up", "")
        dist.barrier()

    ranks(2, body)


def test_the_links_end_with_their_group(ranks):
    def body():
        group = dist.new_group()
        links.link_up(DataMesh.of(DeviceMesh.from_group(group, "cpu")))
        [thread] = [each for each in threading.enumerate() if each.name == "fsdp_impl link"]
        dist.destroy_process_group(group)
        del group
        gc.collect()
        thread.join(10)
        assert not thread.is_alive()

    ranks(2, body)
