"""`stream_weights` against the loop of `full_tensor()` calls that it replaces."""

from statistics import median

import pytest
import torch
import transformers as hf
from torch.distributed import fsdp

from fsdp_impl import auto_shard, stream_weights
from perf.ratios import Ratio


def llama(width):
    """With 32 layers it has 291 tensors, as Llama 3 8B has."""
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 8 * width}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=32, **sizes, **heads))


@pytest.mark.parametrize("width", [128, pytest.param(512, marks=pytest.mark.slow)])
def test_streaming_is_twice_as_fast_as_a_loop(rig, figures, record, width):
    def streamed():
        model = auto_shard(llama(width))

        def step():
            for _ in stream_weights(model, dtype=torch.bfloat16, max_bytes=64 << 20):
                pass

        return {"stream_weights": step}

    def looped():
        """On FSDP2's plain DTensors. Casting first halves its traffic too."""
        model = llama(width)
        for unit in (*model.model.layers, model):
            fsdp.fully_shard(unit)

        def step(cast_first):
            for shard in model.state_dict().values():
                (shard.bfloat16() if cast_first else shard).full_tensor().bfloat16()

        return {
            "full_tensor()": lambda: step(False),
            "cast, then full_tensor()": lambda: step(True),
        }

    times = rig.interleave(streamed, looped, seconds=10)
    record(times, "stream_weights")
    cells = {name: f"{median(each) * 1e3:.0f} ms" for name, each in times.items()}
    ours = times.pop("stream_weights")
    speed_ups = {name: Ratio.of(each, ours) for name, each in times.items()}
    cells |= {name: f"{cells[name]}: {ratio:.1f}" for name, ratio in speed_ups.items()}
    with torch.device("meta"):
        size = f"{llama(width).num_parameters() / 1e6:.0f}M parameters"
    figures.add("streaming", size, cells)
    assert speed_ups["full_tensor()"].high >= 2
