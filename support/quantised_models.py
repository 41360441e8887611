"""Tiny models with 4-bit bases. They need bitsandbytes or torchao, so only clients/ uses them."""

import functools
import tempfile

import peft
import torch
import transformers as hf
from safetensors.torch import save_file
from torch import nn
from torchao.quantization import to_nf4

from support.huggingface_models import DECODER, tokens, with_lora

_SIZES = {"hidden_size": 64, "intermediate_size": 160, "initializer_range": 0.2}


def pretrained(seed=0):
    """Qwen2 has biases, which bitsandbytes converts in its forward."""
    torch.manual_seed(seed)
    model = hf.Qwen2ForCausalLM(hf.Qwen2Config(**{**DECODER, **_SIZES}))
    for name, param in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(param)
    return model


@functools.cache
def _folder(seed):
    """`save_pretrained` would write on the first rank only."""
    folder, model = tempfile.TemporaryDirectory(), pretrained(seed)
    model.config.to_json_file(f"{folder.name}/config.json")
    save_file(model.state_dict(), f"{folder.name}/model.safetensors")
    return folder


def bnb_base(seed=0, dtype=torch.float32, **options):
    options = {f"bnb_4bit_{name}": value for name, value in options.items()}
    config = hf.BitsAndBytesConfig(load_in_4bit=True, **options)
    return hf.AutoModelForCausalLM.from_pretrained(
        _folder(seed).name, quantization_config=config, dtype=dtype, device_map={"": "cpu"}
    ).train()


def bnb_lora(seed=0, lora=None, **options):
    base = bnb_base(seed, **options)
    peft.prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)
    return with_lora(base, **(lora or {}))


def without_repacking(model):
    """On some CPUs, bitsandbytes' first forward in eval mode rounds the scales to bf16 for good."""
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return model


def nf4_lora(seed=0, **lora):
    model = with_lora(pretrained(seed), **lora)
    for name, layer in model.named_modules():
        if name.endswith("base_layer"):
            layer.weight = nn.Parameter(to_nf4(layer.weight, 32, 16), requires_grad=False)
    return model


def loss_on(model, index):
    ids = tokens(index, 2, 6)
    return model(input_ids=ids, labels=ids).loss
