"""The order and size of a step's messages, and what is held in memory meanwhile."""

import os
import weakref

import pytest
import torch
import torch.distributed as dist

from fsdp_impl import MixedPrecision
from fsdp_impl.comm.channel import Channel
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.comm.wire import Wire
from fsdp_impl.protocol.schedule import PendingOp
from support import wires
from support.engine import (
    LIKE_A_LARGE_MODEL,
    TRANSPORTS,
    assert_expected_inline,
    batch,
    on_mesh,
    sharded_twins,
)
from support.wires import recording


def trace(mesh, transport, sizes, options):
    """The second step on the first rank, when the plan is known."""
    os.environ["FSDP_IMPL_TRANSPORT"] = transport
    wires.use_sizes(sizes, split=0 if options.pop("halves", False) else 1 << 20)
    model, _ = sharded_twins(mesh, dtype=torch.float32, **options)
    model(batch(0, torch.float32)).sum().backward()
    with recording() as log, pytest.MonkeyPatch.context() as patch:
        resume, exchange = PendingOp._resume, (channel := wires.channel_of(model)).exchange

        def named(pending):
            start = len(log)
            resume(pending)
            what = f"{pending.op.action} {pending._subject}"
            log[start:] = [f"{what}: {call} {nbytes}" for call, nbytes in log[start:]]
            log.extend([f"{what}: done"] * pending.done)

        patch.setattr(PendingOp, "_resume", named)
        channel.exchange = lambda note, doing: log.append(f"[{doing}]") or exchange(note, doing)
        for index, block in enumerate(model.blocks):
            block.register_forward_hook(lambda *_, i=index: log.append(f"  compute blocks.{i}"))
        model(batch(1, torch.float32)).sum().backward()
    return "\n".join(log)


def step_on(ranks, shape, transport, sizes=LIKE_A_LARGE_MODEL, **options):
    return on_mesh(ranks, shape, trace, transport, sizes, options)[0]


def test_direct_with_prefetch_and_overlap(ranks):
    assert_expected_inline(
        step_on(ranks, (2,), "direct"),
        """\
[start a forward of Stack]
gather Stack: exchange [112, 48]
gather blocks.0: exchange [140, 160, 68]
gather Stack: done
gather blocks.1: exchange [140, 160, 68]
gather blocks.0: done
  compute blocks.0
gather blocks.2: exchange [140, 160, 68]
gather blocks.1: done
  compute blocks.1
gather blocks.2: done
  compute blocks.2
[finish a forward of Stack]
[start a backward of Stack]
gather blocks.1: exchange [140, 160, 68]
reduce blocks.2: exchange [140, 120, 68]
gather blocks.1: done
gather blocks.0: exchange [140, 160, 68]
reduce blocks.2: done
reduce blocks.1: exchange [140, 120, 68]
gather blocks.0: done
reduce blocks.1: done
reduce blocks.0: exchange [140, 120, 68]
reduce blocks.0: done
reduce Stack: exchange [84, 48]
[finish a backward of Stack]
reduce Stack: done""",
    )


def test_half_of_a_large_unit_is_reduced_while_the_other_is_computed(ranks):
    backward = step_on(ranks, (2,), "direct", halves=True).partition("backward of Stack]\n")[2]
    assert_expected_inline(
        backward,
        """\
gather blocks.1, second half: exchange [160]
gather blocks.1: exchange [140, 68]
reduce blocks.2, second half: exchange [120]
reduce blocks.2, second half: done
reduce blocks.2: exchange [140, 68]
gather blocks.1, second half: done
gather blocks.0, second half: exchange [160]
gather blocks.0: exchange [140, 68]
reduce blocks.2: done
reduce blocks.1, second half: exchange [120]
gather blocks.1: done
reduce blocks.1, second half: done
reduce blocks.1: exchange [140, 68]
gather blocks.0, second half: done
reduce blocks.1: done
reduce blocks.0, second half: exchange [120]
gather blocks.0: done
reduce blocks.0, second half: done
reduce blocks.0: exchange [140, 68]
reduce blocks.0: done
reduce Stack: exchange [84, 48]
[finish a backward of Stack]
reduce Stack: done""",
    )


