"""`fsdp-impl plan` finds a way to fit, and the lines that it prints give the peak that it says."""

import json
from dataclasses import replace
from functools import partial
from itertools import chain

import pytest
import torch
import transformers

from conformance.harness.test_plan import LLAMA, flags, planned, saved
from fsdp_impl.harness.cli import main
from fsdp_impl.harness.jobs.job import Job
from fsdp_impl.harness.plan.language import job_by_name
from fsdp_impl.harness.plan.lines import lines_between
from fsdp_impl.harness.plan.logits import Logits
from fsdp_impl.harness.plan.planning import make_plan
from fsdp_impl.harness.plan.rehearsal import apart, rehearse_here
from fsdp_impl.harness.plan.workload import Workload, batch_of
from fsdp_impl.harness.timeline.hardware import H100S
from perf.test_plan import LLAMA_8B
from support.planned import peak_with_its_lines

pytestmark = pytest.mark.cpu_only
slow = partial(pytest.param, marks=pytest.mark.slow)

IMAGE = 1999
TEXT = {**LLAMA, "rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}}
QWEN_VL = {
    "text_config": TEXT,
    "vision_config": {
        "depth": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_heads": 2,
        "out_hidden_size": 128,
        "patch_size": 56,
        "window_size": 448,
        "fullatt_block_indexes": [1],
    },
    "image_token_id": IMAGE,
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
}
LLAVA = {
    "text_config": {**LLAMA, "model_type": "llama"},
    "vision_config": {
        "model_type": "clip_vision_model",
        "image_size": 64,
        "patch_size": 8,
        "hidden_size": 256,
        "intermediate_size": 2048,
        "num_attention_heads": 4,
        "num_hidden_layers": 3,
    },
    "image_token_id": IMAGE,
    "architectures": ["LlavaForConditionalGeneration"],
}


def assert_is_real(ranks, monkeypatch, folder, run, *more):
    monkeypatch.setenv("FSDP_IMPL_TRANSPORT", "direct")
    job = job_by_name(folder)
    plain = Workload(run.mesh, run.compute_dtype, run.batch, run.seq_len)
    peak, without = apart(lambda: [rehearse_here(job, each).memory.peak for each in (run, plain)])
    real = ranks(run.mesh[0], peak_with_its_lines, folder, run, *more)[0]
    print(f"planned {peak}, real {real}, {peak / real - 1:+.2%}; without the options {without}")
    assert peak == pytest.approx(real, rel=0.05)
    assert without != pytest.approx(real, rel=0.1)


@pytest.mark.parametrize(
    "options",
    [
        slow({"loss_chunks": 4}),
        slow({"offload_activations": True}),
        slow({"context_parallel": 2}),
        slow({"context_parallel": 2, "compute_dtype": torch.bfloat16}),
        slow({"loss_chunks": 8, "checkpointing": True, "compute_dtype": torch.bfloat16}),
        {"loss_chunks": 8, "checkpointing": True, "offload_activations": True}
        | {"context_parallel": 2, "microbatches": 2},
    ],
    ids="+".join,
)
def test_the_printed_lines_give_the_planned_peak(ranks, monkeypatch, tmp_path, options):
    run = Workload((2,), batch=2, seq_len=512, **options)
    assert_is_real(ranks, monkeypatch, saved(tmp_path, "llama", LLAMA), run)


@pytest.mark.parametrize(
    ("kind", "config", "is_complete"),
    [
        ("gemma2", {"final_logit_softcapping": 0.5}, True),
        slow("llama", {}, True),
        slow("cohere", {}, True),
        slow("granite", {"logits_scaling": 8.0}, True),
        slow("opt", {"word_embed_proj_dim": 128}, True),
        slow("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.1}, False),
        slow("bert", {"is_decoder": True, "architectures": ["BertLMHeadModel"]}, False),
    ],
)
def test_the_printed_loss_is_the_models_own_or_says_so(tmp_path, kind, config, is_complete):
    folder = saved(tmp_path, kind, LLAMA | config)
    plain = Workload((2,), batch=2, seq_len=8)
    run = replace(plain, loss_chunks=2)
    step = make_plan(job_by_name(folder), run, H100S, judge_fit=False).step
    lines = "\n".join(chain(*lines_between(plain, run, step.logits)))
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    tokens = torch.randint(2, 100, (2, 8))
    targets = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=-100)
    names = {"model": model, "inputs": {"input_ids": tokens}, "targets": targets, "count": 14}
    exec(lines, names)
    own = model(tokens, labels=tokens).loss
    assert (names["loss"].item() == pytest.approx(own.item(), rel=1e-6)) == is_complete
    assert ("does more" not in lines) == is_complete


def test_the_printed_lines_explain_each_name_that_they_leave_to_the_user():
    plain = Workload((4,), batch=2, seq_len=8)
    run = replace(plain, mesh=(2, 2), qlora=8, context_parallel=2)
    lines = "\n".join(chain(*lines_between(plain, run, Logits())))
    for name in "device", "model_class", "name", "inputs", "targets", "count":
        assert f"`{name}`" in lines


def with_two_images(kind, tokens):
    """Each is 64 tokens to both models."""
    tokens[:, 3:67] = tokens[:, 70:134] = IMAGE
    count = 2 * len(tokens)
    if kind == "llava":
        return {"pixel_values": torch.randn(count, 3, 64, 64)}
    return {
        "pixel_values": torch.randn(count * 256, 3 * 2 * 56 * 56),
        "image_grid_thw": torch.tensor([[1, 16, 16]] * count),
        "mm_token_type_ids": (tokens == IMAGE).long(),
    }


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "config"), [("qwen2_5_vl", QWEN_VL), ("llava", LLAVA)])
def test_images_cost_what_they_do_on_real_ranks(ranks, monkeypatch, tmp_path, kind, config):
    run, folder = Workload((2,), batch=2, seq_len=160, images=2), saved(tmp_path, kind, config)
    assert_is_real(ranks, monkeypatch, folder, run, partial(with_two_images, kind))


