"""What accumulating takes of a device, by its allocator's count."""

import gc

import pytest
import torch
from torch import nn
from torch.distributed import fsdp

import fsdp_impl
from fsdp_impl.comm.buffers import memory_of
from support import wires
from support.engine import LIKE_A_LARGE_MODEL, make_mesh

pytestmark = pytest.mark.device_only

HOSTS = {"one host": lambda rank: 0, "two hosts": lambda rank: rank // 2}


def peak_of_steps(engine, sync, reduce=torch.float32, **options):
    gc.collect()
    before = torch.accelerator.memory_allocated()
    with torch.device("cpu"):
        model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(16)))
    options |= {"mesh": make_mesh((4,)), "mp_policy": fsdp.MixedPrecisionPolicy(torch.half, reduce)}
    for unit in *model, model:
        engine.fully_shard(unit, **options)
    torch.accelerator.reset_peak_memory_stats()
    optimizer, x = torch.optim.SGD(model.parameters(), foreach=False), torch.ones(2, 64)
    for _ in range(3):
        for left in reversed(range(3)):
            model.set_requires_gradient_sync(sync or not left)
            model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.accelerator.max_memory_allocated() - before, before


@pytest.mark.parametrize("hosts", HOSTS)
@pytest.mark.parametrize("how", ["float32", "half", "offloaded"])
def test_no_sync_takes_no_more_than_on_fsdp2(ranks, hosts, how):
    def body():
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        wires.use(host_of=HOSTS[hosts])
        options = {"reduce": torch.half} if how == "half" else {}
        options |= {"offload_policy": fsdp.CPUOffloadPolicy()} if how == "offloaded" else {}
        (ours, _), (theirs, _) = (peak_of_steps(e, False, **options) for e in (fsdp_impl, fsdp))
        # Columns of weights and of gradients, in 16 bits each, take just what FSDP2's gradients do.
        units_in_flight = 3 if (how, hosts) == ("half", "two hosts") else 0
        assert ours <= theirs + units_in_flight * 64 * 64 * 2

    ranks(4, body)


@pytest.mark.parametrize("hosts", HOSTS)
def test_a_job_that_just_fits_without_no_sync_fits_with_it(ranks, hosts):
    def body():
        wires.use_sizes(LIKE_A_LARGE_MODEL)
        wires.use(host_of=HOSTS[hosts])
        synced, _ = peak_of_steps(fsdp_impl, True)
        roomy, before = peak_of_steps(fsdp_impl, False)
        capacity = before + int(synced / 0.9)  # the engine leaves a tenth for fragments
        wires.use(memory=lambda device: memory_of(device)._replace(capacity=capacity))
        tight, _ = peak_of_steps(fsdp_impl, False)
        assert before + tight <= capacity < before + roomy

    ranks(4, body)
