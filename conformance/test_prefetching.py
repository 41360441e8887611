"""How far ahead gathers are launched, and on which group gradients are reduced."""

import os

import pytest
import torch.distributed as dist
from torch import nn

from fsdp_impl import FSDPError
from fsdp_impl.comm.wire import Wire
from fsdp_impl.protocol.plan import GATHER, Lookahead, Op, Plan
from support import wires
from support.engine import (
    LIKE_A_LARGE_MODEL,
    assert_same_gradients,
    backward_both,
    batch,
    meshes,
    on_mesh,
    sharded_twins,
)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("middle", "due"), [(1, True), (100, False)])
def test_a_norm_between_large_units_does_not_count_as_a_step(middle, due):
    ops = [Op(GATHER, unit, unit) for unit in range(4)]
    plan = Plan(ops, Lookahead(nbytes=[1000, middle, 1000, 1000]))
    assert [plan.is_prefetch(place, step=0) for place in (1, 2, 3)] == [True, due, False]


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
