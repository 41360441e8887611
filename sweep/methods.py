"""A tiny adapted model for each method in peft's registry, and for each variant of LoRA."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import peft
import torch
from peft.tuners.lora import config as lora
from peft.tuners.lora.astra import preprocess_astra
from peft.tuners.lora.corda import preprocess_corda

from sweep.architectures import ROWS, architectures, text
from sweep.shrinking import WIDTH

# Each is given to the methods that have such a field.
_USUAL = {
    "target_modules": ["q_proj", "v_proj", "down_proj"],
    "r": 4,
    "num_virtual_tokens": 3,
    "encoder_hidden_size": 16,
    "n_frequency": 20,
    "shadow_dropout": 0.0,
    "progressbar": False,
}


@dataclass(frozen=True)
class Method:
    peft_type: str
    options: dict = field(default_factory=dict)
    base: str = "LlamaForCausalLM"
    adapt: Callable = peft.get_peft_model
    inputs: dict = field(default_factory=dict)
    allocates: bool = False  # whether the loop calls `update_and_allocate` after each step
    family = "peft"

    def build(self):
        kind, base = peft.PEFT_TYPE_TO_CONFIG_MAPPING[self.peft_type], architectures()[self.base]
        usual = {name: value for name, value in _USUAL.items() if name in kind.__dataclass_fields__}
        task = "CAUSAL_LM" if base.family == "causal" else None
        return self.adapt(base.build(), kind(**usual | self.options, task_type=task))

    def batch(self, model, dtype):
        return architectures()[self.base].batch(model.get_base_model(), dtype) | self.inputs


def methods():
    plain = {kind.value: Method(kind.value) for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING}
    return plain | {method.peft_type: method for method in _NEED_OPTIONS} | _VARIANTS


def _saved_adapters(folder, count):
    for number in range(count):
        Method("LORA", {"init_lora_weights": False}).build().save_pretrained(folder / str(number))
    return {str(number): str(folder / str(number)) for number in range(count)}


def _with_xlora(base, config):
    base.config.use_cache = False
    with tempfile.TemporaryDirectory() as folder:
        config.adapters = _saved_adapters(Path(folder), 2)
        return peft.get_peft_model(base, config)


def _with_arrow(base, _):
    with tempfile.TemporaryDirectory() as folder:
        paths = list(_saved_adapters(Path(folder), 3).values())
        model = peft.create_arrow_model(base, paths, peft.ArrowConfig(top_k=2))
    model.get_input_embeddings().requires_grad_()  # the router itself has nothing to train
    return model


def _with_second_adapter(base, config):
    model = peft.get_peft_model(base, config)
    model.add_adapter("other", peft.LoraConfig(r=3, target_modules=["q_proj", "up_proj"]))
    model.base_model.set_adapter(["default", "other"])
    return model


def _with_eva(base, config):
    model = peft.get_peft_model(base, config)
    batches = [text() for _ in range(8)]
    peft.initialize_lora_eva_weights(
        model, batches, gather_distributed_inputs=False, show_progress_bar=False
    )
    return model


def _sample(model):
    """One row, which is all that CorDA takes. Only LoRA-GA asks for gradients."""
    loss = model(**{name: rows[1:] for name, rows in text().items()}).loss
    if loss.requires_grad:
        loss.backward()


def _calibrated_by(preprocess):
    def adapt(base, config):
        preprocess(base, config, lambda: _sample(base))
        base.zero_grad()
        return peft.get_peft_model(base, config)

    return adapt


def _lora(base="LlamaForCausalLM", adapt=peft.get_peft_model, **options):
    return Method("LORA", options, base, adapt)


_BUDGET = {"r": 8, "init_r": 4, "target_r": 2, "total_step": 2}
_TASKS = {"task_ids": torch.arange(ROWS)}
_NEED_OPTIONS = [
    Method("ADALORA", _BUDGET),
    Method("ADAMSS", {"num_subspaces": 2}),
    Method(
        "ADAPTION_PROMPT", {"target_modules": "self_attn", "adapter_len": 3, "adapter_layers": 2}
    ),
    Method("BOFT", {"boft_n_butterfly_factor": 2}),
    Method("C3A", {"block_size": 8}),
    Method(
        "CPT", {"cpt_token_ids": [7, 8, 9], "cpt_mask": [1] * 3, "cpt_tokens_type_mask": [1, 2, 4]}
    ),
    Method("IA3", {"feedforward_modules": ["down_proj"]}),
    Method("LN_TUNING", {"target_modules": ["input_layernorm", "norm"]}),
    Method("MULTITASK_PROMPT_TUNING", {"num_tasks": ROWS}, inputs=_TASKS),
    Method("OFT", {"r": 0, "oft_block_size": 8}),
    Method("POLY", {"n_tasks": ROWS}, inputs=_TASKS),
    Method("ROAD", {"group_size": 8}),
    Method("SHADOW", {"target_modules": None}),
    Method("SUPERTUNING", {"sparsity": 0.9}),
    Method("TRAINABLE_TOKENS", {"target_modules": None, "token_indices": list(range(6, 40))}),
    Method("VBLORA", {"num_vectors": 5, "vector_length": 8}),
    Method(
        "XLORA",
        {"hidden_size": WIDTH, "adapters": {}, "xlora_size": 8, "xlora_dropout_p": 0.0},
        adapt=_with_xlora,
    ),
]
_EXPERTS = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
_CONVOLUTIONS = {"target_modules": ["convolution"], "modules_to_save": ["classifier"]}
_TOKENS = list(range(6, 40))
_VARIANTS = {
    "LoRA on all linear layers": _lora(target_modules="all-linear"),
    "LoRA on an embedding": _lora(target_modules=["embed_tokens", "lm_head"]),
    "LoRA on Conv1D": _lora("GPT2LMHeadModel", target_modules=["c_attn"], fan_in_fan_out=True),
    "LoRA on convolutions": _lora("ResNetForImageClassification", **_CONVOLUTIONS),
    "LoRA on MultiheadAttention": _lora("SiglipVisionModel", target_modules=["attention"]),
    "LoRA on tied weights": _lora(
        "GPT2LMHeadModel", target_modules=["wte"], ensure_weight_tying=True
    ),
    "LoRA with biases": _lora("OPTForCausalLM", bias="all", lora_bias=True),
    "LoRA with two adapters": _lora(adapt=_with_second_adapter),
    "LoRA with layer_replication": _lora(layer_replication=[(0, 2), (1, 2)]),
    "LoRA with modules_to_save": _lora(modules_to_save=["lm_head", "input_layernorm"]),
    "LoRA with tied modules_to_save": _lora(
        "OPTForCausalLM", modules_to_save=["embed_tokens"], ensure_weight_tying=True
    ),
    "LoRA with target_parameters": _lora("MixtralForCausalLM", **_EXPERTS),
    "LoRA with trainable_token_indices": _lora(trainable_token_indices=_TOKENS),
    "LoRA with tied trainable_token_indices": _lora(
        "OPTForCausalLM", trainable_token_indices=_TOKENS
    ),
    "AdaLoRA with update_and_allocate": Method("ADALORA", _BUDGET, allocates=True),
    "DoRA": _lora(use_dora=True),
    "DoRA on an embedding": _lora(use_dora=True, target_modules=["embed_tokens"]),
    "DoRA on convolutions": _lora("ResNetForImageClassification", use_dora=True, **_CONVOLUTIONS),
    "rsLoRA": _lora(use_rslora=True),
    "aLoRA": Method(
        "LORA",
        {"alora_invocation_tokens": [7]},
        inputs={"input_ids": torch.arange(6, 22).view(ROWS, -1).remainder(5) + 6},
    ),
    "Arrow": _lora(adapt=_with_arrow),
    "BD-LoRA": _lora(use_bdlora=peft.BdLoraConfig(["down_proj"], ["q_proj", "v_proj"], nblocks=2)),
    "KaSA": _lora(kasa_config=peft.KasaConfig()),
    "MonteCLoRA": _lora(monteclora_config=peft.MontecloraConfig(buffer_size=3)),
    "QA-LoRA": _lora(use_qalora=True, qalora_group_size=8),
    "VeLoRA": _lora(velora_config=peft.VeloraConfig(num_groups=4)),
    "MiCA": _lora(init_lora_weights="mica"),
    "NoRA": _lora(init_lora_weights="nora"),
    "OLoRA": _lora(init_lora_weights="olora"),
    "PiSSA": _lora(init_lora_weights="pissa"),
    "orthogonal LoRA": _lora(init_lora_weights="orthogonal"),
    "LoftQ": _lora(init_lora_weights="loftq", loftq_config=peft.LoftQConfig()),
    "EVA": _lora(adapt=_with_eva, init_lora_weights="eva", eva_config=peft.EvaConfig(tau=0.5)),
    "CorDA": _lora(
        adapt=_calibrated_by(preprocess_corda),
        init_lora_weights="corda",
        corda_config=lora.CordaConfig(),
    ),
    "Astra": _lora(
        adapt=_calibrated_by(preprocess_astra),
        init_lora_weights="astra",
        astra_config=lora.AstraConfig(),
    ),
    "LoRA-GA": _lora(
        adapt=_calibrated_by(peft.preprocess_loraga),
        init_lora_weights="lora_ga",
        lora_ga_config=peft.LoraGAConfig(),
    ),
}
