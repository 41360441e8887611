"""`plan` beside published GPU runs, and its own cost. `--update-docs` writes docs/plan.md."""

import resource
import time
from dataclasses import replace
from functools import partial
from itertools import count

import torch
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from transformers import LlamaConfig, Qwen3Config

from fsdp_impl.harness.plan.language import job_by_name
from fsdp_impl.harness.plan.planning import make_plan, plan_here
from fsdp_impl.harness.plan.rehearsal import apart
from fsdp_impl.harness.plan.workload import Workload
from fsdp_impl.harness.timeline.hardware import H100S
from perf.scale import llama_70b
from perf.test_timeline import PAGE, publish

LLAMA_8B = LlamaConfig(
    vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_key_value_heads=8
)
QWEN3_4B = Qwen3Config(
    hidden_size=2560,
    intermediate_size=9728,
    num_hidden_layers=36,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)


def job_of(config, folder):
    config.save_pretrained(folder)
    return job_by_name(str(folder))


def selectively_checkpointed(build):
    """Attention and every other matrix product are saved, and the rest is computed again."""

    def contexts():
        products = {False: count(), True: count()}

        def policy(context, operator, *args, **kwargs):
            is_product = operator is torch.ops.aten.mm.default
            saved = is_product and next(products[context.is_recompute]) % 2 == 0
            saved |= "attention" in str(operator)
            return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

        return create_selective_checkpoint_contexts(policy)

    model = build()
    model.activation_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    return model


def test_the_error_on_published_runs(pytestconfig, tmp_path):
    """Nothing is fitted to these, so all that is asked of like settings is the right magnitude."""
    llama, qwen = job_of(LLAMA_8B, tmp_path / "llama"), job_of(QWEN3_4B, tmp_path / "qwen")
    selective = replace(llama, model=partial(selectively_checkpointed, llama.model))
    titan = partial(Workload, compute_dtype=torch.bfloat16, batch=2, seq_len=8192)
    prime = Workload((8,), torch.bfloat16, 1, 16384, microbatches=2, checkpointing=True)
    runs = {"prime-rl, 8 GPUs": (qwen, prime, 5.01, 54.6)}
    for gpus, rate, gib in (8, 5762, 82.4), (128, 5605, 67.0):
        name, published = f"torchtitan, {gpus} GPUs", (2 * 8192 / rate, gib)
        runs[f"{name}, as a selective `Job`"] = (selective, titan((gpus,)), *published)
        runs[f"{name}, as `--checkpointing`"] = (
            llama,
            titan((gpus,), checkpointing=True),
            *published,
        )
    table, ratios = {}, {}
    for name, (job, run, seconds, gib) in runs.items():
        step = make_plan(job, run, H100S, judge_fit=False).step
        memory, step_time = ratios[name] = [step.memory.peak / 2**30 / gib, step.seconds / seconds]
        table[name] = {
            "published GiB": f"{gib:.1f}",
            "planned": f"{step.memory.peak / 2**30:.1f} ({memory - 1:+.0%})",
            "published s": f"{seconds:.2f}",
            "modelled": f"{step.seconds:.2f} ({step_time - 1:+.0%})",
        }
    publish(pytestconfig, "published", table, PAGE.with_name("plan.md"))
    alike = [each for name, pair in ratios.items() if "--" not in name for each in pair]
    assert all(0.5 < ratio < 2 for ratio in alike)


def test_llama_70b_takes_under_a_minute_and_2_gib(tmp_path):
    """It does not fit, so this includes the search for a change."""
    job, run = job_of(llama_70b(), tmp_path), Workload((64,), torch.bfloat16, batch=2, seq_len=8192)

    def body():
        assert plan_here(job, run, H100S, judge_fit=True).fit.change is not None
        return time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20

    seconds, gib = apart(body)
    print(f"{seconds:.0f} s of CPU time, {gib:.2f} GiB")
    assert seconds < 60 and gib < 2
