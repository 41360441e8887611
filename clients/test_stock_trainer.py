"""transformers' own Trainer, with its `fsdp` arguments."""

import json

import pytest

from clients.jobs import (
    FP32,
    Job,
    assert_matches_fsdp2,
    assert_rounds_like_fsdp2,
    assert_same,
    assert_trains_as_on_fsdp2,
    trainer_arguments,
)


@pytest.fixture
def job(ranks, tmp_path, pretrained):
    def make(config=(), model=(), world=2, **changes):
        usual = {"eval_strategy": "steps", "eval_steps": 2}
        arguments = trainer_arguments(pretrained(**dict(model)), **usual | changes)
        if config is not None:
            (file := tmp_path / "fsdp.json").write_text(json.dumps(dict(config)))
            arguments += ["--fsdp", "--fsdp_config", file]
        return Job(ranks, tmp_path, "stock_trainer.py", arguments, world=world)

    return make


CASES = {
    "tied, on meta, fsdp's checkpointing, smoothed": {
        "model": {"tie_word_embeddings": True},
        "config": {"cpu_ram_efficient_loading": True, "activation_checkpointing": True},
        "label_smoothing_factor": 0.1,
    },
    "lora, the model's checkpointing": {"lora": True, "activation_checkpointing": True},
    "experts, evaluation first, best model last": {
        "model": {"name": "mixtral"},
        "do_eval": True,
        "load_best_model_at_end": True,
    },
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_trains_saves_and_resumes_as_on_fsdp2(job, case):
    assert_matches_fsdp2(job(**case))


def test_a_model_that_from_pretrained_shards(job):
    assert_trains_as_on_fsdp2(job(config=None, fsdp_size=2, save_only_model=True))  # cannot resume


@pytest.mark.device_only  # transformers refuses bf16 on a CPU that passes for a GPU
def test_bf16(job):
    assert_rounds_like_fsdp2(job(bf16=True), job())


@pytest.mark.cpu_only
def test_torchrun_gives_what_ddp_gives(job):
    torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    assert_same(job().launch(*torchrun), job(config=None, use_cpu=True).run("ddp"), **FP32)
