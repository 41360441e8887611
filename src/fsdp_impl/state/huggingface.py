"""What transformers knows about its models: their config, initialisers and names on disk.

transformers renames and fuses tensors between a model and its files (old layer names, one tensor
for all experts). Its own rules are run here, on one group of tensors at a time.
"""

import copy
import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_impl.boxes import Box, Stored
from fsdp_impl.errors import FSDPError
from fsdp_impl.state.shards import plain_copy

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"


def is_model(module: nn.Module) -> bool:
    # Nobody has such a model without having imported its base class.
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def architecture(model: nn.Module) -> str:
    """The name of the model's class, as it was before sharding gave it a subclass."""
    kinds = type(model).__mro__[: type(model).__mro__.index(nn.Module) + 1]
    # Sharding puts its mixin in front of the original class, in a class made at run time.
    mixins = [
        index
        for index, kind in enumerate(kinds)
        if kind.__module__.startswith(("torch.distributed.", "fsdp_impl."))
    ]
    return kinds[max(mixins, default=-1) + 1].__name__


def initialise(host: Any, module: nn.Module) -> None:
    host._init_weights(module)


def config_files(model: Any) -> dict[str, str]:
    """The texts that `save_pretrained` would put beside the weights."""
    if not is_model(model):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [architecture(model)], model.dtype
    files = {CONFIG: config.to_json_string()}
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        files[GENERATION_CONFIG] = model.generation_config.to_json_string()
    return files


def with_dtype(config_text: str, dtype: torch.dtype) -> str:
    """A config that names `dtype`, also for the parts of the model that name one of their own."""
    name = str(dtype).removeprefix("torch.")

    def change(config: dict[str, Any]) -> dict[str, Any]:
        named = [
            key for key in ("dtype", "torch_dtype") if "model_type" in config and config.get(key)
        ]
        return config | dict.fromkeys(named, name)

    config = json.loads(config_text, object_hook=change)
    return json.dumps(config | {"dtype": name}, indent=2) + "\n"


def generation_config(model: Any, saved: dict[str, Any] | None) -> Any:
    """The saved settings for `generate`, if there are any and the model's are still the default."""
    if saved is None or not model.can_generate():
        return None
    kind = type(model.generation_config)
    untouched = model.generation_config == kind.from_model_config(model.config)
    return kind.from_dict(saved) if untouched else None


