"""Sharded gradients are DDP's, and those of one float64 process on the global batch."""

import os

import pytest
import torch
import torch.distributed as dist

from fsdp_impl.harness import Job
from fsdp_impl.harness.bounds import MARGIN
from fsdp_impl.harness.engines import DDP, FsdpImpl
from fsdp_impl.harness.jobs.demo import ByteTransformer, demo_job
from fsdp_impl.harness.records import GRADIENT, join
from fsdp_impl.harness.tensors import distance, size_of
from fsdp_impl.harness.training.trainer import JobTrainer, RunConfig, TrainingStep, seed_all

TRANSPORTS = ("direct", "collective")
PER_RANK = 2
STEPS = {
    "synced": TrainingStep(1, per_rank=PER_RANK),
    "no_sync": TrainingStep(1, per_rank=PER_RANK, no_sync=True),
}


def model():
    # Neither 20 nor 256 rows divide by three, and two rows leave ranks with none.
    net = ByteTransformer(width=20, depth=2)
    net.positions = torch.nn.Sequential(torch.nn.Embedding(8, 2), torch.nn.Linear(2, 20))
    net.norm = torch.nn.Sequential(torch.nn.Linear(20, 2), torch.nn.Linear(2, 20))
    return net


def batch(index):
    generator = torch.Generator().manual_seed(index)
    return torch.randint(256, (3, 9), generator=generator, device="cpu")


JOB = Job(model, batch, demo_job().loss, units=lambda net: net.blocks)


def gradients_of_engines(mesh, device):
    found = {}
    for name in ("ddp", *TRANSPORTS):
        os.environ["FSDP_IMPL_TRANSPORT"] = name if name != "ddp" else TRANSPORTS[0]
        for precision in "fp32", "fp64":
            config = RunConfig(mesh, precision, device=device)
            trainer = JobTrainer(JOB, DDP if name == "ddp" else FsdpImpl, config)
            for schedule, step in STEPS.items():
                trainer.backward(step)
                found[name, precision, schedule] = {GRADIENT: trainer.gradients()}

    seed_all(0)
    net = model().double()
    rows = torch.cat([batch(index) for index in range(PER_RANK * dist.get_world_size())])
    JOB.loss(net, rows.to(device)).backward()
    return found, {name: weight.grad for name, weight in net.named_parameters()}


@pytest.fixture(scope="module", params=[(1,), (2,), (3,), (4,), (2, 2)], ids=str)
def runs(request, ranks):
    mesh = request.param
    answers = ranks(RunConfig(mesh).world, gradients_of_engines, mesh, ranks.device)
    found, truth = answers[0]
    return {key: join([answer[0][key] for answer in answers])[GRADIENT] for key in found}, truth


def beyond_bound(gradients, reference, control, truth):
    """The names that are further from `reference` than `control`'s distance from `truth` allows."""
    assert gradients.keys() == truth.keys()
    return [
        name
        for name, exact in truth.items()
        if distance(gradients[name], reference[name])
        > MARGIN
        * max(distance(control[name], exact), torch.finfo(control[name].dtype).eps * size_of(exact))
    ]


@pytest.mark.parametrize("schedule", STEPS)
@pytest.mark.parametrize("precision", ["fp32", "fp64"])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_gradients_match_ddp_and_one_float64_process(runs, transport, precision, schedule):
    found, truth = runs
    ours, ddp = found[transport, precision, schedule], found["ddp", precision, schedule]
    assert beyond_bound(ours, truth, ddp, truth) == []
    assert beyond_bound(ours, ddp, ddp, truth) == []


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-4), ("fp64", 1e-12)])
def test_the_bound_rejects_a_slightly_wrong_gradient(runs, precision, error):
    found, truth = runs
    ddp = found["ddp", precision, "synced"]
    wrong = {name: gradient * (1 + error) for name, gradient in ddp.items()}
    assert beyond_bound(wrong, truth, ddp, truth) == list(truth)
