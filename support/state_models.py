"""Tiny transformers models, one for each way in which files and models can differ."""

import torch
import transformers as hf

SIZES = {
    "vocab_size": 21,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = {**SIZES, "num_key_value_heads": 1}
T5 = {"vocab_size": 21, "d_model": 8, "d_kv": 4, "d_ff": 10, "num_layers": 1, "num_heads": 2}

MODELS = {
    "llama": (hf.LlamaForCausalLM, DECODER),  # buffers that no file holds
    "tied": (hf.LlamaForCausalLM, {**DECODER, "tie_word_embeddings": True}),
    "experts": (hf.MixtralForCausalLM, {**DECODER, "num_local_experts": 11}),  # fused on loading
    "renamed": (hf.GPTNeoXForCausalLM, SIZES),
    "bert": (hf.BertForMaskedLM, SIZES),  # integer buffers, and a tied bias
    "t5": (hf.T5ForConditionalGeneration, T5),  # one weight under four names
}


def build(name, seed=0, kind=None, **changes):
    usual, options = MODELS[name]
    torch.manual_seed(seed)
    return (kind or usual)(usual.config_class(**{**options, **changes})).eval()


def on_meta(name, **changes):
    with torch.device("meta"):
        return build(name, **changes)


def logits(model):
    tokens = torch.arange(12).view(2, 6)
    extra = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=tokens, **extra)[0].cpu()
