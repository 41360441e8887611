"""The largest Llama that eight H100s train under transformers' Trainer, on either engine."""

import gc
from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import torch
from torch.distributed import fsdp

import fsdp_impl
from fsdp_impl.harness.plan.advice import USABLE
from fsdp_impl.harness.plan.rehearsal import apart, fake_mesh
from fsdp_impl.harness.plan.workload import OPTIMIZERS, Workload, batch_of, build
from fsdp_impl.harness.timeline import trace
from fsdp_impl.harness.timeline.hardware import H100S
from fsdp_impl.harness.timeline.recording import recording
from perf.scale import llama_70b
from perf.test_plan import job_of
from perf.test_timeline import publish

MOST_LAYERS = 47  # whose state alone is too large
ENGINES = {"fsdp_impl": fsdp_impl.fully_shard, "FSDP2": fsdp.fully_shard}
accumulating = partial(Workload, (8,), batch=8, seq_len=512, microbatches=2)
RUNS = {
    "defaults, so float32": accumulating(),
    "`--bf16`": accumulating(torch.bfloat16),
    "`--bf16`, checkpointed": accumulating(torch.bfloat16, checkpointing=True),
}


def test_a_larger_llama_fits_than_on_fsdp2(pytestconfig, tmp_path):
    jobs = [job_of(llama_70b(n), tmp_path / str(n)) for n in range(1, MOST_LAYERS + 1)]

    def most_parameters(name, engine):
        def is_too_large(job):
            return peak(job, RUNS[name], ENGINES[engine]) > USABLE * H100S.gpu.memory

        fitting = apart(lambda: bisect_left(jobs, True, key=is_too_large))
        assert 0 < fitting < len(jobs)
        return sum(param.numel() for param in build(jobs[fitting - 1], RUNS[name]).parameters())

    cells = list(product(RUNS, ENGINES))
    with ThreadPoolExecutor(2) as pool:
        sizes = dict(zip(cells, pool.map(most_parameters, *zip(*cells, strict=True)), strict=True))
    table = {name: {each: f"{sizes[name, each] / 1e9:.1f}B" for each in ENGINES} for name in RUNS}
    publish(pytestconfig, "largest", table)
    assert all(sizes[name, "fsdp_impl"] > sizes[name, "FSDP2"] for name in RUNS)


def peak(job, run, fully_shard):
    """Of the Trainer's second step."""
    gc.collect()
    model, mesh = build(job, run), fake_mesh(run.mesh)
    with recording() as recorder:
        recorder.make_dataless(model)
        shard_as_accelerate_does(model, partial(fully_shard, mesh=mesh), run.compute_dtype)
        optimizer = OPTIMIZERS["fused-adamw"](model.parameters())
        for _ in range(2):
            entries = recorder.start()
            for left in reversed(range(run.microbatches)):
                model.set_requires_gradient_sync(not left)
                job.loss(model, batch_of(job, run)).backward()
            optimizer.step()
            optimizer.zero_grad()
        recorder.start()
    return trace.memory(entries).peak


def shard_as_accelerate_does(model, fully_shard, dtype):
    """Its version 1.16 has gradients reduced in the dtype of the computation."""
    shard = partial(fully_shard, mp_policy=fsdp.MixedPrecisionPolicy(dtype, dtype))
    for unit in *model.model.layers, model.model.embed_tokens:
        shard(unit, reshard_after_forward=True)
    shard([model.model.norm, model.lm_head], reshard_after_forward=False)
    shard(model)
