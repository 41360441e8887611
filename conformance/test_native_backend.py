"""The device's own backend, NCCL on a GPU, also where there is only one card."""

import pytest
import torch
import torch.distributed as dist

from fsdp_impl.comm.wire import Wire
from support.engine import each_path, sharded_twins, train_both

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "sim": "simccl"}


@pytest.mark.parametrize("count", [1, 3], ids=["alone", "coalesced"])
def test_each_primitive_on_one_rank(ranks, count):
    def body():
        wire = Wire(dist.group.WORLD, BACKENDS[ranks.device])
        assert dist.get_backend() == wire.backend

        def ramps():
            return [torch.arange(5 + 2 * i, dtype=torch.bfloat16) for i in range(count)]

        def check(works, results):
            assert works
            for work in works:
                work.wait()
            torch.testing.assert_close(results, ramps(), rtol=0, atol=0)

        tensors = ramps()
        check(wire.all_gather(tensors), tensors)
        check(wire.all_reduce(tensors), tensors)
        pieces = list(map(torch.zeros_like, tensors))
        check(wire.reduce_scatter(pieces, tensors), pieces)
        pieces = list(map(torch.zeros_like, tensors))
        check(wire.all_to_all(pieces, tensors), pieces)
        if wire.backend != "gloo":  # gloo has no connection from a rank to itself
            copies = list(map(torch.zeros_like, tensors))
            check(wire.exchange([(0, t) for t in tensors], [(0, t) for t in copies]), copies)

    ranks(1, body)


def test_two_ranks_train_on_every_path(ranks):
    if ranks.native(2) < 2:
        pytest.skip("ranks that share this card use gloo")

    def body():
        for _ in each_path():
            train_both(*sharded_twins())
        return dist.get_backend()

    assert ranks(2, body, timeout=180) == [BACKENDS[ranks.device]] * 2
