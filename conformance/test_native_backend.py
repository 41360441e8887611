"""The device's own backend, NCCL on a GPU, also where there is only one card.

There, the other tests leave the transports to gloo: one rank sends nothing, and NCCL refuses two.
"""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fsdp_impl.comm.wire import Wire
from fsdp_impl.harness.ranks import report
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
        if wire.backend != "gloo":  # gloo has no connection from a rank to itself
            copies = list(map(torch.zeros_like, tensors))
            check(wire.exchange([(0, t) for t in tensors], [(0, t) for t in copies]), copies)

    ranks(1, body)


def test_two_ranks_that_pass_for_two_hosts(ranks):
    """NCCL may accept ranks on one card if it takes them for hosts, and connects them by socket."""

    def body():
        os.environ["NCCL_HOSTID"] = f"host-{dist.get_rank()}"
        group = dist.new_group(backend=BACKENDS[ranks.device])
        dist.all_reduce(probe := torch.ones(1), group=group)
        report(probe.item())
        mesh = DeviceMesh.from_group(group, ranks.device)
        for _ in each_path():
            train_both(*sharded_twins(mesh))

    probes = []
    outcomes = ranks.outcomes(
        2, body, timeout=180, stop_on_failure=True, on_report=lambda _, total: probes.append(total)
    )
    if not probes and ranks.device == "cuda" and torch.cuda.device_count() == 1:
        pytest.skip(f"NCCL itself refuses two ranks on this card: {outcomes[0]}")
    assert [outcome.status for outcome in outcomes] == ["returned"] * 2, outcomes
    assert probes == [2, 2]
