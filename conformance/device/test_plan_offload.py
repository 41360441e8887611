"""`fsdp-impl plan --offload` and `--offload-activations`, against ranks that have a device."""

import gc
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from fsdp_impl import CPUOffloadPolicy, MixedPrecision, auto_shard
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.plan.rehearsal import apart, rehearse_here
from fsdp_impl.harness.plan.workload import Workload

pytestmark = pytest.mark.sim_only  # a GPU's libraries take workspaces, which dwarf this model

WIDTH, ROWS = 1024, 512


def blocks():
    def block():
        layers = nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        return nn.Sequential(*layers)

    return nn.Sequential(*(block() for _ in range(8)))


JOB = Job(blocks, lambda _: torch.randn(ROWS, WIDTH), lambda model, x: model(x).sum())


def really_train(run):
    """The device's peak in the third step, and the bytes that crossed the bus in it."""
    gc.collect()
    before = torch.accelerator.memory_allocated()
    options = {"offload_policy": CPUOffloadPolicy()} if run.offload else {}
    model = auto_shard(
        blocks(), mp_policy=MixedPrecision(run.compute_dtype, torch.float32), **options
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(3):
        torch.accelerator.reset_peak_memory_stats()
        with torch.sim.Activity() as activity:
            for left in reversed(range(run.microbatches)):
                model.set_requires_gradient_sync(not (run.no_sync and left))
                x, saving = JOB.batch(0), torch.autograd.graph.save_on_cpu(True, "sim")
                with saving if run.offload_activations else nullcontext(), torch.device("cpu"):
                    loss = JOB.loss(model, x)
                del x
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    copied = sum(nbytes for _, nbytes, _ in activity.copies)
    return torch.accelerator.max_memory_allocated() - before, copied


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"offload": True, "microbatches": 2}, marks=pytest.mark.slow),
        pytest.param({"offload_activations": True}, marks=pytest.mark.slow),
        {"offload": True, "offload_activations": True, "microbatches": 4, "no_sync": True},
    ],
    ids="+".join,
)
def test_the_peak_and_the_copies_are_those_of_real_ranks(ranks, options):
    run = Workload((2,), batch=ROWS, optimizer="fused-adamw", **options)

    def plan():
        found = rehearse_here(JOB, run)
        return found.memory.peak, found.costs.copied

    planned, real = apart(plan), ranks(2, really_train, run)[0]
    print(f"planned {planned}, real {real}")
    assert planned == pytest.approx(real, rel=0.05)
