"""Hugging Face models by hub name or folder, and a `Job` for any of them."""

import inspect
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsdp_impl.harness.errors import UsageError, brief
from fsdp_impl.harness.jobs.job import Job

_ROWS, _TOKENS = 2, 16


def load_config(name: str) -> Any:
    """The configuration of a hub model, a folder or a config.json. No remote code is run."""
    if not os.path.exists(name):
        if os.path.isfile(f"{name}.py"):
            raise UsageError(f"there is no folder {name}; for the job in {name}.py, name that file")
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
            raise UsageError(f"{name!r} is not FILE.py:JOB, a folder or a name on the Hub")
    try:
        import transformers
    except ImportError:
        raise UsageError(
            f"{name!r} is not FILE.py:JOB, and a model by name needs `pip install transformers`"
        ) from None
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise UsageError(f"cannot load {name!r} as a Hugging Face model: {brief(error)}") from error


def model_class(config: Any) -> Any:
    """The class that the model was saved from, with its head; failing that, the bare model."""
    import transformers

    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    for classes in transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING:
        found = classes.get(type(config), None)
        is_decoder = classes is transformers.MODEL_MAPPING or not (
            config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        )
        if found is not None and is_decoder:
            return found[0] if isinstance(found, tuple) else found
    raise UsageError(f"transformers has no model for a {type(config).__name__}")


def empty_model(name: str) -> nn.Module:
    """The model on the meta device: only its configuration is read."""
    config = load_config(name)
    with torch.device("meta"):
        return model_class(config)(config)


def pretrained_job(name: str) -> Job:
    """Train the model on random inputs and targets. A folder with no weights gets random ones."""
    config = load_config(name)
    config.use_cache = False
    cls = model_class(config)
    text = config.get_text_config()
    classifies = cls.__name__.endswith("ForSequenceClassification")
    if classifies and getattr(text, "pad_token_id", None) is None:
        text.pad_token_id = 0  # a decoder takes no batch without one
    path = Path(name)
    has_weights = not path.exists() or any(
        file.suffix in (".safetensors", ".bin") for file in path.glob("*")
    )

    def model() -> nn.Module:
        if not has_weights:
            return cls(config).float().train()
        from transformers.utils import logging

        logging.disable_progress_bar()
        logging.set_verbosity_error()
        loaded = cls.from_pretrained(name, config=config, dtype=torch.float32)
        for weight in loaded.parameters():
            weight.data = weight.data.clone()  # a write to the file's mapping faults page by page
        return loaded.train()

    return Job(model=model, batch=partial(_random_inputs, cls, config), loss=_random_target_loss)


def _random_inputs(cls: Any, config: Any, index: int) -> dict[str, Tensor]:
    def tokens(part: Any) -> Tensor:
        length = min(_TOKENS, getattr(part, "max_position_embeddings", None) or _TOKENS)
        return torch.randint(part.vocab_size, (_ROWS, length))

    def images(part: Any) -> Tensor:
        size = getattr(part, "image_size", 64)
        sides = (size, size) if isinstance(size, int) else size
        return torch.randn(_ROWS, getattr(part, "num_channels", 3), *sides)

    accepted = inspect.signature(cls.forward).parameters
    main = cls.main_input_name
    inputs = {}
    if "return_loss" in accepted and hasattr(config, "vision_config"):  # two towers, as in CLIP
        inputs["input_ids"] = tokens(config.text_config)
        inputs["pixel_values"] = images(config.vision_config)
    elif main == "input_ids":
        inputs[main] = tokens(config.get_text_config())
        end = getattr(config, "eos_token_id", None)
        if config.is_encoder_decoder and isinstance(end, int):
            # Their classifiers read the end token, and want as many in each row.
            inputs[main][inputs[main] == end] = (end + 1) % config.get_text_config().vocab_size
            inputs[main][:, -1] = end
    elif main == "pixel_values":
        inputs[main] = images(getattr(config, "encoder", config))
    elif main == "input_values":
        inputs[main] = torch.randn(_ROWS, 8000)
    elif main == "input_features" and hasattr(config, "max_source_positions"):
        inputs[main] = torch.randn(_ROWS, config.num_mel_bins, 2 * config.max_source_positions)
    else:
        raise UsageError(f"cannot make up {main} for a {cls.__name__}: write a Job for it")
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = tokens(getattr(config, "decoder", config))
    return inputs


def _random_target_loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """Cross-entropy of the logits, or for a model with no head, of whatever it returns."""
    outputs = {
        name: value
        for name, value in model(**batch).items()
        if isinstance(value, Tensor) and value.requires_grad and value.ndim > 1
    }
    logits = [value for name, value in outputs.items() if "logits" in name]
    losses = []
    for scores in logits or outputs.values():
        scores = scores.flatten(1) if scores.shape[-1] == 1 else scores.flatten(0, -2)
        scores = F.pad(scores, (0, 1))  # so that a single score, too, has a rival
        targets = torch.randint(scores.shape[1], scores.shape[:1], device=scores.device)
        losses.append(F.cross_entropy(scores, targets))
    return torch.stack(losses).mean()
