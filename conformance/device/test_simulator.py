"""The simulated device behaves like a GPU, passes sound programs, and catches planted faults."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp

from fsdp_impl import CPUOffloadPolicy
from fsdp_impl.comm.wire import Wire
from support import wires
from support.device import current_stream
from support.engine import (
    LIKE_A_LARGE_MODEL,
    batch,
    meshes,
    on_mesh,
    sharded_twins,
    train_both,
    twins,
)

pytestmark = [pytest.mark.sim_only, pytest.mark.quick]


def test_the_backward_has_a_thread_of_its_own_and_follows_the_forwards_streams(ranks):
    def body():
        seen, side, x = [], torch.Stream(), torch.ones(2, requires_grad=True)
        side.wait_stream(current_stream())
        with side:
            y = x * 2
        y.grad_fn.register_hook(lambda *_: seen.append((threading.get_ident(), current_stream())))
        current_stream().wait_stream(side)
        y.sum().backward()
        [(thread, stream)] = seen
        assert thread != threading.get_ident() and stream == side != current_stream()

    ranks(1, body)


def test_a_freed_block_is_used_again_on_its_own_stream_alone(ranks):
    def body():
        address = torch.ones(100).data_ptr()
        with torch.Stream():
            assert torch.empty(100).data_ptr() != address
        again = torch.empty(100)
        assert again.data_ptr() == address and again.isnan().all()
        assert torch.accelerator.memory_allocated() == 512

    ranks(1, body)


def test_the_group_and_the_kernels_refuse_host_tensors(ranks):
    def body():
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(2, device="cpu"))
        with pytest.raises(RuntimeError, match="same device"):
            torch.ones(2) + torch.ones(2, device="cpu")

    ranks(1, body)


def test_a_reduction_to_one_rank_leaves_the_others_alone(ranks):
    def body():
        dist.reduce(x := torch.ones(2) + dist.get_rank(), dst=1)
        return x.tolist()

    assert ranks(2, body) == [[1, 1], [3, 3]]


def test_each_way_to_wait_is_counted_once(ranks):
    def body():
        x, pageable = torch.ones(4), torch.ones(4, device="cpu")
        pinned = pageable.pin_memory()
        waiting = [
            x[0].item,
            x.cpu,
            x.tolist,
            x.nonzero,
            x.view(2, 2).svd,
            lambda: x.masked_select(x > 0),
            lambda: bool(x.any()),
            lambda: torch.tensor([1.0]),
            lambda: x.copy_(pageable, non_blocking=True),
            lambda: current_stream().record_event().synchronize(),
            torch.sim.synchronize,
            dist.barrier,
        ]
        not_waiting = [
            x.sum,
            lambda: x.copy_(pinned, non_blocking=True),
            lambda: x.to("cpu", non_blocking=True),
            lambda: dist.all_reduce(x),
        ]
        for actions, count in ((waiting, 1), (not_waiting, 0)):
            for number, action in enumerate(actions):
                with torch.sim.Activity() as activity:
                    action()
                assert len(activity.waits) == count, (number, activity.waits)

    ranks(1, body)


@meshes
def test_fsdp2_raises_no_alarm(ranks, shape):
    def body(mesh):
        for options in {}, {"offload_policy": CPUOffloadPolicy()}:
            model, plain = twins()
            for unit in (*model.blocks, model):
                fsdp.fully_shard(unit, mesh=mesh, **options)
            train_both(model, plain)

    on_mesh(ranks, shape, body)


# Each program is sound, unless it is told to leave one precaution out.


def read_after_a_write(sound):
    x, side = torch.ones(3), torch.Stream()
    if sound:
        side.wait_stream(current_stream())
    with side:
        x.sum()


def read_running_statistics_too_early(sound):
    norm, x, side = torch.nn.BatchNorm1d(3), torch.ones(2, 3), torch.Stream()
    side.wait_stream(current_stream())
    norm(x)
    if sound:
        side.wait_stream(current_stream())
    with side:
        norm.running_mean.sum()


def write_after_a_read(sound):
    x, side = torch.ones(3), torch.Stream()
    side.wait_stream(current_stream())
    with side:
        x.sum()
    if sound:
        side.record_event().wait()
    x.zero_()


def free_while_another_stream_reads(sound):
    x, side = torch.ones(3), torch.Stream()
    side.wait_stream(current_stream())
    with side:
        x.sum()
    if sound:
        x.record_stream(side)
    del x
    torch.zeros(5000)


def wait_for_a_collective_on_another_stream(sound):
    work = dist.all_reduce(x := torch.ones(3), async_op=True)
    with current_stream() if sound else torch.Stream():
        work.wait()
    x.sum()


def read_what_a_collective_writes_on_another_stream(sound):
    x, side = torch.ones(3), torch.Stream()
    side.wait_stream(current_stream())
    with side:
        dist.all_reduce(x)
    if sound:
        side.record_event().wait()
    x.sum()


def free_what_a_collective_reads_on_another_stream(sound):
    piece, whole, side = torch.ones(3), torch.empty(6), torch.Stream()
    side.wait_stream(current_stream())
    with side:
        dist.all_gather_into_tensor(whole, piece)
    if sound:
        side.record_event().wait()
    del piece
    torch.zeros(5000)


def read_a_pinned_copy_at_once(sound):
    copy = torch.ones(3).to("cpu", non_blocking=True)
    if sound:
        current_stream().synchronize()
    copy.tolist()


def change_pinned_memory_during_its_copy(sound):
    source = torch.ones(3, device="cpu").pin_memory()
    source.to("sim", non_blocking=True)
    if sound:
        current_stream().synchronize()
    source.add_(1)


def send_and_receive(sound):
    peer = 1 - dist.get_rank()
    calls = [(dist.isend, torch.ones(3), peer), (dist.irecv, torch.ones(3), peer)]
    if sound:
        works = dist.batch_isend_irecv([dist.P2POp(*call) for call in calls])
    else:
        works = [call(*arguments) for call, *arguments in calls]
    for work in works:
        work.wait()


def collectives_in_each_ranks_order(sound):
    tensors = [torch.ones(3), torch.ones(4)]
    for tensor in tensors[:: 1 if sound or dist.get_rank() else -1]:
        dist.all_reduce(tensor)
    torch.sim.synchronize()


def a_second_thread_on_the_communicator(sound):
    x = torch.ones(3)
    with ThreadPoolExecutor(1) as thread:
        with dist._coalescing_manager(device=x.device):
            if not sound:
                thread.submit(dist.broadcast, x, 0).exception()
            dist.broadcast(x, 0)
        thread.submit(dist.broadcast, x, 0).result()


def train(**options):
    wires.use_sizes(LIKE_A_LARGE_MODEL)
    train_both(*sharded_twins(**options))


def the_engine_drops_a_wait(sound):
    class Faulty(Wire):
        def all_gather(self, wholes):
            return super().all_gather(wholes)[:sound]

    wires.use(wire=Faulty)
    train()


def the_engine_frees_a_buffer_in_flight(sound):
    class Faulty(Wire):
        def reduce_scatter(self, pieces, wholes):
            copies = [whole.clone() for whole in wholes]
            works = super().reduce_scatter(pieces, copies)
            for copy in () if sound else copies:
                copy.untyped_storage().resize_(0)
            return works

    wires.use(wire=Faulty)
    train()


def the_engine_copies_on_the_wrong_stream(sound):
    class Faulty(Wire):
        def all_gather(self, wholes):
            side.wait_stream(current_stream())
            with side:
                for piece in map(self.piece, wholes):
                    piece.copy_(piece.clone())
            if sound:
                current_stream().wait_stream(side)
            return super().all_gather(wholes)

    side = torch.Stream()
    wires.use(wire=Faulty)
    train()


MAIN, GROUP = "the default stream", "the stream of group"
FAULTS = {
    read_after_a_write: ["reads buffer 1 (Float[3]", "on stream 1", f"wrote on {MAIN}"],
    read_running_statistics_too_early: ["on stream 1", f"batch_norm wrote on {MAIN}"],
    write_after_a_read: ["writes buffer 1 (Float[3]", f"on {MAIN}", "read on stream 1"],
    free_while_another_stream_reads: [f"on {MAIN}", "that of buffer 1 (", "read on stream 1"],
    wait_for_a_collective_on_another_stream: [f"on {MAIN}", f"all_reduce wrote on {GROUP}"],
    read_what_a_collective_writes_on_another_stream: [f"on {MAIN}", "all_reduce wrote on stream 1"],
    free_what_a_collective_reads_on_another_stream: ["was freed", "all_gather read on stream 1"],
    read_a_pinned_copy_at_once: ["reads pinned buffer", "on the host", f"wrote on {MAIN}"],
    change_pinned_memory_during_its_copy: ["add_ writes pinned buffer", f"read on {MAIN}"],
    send_and_receive: ["Unbatched"],
    collectives_in_each_ranks_order: ["Mismatch", "Float[3]", "Float[4]"],
    a_second_thread_on_the_communicator: ["Two threads"],
    the_engine_drops_a_wait: ["reads buffer", f"on {MAIN}", "all_gather wrote on stream"],
    the_engine_frees_a_buffer_in_flight: ["was freed", "reduce_scatter read on stream"],
    the_engine_copies_on_the_wrong_stream: ["all_gather reads", "copy_ wrote on stream 1"],
}


@pytest.mark.parametrize("program", FAULTS, ids=lambda program: program.__name__)
def test_a_planted_fault_is_named_even_if_its_error_is_swallowed(ranks, findings, program):
    def swallowing():
        with suppress(RuntimeError):
            program(sound=False)

    ranks(2, program, sound=True)
    assert findings.take() == []
    ranks.outcomes(2, swallowing, group_timeout=ranks.short_timeout)
    first, *_ = findings.take()
    assert [words for words in FAULTS[program] if words not in first] == [], first


def test_a_hidden_item_in_a_backward_is_counted(ranks):
    def body(planted):
        os.environ["FSDP_IMPL_TRANSPORT"] = "collective"

        class Peeking(Wire):
            def reduce_scatter(self, pieces, wholes):
                assert not planted or wholes[0].isfinite().all().item()
                return super().reduce_scatter(pieces, wholes)

        wires.use(wire=Peeking)
        loss = sharded_twins()[0](batch(0)).sum()
        with torch.sim.Activity() as activity:
            loss.backward()
        return activity.waits

    assert ranks(2, body, False) == [[]] * 2
    assert ranks(2, body, True) == [["aten::_local_scalar_dense"]] * 2
