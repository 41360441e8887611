"""How far ahead gathers are launched, and on which group gradients are reduced."""

import os
import random
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_impl import FSDPError
from fsdp_impl.comm.wire import Wire
from fsdp_impl.model.bucket import Contents
from fsdp_impl.ops import gather
from fsdp_impl.protocol.plan import GATHER, REDUCE, Lookahead, Op, Plan
from support import wires
from support.engine import (
    LIKE_A_LARGE_MODEL,
    TRANSPORTS,
    WIDTH,
    Stack,
    assert_same_gradients,
    backward_both,
    batch,
    meshes,
    on_mesh,
    sharded_twins,
    train_both,
)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("middle", "due"), [(1, True), (100, False)])
def test_a_norm_between_large_units_does_not_count_as_a_step(middle, due):
    ops = [Op(GATHER, unit, unit) for unit in range(4)]
    plan = Plan(ops, Lookahead(nbytes=[1000, middle, 1000, 1000]))
    assert [plan.is_prefetch(place, step=0) for place in (1, 2, 3)] == [True, due, False]


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("units", "partners"),
    [
        ([0, 1, 2, 3, 4, 5, 6], {2: 3, 4: 5}),
        ([0, 1, 2, 9, 3, 4, 5, 6], {6: 7}),
        ([0, 1, 2, 2, 3], {3: 4}),
    ],
    ids=["not the first two", "not a large one, nor just after it", "not one with itself"],
)
def test_which_gathers_travel_in_pairs(units, partners):
    ops = [op for unit in units for op in (Op(GATHER, unit, unit), Op(REDUCE, unit, unit))]
    plan = Plan(ops, Lookahead(pairable=frozenset(range(9)), backward=True))
    assert plan.partners == {2 * first: 2 * second for first, second in partners.items()}
    for first, second in plan.partners.items():
        assert plan.order.index(first) + 1 == plan.order.index(second) < plan.order.index(first - 1)


@pytest.mark.cpu_only
def test_a_forward_gathers_the_next_pair_while_it_computes_this_one():
    plan = Plan([Op(GATHER, unit, unit) for unit in range(6)], Lookahead(pairable={*range(6)}))
    assert plan.partners == {0: 1, 2: 3}
    assert [plan.is_prefetch(place, step=0) for place in range(6)] == [True] * 4 + [False] * 2


@pytest.mark.cpu_only
@pytest.mark.parametrize(("asker", "due"), [(3, True), (2, False)], ids=["kept", "gathered"])
def test_a_unit_that_was_kept_still_prefetches_as_far_as_it_was_told(asker, due):
    ops = [Op(GATHER, unit, unit) for unit in (2, 1, 0)]
    plan = Plan(ops, Lookahead(depths=((asker, 2),), backward=True))
    assert [plan.is_prefetch(place, step=-1) for place in range(3)] == [True, due, False]


def on_a_long_ring(mesh=None, *, head=100, **sizes):
    """Eight blocks, and a head that outweighs two of them."""

    def make():
        model = Stack(depth=8)
        model.head = nn.Linear(WIDTH, head)
        return model

    wires.use_sizes(LIKE_A_LARGE_MODEL, split=1 << 20, **{"short_ring": 1} | sizes)
    return sharded_twins(mesh, make, reshard_after_forward=True)


@pytest.mark.parametrize(
    ("options", "pairs"),
    [({}, 6), ({"short_ring": 2}, 0), ({"paired": 64}, 0), ({"head": 1}, 0)],
    ids=["long ring", "short ring", "large pieces", "no larger unit"],
)
def test_gathers_that_are_mostly_latency_share_a_call(ranks, options, pairs):
    def body():
        os.environ["FSDP_IMPL_TRANSPORT"] = "collective"
        model, plain = on_a_long_ring(**options)
        calls = []
        for step in range(2):  # the first teaches the order
            with wires.recording() as log:
                backward_both(model, plain, step)
            calls.append([sum(sizes) for name, sizes in log if name == "all_gather"])
        assert_same_gradients(model, plain)
        assert 0 <= sum(calls[0]) - sum(calls[1]) <= 2 * 16 * len(calls[0])  # only padding
        return len(calls[0]) - len(calls[1])

    assert ranks(2, body) == [pairs] * 2


@meshes
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_ranks_may_want_either_half_of_a_pair_or_neither(ranks, shape, transport):
    def loss(model, index):
        chance = random.Random(index)
        steady = index // dist.get_world_size() % 3 == 0
        route = None if steady else chance.choices(range(8), k=chance.randrange(1, 9))
        return model(batch(index), sorted(route) if route and index % 3 else route).square().mean()

    def body(mesh):
        os.environ["FSDP_IMPL_TRANSPORT"] = transport
        wires.use(wire=wires.HostileWire)
        train_both(*on_a_long_ring(mesh), steps=9, loss=loss)
        assert wires.outstanding() == 0

    on_mesh(ranks, shape, body)