def build_on_meta(config_text: str) -> Any:
    """The model that `from_pretrained` would build, or None if transformers lacks its class."""
    try:
        import transformers
    except ImportError as error:
        raise FSDPError("this is a transformers model: install fsdp-impl[hf]") from error
    config = json.loads(config_text, object_hook=_without_kernels)
    kind: Any = getattr(transformers, (config.get("architectures") or [""])[0], None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        return None
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        return kind(kind.config_class.from_dict(config))


def _without_kernels(config: dict[str, Any]) -> dict[str, Any]:
    """Such a setting can name code on the Hub, which building the model would fetch and run."""
    kernel = re.compile(r"_?(attn|experts)_implementation\w*")
    return {key: value for key, value in config.items() if not kernel.fullmatch(key)}


def may_lack(model: Any, name: str) -> bool:
    return _matches(getattr(model, "_keys_to_ignore_on_load_missing", None), name)


def may_ignore(model: Any, name: str) -> bool:
    once_saved = name.endswith(("rotary_emb.inv_freq", "position_ids")) and is_model(model)
    return once_saved or _matches(getattr(model, "_keys_to_ignore_on_load_unexpected", None), name)


def _matches(patterns: Iterable[str] | None, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


def kept_in_float32(model: Any, names: Iterable[str], dtype: torch.dtype) -> set[str]:
    """The tensors that `from_pretrained` does not cast to `dtype`, such as a router's bias."""
    patterns = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
    return {name for name in names if dtype.itemsize < 4 and _matches(patterns, name)}


def is_head(model: Any, name: str) -> bool:
    """Whether a parameter belongs to the task rather than to the pretrained body."""
    outside = model.base_model is not model and not name.startswith(f"{model.base_model_prefix}.")
    return outside or "pooler" in name.split(".")


def tie_sources(model: Any) -> dict[str, str]:
    """For each weight that `from_pretrained` ties to another, that other's name."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {}) if is_model(model) else {}


@dataclass
class Conversion:
    """Tensors that become others together. Without a converter it is one tensor, renamed."""

    target: str
    sources: list[tuple[str, str | None]] = field(default_factory=list)  # names and their patterns
    converter: Any = None
    model: Any = None
    rename: Callable[[str], str] = str

    @property
    def _by_pattern(self) -> dict[str | None, list[str]]:
        names: dict[str | None, list[str]] = {}
        for name, pattern in self.sources:
            names.setdefault(pattern, []).append(name)
        return names

    @property
    def order(self) -> list[str]:
        """The sources in the order in which `run` reads them."""
        return [name for names in self._by_pattern.values() for name in names]

    def run(self, read: Callable[[str], Tensor], only: int | None = None) -> dict[str, Tensor]:
        """Convert what `read` returns; `only` takes a single expert's tensors."""
        if self.converter is None:
            return {self.target: read(self.sources[0][0])}
        converter = copy.deepcopy(self.converter)
        for pattern, names in self._by_pattern.items():
            for name in names if only is None else [names[only]]:
                converter.add_tensor(self.target, name, pattern, read(name))
        try:
            made = converter.convert(self.target, model=self.model, config=self.model.config)
        except Exception as error:
            raise FSDPError(f"transformers cannot convert {self.target!r}: {error!r}") from error
        return {self.rename(n): t[0] if isinstance(t, list) else t for n, t in made.items()}

    @property
    def stacks_experts(self) -> bool:
        """Whether row `e` of the result is made from expert `e`'s tensors alone."""
        first, *rest = [
            (type(op).__name__, getattr(op, "dim", None)) for op in self.converter.operations
        ]
        joins = all(kind == "Concatenate" and dim not in (0, None) for kind, dim in rest)
        return first == ("MergeModulelist", 0) and joins


def _rules(model: Any, *, saving: bool) -> tuple[list[Any], list[Any]]:
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model, add_legacy=not saving)
    if saving:
        prefix_change = getattr(loading, "PrefixChange", ())
        rules = [r.reverse_transform() for r in reversed(rules) if not isinstance(r, prefix_change)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    return [rule for rule in rules if isinstance(rule, loading.WeightRenaming)], converters


def _group(
    model: Any,
    names: Iterable[str],
    converters: list[Any],
    target_of: Callable[[str], tuple[str, str | None]],
) -> list[Conversion]:
    from transformers.core_model_loading import dot_natural_key

    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    groups: dict[str, Conversion] = {}
    for name in sorted(names, key=dot_natural_key):
        target, pattern = target_of(name)
        group = groups.setdefault(target, Conversion(target, [], by_pattern.get(pattern), model))
        if group.sources and (pattern is None or group.converter is None):
            raise FSDPError(f"{group.sources[0][0]!r} and {name!r} both stand for {target!r}")
        group.sources.append((name, pattern))
    return list(groups.values())


def conversions_to_disk(model: Any, names: Iterable[str]) -> list[Conversion]:
    """How `save_pretrained` would store the tensors with these names."""
    from transformers.core_model_loading import rename_source_key

    renamings, converters = _rules(model, saving=True)

    def rename(name: str) -> str:
        return rename_source_key(name, renamings, [])[0]

    def target_of(name: str) -> tuple[str, str | None]:
        target, pattern = rename_source_key(name, [], converters)
        return (rename(name), None) if pattern is None else (target, pattern)

    groups = _group(model, names, converters, target_of)
    for group in groups:
        group.rename = rename
    return groups


def as_in_model(
    model: Any, state: Mapping[str, Any], stored: Mapping[str, Stored]
) -> dict[str, Stored]:
    """The tensors of a file as `from_pretrained` would name and shape them for `state`."""
    from transformers.core_model_loading import rename_source_key

    renamings, converters = _rules(model, saving=False)

    def target_of(name: str) -> tuple[str, str | None]:
        found = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if found[0] in state:
            return found
        return rename_source_key(name, [], [], model.base_model_prefix, state)[0], None

    result = {}
    for group in _group(model, stored, converters, target_of):
        if group.converter is None:
            result[group.target] = stored[group.sources[0][0]]
            continue
        for name, outline in group.run(lambda source: stored[source].on_meta()).items():
            read = partial(_read_converted, group, stored, name, outline.dtype)
            result[name] = Stored(tuple(outline.shape), outline.dtype, read)
    return result


def _read_converted(
    group: Conversion, stored: Mapping[str, Stored], name: str, dtype: torch.dtype, box: Box
) -> Tensor:
    def convert(only: int | None) -> Tensor:
        return group.run(lambda source: stored[source].whole(), only)[name]

    if box.numel and not group.stacks_experts:
        return plain_copy(convert(None)[box.index])
    result = torch.empty(box.sizes, dtype=dtype, device="cpu")
    for row in range(box.sizes[0] if box.numel else 0):
        result[row] = convert(box.offsets[0] + row)[0][box.index[1:]]
    return result