def test_a_tower_that_never_ran_is_named(tmp_path, capsys):
    command = ["plan", saved(tmp_path, "qwen2_5_vl", QWEN_VL), "--world", "2", "--seq-len", "80"]
    assert main([*command, "--gpu", "100MiB"]) == 0
    text = capsys.readouterr().out
    assert "Never ran: model.visual, with" in text and "--images N" in text
    assert "What ran fits" in text and "It fits" not in text
    assert main([*command, "--images", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["never_ran"] == {}


def test_a_batch_with_patches_for_rows_is_repeated_whole():
    def shapes(batch, rows):
        job = Job(torch.nn.Identity, lambda _: batch, print)
        return [len(each) for each in batch_of(job, Workload((2,), batch=rows)).values()]

    tokens, shared = torch.ones(2, 9, dtype=torch.int64), torch.ones(1, 9)
    assert shapes({"input_ids": tokens, "positions": shared}, 3) == [3, 1]
    images = {"pixel_values": torch.ones(52, 8), "grid": torch.ones(3, 3), "input_ids": tokens}
    assert shapes(images, 1) == [52, 3, 2]
    assert shapes(images, 3) == shapes(images, 4) == [104, 6, 4]


@pytest.mark.parametrize(
    ("layers", "vocabulary", "gpu", "changes"),
    [
        (1, 32000, "3GiB", {"loss_chunks"}),
        slow(24, 200, "700MiB", {"checkpointing", "offload_activations"}),
        slow(2, 200, "260MiB", {"context_parallel", "microbatches", "checkpointing"}),
    ],
)
def test_a_long_sequence_keeps_its_length_and_its_ranks(
    tmp_path, capfd, layers, vocabulary, gpu, changes
):
    config = {**LLAMA, "vocab_size": vocabulary, "num_hidden_layers": layers}
    asked = f"--world 4 --seq-len 65536 --precision bf16 --gpu {gpu}"
    assert main(["plan", saved(tmp_path, "llama", config), "--json", *asked.split()]) == 1
    output, progress = capfd.readouterr()
    plan = json.loads(output)
    old, new = plan["step"]["options"], plan["fit"]["change"]["options"]
    assert {name for name in new if new[name] != old[name]} == changes
    assert new["microbatches"] == (new["context_parallel"] or 1)
    assert "rehearsing the run as given\nrehearsing --checkpointing" in progress


@pytest.mark.slow
def test_the_ring_is_offered_to_offloaded_activations_only_with_checkpointing(tmp_path, capsys):
    folder = saved(tmp_path, "llama", {**LLAMA, "vocab_size": 200, "num_hidden_layers": 2})
    asked = "--world 4 --seq-len 65536 --precision bf16 --offload-activations --gpu 260MiB"
    options = planned(capsys, folder, asked)["fit"]["change"]["options"]
    assert options["context_parallel"] and options["checkpointing"]


@pytest.mark.slow
def test_llama_8b_fits_eight_h100s_at_131072_tokens(tmp_path, capsys):
    LLAMA_8B.save_pretrained(tmp_path)
    asked = "--world 8 --precision bf16 --seq-len 131072 --gpu H100"
    change = planned(capsys, str(tmp_path), asked)["fit"]["change"]
    assert (change["options"]["world"], change["options"]["seq_len"]) == ("8", 131072)
    assert "model.activation_checkpointing_enable()" in change["lines"]["setup"]
    assert planned(capsys, str(tmp_path), f"{flags(change['options'])} --gpu H100")["fit"]["fits"]


@pytest.mark.slow
@pytest.mark.parametrize("lora", [4, None])
def test_four_bits_are_offered_beside_offloading(tmp_path, capsys, lora):
    config = transformers.LlamaConfig(vocab_size=2000, num_hidden_layers=16)  # 6 GiB in bf16
    config.save_pretrained(tmp_path)
    asked = f"--world 1 --precision bf16 --seq-len 128 --gpu 3GiB {flags({'lora': lora})}"
    plan = planned(capsys, str(tmp_path), asked)
    old, fit = plan["step"]["options"], plan["fit"]
    assert fit["change"]["options"] == old | {"offload": True}
    assert fit["adapters"]["options"] == old | {"lora": None, "qlora": lora or 16}


@pytest.mark.parametrize(
    ("kind", "config", "options", "message"),
    [
        ("bert", {}, "--loss-chunks 2", "is for a causal language model"),
        ("llama", {}, "--context-parallel 4", "must divide the ranks"),
        ("llama", {}, "--context-parallel 2 --offload-activations", "needs --checkpointing"),
        slow("llama", {}, "--images 1", "text and vision"),
        slow("llama", {}, "--lora 1 --qlora 1", "not allowed with"),
        slow("mistral", {"sliding_window": 8}, "--context-parallel 2", "needs full attention"),
        slow("mamba", {}, "--context-parallel 2", "needs full attention"),
        slow("llava", LLAVA, "--images 1", "take 65 tokens"),
    ],
)
def test_a_saving_that_does_not_suit_gets_one_line(
    tmp_path, capsys, kind, config, options, message
):
    folder = saved(tmp_path, kind, LLAMA | config)
    assert main(["plan", folder, "--world", "2", "--seq-len", "64", *options.split()]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