def test_the_first_of_a_pair_is_let_go_before_the_second(ranks):
    def body():
        model, plain = on_a_long_ring()
        backward_both(model, plain)
        seen, alive = [], []

        def look(block, args):
            alive.append(sum(storage() is not None for storage in seen))
            seen.append(weakref.ref(block.up.weight.untyped_storage()))

        for block in model.blocks:
            block.register_forward_pre_hook(look)
        model(batch(0))
        return alive

    assert ranks(2, body) == [[0] * 8] * 2


@pytest.mark.parametrize("where", ["pack", "unpack"])
@pytest.mark.parametrize("caught", [False, True], ids=["ends the step", "caught in the forward"])
def test_running_out_of_memory_for_a_pair_spoils_at_most_that_step(ranks, where, caught):
    def body():
        model, plain = on_a_long_ring()
        backward_both(model, plain)
        marked = model.blocks[2].up.weight
        original, due = getattr(gather, where), [dist.get_rank() == 0]

        def failing(*args):
            [contents] = (arg for arg in args if isinstance(arg, Contents))
            if any(t is marked for t in contents.dtensors) and due and due.pop():
                raise torch.OutOfMemoryError("planted")
            return original(*args)

        def trying_again(x):
            x = model.first(x)
            for block in model.blocks:
                try:
                    x = block(x)
                except torch.OutOfMemoryError:
                    x = block(x)
            return model.head(x)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gather, where, failing)
            if caught:
                patch.setattr(model, "forward", trying_again)
                torch.testing.assert_close(model(batch(0)), plain(batch(0)))
            else:
                with pytest.raises(FSDPError if dist.get_rank() else torch.OutOfMemoryError):
                    model(batch(0))
        assert due == []
        train_both(model, plain)

    ranks(2, body)


@pytest.mark.parametrize("asking", [(), (1,), (0, 1)], ids=["no rank", "one rank", "all ranks"])
def test_the_prefetch_setters_gather_further_ahead(ranks, asking):
    def body():
        os.environ["FSDP_IMPL_TRANSPORT"] = "collective"
        wires.use_sizes(LIKE_A_LARGE_MODEL, split=1 << 20)
        model, plain = sharded_twins(reshard_after_forward=True)
        first, middle, last = model.blocks
        with pytest.raises(FSDPError, match="Only units can be prefetched, and a Linear"):
            first.set_modules_to_forward_prefetch([middle, nn.Linear(1, 1)])
        if dist.get_rank() in asking:
            first.set_modules_to_forward_prefetch([middle, last])
            last.set_modules_to_backward_prefetch([middle, first])
        backward_both(model, plain)
        with wires.recording() as log:
            first.register_forward_hook(lambda *_: log.append(("computed", [])))
            backward_both(model, plain, step=1)
        assert_same_gradients(model, plain)
        calls = [name for name, _ in log]
        return [
            calls[: calls.index(end)].count("all_gather") for end in ("computed", "reduce_scatter")
        ]

    assert ranks(2, body) == [[4, 8] if asking else [3, 7]] * 2


@meshes
def test_reductions_move_to_a_second_group_and_back(ranks, shape):
    def body(mesh):
        class Spy(Wire):
            def reduce_scatter(self, pieces, wholes):
                groups.add(self.group)
                return super().reduce_scatter(pieces, wholes)

        os.environ["FSDP_IMPL_TRANSPORT"] = "collective"
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        wires.use(wire=Spy)
        model, plain = sharded_twins(mesh)
        for step, enable in enumerate([False, True, True, False]):
            groups = set()
            model.set_separate_reduce_scatter_group(enable)
            backward_both(model, plain, step)
            [group] = groups
            assert (group is mesh.get_all_groups()[-1]) != enable
        assert_same_gradients(model, plain)

    on_mesh(ranks, shape, body)


def test_outputs_of_two_sizes_each_keep_their_plan(ranks):
    """The last block waits for the backward only beside the small one."""

    def body():
        wires.use_sizes(LIKE_A_LARGE_MODEL, split=1 << 20)
        model, _ = sharded_twins()
        seen = []
        for rows in (1, 1000) * 2:
            loss = model(batch(0, shape=(rows if dist.get_rank() else 1, 7))).sum()
            with wires.recording() as log:
                loss.backward()
            seen.append(len(log))
        return seen

    assert ranks(2, body) == [[6, 7, 6, 7]] * 2
