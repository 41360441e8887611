"""TRL's SFT, DPO and GRPO: with their `fsdp` arguments, and on our Trainer as a base."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from trl import DPOTrainer, GRPOTrainer, SFTTrainer  # noqa: F401  the ranks need not import them
from trl.distributed import DistributedBackend
from trl.generation.vllm_generation import VLLMGeneration

from clients.jobs import (
    FP32,
    Job,
    assert_matches_fsdp2,
    assert_resumes,
    assert_rounds_like_fsdp2,
    assert_same,
    trainer_arguments,
)
from fsdp_impl.harness.ranks import RankError
from fsdp_impl.harness.tensors import whole

GENERATING = {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 3}  # no checkpoint holds the reference
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2}


@pytest.fixture
def job(ranks, tmp_path, pretrained):
    folder = pretrained()

    def make(method, then=None, **changes):
        usual = GENERATING if method == "grpo" else EVALUATED
        arguments = [method, *trainer_arguments(folder, **usual | changes)]
        installs = "base" not in changes
        return Job(ranks, tmp_path, "trl_trainer.py", arguments, then=then, installs=installs)

    return make


def reference_of(names):
    """The reference model's whole weights, and whether they were sharded."""
    model = getattr(names["trainer"], "ref_model", None)
    params = dict(model.named_parameters()) if model else {}
    sharded = {isinstance(param, DTensor) for param in params.values()}
    return {name: whole(param).cpu() for name, param in params.items()}, sharded


def sent_to_vllm(names):
    """What TRL's weight iterator yields. No vLLM is started."""
    trainer, generation = names["trainer"], object.__new__(VLLMGeneration)
    generation.model, generation.accelerator = trainer.model, trainer.accelerator
    generation._dist = DistributedBackend(trainer.accelerator)
    weights = dict(generation._iter_named_params())
    assert {type(weight) for weight in weights.values()} == {torch.Tensor}
    return {name: weight.detach().cpu() for name, weight in weights.items()}


def all_weights(names):
    reference, sharded = reference_of(names)
    return SimpleNamespace(reference=reference, sharded=sharded, sent=sent_to_vllm(names))


def assert_has_moved(reference, job):
    start = load_file(job.arguments[job.arguments.index("--model") + 1] / "model.safetensors")
    assert not any(torch.equal(reference[name], weight) for name, weight in start.items())


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_it_trains_saves_and_resumes_as_on_fsdp2(job, method, lora):
    synced = method != "sft" and not lora
    job = job(method, all_weights, fsdp=True, lora=lora or None, **SYNCED if synced else {})
    ours, theirs = assert_matches_fsdp2(job)
    for found, expected in zip(ours.found, theirs.found, strict=True):
        torch.testing.assert_close(found.sent, expected.sent, **FP32)
        if synced:
            assert found.sharded == {True}
            torch.testing.assert_close(found.reference, expected.reference, **FP32)
            assert_has_moved(found.reference, job)


@pytest.mark.device_only
@pytest.mark.parametrize(
    "method, options", [("sft", {"lora": True}), ("dpo", SYNCED)], ids=["sft", "dpo"]
)
def test_bf16_which_is_its_default(job, method, options):
    half, full = (job(method, fsdp=True, bf16=bf16, **options) for bf16 in (True, False))
    assert_rounds_like_fsdp2(half, full)


@pytest.mark.parametrize(
    "method, options",
    [("sft", {"lora": True}), ("dpo", SYNCED), ("grpo", SYNCED), ("grpo", {"lora": True})],
    ids=["sft with lora", "dpo", "grpo", "grpo with lora"],
)
def test_on_our_trainer_it_trains_as_on_ddp_in_either_order(job, method, options):
    theirs = job(method, reference_of, **options).run("ddp")
    for base in ("first", "last"):
        based = job(method, reference_of, base=base, **options)
        based.folder /= base
        ours = based.run("fsdp_impl")
        assert_same(ours, theirs, **FP32)
        if options is SYNCED:
            reference, sharded = ours.found[0]
            assert sharded == {True}
            torch.testing.assert_close(reference, theirs.found[0][0], **FP32)
            assert_has_moved(reference, based)
    assert_resumes(based, ours)


def test_on_our_trainer_it_precomputes_the_references_answers(job):
    theirs = job("dpo", precompute_ref_log_probs=True).run("ddp")
    ours = job("dpo", precompute_ref_log_probs=True, base="first").run("fsdp_impl")
    assert_same(ours, theirs, **FP32)


def test_on_our_trainer_shards_are_not_sent_to_vllm(job):
    with pytest.raises(RankError, match="FSDPError: use_vllm would"):
        job("grpo", use_vllm=True, base="first").run("fsdp_impl")
