"""Adapters are saved, loaded and merged on a sharded model as on the plain one."""

import json

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from safetensors.torch import load_file

from fsdp_impl import FSDPError, auto_shard, export_safetensors, unsharded
from support import wires
from support.huggingface_models import LARGE, build, logits, with_lora

WORLD = 3  # more than the adapters' rank, so that one holds no row of them


def two_adapters():
    model = with_lora(build("llama"))
    model.add_adapter("other", peft.LoraConfig(r=5, init_lora_weights=False, task_type="CAUSAL_LM"))
    return model


def prefix_tuned():
    options = {"num_virtual_tokens": 2, "prefix_projection": True, "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(build("gpt2"), peft.PrefixTuningConfig(**options))


MERGEABLE = {
    "lora": lambda: with_lora(build("llama")),
    "dora": lambda: with_lora(build("llama"), use_dora=True, target_modules=["q_proj"]),
    "transposed": lambda: with_lora(build("gpt2"), fan_in_fan_out=True, bias="all"),
    "embedding": lambda: with_lora(
        build("llama"), target_modules=["embed_tokens", "v_proj"], modules_to_save=["lm_head"]
    ),
}
MODELS = {**MERGEABLE, "two adapters": two_adapters, "prefix": prefix_tuned}
WAYS = ("sharded", "inside unsharded")


def merged(model, how):
    if how == "sharded":
        return model.merge_and_unload()
    with unsharded(model, writeback=True):
        return model.merge_and_unload()


def save_and_merge(folder):
    wires.use_sizes(LARGE)
    found, first = {}, dist.get_rank() == 0
    for name, make in MODELS.items():
        plain, model = make().eval(), auto_shard(make()).eval()
        found[name] = logits(plain), logits(model)
        if first:
            plain.save_pretrained(folder / name / "plain")
        model.save_pretrained(folder / name / "sharded", is_main_process=first)
        with unsharded(model):
            if first:
                model.save_pretrained(folder / name / "inside unsharded")
    for name, make in MERGEABLE.items():
        for how in WAYS:
            model = merged(auto_shard(make()).eval(), how)
            found[name, how] = logits(model)
            export_safetensors(model, folder / name / f"merged {how}")

    model = auto_shard(with_lora(build("llama"), init_lora_weights=True)).eval()
    found["before loading"] = logits(model)
    model.load_adapter(folder / "lora" / "plain", "default")
    found["loaded"] = logits(model)
    with model.disable_adapter():
        found["disabled"] = logits(model)
    with pytest.raises(FSDPError, match="writeback=True"), unsharded(model):
        model.merge_and_unload()
    with pytest.raises(FSDPError, match="export_safetensors"):
        auto_shard(build("llama")).save_pretrained(folder / "shards")
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def runs(ranks, folder):
    return ranks(WORLD, save_and_merge, folder)


def contents(folder):
    found = {}
    for file in folder.rglob("adapter_model.safetensors"):
        config = json.loads(file.with_name("adapter_config.json").read_text())
        config["target_modules"] = sorted(config.get("target_modules", ()))
        tensors = {name: tensor.tolist() for name, tensor in load_file(file).items()}
        found[file.relative_to(folder)] = config, tensors
    assert found
    return found


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("name", MODELS)
def test_saved_adapters_are_those_of_the_plain_model(runs, folder, name, how):
    assert contents(folder / name / how) == contents(folder / name / "plain")
    torch.testing.assert_close(*runs[0][name])


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("name", MERGEABLE)
def test_a_merged_model_runs_and_exports(runs, folder, name, how):
    expected, _ = runs[0][name]
    for found in runs:
        torch.testing.assert_close(found[name, how], expected)
    exported = hf.AutoModelForCausalLM.from_pretrained(folder / name / f"merged {how}")
    torch.testing.assert_close(logits(exported), expected)


def test_adapters_load_into_a_sharded_model_and_switch_off(runs):
    for found in runs:
        torch.testing.assert_close(found["loaded"], found["lora"][0])
        torch.testing.assert_close(found["disabled"], found["before loading"])
        assert not torch.allclose(found["loaded"], found["disabled"], atol=1e-3)
