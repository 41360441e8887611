"""Tiny configurations of real architectures, and batches that differ from rank to rank."""

import peft
import torch
import torch.distributed as dist
import transformers as hf

from fsdp_impl.harness.records import GRADIENT, join, snapshot
from support.engine import seeded

VOCABULARY = 37  # no world size divides it
LARGE = (64, 0, 0)  # for `use_sizes`: tiny models then reshard and prefetch as large ones do
LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = {**LAYERS, "vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 1}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 20, "num_layers": 2, "num_heads": 2}
MODELS = {
    "gpt2": (hf.GPT2LMHeadModel, {**TEXT, "n_positions": 32}),
    "llama": (hf.LlamaForCausalLM, DECODER),
    "t5": (
        hf.T5ForConditionalGeneration,
        {**T5, "vocab_size": VOCABULARY, "decoder_start_token_id": 0},
    ),
    "bert": (hf.BertForMaskedLM, {**TEXT, "max_position_embeddings": 32}),
    "clip": (
        hf.CLIPModel,
        {
            "text_config": TEXT,
            "vision_config": {**LAYERS, "image_size": 16, "patch_size": 8},
            "projection_dim": 8,
        },
    ),
    "mixtral": (
        hf.MixtralForCausalLM,
        {**DECODER, "num_local_experts": 5, "output_router_logits": True},
    ),
    # Each expert is a module, and with so few tokens the ranks run different ones.
    "switch": (
        hf.SwitchTransformersForConditionalGeneration,
        {
            **T5,
            "vocab_size": VOCABULARY,
            "decoder_start_token_id": 0,
            "num_experts": 12,
            "num_decoder_layers": 2,
            "num_sparse_encoder_layers": 1,
            "num_sparse_decoder_layers": 1,
            "router_jitter_noise": 0.0,
        },
    ),
    "resnet": (
        hf.ResNetForImageClassification,
        {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [2, 1], "num_labels": 5},
    ),
}


def build(name, **changes):
    kind, options = MODELS[name]
    return seeded(lambda: kind(kind.config_class(**{**options, **changes})).train())


def tokens(seed, rows, length):
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randint(3, VOCABULARY, (rows, length), generator=generator, device="cpu")
    return drawn.to(torch.get_default_device())


def batch(name, step=0, dtype=torch.float32):
    """This rank's inputs, with which the model returns a loss."""
    seed = step * dist.get_world_size() + dist.get_rank()
    ids = tokens(seed, 3, 4 + seed % 3)
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    pixels = (tokens(seed, 3, 3 * 16 * 16).view(3, 3, 16, 16) / VOCABULARY - 0.5).to(dtype)
    if name == "resnet":
        return {"pixel_values": pixels, "labels": ids[:, 0] % 5}
    text = {"input_ids": ids, "attention_mask": mask}
    if name == "clip":
        return {**text, "pixel_values": pixels, "return_loss": True}
    return {**text, "labels": ids.masked_fill(mask == 0, -100)}


def gradients(model):
    """This rank's pieces, which `joined` puts together."""
    return snapshot({name: p.grad for name, p in model.named_parameters() if p.grad is not None})


def joined(pieces_by_rank):
    return join([{GRADIENT: pieces} for pieces in pieces_by_rank])[GRADIENT]


def logits(model):
    with torch.no_grad():
        return model(input_ids=tokens(0, 2, 6)).logits.cpu()


def with_lora(model, **options):
    """Both factors start at random, so that every adapter matters and has a gradient."""
    torch.manual_seed(1)
    usual = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False}
    kind = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    config = peft.LoraConfig(**{**usual, **options}, task_type=kind)
    on_meta = torch.get_default_device().type == "meta"
    with torch.device("meta" if on_meta else "cpu"):  # the same numbers for every device
        adapted = peft.get_peft_model(model, config)
    return adapted.train(model.training)
