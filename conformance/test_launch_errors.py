"""Errors and interrupts while an operation is handed to the backend, and changed timeouts."""

import os
import signal
import sys
import time
from contextlib import contextmanager
from datetime import timedelta
from itertools import count

import pytest
import torch
import torch.distributed as dist

from fsdp_impl import FSDPError, clip_grad_norm_
from fsdp_impl.comm.wire import Wire
from support import wires
from support.engine import (
    LIKE_A_LARGE_MODEL,
    TRANSPORTS,
    backward_both,
    batch,
    make_mesh,
    sharded_twins,
    train_both,
)

# Of ProcessGroup, in every supported torch.
METHODS = [name for name in dir(dist.ProcessGroup) if name.strip("_").startswith(("all", "red"))]


def failing_once(error, after=0, methods=(*METHODS, "send", "recv")):
    """Have a call into any process group raise, once `after` calls have gone through."""
    calls = iter(range(10**6))

    def failing(real):
        def method(*arguments, **options):
            if next(calls) == after:
                raise error
            return real(*arguments, **options)

        return method

    for name in methods:
        setattr(dist.ProcessGroup, name, failing(getattr(dist.ProcessGroup, name)))


def large_twins(transport, mesh=None):
    os.environ["FSDP_IMPL_TRANSPORT"] = transport
    os.environ["FSDP_IMPL_SHARED_MEMORY"] = "0"  # the errors are planted in the process group
    wires.use_sizes(LIKE_A_LARGE_MODEL)
    return sharded_twins(mesh)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.quick
def test_an_error_at_a_launch_is_not_taken_for_a_dead_rank(ranks, transport):
    def body():
        model, plain = large_twins(transport)
        if mine := dist.get_rank() == 0:
            failing_once(RuntimeError("invalid device ordinal"))
        with pytest.raises(RuntimeError) as caught:
            model(batch(0))
        assert ("invalid device ordinal" if mine else "early on rank 0") in str(caught.value)
        assert "died" not in str(caught.value)
        train_both(model, plain)

    ranks(2, body, group_timeout=5 * ranks.short_timeout)


def test_an_error_in_clipping_or_sharding_is_not_taken_for_a_dead_rank(ranks):
    def body():
        model, plain = sharded_twins()
        backward_both(model, plain)
        for action in lambda: clip_grad_norm_(model.parameters(), 1), sharded_twins:
            failing_once(RuntimeError("invalid device ordinal"))
            with pytest.raises(RuntimeError, match=r"^invalid device ordinal"):
                action()

    ranks(2, body)


def test_an_operation_that_was_sent_in_part_is_never_sent_again(ranks):
    """Its second stage fails here, when the first has changed what there is to send."""

    def body():
        model, _ = large_twins("collective", make_mesh((2, 2)))
        loss = model(batch(0)).sum()
        failing_once(RuntimeError("planted"), methods=["allreduce", "allreduce_coalesced"])
        with pytest.raises(RuntimeError, match="planted"):
            loss.backward()
        with pytest.raises(FSDPError, match=r"restart the job.*planted"):
            model(batch(0))

    ranks(4, body, group_timeout=ranks.short_timeout)


@contextmanager
def interrupted_at(line):
    """As Ctrl-C would, before so many more lines of Python have run."""
    lines = count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


@pytest.mark.parametrize("primitive", ["exchange", "all_gather", "reduce_scatter", "all_reduce"])
def test_an_interrupt_anywhere_in_a_launch_leaves_the_users_group_working(ranks, primitive):
    def body():
        wire, peer = Wire(dist.group.WORLD, dist.get_backend()), 1 - dist.get_rank()
        wholes, pieces = ([torch.ones(size) for _ in range(3)] for size in (4, 2))
        arguments = {
            "exchange": ([(peer, t) for t in wholes], [(peer, t.clone()) for t in wholes]),
            "reduce_scatter": (pieces, wholes),
        }.get(primitive, (wholes,))
        one, total, works, errors = torch.ones(1), torch.ones(1), None, []
        device = torch.get_default_device()
        torch.set_default_device(None)  # its mode would add many lines, all alike
        for line in count():
            try:
                with interrupted_at(line):
                    works = getattr(wire, primitive)(*arguments)
                break
            except KeyboardInterrupt as error:
                errors.append(error)  # its frames keep what was sent alive
            dist.all_reduce(total.copy_(one))
            assert total.item() == 2, line
        for work in works:
            work.wait()
        assert len(errors) > 10 and total.device == device

    ranks(2, body, group_timeout=ranks.short_timeout)


def set_timeout(seconds):
    backend = dist.group.WORLD._get_backend(torch.get_default_device())
    backend._set_default_timeout(timedelta(seconds=seconds))


def test_a_timeout_that_is_lengthened_later_holds(ranks):
    def body():
        model, plain = sharded_twins()
        backward_both(model, plain)
        set_timeout(300)
        time.sleep((ranks.short_timeout + 1) * dist.get_rank())
        train_both(model, plain, steps=1)

    ranks(2, body, group_timeout=ranks.short_timeout)


@pytest.mark.parametrize("stalls", ["between passes", *TRANSPORTS])
def test_a_timeout_that_is_shortened_later_holds(ranks, capfd, stalls):
    if ranks.device == "cuda" and ranks.native(2) == 2 and stalls in TRANSPORTS:
        pytest.skip("the host runs ahead, so its own timeout races with NCCL's watchdog")

    def body():
        model, plain = large_twins(stalls if stalls in TRANSPORTS else "collective")
        backward_both(model, plain)
        store = dist.group.WORLD.get_group_store()

        def stall(*_):
            store.wait(["given up"])
            os._exit(0)

        dist.barrier()
        set_timeout(1)
        if dist.get_rank() == 1:
            model.blocks[0].register_forward_hook(stall) if stalls in TRANSPORTS else stall()
        with pytest.raises(FSDPError, match="did not arrive within 1 s"):
            model(batch(0))
        store.set("given up", "")

    # Between passes it waits for a control message, and in a pass for the device's backend.
    watchdog = ranks.device == "sim" and stalls in TRANSPORTS
    outcome = ranks.outcomes(2, body, timeout=60, stop_on_failure=watchdog)[0]
    if watchdog:
        assert outcome.exit_code == -signal.SIGABRT, outcome.stack
        assert "on rank 0 of group 0 did not end within 1000 ms" in capfd.readouterr().err
    else:
        assert outcome.status == "returned", outcome.stack
