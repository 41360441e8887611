"""`auto_shard(meta_model, weights=...)` gives the model that `from_pretrained` gives."""

import itertools
import json
import shutil
import sys
import warnings

import peft
import pytest
import safetensors
import torch
import torch.distributed as dist
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

from fsdp_impl import (
    auto_shard,
    full_state_dict,
    load_checkpoint,
    load_full_state_dict,
    save_checkpoint,
)
from fsdp_impl.boxes import Box
from fsdp_impl.pretrained import tensor_files
from fsdp_impl.pretrained.loading import open_weights
from fsdp_impl.state.snapshot import Snapshot
from support.state import assert_same, net, refusal
from support.state_models import MODELS, build, logits, on_meta


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("pretrained")
    for name in MODELS:
        model = build(name)
        for parameter in model.parameters():  # or a bias left out would go unnoticed
            nn.init.normal_(parameter, std=0.3)
        model.save_pretrained(root / name, max_shard_size="2KB" if name != "bert" else "1GB")
    return root


def from_pretrained(name, folder, kind=None):
    return (kind or MODELS[name][0]).from_pretrained(folder).to(torch.get_default_device())


def rewrite(source, target, change):
    shutil.copytree(source, target)
    save_file(change(load_file(source / "model.safetensors")), target / "model.safetensors")
    return target


@pytest.fixture(scope="module")
def loaded(ranks, folders):
    def run():
        results = {}
        for name in MODELS:
            model, expected = (
                auto_shard(on_meta(name), weights=folders / name),
                from_pretrained(name, folders / name),
            )
            results[name] = [
                (full_state_dict(m), dict(m.named_buffers()), len(list(m.parameters())), logits(m))
                for m in (model, expected)
            ]
        return results

    return ranks(3, run)


@pytest.mark.parametrize("name", MODELS)
def test_weights_buffers_ties_and_outputs_are_those_of_from_pretrained(loaded, name):
    for results in loaded:
        assert_same(*results[name])


def test_each_rank_reads_only_its_own_slices(ranks, folders):
    def run():
        read, sizes = tensor_files._read, []
        tensor_files._read = lambda *args: sizes.append(args[-1].numel) or read(*args)
        model = auto_shard(on_meta("experts"), weights=folders / "experts")
        return sum(sizes), sum(p.to_local().numel() for p in model.parameters())

    for read, held in ranks(3, run):
        assert read == held


def test_prefixes_old_names_and_new_heads(ranks, folders, tmp_path):
    def as_in_2018(tensors):
        names = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
        for new, old in names.items():
            tensors = {name.replace(new, old): tensor for name, tensor in tensors.items()}
        return tensors

    old = rewrite(folders / "bert", tmp_path / "old", as_in_2018)
    tied = MODELS["tied"][0].from_pretrained(folders / "tied")
    tied.model.save_pretrained(tmp_path / "body")

    def run():
        model = auto_shard(on_meta("tied"), weights=tmp_path / "body")
        assert_same(full_state_dict(model), tied.state_dict())
        body = auto_shard(on_meta("tied", kind=hf.LlamaModel), weights=folders / "tied")
        assert_same(full_state_dict(body), tied.model.state_dict())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = on_meta("bert", kind=hf.BertForSequenceClassification, seed=dist.get_rank())
            state = full_state_dict(auto_shard(model, weights=old))
        return state, " ".join(str(warning.message) for warning in caught)

    state, warned = ranks(2, run)[0]
    assert "'classifier.weight', 'classifier.bias', which start untrained" in warned
    assert "no use for 'cls.predictions.bias'" in warned
    expected = from_pretrained("bert", folders / "bert").state_dict()
    assert_same(*({n: s[n] for n in expected if n.startswith("bert.")} for s in (state, expected)))
    head = state["classifier.weight"]
    assert 0.005 < head.std() < 0.05 and not state["classifier.bias"].any()
    assert not torch.equal(head[0], head[1])


def test_adapters_on_a_meta_model_start_as_peft_starts_them(ranks, folders):
    def run():
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
        with torch.device("meta"):
            model = peft.get_peft_model(on_meta("llama"), config)
        auto_shard(model, weights=folders / "llama")
        assert_same(logits(model), logits(from_pretrained("llama", folders / "llama")))
        trained = {name for name, p in model.named_parameters() if p.requires_grad}
        return {
            name: bool(t.any()) for name, t in full_state_dict(model).items() if name in trained
        }

    for nonzero in ranks(2, run):
        assert len(nonzero) == 5 and nonzero == {name: "lora_B" not in name for name in nonzero}


