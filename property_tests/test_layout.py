"""Shard arithmetic and plans, which need no processes."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fsdp_impl.comm.collective import Collective
from fsdp_impl.comm.direct import Direct
from fsdp_impl.errors import name_ranks
from fsdp_impl.layout import ShardLayout, merge_neighbours, tail_of
from fsdp_impl.protocol.plan import GATHER, REDUCE, Op, Plan

pytestmark = pytest.mark.cpu_only
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


@st.composite
def layouts(draw, sides, worlds):
    shape = tuple(draw(st.lists(sides, min_size=1, max_size=3)))
    return ShardLayout(shape, draw(worlds), draw(st.integers(0, len(shape) - 1)))


small = layouts(st.integers(0, 9), st.integers(1, 12))


@seeded
@given(layouts(st.integers(1, 200_000), st.integers(1, 8192)))
def test_shards_are_torchs_chunks_on_thousands_of_ranks(layout):
    chunks = torch.empty(layout.shape, device="meta").chunk(layout.world, layout.dim)
    shapes = [layout.shard_shape(rank) for rank in range(layout.world)]
    assert shapes[: len(chunks)] == [chunk.shape for chunk in chunks]
    assert not any(map(math.prod, shapes[len(chunks) :]))


@seeded
@given(small)
def test_padded_pieces_end_to_end_begin_with_the_whole(layout):
    whole = torch.arange(layout.numel).view(layout.shape)
    pieces = torch.full((layout.world, layout.piece_numel), -1)
    for rank, piece in enumerate(pieces):
        shard = layout.to_wire(layout.shard(whole, rank)).flatten()
        piece[: len(shard)] = shard
    joined = pieces.flatten()[: layout.numel].view(layout.wire_shape)
    assert torch.equal(layout.from_wire(joined), whole)


@seeded
@given(st.lists(small), st.integers(0, 100))
def test_every_tensor_travels_once(tensors, limit):
    packing = Direct(limit).packing(tensors, 1, casts=False)
    assert sorted(packing.packed + packing.alone) == list(range(len(tensors)))
    assert all(0 < tensors[index].numel < limit for index in packing.packed)


@seeded
@given(st.lists(small), st.integers(0, 400), st.sampled_from([1, 2, 4, 8, 16]), st.booleans())
def test_every_piece_of_a_collective_is_a_multiple_of_16_bytes(tensors, limit, itemsize, casts):
    packing = Collective(limit).packing(tensors, itemsize, casts=casts)
    assert sorted(packing.packed + packing.alone) == list(range(len(tensors)))
    alone = [tensors[index].piece_numel for index in packing.alone]
    assert all(size * itemsize % 16 == 0 for size in (*alone, packing.row_numel))
    assert packing.padding * itemsize < 16 and not (casts and any(alone))
    assert sum(packing.cuts(tensors, rank=0)) == packing.row_numel


@seeded
@given(st.lists(st.integers(0, 50)), st.integers(-1, 100))
def test_merging_keeps_the_order_and_the_limit(sizes, limit):
    runs = merge_neighbours(sizes, limit)
    assert [index for run in runs for index in run] == list(range(len(sizes)))
    assert all(len(run) == 1 or sum(sizes[i] for i in run) <= limit for run in runs)


@seeded
@given(st.lists(st.integers(0, 50)), st.integers(0, 30))
def test_a_tail_is_the_last_large_items_and_about_half(sizes, least):
    if tail := tail_of(sizes, least):
        assert tail == [index for index in range(tail[0], len(sizes)) if sizes[index] >= least]
        assert sum(sizes) <= 4 * sum(sizes[index] for index in tail) <= 3 * sum(sizes)
    assert tail_of([least + 1] * 4 + [0], least + 1) == [2, 3]


@seeded
@given(st.lists(st.builds(Op, st.sampled_from([GATHER, REDUCE]), *[st.integers(0, 4)] * 2)))
def test_prefetching_only_moves_gathers_earlier(ops):
    order = Plan(ops).order
    assert sorted(order) == list(range(len(ops)))
    for place, index in enumerate(order):
        overtaken = [later for later in order[place:] if later < index]
        assert not overtaken or ops[index].action == GATHER
        assert all(ops[other].action == REDUCE for other in overtaken)


def test_ranks_are_named_in_runs():
    assert [name_ranks(r) for r in ([3], [1, 0], [0, 1, 2, 7])] == [
        "rank 3",
        "ranks 0, 1",
        "ranks 0-2, 7",
    ]


def test_a_run_gives_back_each_whole_in_a_storage_of_its_own():
    for shape, dim in ((7, 5), 0), ((67, 33), 0), ((64, 32), 0), ((67, 33), 1):
        packing = Direct(1 << 20).packing([ShardLayout(shape, 4, dim)] * 3, 4, casts=False)
        [run], stack, rows = packing.runs, torch.randn(3, *shape), torch.empty(4, packing.row_numel)
        run.write_wholes(stack, rows)
        wholes = list(run.wholes(rows))
        assert torch.equal(torch.stack(wholes), stack)
        assert len({each.untyped_storage().data_ptr() for each in (rows, *wholes)}) == 4
