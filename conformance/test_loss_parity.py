"""A hundred steps give the loss curve of DDP, of FSDP2 and of one process."""

import pytest

from fsdp_impl.harness.jobs.demo import demo_job
from fsdp_impl.harness.parity.running import parity
from fsdp_impl.harness.training.trainer import RunConfig

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("mesh", "precision", "reduction", "steps"),
    [
        ((3,), "fp32", "mean", 100),
        ((2,), "bf16", "mean", 100),
        pytest.param((3,), "bf16", "sum", 300, marks=slow),
        pytest.param((2, 2), "fp32", "sum", 300, marks=slow),
        pytest.param((2, 2), "bf16", "mean", 300, marks=slow),
    ],
    ids=str,
)
def test_loss_curves_agree(ranks, mesh, precision, reduction, steps):
    job = demo_job(width=16, depth=1, context=16)
    config = RunConfig(mesh, precision, reduction, device=ranks.device)
    found = parity(job, "fsdp_impl", ["ddp", "fsdp2"], config, steps=steps)

    verdicts = {result.comparison: result.verdict for result in found.results}
    expected = dict.fromkeys(("against one process", "against ddp", "against fsdp2"), "holds")
    assert verdicts == expected, [result.account() for result in found.results]
    curve = found.curves["fsdp_impl"]
    assert len(curve) == steps
    # Curves that went nowhere, or a bound as wide as their fall, would agree for nothing.
    assert curve[0] - curve[-1] > max(1.0, 20 * max(found.bound))