def test_every_other_way_to_fill_a_meta_llama_rebuilds_its_rotary_buffer(ranks, folders, tmp_path):
    def run():
        expected = from_pretrained("llama", folders / "llama")
        save_checkpoint(tmp_path, expected)
        for to_empty in (False, True):
            for load in (
                lambda model: load_full_state_dict(model, expected.state_dict()),
                lambda model: load_checkpoint(tmp_path, model),
            ):
                model = auto_shard(on_meta("llama"))
                if to_empty:
                    model.to_empty(device=torch.get_default_device())
                load(model)
                assert_same(dict(model.named_buffers()), dict(expected.named_buffers()))
                assert_same(logits(model), logits(expected))

    ranks(2, run)


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("mask", torch.ones(3).cumsum(0), persistent=False)


class MaskedWithReset(Masked):
    def reset_parameters(self):
        super().reset_parameters()
        if hasattr(self, "mask"):
            self.mask.copy_(torch.ones(3).cumsum(0))


def test_a_plain_modules_buffer_is_rebuilt_by_its_initialiser_or_refused(ranks, tmp_path):
    state = nn.Sequential(Masked()).state_dict()
    save_file(
        {f"body.{name}": tensor for name, tensor in state.items()}, tmp_path / "w.safetensors"
    )

    def run():
        with torch.device("meta"):
            good, bad = nn.Sequential(MaskedWithReset()), nn.Sequential(Masked())
        good[0].bias.no_decay, generator = True, torch.get_rng_state()
        good[0].weight.requires_grad_(False)
        auto_shard(good, weights=tmp_path)
        assert good[0].mask.tolist() == [1, 2, 3] and torch.equal(torch.get_rng_state(), generator)
        assert good[0].bias.no_decay and not good[0].weight.requires_grad
        assert_same(full_state_dict(good), state)

        assert "'0.mask' would be left uninitialised" in refusal(auto_shard, bad, weights=tmp_path)
        auto_shard(bad).to_empty(device=torch.get_default_device())
        assert "'0.mask' would be left" in refusal(load_full_state_dict, bad, state)
        bad[0].mask.data.fill_(2)
        load_full_state_dict(bad, state)
        assert bad[0].mask.tolist() == [2, 2, 2]

    ranks(2, run)


def test_a_real_model_takes_the_weights_in_its_own_dtype(ranks, tmp_path):
    state = {
        name: t.bfloat16() if t.is_floating_point() else t for name, t in net().state_dict().items()
    }
    save_file(state, tmp_path / "model.safetensors")

    def run():
        return full_state_dict(auto_shard(net(seed=1), weights=tmp_path))

    expected = {name: t.double() if t.is_floating_point() else t for name, t in state.items()}
    assert_same(ranks(2, run)[1], expected)


def test_files_that_do_not_fit_are_refused_before_anything_changes(ranks, folders, tmp_path):
    bias, decoder = "bert.embeddings.LayerNorm.bias", "cls.predictions.decoder.weight"

    def bert(name, change):
        return "bert", rewrite(folders / "bert", tmp_path / name, change)

    def llama(name, file, change):
        path = min(shutil.copytree(folders / "llama", tmp_path / name).glob(file))
        change(path)
        return "llama", path.parent

    def quantise(path):
        config = {**json.loads(path.read_text()), "quantization_config": {"quant_method": "fp8"}}
        path.write_text(json.dumps(config))

    cases = {
        f"have no '{bias}'": bert("a", lambda s: {k: v for k, v in s.items() if k != bias}),
        "have no 'cls.": bert("b", lambda s: {k: v for k, v in s.items() if "cls" not in k}),
        f"'{bias}' has shape (8,)": bert("c", lambda s: {**s, bias: torch.ones(9)}),
        "one weight in the model": bert("d", lambda s: {**s, decoder: torch.ones(21, 8)}),
        ".safetensors is missing": llama("e", "*.safetensors", lambda p: p.unlink()),
        "is cut": llama("f", "*.safetensors", lambda p: p.write_bytes(p.read_bytes()[:-4])),
        "cannot be read as JSON": llama("g", "*.index.json", lambda p: p.write_text("{")),
        "quantised": llama("h", "config.json", quantise),
        "holds no .safetensors": ("llama", tmp_path),
        "does not exist": ("llama", tmp_path / "nowhere"),
    }

    def run():
        models = {name: on_meta(name) for name in ("bert", "llama")}
        for expected, (name, folder) in cases.items():
            assert expected in refusal(auto_shard, models[name], weights=folder)
        return {(type(p), p.is_meta) for model in models.values() for p in model.parameters()}

    assert ranks(2, run) == [{(nn.Parameter, True)}] * 2


