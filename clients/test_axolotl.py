"""axolotl's `train` command, with `fsdp_version: 2`."""

import importlib
import json

import pytest
import transformers

from clients.jobs import FP32, Job, assert_matches_fsdp2, assert_same, assert_trains_as_on_fsdp2
from clients.scripts.corpus import sentences

pytestmark = pytest.mark.cpu_only

FSDP = {
    "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    "transformer_layer_cls_to_wrap": "LlamaDecoderLayer",
    "reshard_after_forward": True,
    "state_dict_type": "FULL_STATE_DICT",
}


@pytest.fixture
def job(ranks, tmp_path, pretrained):
    for name in "clients.axolotl_on_cpu", "axolotl.train", "axolotl.core.builders":
        importlib.import_module(name)  # once, and not in every rank

    def make(fsdp=(), **changes):
        tokenizer = transformers.AutoTokenizer.from_pretrained(model := pretrained())
        rows = ({**row, "labels": row["input_ids"]} for row in map(tokenizer, sentences(40)))
        (data := tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
        config = {
            "base_model": str(model),
            "datasets": [{"path": str(data), "ds_type": "json"}],
            "dataset_prepared_path": str(tmp_path / "prepared"),
            "skip_prepare_dataset": True,
            "dataloader_num_workers": 0,
            "dataloader_pin_memory": False,
            "sequence_len": 16,
            "micro_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "max_steps": 4,
            "save_steps": 2,
            "logging_steps": 1,
            "warmup_steps": 0,
            "optimizer": "adamw_torch",
            "learning_rate": 0.01,
            "adam_epsilon": 1e-4,
            "max_grad_norm": 0.5,
            "float32": True,
            "bf16": False,
            "fp16": False,
            "seed": 0,
            "fsdp_version": 2,
            "fsdp_config": FSDP | dict(fsdp),
        }
        (file := tmp_path / "config.yml").write_text(json.dumps(config | changes))
        environ = {"ACCELERATE_USE_FSDP": "true", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
        return Job(ranks, tmp_path, "axolotl_train.py", [file], environ)

    return make


def test_it_trains_and_resumes_as_on_fsdp2(job):
    assert_matches_fsdp2(job())


LORA = {"adapter": "lora", "lora_r": 2, "lora_alpha": 4, "lora_target_linear": True}
UNFUSED = dict.fromkeys(["lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel"], False)
OPTIONS = {
    "lora": LORA | UNFUSED,
    "loaded on one rank": {"fsdp": {"cpu_ram_efficient_loading": True}},
    "checkpointed": {"fsdp": {"activation_checkpointing": True}},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(job, name):
    assert_trains_as_on_fsdp2(job(**OPTIONS[name]))


def test_fused_lora_kernels_give_what_plain_layers_give(job):
    """They read the weights of units that are never called."""
    plain = job(**LORA, **UNFUSED).run("fsdp2")
    assert_same(job(**LORA).run("fsdp_impl"), plain, **FP32)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_tiled_mlp_gives_what_a_plain_one_gives(job, checkpointed):
    usual = {"gradient_checkpointing": checkpointed, "micro_batch_size": 1}  # as tiles need
    plain = job(**usual).run("fsdp2")
    assert_same(
        job(tiled_mlp=True, tiled_mlp_num_shards=3, **usual).run("fsdp_impl"), plain, **FP32
    )
