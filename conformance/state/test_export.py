"""An export is the folder that `save_pretrained` would have written."""

import json
import resource
import signal
import weakref

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import deserialize
from safetensors.torch import load_file, load_model

from fsdp_impl import auto_shard, export_safetensors, save_checkpoint
from fsdp_impl.harness.cli import main
from fsdp_impl.state import gather
from support.state import assert_same, net, refusal, shard
from support.state_models import MODELS, build, logits


def tensors_in(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def assert_loads_as(folder, name):
    model, report = MODELS[name][0].from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_same(logits(model), logits(build(name)))
    return model


@pytest.fixture(scope="module")
def exported(ranks, tmp_path_factory):
    root = tmp_path_factory.mktemp("exported")

    def run():
        for name in MODELS:
            with torch.device("cpu"):
                model = auto_shard(build(name))
            if model.can_generate():
                model.generation_config.max_new_tokens = 17
            export_safetensors(model, root / name / "live", max_file_size=3000)
            save_checkpoint(root / name / "checkpoint", model)

    ranks(3, run)
    return root


@pytest.mark.parametrize("name", MODELS)
def test_from_pretrained_loads_exports_of_a_model_and_of_its_checkpoint(exported, name):
    root = exported / name
    assert main(["export", str(root / "checkpoint"), str(root / "offline")]) == 0
    build(name).save_pretrained(root / "expected")
    for folder in (root / "live", root / "offline"):
        assert_same(tensors_in(folder), tensors_in(root / "expected"))
        configs = (json.loads((f / "config.json").read_text()) for f in (folder, root / "expected"))
        assert_same(*configs)
        model = assert_loads_as(folder, name)
        assert not model.can_generate() or model.generation_config.max_new_tokens == 17


def test_a_new_export_replaces_the_weights_and_nothing_else(tmp_path):
    (tmp_path / "tokenizer.json").write_text("mine")
    for seed, size in ((1, 10**9), (2, 2000), (3, 10**9), (4, 1000), (0, 3000)):
        export_safetensors(build("llama", seed), tmp_path, max_file_size=size)
        assert_same(tensors_in(tmp_path), build("llama", seed).state_dict())
    assert_loads_as(tmp_path, "llama")
    assert (tmp_path / "tokenizer.json").read_text() == "mine"


def test_a_tie_that_the_config_does_not_make_is_stored_under_both_names(tmp_path):
    model = build("llama")
    model.lm_head.weight = model.model.embed_tokens.weight
    export_safetensors(model, tmp_path)
    assert_same(logits(type(model).from_pretrained(tmp_path)), logits(model))


def test_a_plain_model_goes_out_one_tensor_at_a_time_with_its_tie_stored_once(ranks, tmp_path):
    def run():
        to_host, gathered, most = gather._to_host, [], []

        def watched(gather_inputs, keep):
            most.append(sum(reference() is not None for reference in gathered))
            wholes = to_host(gather_inputs, keep)
            gathered.extend(weakref.ref(whole) for whole in wholes if whole is not None)
            return wholes

        gather._to_host, gather._GATHERED_AT_A_TIME = watched, 0  # so no tensor counts as small
        with torch.device("cpu"):
            model = net()
        export_safetensors(shard(model), tmp_path)
        return len(gathered), max(most)

    (count, most), other = ranks(2, run)
    assert count == len(list(net().parameters())) and most == 0 and other == (0, 0)
    assert "head.weight" not in tensors_in(tmp_path)
    model = net(seed=1)
    load_model(model, tmp_path / "model.safetensors")
    assert_same(model.state_dict(), net().state_dict())


def test_a_failed_export_raises_on_every_rank_and_keeps_the_old_one(ranks, tmp_path):
    def run():
        model = auto_shard(build("llama", seed=1))
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
        assert "model.safetensors failed" in refusal(export_safetensors, model, tmp_path)
        dist.barrier()

    export_safetensors(build("llama"), tmp_path)
    ranks(2, run)
    assert_loads_as(tmp_path, "llama")


def test_what_from_pretrained_would_load_wrongly_is_refused(tmp_path):
    adapted = peft.get_peft_model(build("llama"), peft.LoraConfig(target_modules=["q_proj"]))
    assert "merge them" in refusal(export_safetensors, adapted, tmp_path)
    assert "merge them" in refusal(export_safetensors, adapted.get_base_model(), tmp_path)
    pruned = build("llama")
    del pruned.model.layers[1]
    assert "no 'model.layers.1." in refusal(export_safetensors, pruned, tmp_path)
    assert not list(tmp_path.iterdir())
    export_safetensors(adapted.merge_and_unload(), tmp_path)
    assert_loads_as(tmp_path, "llama")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_command_exports_torchs_checkpoints_and_explains_bad_input(tmp_path, capsys):
    model, saved, out = build("tied"), str(tmp_path / "saved"), tmp_path / "out"
    model.save_pretrained(tmp_path / "original")
    dcp.save({"app": {"model": model.state_dict()}, "step": 3}, checkpoint_id=saved)
    assert main(["export", saved, str(out), "--config", str(tmp_path / "original")]) == 0
    assert_same(tensors_in(out), tensors_in(tmp_path / "original"))
    assert_loads_as(out, "tied")
    assert main(["export", saved, str(out), "--max-file-size", "1e308"]) == 0
    for expected, arguments in [
        ("does not exist", [saved + "x", str(out)]),
        ("not a folder", [saved, str(out / "config.json")]),
        ("cannot be read as JSON", [saved, str(out), "--config", saved]),
        ("positive", [saved, str(out), "--max-file-size", "nan"]),
    ]:
        capsys.readouterr()
        assert main(["export", *arguments]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert expected in line
    assert_loads_as(out, "tied")


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ["float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_every_kind_of_float8_is_written_and_read(ranks, tmp_path, name):
    def make(values):
        model = torch.nn.Linear(2, 2)
        model.register_buffer("scale", values.to(getattr(torch, name)))
        return model

    def read():
        return auto_shard(make(torch.ones(3)), weights=tmp_path).scale.tolist()

    export_safetensors(make(torch.tensor([0.25, 2, 8])), tmp_path)
    stored = dict(deserialize((tmp_path / "model.safetensors").read_bytes()))["scale"]
    assert stored["dtype"] == "F8_" + name[7:].upper().removesuffix("FNU")
    assert ranks(2, read) == [[0.25, 2, 8]] * 2
