"""Summed gradients, with the loss divided by the global token count, match the scaled baselines.

The baselines divide inside the reduction instead: FSDP2 by `set_gradient_divide_factor`, DDP by
the number of ranks. Ranks hold very different numbers of tokens, which is where a mean of means
goes wrong.
"""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp as fsdp2
from torch.testing import assert_close

import fsdp_impl
from conformance.test_data_parallel import COMPILER, make_mesh, whole
from support.engine import seeded

VOCABULARY, LENGTH, STEPS = 13, 64, 12
TOKENS = (61, 1, 7, 0)  # by rank in the first step; they rotate, and the largest varies
# Float64 leaves room between another order of summation (1e-16 a sum) and any real mistake.
BOUND = {"rtol": 1e-10, "atol": 1e-12}
MESHES = {"fsdp": (3,), "hsdp": (2, 2)}


def build():
    return seeded(_layers)


def _layers():
    block = [nn.Linear(10, 17), nn.GELU(), nn.Linear(17, 10), nn.LayerNorm(10)]
    layers = nn.Embedding(VOCABULARY, 10), nn.Sequential(*block), nn.Linear(10, VOCABULARY)
    return nn.Sequential(*layers).double()


def batch(step):
    """This rank's inputs and padded targets, with its own token count and all ranks'."""
    rank, world = dist.get_rank(), dist.get_world_size()
    counts = [TOKENS[(other + step) % world] for other in range(world)]
    counts[counts.index(max(counts))] -= step
    torch.manual_seed(step * world + rank)
    inputs = torch.randint(VOCABULARY, (LENGTH,))
    targets = (inputs + 1) % VOCABULARY
    targets[counts[rank] :] = -100
    return inputs, targets, counts[rank], sum(counts)


# A recipe gives the model, how to run it, and what it divides its summed loss by.


def by_global_count(own, total):
    return total


def fully_shard_sum(mesh):
    model = build()
    for unit in (model[1], model):
        fsdp_impl.fully_shard(unit, mesh=mesh, grad_reduction="sum")
    return model, model, by_global_count


def data_parallel(mesh):
    mode = "fully_shard" if mesh.ndim == 1 else "hybrid_shard"
    model = fsdp_impl.data_parallel(build(), mesh, mode)
    return model, model, by_global_count


def data_parallel_replicate(mesh):
    model = fsdp_impl.data_parallel(build(), mesh, "replicate")
    return model, model, by_global_count


def data_parallel_compiled(mesh):
    model, _, divisor = data_parallel(mesh)
    return model, torch.compile(model, fullgraph=True, backend="aot_eager"), divisor


def fsdp2_divide_factor(mesh):
    model = build()
    units = [fsdp2.fully_shard(unit, mesh=mesh) for unit in (model[1], model)]

    def divide_in_the_reduction(own, total):
        for unit in units:
            unit.set_gradient_divide_factor(total)
            unit.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
        return 1

    return model, model, divide_in_the_reduction


def ddp_mean(mesh):
    model = build()
    return model, nn.parallel.DistributedDataParallel(model), lambda own, total: total / mesh.size()


def mean_of_means(mesh):
    model, run, _ = data_parallel(mesh)
    return model, run, lambda own, total: max(own, 1) * mesh.size()


def train(recipe, shape):
    model, run, divisor = recipe(make_mesh(*shape))
    # Not Adam, which would hide a wrong scale from the curve.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
    gradients, curve = [], []
    for step in range(STEPS):
        inputs, targets, own, total = batch(step)
        summed = F.cross_entropy(run(inputs), targets, reduction="sum")
        (summed / divisor(own, total)).backward()
        gradients.append(
            {name: whole(p.grad).cpu().clone() for name, p in model.named_parameters()}
        )
        optimizer.step()
        optimizer.zero_grad()
        loss = summed.detach() / total
        dist.all_reduce(loss)
        curve.append(loss.item())
    return {"gradients": gradients, "curve": curve}


@pytest.fixture(scope="module", params=MESHES)
def run_on_mesh(request, ranks):
    shape = MESHES[request.param]

    def run(recipe):
        return ranks(torch.Size(shape).numel(), train, recipe, shape, timeout=300, preload=COMPILER)

    return run


@pytest.fixture(scope="module")
def baselines(run_on_mesh):
    runs = [run_on_mesh(recipe)[0] for recipe in (fsdp2_divide_factor, ddp_mean)]
    assert all(run["curve"][-1] < run["curve"][0] / 2 for run in runs)
    return runs


@pytest.mark.parametrize(
    "recipe", [fully_shard_sum, data_parallel, data_parallel_replicate, data_parallel_compiled]
)
def test_a_sum_matches_the_scaled_baselines(run_on_mesh, baselines, recipe):
    for result in run_on_mesh(recipe):
        for baseline in baselines:
            assert_close(result, baseline, **BOUND)


def test_a_mean_of_per_rank_means_is_rejected(run_on_mesh, baselines):
    result = run_on_mesh(mean_of_means)[0]
    for baseline in baselines:
        for evidence in ("gradients", "curve"):
            with pytest.raises(AssertionError, match="not close"):
                assert_close(result[evidence], baseline[evidence], **BOUND)
