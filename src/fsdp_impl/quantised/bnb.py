"""Packed weights: the 4-bit ones of bitsandbytes.

The scales, in the parameter's `quant_state`, stay whole on every rank.
"""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.modules import stored_parameters
from fsdp_impl.comm.handshake import copy_first_rank
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.errors import FSDPError

_PACKED = "_fsdp_impl_packed"  # on a sharded parameter: the class and the dtype that it had
# The keys that a layer adds to its state dict, after the name of its weight.
_TENSORS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_SCALE = re.compile(rf"((?:.*\.)?weight)\.(?:{'|'.join(_TENSORS)}|quant_state\.bitsandbytes__\w+)")


def is_packed(param: Tensor) -> bool:
    """Whether it is a `Params4bit`, or has taken the place of one."""
    return _PACKED in vars(param) or type(param).__name__ == "Params4bit"


def weight_of_scale(key: str) -> str | None:
    """If `key` names scales in a state dict, the name of their weight."""
    return found[1] if "weight." in key and (found := _SCALE.fullmatch(key)) else None


def prepare_layers(layers: Mapping[nn.Module, str], device: torch.device) -> None:
    """Do now what a layer would do to its parameters on reaching `device`, or in a forward."""
    for layer, prefix in layers.items():
        weight: Any = stored_parameters(layer).get("weight")
        if type(weight).__name__ != "Params4bit":
            continue
        if weight.quant_state is None and weight.is_meta:
            raise FSDPError(
                f"{prefix}weight is a 4-bit weight on the meta device, which has no scales. Load "
                "the model with from_pretrained and a quantization_config, and then shard it."
            )
        if weight.quant_state is None:
            weight.to(device)  # quantises in place
        if getattr(weight.quant_state, "packing_format_for_cpu", False):
            layer.state_dict()  # undoes the repacking
        vars(layer)["support_avx512bf16_for_cpu"] = False  # or it would repack a gathered copy
        bias, dtype = stored_parameters(layer).get("bias"), vars(layer).get("compute_dtype")
        if type(bias) is nn.Parameter and dtype is not None:
            bias.data = bias.data.to(dtype)


def refuse_8_bit(name: str, param: Tensor) -> None:
    """Its layer computes with a second reference to the values, which no shard or load reaches."""
    if type(param).__name__ == "Int8Params":
        raise FSDPError(
            f"{name} is an 8-bit weight of bitsandbytes, whose layer keeps all of it. Pass such "
            "weights in ignored_params, or quantise to 4 bits or with torchao."
        )


def marks(param: Tensor) -> dict[str, Any]:
    """The attributes that the sharded parameter needs."""
    return {_PACKED: (type(param), param.dtype)} if is_packed(param) else {}


def adopt_layers(layers: Mapping[nn.Module, str], mesh: DataMesh, *, on_meta: bool) -> None:
    """Give the layers whose weights are now sharded the first rank's scales, and their hooks."""
    for layer, prefix in layers.items():
        weight: Any = stored_parameters(layer).get("weight")
        if weight is None or _PACKED not in vars(weight):
            continue
        state = weight.quant_state
        state.to(mesh.device)
        nested = (state.offset, state.state2.absmax, state.state2.code) if state.nested else ()
        for scales in () if on_meta else (state.absmax, state.code, *nested):
            copy_first_rank(scales, mesh, f"{prefix}weight")
        _name_scales(weight)
        layer.register_load_state_dict_pre_hook(_load_scales)
        layer.register_forward_hook(_save_through_hooks)


def check_packed(name: str, param: Tensor) -> bool:
    """`is_packed`, for a sharded parameter that is about to be used."""
    if _PACKED in vars(param) and param.dtype != (dtype := vars(param)[_PACKED][1]):
        raise FSDPError(
            f"{name} holds packed 4-bit values, which a cast from {dtype} to {param.dtype} has "
            "ruined. Load the model again, and prepare it for training before sharding it."
        )
    return _PACKED in vars(param)


def as_packed(weight: Tensor) -> Tensor:
    """A gathered weight, in its old class: that is how peft knows to dequantise it."""
    weight.__class__ = vars(weight)[_PACKED][0]
    return weight


def is_same_packed(new: Any, old: Any) -> bool:
    """Whether `new` is the gathered weight `old` once more, as its `to(device)` returns it."""
    alike = old is not None and type(new) is type(old) and is_packed(old)
    return alike and new.quant_state is old.quant_state and new.data_ptr() == old.data_ptr()


def unpacked(packed: Tensor, param: Any) -> Tensor:
    """The values of `param`, from all of its `packed` ones."""
    functional = sys.modules["bitsandbytes.functional"]
    return functional.dequantize_4bit(packed.view(torch.uint8).view(-1, 1), param.quant_state)


def unpacked_dtype(param: Any) -> torch.dtype:
    """The dtype of the values of any parameter."""
    return param.quant_state.dtype if is_packed(param) else param.dtype


def load_unsharded_scales(model: nn.Module, state: dict[str, Any]) -> None:
    """Move scales from `state` into the layers that are not sharded, and so have no hook for it."""
    for prefix, layer in model.named_modules(remove_duplicate=False):
        weight = stored_parameters(layer).get("weight")
        if weight is not None and is_packed(weight) and _PACKED not in vars(weight):
            _load_scales(layer, state, f"{prefix}.".lstrip("."))


def _load_scales(layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A pre-hook for the keys that a layer saves but cannot load. FSDP2 saves none of them."""
    weight: Any = stored_parameters(layer)["weight"]
    keys = _scale_keys(state, name := f"{prefix}weight")
    scales = {key.removeprefix(f"{name}."): state.pop(key).clone() for key in keys}
    if scales and name in state and state[name].shape == weight.shape:
        old = weight.quant_state
        vars(old).update(vars(type(old).from_dict(scales, old.absmax.device)))
        if _PACKED in vars(weight):
            _name_scales(weight)


def _scale_keys(keys: Iterable[str], weight: str) -> list[str]:
    return [key for key in keys if key.startswith(weight) and weight_of_scale(key) == weight]


def _name_scales(weight: Any) -> None:
    """torch's `get_state_dict` looks every key up as a chain of attributes."""
    scales = weight.quant_state.as_dict()
    vars(weight).update({name: scales[name] for name in _TENSORS if name in scales})


def _save_through_hooks(layer: nn.Module, args: Any, output: Tensor) -> None:
    """The layer's autograd node keeps the weight as an attribute, where no resharding frees it."""
    if torch.compiler.is_compiling() or not (hooks := internals.current_saved_tensor_hooks()):
        return
    node: Any = output.grad_fn
    if node is not None and node.name() == "ToCopyBackward0":
        node = node.next_functions[0][0]
    kept = getattr(node, "tensors", None)
    if type(kept) is tuple and isinstance(kept[-1], Tensor):
        node.tensors = _Saved(kept, hooks)


class _Saved:
    """A tuple of tensors and None, kept as `save_for_backward` would keep it."""

    def __init__(self, tensors: tuple[Any, ...], hooks: internals.SavedTensorHooks) -> None:
        pack, self._unpack = hooks
        self._packed = [None if tensor is None else pack(tensor) for tensor in tensors]

    def __iter__(self) -> Iterator[Tensor | None]:
        return (None if packed is None else self._unpack(packed) for packed in self._packed)