def in_fp8(tensors, scale_name, largest=448):
    """With matrices stretched to `largest`, and their scales beside them if those have a name."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.ndim == 2:
            scale = tensor.abs().max() / largest
            result[name] = (tensor / scale).to(torch.float8_e4m3fn)
            result.update({name.removesuffix("weight") + scale_name: scale} if scale_name else {})
    return result


def test_fp8_weights_are_refused_if_they_have_scales_and_loaded_if_not(ranks, tmp_path):
    build("experts").save_pretrained(tmp_path / "experts")
    experts = load_file(tmp_path / "experts" / "model.safetensors")
    plain = {name: tensor.clone() for name, tensor in net().state_dict().items()}
    del plain["head.weight"]
    cases = [
        (lambda: on_meta("experts"), in_fp8(experts, "weight_scale_inv", 200)),
        *((net, in_fp8(plain, name, 200)) for name in ("weight_scale", "scale", "absmax")),
        (net, in_fp8(plain, None)),  # the scales are in some other file
    ]
    for number, (_, tensors) in enumerate(cases):
        save_file(tensors, tmp_path / f"{number}.safetensors")
    cast = {n: t.to(torch.float8_e4m3fn) if t.ndim == 2 else t for n, t in plain.items()}
    save_file(cast, tmp_path / "cast.safetensors")

    makers = [make for make, _ in cases]

    def run():
        for number, make in enumerate(makers):
            path = tmp_path / f"{number}.safetensors"
            assert "without their scales" in refusal(auto_shard, make(), weights=path)
        return full_state_dict(auto_shard(net(seed=1), weights=tmp_path / "cast.safetensors"))

    assert_same(ranks(2, run)[0]["a.weight"], cast["a.weight"].double())


@pytest.mark.cpu_only
@pytest.mark.parametrize("prefix", ["", "body."])
def test_the_work_of_loading_grows_as_the_number_of_tensors(tmp_path, monkeypatch, prefix):
    safe_open, parsed = safetensors.safe_open, []
    monkeypatch.setattr(safetensors, "safe_open", lambda *a: parsed.append(a) or safe_open(*a))

    def work(layers):
        """Lines of Python run, and entries of the header parsed."""
        source, model = (nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers))) for _ in "ab")
        path = tmp_path / f"{layers}.safetensors"
        save_file({prefix + name: t for name, t in source.state_dict().items()}, path)
        lines, tracer = itertools.count(), sys.gettrace()

        def count(*_):
            next(lines)
            return count

        parsed.clear()
        sys.settrace(count)
        try:
            open_weights(model, path).load_into(model, "cpu")
        finally:
            sys.settrace(tracer)
        assert_same(model.state_dict(), source.state_dict())
        return next(lines), len(parsed) * layers

    work(1)  # imports
    for few, many in zip(work(20), work(200), strict=True):
        assert many <= 10.5 * few


@pytest.mark.parametrize("limit", [4, 24, 120])  # less than a row of 60 bytes, or two of them
def test_any_part_of_a_tensor_can_be_read(tmp_path, monkeypatch, limit):
    whole = torch.arange(7 * 5 * 3.0).view(7, 5, 3)
    save_file({"first": torch.ones(3, dtype=torch.int8), "whole": whole}, tmp_path / "w")
    monkeypatch.setattr(tensor_files, "_BYTES_AT_A_TIME", limit)
    stored = tensor_files.open_tensors(tmp_path / "w", Snapshot())["whole"]
    for box in (Box((2, 0, 0), (3, 5, 3)), Box((1, 2, 1), (5, 2, 2)), Box((0, 5, 0), (7, 0, 3))):
        assert_same(stored.read(box), whole[box.index])


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("distilbert/distilgpt2", hf.AutoModelForCausalLM),
        ("google-bert/bert-base-uncased", hf.AutoModelForMaskedLM),
        ("google-t5/t5-small", hf.AutoModelForSeq2SeqLM),
    ],
)
def test_a_name_on_the_hub(ranks, name, kind):
    def run():
        with torch.device("meta"):
            model = kind.from_config(hf.AutoConfig.from_pretrained(name)).eval()
        return logits(auto_shard(model, weights=name))

    expected = logits(kind.from_pretrained(name))
    torch.testing.assert_close(ranks(2, run, timeout=500)[0], expected, rtol=1e-4, atol=1e-4)
