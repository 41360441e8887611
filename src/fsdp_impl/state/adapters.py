"""Where peft puts a pretrained model's tensors, and how its own start out."""

import re
import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from fsdp_impl.errors import FSDPError

_COPY = re.compile(r"\.modules_to_save\.[^.]+\.")
_LORA = re.compile(r"\.lora_(embedding_)?[AB]\.([^.]+)")


def is_adapted(module: nn.Module) -> bool:
    library = sys.modules.get("peft")
    return library is not None and isinstance(module, library.PeftModel)


def body(model: Any) -> Any:
    """The model inside a `PeftModel`, or any other itself."""
    return model.get_base_model() if is_adapted(model) else model


def refuse_adapters(model: nn.Module | None, names: Iterable[str]) -> None:
    if (model is not None and is_adapted(model)) or any(map(_LORA.search, names)):
        raise FSDPError("the model has peft adapters; merge them first, or save them alone")


def original_names(model: Any, names: Iterable[str]) -> dict[str, str]:
    """For each tensor that comes from the pretrained model, the name it had there."""
    prefix = next(f"{name}." for name, module in model.named_modules() if module is body(model))
    found = {}
    for name in names:
        original = re.sub(r"\.(base_layer|original_module)(?=\.)", "", _COPY.sub(".", name))
        if name.startswith(prefix) and set(original.split(".")).isdisjoint(model.peft_config):
            found[name] = original.removeprefix(prefix)
    return found


def check_rebuildable(model: Any, name: str) -> None:
    """Other kinds of adapter start from the pretrained values, or in ways that peft keeps."""
    lora = _LORA.search(name)
    config = model.peft_config.get(lora[2]) if lora else None
    if getattr(config, "init_lora_weights", None) not in (True, "gaussian"):
        raise FSDPError(
            f"{name!r} is on the meta device, where only plain LoRA can be initialised; add this "
            "adapter to a model that has its weights"
        )


def initialise(model: Any) -> None:
    for module in model.modules():
        if hasattr(type(module), "reset_lora_parameters"):
            for adapter, config in model.peft_config.items():
                module.reset_lora_parameters(adapter, config.init_lora_weights)
