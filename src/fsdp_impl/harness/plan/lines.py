"""The lines of Python that turn one run's script into another's."""

import math
from typing import NamedTuple

from fsdp_impl.harness.plan.logits import Logits
from fsdp_impl.harness.plan.workload import Workload

_INDENT = "    "
_DOES_MORE = "# This model's forward does more than these lines. Add that, or the loss will differ."
_IMPORTS = {  # by a use of the name
    "F.cross_entropy(": "import torch.nn.functional as F",
    "checkpoint(part": "from torch.utils.checkpoint import checkpoint",
    "init_device_mesh(": "from torch.distributed.device_mesh import init_device_mesh",
    "context_parallel(": "from torch.distributed.tensor.experimental import context_parallel",
    "BitsAndBytesConfig(": "from transformers import BitsAndBytesConfig",
    "peft.": "import peft",
    "fsdp_impl.": "import fsdp_impl",
}
_LEGENDS = {  # by a use of the name
    "init_device_mesh(device": '# `device` is the type of your devices, such as "cuda".',
    "model_class.": "# `model_class` and `name` are those of your call of `from_pretrained`.",
}


class Lines(NamedTuple):
    """What a script does once, and what it does in place of each forward and backward."""

    setup: list[str]
    microbatch: list[str]


def lines_between(old: Workload, new: Workload, logits: Logits) -> Lines:
    """Only for what has changed. Sizes, such as that of the batch, need no line."""
    changed = {name for name, value in vars(new).items() if value != getattr(old, name)}
    in_passes = changed & {"loss_chunks", "offload_activations", "context_parallel"}
    is_split = bool(in_passes and (new.loss_chunks or new.context_parallel))
    setup = _quantised(new) if "qlora" in changed else []
    if is_split:
        setup.append("body, head = model.base_model, model.get_output_embeddings()  # before peft")
    if "qlora" in changed:
        config = f'peft.LoraConfig(r={new.qlora}, target_modules="all-linear")'
        setup.append(f"model = peft.get_peft_model(model, {config})")
    if "checkpointing" in changed:
        own = "# call each block through torch.utils.checkpoint, with use_reentrant=False"
        setup.append("model.activation_checkpointing_enable()" if new.seq_len else own)
    if options := _sharding_options(new, changed):
        setup.append(f"fsdp_impl.auto_shard(model, {', '.join(options)})")
    if "optimizer" in changed:
        setup.append("optimizer = torch.optim.AdamW(model.parameters(), fused=True)")
    if in_passes and (ranks := new.context_parallel):
        shape = math.prod(new.mesh) // ranks, ranks
        setup += [
            f'grid = init_device_mesh(device, {shape}, mesh_dim_names=("rows", "tokens"))',
            '# Choose each batch by grid["rows"].get_local_rank().',
        ]
    microbatch = _passes(new, is_split, logits) if in_passes else []
    code = "\n".join(setup + microbatch)
    preamble = [line for use, line in (_IMPORTS | _LEGENDS).items() if use in code]
    return Lines(preamble + setup, microbatch)


def _quantised(run: Workload) -> list[str]:
    dtype = run.compute_dtype or "torch.float32"
    return [
        'bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4",',
        f"{_INDENT}bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype={dtype})",
        f"model = model_class.from_pretrained(name, dtype={dtype}, quantization_config=bits)",
    ]


def _sharding_options(run: Workload, changed: set[str]) -> list[str]:
    names = 'mesh_dim_names=("replicate", "shard")'
    options = {
        "mesh": f"mesh=init_device_mesh(device, {run.mesh}, {names})" * (len(run.mesh) == 2),
        "compute_dtype": f"mp_policy=fsdp_impl.MixedPrecision({run.compute_dtype}, torch.float32)",
        "offload": "offload_policy=fsdp_impl.CPUOffloadPolicy()",
        "keep_gathered": f"keep_gathered={run.keep_gathered}",
    }
    return [text for name, text in options.items() if name in changed and text]


def _passes(run: Workload, is_split: bool, logits: Logits) -> list[str]:
    lines = _loss(run.loss_chunks, logits) if is_split else ["loss = ...  # your forward and loss"]
    if run.offload_activations:
        lines = _inside("torch.autograd.graph.save_on_cpu(pin_memory=True)", lines)
    lines.append("loss.backward()")
    if run.context_parallel:
        ring = 'context_parallel(grid["tokens"], buffers=cut, buffer_seq_dims=[1] * len(cut))'
        lines = [
            'inputs["attention_mask"] = torch.ones_like(targets)',
            'inputs["position_ids"] = torch.ones_like(targets).cumsum(1) - 1',
            "cut = [targets, *inputs.values()]",
            *_inside(ring, lines),
        ]
    legend = [
        "# `inputs` is the dict of tensors that you give the model, without `labels`.",
        "# `targets` are the next tokens, and `count` is their mean number in a rank's step.",
    ]
    return [*legend, *lines] if is_split else lines


def _loss(chunks: int | None, logits: Logits) -> list[str]:
    scores = logits.as_code("head(x)")
    lines = [] if logits.is_complete else [_DOES_MORE]
    lines += [
        f'part = lambda x, y: F.cross_entropy({scores}.float(), y, reduction="sum") / count',
        "hidden = body(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)",
    ]
    if chunks is None:
        return [*lines, "loss = part(hidden, targets.flatten())"]
    return [
        *lines,
        f"pairs = zip(hidden.chunk({chunks}), targets.flatten().chunk({chunks}))",
        "loss = sum(checkpoint(part, *pair, use_reentrant=False) for pair in pairs)",
    ]


def _inside(context: str, lines: list[str]) -> list[str]:
    return [f"with {context}:", *(_INDENT + line for line in lines)]