def test_collective_on_hsdp(ranks):
    assert_expected_inline(
        step_on(ranks, (2, 2), "collective", reshard_after_forward=False),
        """\
[start a forward of Stack]
gather Stack: all_gather [224, 96]
gather blocks.0: all_gather [320, 416]
gather Stack: done
gather blocks.1: all_gather [320, 416]
gather blocks.0: done
  compute blocks.0
gather blocks.2: all_gather [320, 416]
gather blocks.1: done
  compute blocks.1
gather blocks.2: done
  compute blocks.2
[finish a forward of Stack]
[start a backward of Stack]
reduce blocks.2: reduce_scatter [320, 416]
reduce blocks.2: all_reduce [160, 208]
reduce blocks.1: reduce_scatter [320, 416]
reduce blocks.1: all_reduce [160, 208]
reduce blocks.0: reduce_scatter [320, 416]
reduce blocks.2: done
reduce blocks.0: all_reduce [160, 208]
reduce Stack: reduce_scatter [224, 96]
[finish a backward of Stack]
reduce blocks.1: done
reduce blocks.0: done
reduce Stack: all_reduce [112, 48]
reduce Stack: done""",
    )


def test_small_units_share_messages_and_bf16_travels_as_bf16(ranks):
    policy = MixedPrecision(torch.bfloat16, torch.float32)
    assert_expected_inline(
        step_on(ranks, (2,), "direct", None, mp_policy=policy),
        """\
[start a forward of Stack]
gather Stack to blocks.2: exchange [632]
gather Stack to blocks.2: done
  compute blocks.0
  compute blocks.1
  compute blocks.2
[finish a forward of Stack]
[start a backward of Stack]
reduce Stack to blocks.2: exchange [632]
[finish a backward of Stack]
reduce Stack to blocks.2: done""",
    )


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_an_integer_reshard_regathers_among_neighbours(ranks, transport):
    def body(mesh):
        class Spy(Wire):
            def exchange(self, sends, receives):
                peers.update(dist.get_global_rank(self.group, peer) for peer, _ in sends)
                return super().exchange(sends, receives)

            def all_gather(self, wholes):
                peers.update({*dist.get_process_group_ranks(self.group)} - {dist.get_rank()})
                return super().all_gather(wholes)

        peers, os.environ["FSDP_IMPL_TRANSPORT"] = set(), transport
        wires.use(wire=Spy)
        model, _ = sharded_twins(mesh, reshard_after_forward=2)
        model.requires_grad_(False)
        loss = model(batch(0).requires_grad_()).sum()
        peers.clear()
        loss.backward()
        return peers

    assert on_mesh(ranks, (4,), body) == [{1}, {0}, {3}, {2}]


def test_a_repeated_unit_is_prefetched_one_call_ahead(ranks):
    def body():
        model, _ = sharded_twins(reshard_after_forward=True)
        for _ in range(2):
            with recording() as log:
                launched = []
                hook = model.blocks[0].register_forward_hook(lambda *_: launched.append(len(log)))  # noqa: B023
                model(batch(0), route=[0] * 5)
                hook.remove()
        return launched

    assert ranks(2, body)[0] == [3, 4, 5, 6, 6]


def test_a_static_graph_exchanges_nothing(ranks):
    def body():
        model, _ = sharded_twins()
        model.set_static_graph()
        wires.channel_of(model).exchange = None
        for _ in range(2):
            model(batch(0)).sum().backward()
        return all(param.grad is not None for param in model.parameters())

    assert all(ranks(2, body))


