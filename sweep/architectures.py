"""A tiny model and its batches, for each class in transformers' auto mappings."""

import copy
import inspect
from dataclasses import dataclass
from functools import cache, cached_property

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

from fsdp_impl.precision import cast_floats
from sweep.hints import FIELDS, INPUTS
from sweep.shrinking import IMAGE, ORDINARY_TOKENS, tiny

MAPPINGS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "encoder": modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
    "classifier": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "backbone": modeling_auto.MODEL_FOR_BACKBONE_MAPPING_NAMES,
    "vision": modeling_auto.MODEL_FOR_IMAGE_MAPPING_NAMES,
}
MOST_PARAMETERS = 3_000_000
ROWS, LENGTH = 2, 8


@dataclass(frozen=True)
class Architecture:
    family: str
    model_type: str
    name: str

    def build(self):
        return getattr(hf, self.name)(copy.deepcopy(self.config))

    @cached_property
    def config(self):
        kind = getattr(hf, self.name)
        config_class = kind.config_class or hf.CONFIG_MAPPING[self.model_type]
        given = FIELDS.get(self.name, FIELDS.get(self.model_type, {}))
        config = tiny(config_class, given) if isinstance(given, dict) else given
        if self.family == "causal" and hasattr(config, "is_decoder"):
            config.is_decoder = True
        with torch.random.fork_rng(devices=[]), torch.device("meta"):  # some draw even there
            size = kind(copy.deepcopy(config)).num_parameters()
        if size > MOST_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
        return config

    def batch(self, model, dtype):
        takes = inspect.signature(model.forward).parameters
        if self.family in ("causal", "masked", "encoder") or "input_ids" in takes:
            inputs = text(labelled=self.family in ("causal", "masked"))
        else:
            name = "pixel_values" if "pixel_values" in takes else model.main_input_name
            inputs = {name: _pixels(model.config)}
        if self.family == "classifier":
            inputs["labels"] = torch.randint(2, (ROWS,))
        inputs["output_hidden_states"] = True
        if hasattr(model.config.get_text_config(), "output_router_logits"):
            inputs["output_router_logits"] = True
        changes = INPUTS.get(self.name, INPUTS.get(self.model_type))
        inputs |= changes(inputs) if changes else {}
        return cast_floats({k: v for k, v in inputs.items() if v is not None}, dtype)


@cache
def architectures():
    """By the name of the class, each once."""
    found = {}
    for family, mapping in MAPPINGS.items():
        for model_type, names in mapping.items():
            for name in [names] if isinstance(names, str) else names:
                found.setdefault(name, Architecture(family, model_type, name))
    return found


def text(labelled=True):
    ids = torch.randint(ORDINARY_TOKENS.start, ORDINARY_TOKENS.stop, (ROWS, LENGTH))
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    labels = {"labels": ids.masked_fill(mask == 0, -100)} if labelled else {}
    return {"input_ids": ids, "attention_mask": mask, **labels}


def _pixels(config):
    config = getattr(config, "vision_config", None) or config
    size = getattr(config, "image_size", None) or IMAGE
    sides = (size, size) if isinstance(size, int) else size
    frames = (
        (config.num_frames,)
        if hasattr(config, "tubelet_size") or config.model_type == "timesformer"
        else ()
    )
    return torch.randn(ROWS, *frames, getattr(config, "num_channels", 3), *sides)
