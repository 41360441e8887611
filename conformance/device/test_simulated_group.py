"""The simulated device's process group keeps the rules of torch's ProcessGroupNCCL."""

import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.accelerator import max_memory_reserved, memory_allocated, memory_reserved
from torch.distributed import fsdp
from torch.utils._python_dispatch import TorchDispatchMode

from support.device import current_stream
from support.engine import batch, train_both, twins

pytestmark = [pytest.mark.sim_only, pytest.mark.quick]

BLOCK = 512  # the bytes that a small tensor takes


def wait_until_told(words):
    dist.group.WORLD.get_group_store().wait([words])


def tell(words):
    dist.group.WORLD.get_group_store().set(words, "")


def swap(outgoing, incoming):
    peer = 1 - dist.get_rank()
    calls = [dist.P2POp(dist.isend, outgoing, peer), dist.P2POp(dist.irecv, incoming, peer)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()


def fsdp2_twins():
    model, plain = twins()
    for unit in (*model.blocks, model):
        fsdp.fully_shard(unit)
    return model, plain


# Streams


def test_a_synchronous_call_returns_no_work_and_holds_no_tensor(ranks):
    def body():
        group, options = dist.group.WORLD, dist.AllreduceOptions()
        options.asyncOp = False
        assert group.allreduce([torch.ones(3)], options) is None
        assert memory_allocated() == 0
        group._start_coalescing(device := torch.get_default_device())
        group.allreduce([torch.ones(3)], options)
        assert group._end_coalescing(device) is None
        work = dist.all_gather_into_tensor(torch.empty(6), torch.ones(3), async_op=True)
        assert memory_allocated() == 2 * BLOCK
        work.wait()
        assert memory_allocated() == BLOCK  # its result

    ranks(2, body)


@pytest.mark.parametrize("async_op", [False, True])
def test_the_host_and_other_streams_go_on_while_a_peer_is_late(ranks, async_op):
    def body():
        piece, whole, side = torch.ones(2) + dist.get_rank(), torch.empty(4), torch.Stream()
        if dist.get_rank() == 1:
            wait_until_told("went on")
        side.wait_stream(current_stream())
        with side:
            work = dist.all_gather_into_tensor(whole, piece, async_op=async_op)
            if async_op:
                work.wait()
            pairs = torch.view_as_complex(whole.view(2, 2))  # views launch no kernel
        assert torch.ones(3).sum().item() == 3
        gathered = side.record_event()
        current_stream().wait_event(gathered)
        if dist.get_rank() == 0:
            assert [gathered.query(), gathered.query(), side.query(), side.query()] == [False] * 4
            tell("went on")
        return (pairs * 2).tolist()

    assert ranks(2, body, group_timeout=5 * ranks.short_timeout) == [[2 + 2j, 4 + 4j]] * 2


def test_a_buffer_that_is_freed_and_used_again_on_the_calls_stream_is_sent_unspoiled(ranks):
    def body():
        if dist.get_rank() == 1:
            wait_until_told("allocated")
        dist.all_gather_into_tensor(whole := torch.empty(2), torch.ones(1))
        again = torch.empty(1)
        assert memory_reserved() == 2 * BLOCK
        tell("allocated")
        return whole.tolist(), again.isnan().item()

    assert ranks(2, body, group_timeout=5 * ranks.short_timeout) == [([1, 1], True)] * 2


def test_calls_follow_each_other_on_one_group_or_on_one_stream(ranks):
    def body():
        pairs = [dist.new_group(pair) for pair in ([0, 1], [2, 3], [0, 2], [1, 3])]
        row, column = pairs[dist.get_rank() // 2], pairs[2 + dist.get_rank() % 2]
        x = torch.ones(1)
        if dist.get_rank() == 3:
            wait_until_told("issued")
        dist.all_reduce(x, group=row)
        with torch.Stream():
            dist.all_reduce(x, group=row)
            dist.all_reduce(x, group=column)
            if dist.get_rank() == 2:
                tell("issued")
            return x.item()

    assert ranks(4, body, timeout=60) == [8] * 4


@pytest.mark.parametrize(
    "ending", ["dist.destroy_process_group(); os._exit(0)", ""], ids=["destroys", "exits"]
)
def test_a_rank_that_ends_finishes_its_last_call(tmp_path, ending):
    script = f"""
import os, sys, time, torch, torch.distributed as dist
from datetime import timedelta
rank = int(sys.argv[1])
store = dist.FileStore({str(tmp_path / "store")!r}, 2)
torch.sim.set_device(rank)
dist.init_process_group("simccl", None, timedelta(seconds=30), 2, rank, store)
time.sleep(2 * rank)
dist.all_reduce(x := torch.ones(1, device="sim"))
assert rank == 0 or x.item() == 2
{ending}
"""
    environ = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    started = [subprocess.Popen([sys.executable, "-c", script, rank], env=environ) for rank in "01"]
    assert [process.wait() for process in started] == [0, 0]


# Priorities


def test_each_call_is_listed_with_the_priority_of_its_stream(ranks):
    def body():
        os.environ["TORCH_NCCL_HIGH_PRIORITY"] = "1"
        urgent, x, y = dist.new_group(), torch.ones(2), torch.ones(2)
        with torch.sim.Activity() as activity:
            dist.all_reduce(x)
            with torch.Stream(x.device, priority=-1):
                dist.all_to_all_single(y, x)
                dist.all_reduce(x, async_op=True).wait()
                swap(x, y)
            dist.all_reduce(torch.ones(2), group=urgent, async_op=True).wait()
        return activity.collectives

    names = ["all_reduce", "all_to_all", "all_reduce", "send", "recv", "all_reduce"]
    assert ranks(2, body) == [list(zip(names, [0, -1, 0, 0, 0, -1], strict=True))] * 2


def test_fsdp2_gathers_and_reduces_at_high_priority(ranks):
    def body():
        model, _ = fsdp2_twins()
        with torch.sim.Activity() as activity:
            model(batch(0)).sum().backward()
        return set(activity.collectives)

    assert ranks(2, body) == [{("all_gather", -1), ("reduce_scatter", -1)}] * 2


# Memory


def test_record_stream_holds_a_freed_block_until_the_host_has_seen_that_stream_pass(ranks):
    def body():
        x, side = torch.ones(3), torch.Stream()
        address = x.data_ptr()
        side.wait_stream(current_stream())
        with side:
            x.zero_()
        x.record_stream(side)
        del x
        current_stream().wait_stream(side)
        other = torch.empty(3)
        assert other.data_ptr() != address
        side.synchronize()
        assert torch.empty(3).data_ptr() == address
        free, capacity = torch.accelerator.get_memory_info()
        assert memory_reserved() == capacity - free == 2 * BLOCK
        torch.accelerator.empty_cache()
        assert (memory_reserved(), max_memory_reserved()) == (BLOCK, 2 * BLOCK)
        torch.accelerator.reset_peak_memory_stats()
        assert max_memory_reserved() == BLOCK

    ranks(1, body)


def swap_and_wait_on_the_host(outgoing, incoming):
    swap(outgoing, incoming)
    current_stream().synchronize()


def all_to_all(outgoing, incoming):
    dist.all_to_all_single(incoming, outgoing)


def asynchronous_all_to_all(outgoing, incoming):
    dist.all_to_all_single(incoming, outgoing, async_op=True).wait()


@pytest.mark.parametrize(
    ("exchange", "blocks"),
    [(swap, 20), (swap_and_wait_on_the_host, 2), (all_to_all, 2), (asynchronous_all_to_all, 2)],
)
def test_only_sends_and_receives_reserve_more_while_the_host_runs_ahead(ranks, exchange, blocks):
    def body():
        for _ in range(10):
            exchange(torch.ones(4), torch.empty(4))
        return memory_allocated(), max_memory_reserved()

    assert ranks(2, body) == [(0, blocks * BLOCK)] * 2


def test_the_groups_allocator_has_a_pool_of_its_own(ranks):
    def body():
        device = torch.get_default_device()
        backend = dist.group.WORLD._get_backend(device)
        assert backend.supports_tensor_alloc(device)
        ours = backend.allocate_tensor(6, dtype=torch.int16, device=device)
        assert (ours.shape, ours.dtype, ours.device) == ((6,), torch.int16, device)
        assert torch.sim.is_from_group_allocator(ours[2:])
        address = ours.data_ptr()
        del ours
        other = torch.empty(6)
        assert other.data_ptr() != address and not torch.sim.is_from_group_allocator(other)
        assert not torch.sim.is_from_group_allocator(other.cpu())
        assert backend.allocate_tensor(6, dtype=torch.int16, device=device).data_ptr() == address
        with pytest.raises(ValueError, match="on the device"):
            backend.allocate_tensor(6, dtype=torch.int16, device=torch.device("cpu"))

    ranks(1, body)


@pytest.mark.parametrize("enabled", [False, True])
def test_fsdp2_takes_its_buffers_from_the_groups_allocator_if_told_to(ranks, enabled):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation.namespace == "c10d":
                self.seen |= {torch.sim.is_from_group_allocator(tensor) for tensor in args[:2]}
            return operation(*args, **kwargs or {})

    def body():
        model, plain = fsdp2_twins()
        for unit in (*model.blocks, model):
            unit.set_allocate_memory_from_process_group_for_comm(enabled)
        train_both(model, plain)
        with Watching() as mode:
            mode.seen = set()
            model(batch(0)).sum().backward()
        return mode.seen

    assert ranks(2, body) == [{enabled}] * 2


# The watchdog


@pytest.mark.parametrize("fate", ["dies", "stalls"])
def test_a_lost_peer_raises_nothing_and_the_watchdog_ends_the_process(ranks, capfd, fate):
    def body():
        dist.barrier()
        if dist.get_rank() == 1:
            time.sleep(60) if fate == "stalls" else os._exit(3)
        backend = dist.group.WORLD._get_backend(torch.get_default_device())
        backend._set_default_timeout(timedelta(seconds=2))
        dist.all_reduce(torch.ones(3), async_op=True).wait()
        time.sleep(1)
        print("the host went on")
        time.sleep(60)

    survivor, _ = ranks.outcomes(2, body, timeout=30, stop_on_failure=fate == "stalls")
    assert (survivor.status, survivor.exit_code) == ("died", -signal.SIGABRT)
    printed = capfd.readouterr()
    assert "the host went on" in printed.out
    assert "Watchdog: all_reduce on rank 0 of group 0 did not end within 2000 ms" in printed.err