def test_large_parameters_are_received_and_reduced_in_place(ranks):
    def body():
        os.environ["FSDP_IMPL_TRANSPORT"] = "direct"
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        sent, received, seen = [], [], []

        class Spy(Wire):
            def exchange(self, sends, receives):
                sent.extend(tensor for _, tensor in sends)
                received.extend(tensor for _, tensor in receives)
                return super().exchange(sends, receives)

        wires.use(wire=Spy)
        model, _ = sharded_twins()

        def look(module, args):
            seen.append(module.weight.untyped_storage())
            module.weight.register_hook(lambda gradient: seen.append(gradient.untyped_storage()))

        model.blocks[0].down.register_forward_pre_hook(look)
        model(batch(0)).sum().backward()
        weight, gradient = seen
        storages = lambda tensors: {t.untyped_storage().data_ptr() for t in tensors}  # noqa: E731
        reduced = storages([model.blocks[0].down.weight.grad.to_local()])
        assert {weight.data_ptr(), *reduced} <= storages(received)
        assert gradient.data_ptr() in storages(sent)

    ranks(2, body)


@pytest.mark.parametrize(
    ("choice", "sizes", "alive"),
    [
        (True, None, 0),
        (False, LIKE_A_LARGE_MODEL, 3),
        (None, LIKE_A_LARGE_MODEL, 1),
        (None, None, 3),
    ],
)
def test_what_stays_gathered_until_the_backward(ranks, choice, sizes, alive):
    def body():
        wires.use_sizes(sizes)
        model, _ = sharded_twins(reshard_after_forward=choice)
        storages = []
        for block in model.blocks:
            block.up.register_forward_pre_hook(
                lambda module, _: storages.append(weakref.ref(module.weight.untyped_storage()))
            )
        loss = model(batch(0)).sum()
        assert sum(storage() is not None for storage in storages) == alive
        loss.backward()
        assert not any(storage() is not None for storage in storages)

    ranks(2, body)


@pytest.mark.parametrize(("static", "regathers"), [(False, True), (True, False)])
def test_large_activations_take_the_place_of_kept_weights(ranks, static, regathers):
    def body():
        wires.use_sizes((128, 0, 3000))  # room for two of the blocks
        model, _ = sharded_twins()
        model.set_static_graph(static)
        # It would hang if the ranks wanted different gathers.
        zero = torch.zeros(1)
        for block in model.blocks:
            block.register_full_backward_hook(lambda *_: dist.all_reduce(zero))
        launches = []
        for rows in (1, 1, *[100 if dist.get_rank() else 1] * 2):  # one rank's decide for all
            loss = model(batch(0, shape=(rows, 7))).sum()
            with recording() as log:
                loss.backward()
            launches.append(len(log))
        return launches[3] > launches[1]

    assert ranks(2, body) == [regathers] * 2


def test_weights_can_stay_gathered_across_microbatches(ranks):
    def body():
        model, _ = sharded_twins(reshard_after_forward=False)
        model.set_reshard_after_backward(False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=True)
        counts = []
        for index in range(5):
            with recording() as log:
                loss = model(batch(index)).sum()
            loss.backward()
            counts.append(len(log))
            if index == 3:
                optimizer.step()
        assert counts[0] and not counts[3] and counts[4]

    ranks(2, body)


def test_profiles_name_units_and_collectives(ranks):
    def body():
        model, _ = sharded_twins(reshard_after_forward=True)
        with torch.profiler.profile() as profile:
            model(batch(0)).sum().backward()
        names = {event.name for event in profile.events()}
        for action in ("unit", "gather", "wait for gather", "reduce", "wait for reduce"):
            assert f"fsdp_impl::{action} (blocks.1)" in names

    ranks(2, body)


def test_one_different_note_reaches_every_rank_over_two_hops(ranks):
    def body(mesh):
        channel = Channel.of(DataMesh.of(mesh))
        assert channel.exchange("same", "agree") == {}
        for odd in range(6):
            notes = channel.exchange(dist.get_rank() == odd, "agree")
            assert notes == {rank: rank == odd for rank in range(6)}

    on_mesh(ranks, (6,), body)
