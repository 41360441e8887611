"""The tensors that a model with adapters or quantised weights stands for, by their plain names."""

import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_impl import quantised
from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError, some
from fsdp_impl.state import adapters
from fsdp_impl.state.model import clean
from fsdp_impl.state.unfilled import shallow_copies

_WRAPPERS = re.compile(r"(^|(?<=\.))(base_layer|original_module|token_adapter)\.")
_COPY = re.compile(r"(^|(?<=\.))modules_to_save\.([^.]+)\.")


@dataclass(eq=False)
class Derivation:
    """How some tensors are made from the wholes of `inputs`, which are keys of the live state."""

    inputs: list[str]
    outputs: dict[str, str]  # by its plain name, the input that each is like
    make: Callable[[dict[str, Tensor]], dict[str, Tensor]] | None = None  # None only renames


def derivations(
    model: nn.Module, state: Mapping[str, Any], *, merge: bool
) -> tuple[list[Derivation], dict[str, str]]:
    """Those of the pretrained model's tensors; and by their names in peft's files, the others."""
    if not (tuned := _tuned_layers(model)) and not adapters.is_adapted(model):
        return [_unmerged(key, key, state) for key in state], {}
    body = adapters.body(model)
    prefix = next(f"{clean(n)}." for n, each in model.named_modules() if each is body).lstrip(".")
    active = _active_adapters(model)
    known = _adapter_paths(model, active.union(getattr(model, "peft_config", ())))
    plain = {
        key: _WRAPPERS.sub("", key.removeprefix(prefix))
        for key in state
        if key.startswith(prefix) and not _adapters_in(key, known)
    }
    added = [key for key in state if key not in plain and not (_adapters_in(key, known) - active)]
    if not merge:
        files = {_name_in_file(key, known): key for key in added}
        return [_unmerged(key, name, state) for key, name in plain.items()], files
    by_name = {name: key for key, name in plain.items()}
    for key in filter(_COPY.search, added):
        by_name[_WRAPPERS.sub("", _COPY.sub("", key.removeprefix(prefix)))] = key
    made = [_merged(path, layer, state, plain) for path, layer in tuned.items()]
    taken = {key for derivation in made for key in derivation.inputs}
    used = {id(state[key]) for key in (*taken, *by_name.values())}  # layers may share a tensor
    if lost := [key for key in added if id(state[key]) not in used]:
        raise FSDPError(f"{some(lost, 3)} cannot be merged into any weight")
    return made + [_unmerged(k, n, state) for n, k in by_name.items() if k not in taken], {}


def _tuned_layers(model: nn.Module) -> dict[str, Any]:
    """peft's outermost layers, by their prefixes."""
    library, found, inside = sys.modules.get("peft.tuners.tuners_utils"), {}, set[nn.Module]()
    for name, module in model.named_modules() if library else ():
        if isinstance(module, library.BaseTunerLayer) and module not in inside:  # type: ignore[union-attr]
            found[f"{clean(name)}."] = module
            inside.update(module.modules())
    return found


def _active_adapters(model: Any) -> set[str]:
    """Those that a forward would use."""
    switched = [each for each in model.modules() if hasattr(type(each), "disable_adapters")]
    layers = [each for each in switched if not callable(each.disable_adapters)]
    if not layers:
        return set(getattr(model, "peft_config", ()))
    return {name for each in layers if not each.disable_adapters for name in each.active_adapters}


def _adapter_paths(model: nn.Module, names: set[str]) -> set[str]:
    """Where peft keeps things by adapter. A layer of the model may have an adapter's name too."""
    return {
        clean(f"{path}.{child}.{name}".lstrip("."))
        for path, module in model.named_modules(remove_duplicate=False)
        if any(cls.__module__.startswith("peft.") for cls in type(module).__mro__)
        for child, by_adapter in internals.own_children(module).items()
        if hasattr(by_adapter, "keys")
        for name in names
    }


def _parts(key: str, known: set[str]) -> list[tuple[str, bool]]:
    """Each part of a key, and whether it names an adapter."""
    parts = key.split(".")
    return [(part, ".".join(parts[: at + 1]) in known) for at, part in enumerate(parts)]


def _adapters_in(key: str, known: set[str]) -> set[str]:
    return {part for part, is_adapter in _parts(key, known) if is_adapter}


def _name_in_file(key: str, known: set[str]) -> str:
    kept = (part for part, is_adapter in _parts(key, known) if not is_adapter)
    return ".".join(part for part in kept if part != "modules_to_save")


def _unmerged(key: str, name: str, state: Mapping[str, Any]) -> Derivation:
    if not quantised.is_packed(param := state[key]):
        return Derivation([key], {name: key})
    return Derivation(
        [key], {name: key}, lambda wholes: {name: quantised.unpacked(wholes[key], param)}
    )


def _merged(path: str, layer: Any, state: Mapping[str, Any], plain: dict[str, str]) -> Derivation:
    inputs = [key for key in state if key.startswith(path)]
    outputs = {plain[key]: key for key in inputs if key in plain}
    packed = {key: state[key] for key in inputs if quantised.is_packed(state[key])}
    if packed and not isinstance(layer, sys.modules["peft"].tuners.lora.LoraLayer):
        raise FSDPError(f"only LoRA can be merged into a 4-bit weight such as {min(packed)!r}")
    return Derivation(inputs, outputs, partial(_merge, path, layer, outputs, packed))


def _merge(
    path: str,
    layer: Any,
    outputs: dict[str, str],
    packed: dict[str, Tensor],
    wholes: dict[str, Tensor],
) -> dict[str, Tensor]:
    """peft's own merge, on a copy of the layer that holds whole and unquantised tensors."""
    twin: Any = shallow_copies(layer)[layer]
    for key, whole in wholes.items():
        *owners, name = key.removeprefix(path).split(".")
        owner = twin.get_submodule(".".join(owners))
        value = quantised.unpacked(whole, packed[key]) if key in packed else whole
        if name in internals.own_parameters(owner):
            internals.own_parameters(owner)[name] = nn.Parameter(value, requires_grad=False)
        else:
            internals.own_buffers(owner)[name] = value
    if packed:  # its own class would round the result to 4 bits
        twin.__class__ = sys.modules["peft"].tuners.lora.Linear
    with torch.no_grad():
        for each in list(twin.modules()):
            is_tuned = isinstance(each, sys.modules["peft.tuners.tuners_utils"].BaseTunerLayer)
            if is_tuned and not (each.merged or each.disable_adapters):
                each.merge()
    return {n: attrgetter(k.removeprefix(path))(twin).detach() for n, k in outputs.items()}
