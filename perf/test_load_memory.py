"""Peak resident memory of a rank while weights come in and go out. `-s` prints the figures."""

import ctypes
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

from fsdp_impl import auto_shard, export_safetensors, full_state_dict, save_checkpoint
from fsdp_impl.harness.ranks import run_ranks

pytestmark = [pytest.mark.cpu_only, pytest.mark.skipif(sys.platform != "linux", reason="/proc")]

MIB = 1 << 20
WORLD = 4
M_MMAP_THRESHOLD = -3
SIZES = {"vocab_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 8}
MODELS = {
    "llama": (hf.LlamaForCausalLM, {"hidden_size": 1024, "intermediate_size": 2816}),
    "mixtral": (hf.MixtralForCausalLM, {"hidden_size": 512, "intermediate_size": 1024}),
}


def growth(action):
    """By how many MiB the peak of resident memory, mapped files included, rises in `action`."""

    def kibibytes(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = kibibytes("VmRSS")
    action()
    return (kibibytes("VmHWM") - before) / 1024


def measure(name, folder):
    kind = MODELS[name][0]

    def on_meta(path):
        with torch.device("meta"):
            return kind(kind.config_class.from_pretrained(path))

    # A tiny model first, so that code that is loaded on first use is not counted as weights.
    tiny = auto_shard(on_meta(folder / "tiny"), weights=folder / "tiny")
    export_safetensors(tiny, folder / "export"), save_checkpoint(folder / "checkpoint", tiny)
    model = on_meta(folder / "large")
    load = growth(lambda: auto_shard(model, weights=folder / "large"))
    # From here glibc returns large blocks at once; what it would keep varies from run to run.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, MIB)
    return {
        "load": load,
        "export": growth(lambda: export_safetensors(model, folder / "export")),
        "save": growth(lambda: save_checkpoint(folder / "checkpoint", model)),
        "whole": growth(lambda: full_state_dict(model)),
    }


@pytest.mark.parametrize("name", MODELS)
def test_a_rank_needs_its_share_and_one_unit(name, tmp_path):
    kind, sizes = MODELS[name]
    tiny = {**SIZES, "hidden_size": 16, "intermediate_size": 16}
    kind(kind.config_class(**tiny)).save_pretrained(tmp_path / "tiny")
    model = kind(kind.config_class(**SIZES, **sizes))
    model.save_pretrained(tmp_path / "large", max_shard_size="200MB")
    total, unit = (
        sum(p.nbytes for p in m.parameters()) / MIB for m in (model, model.model.layers[0])
    )
    del model

    results = run_ranks(measure, WORLD, name, tmp_path, timeout=500)
    peak = {key: max(result[key] for result in results) for key in results[0]}
    figures = ", ".join(f"{key} {value:.0f}" for key, value in peak.items())
    print(f"\n{name}, {total:.0f} MiB, unit {unit:.0f}, share {total / WORLD:.0f}: {figures}")
    assert peak["load"] <= total / WORLD + unit
    assert peak["export"] <= 3 * unit and peak["save"] <= 2 * unit
    assert peak["whole"] > 4 * unit  # the measurement does see a whole model
