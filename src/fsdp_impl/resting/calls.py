"""A call of a torch function, and what kind of thing it does to its tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_impl._torch import engine
from fsdp_impl._torch import resting as internals
from fsdp_impl.nested import replace_tensors


class Kind(Enum):
    """What an element of the result depends on."""

    ALIAS = auto()  # the result is the tensor itself, outside autograd
    VIEW = auto()  # the result may share the tensor's memory
    CAST = auto()  # the result has the tensor's values
    FRESH = auto()  # only its shape
    POINTWISE = auto()  # the same element of each operand
    POSITIONAL = auto()  # its position, its old value and other tensors
    RANDOM = auto()  # its position and the generator
    SAMPLED = auto()  # the generator and the operands' values
    PRODUCT = auto()  # rows of a weight and of data
    SPANNING = auto()  # other elements, and DTensor would write to a temporary
    BATCHED = auto()  # the operands are lists, as in an optimizer
    OTHER = auto()


_NAMES = {
    Kind.ALIAS: "data detach",
    Kind.VIEW: """
        __getitem__ H T adjoint as_strided chunk diagonal dsplit expand expand_as flatten hsplit
        imag mH mT matrix_H moveaxis movedim narrow numpy_T permute ravel real reshape reshape_as
        select split split_with_sizes squeeze swapaxes swapdims t tensor_split transpose unbind
        unflatten unfold unsqueeze view view_as view_as_complex view_as_real vsplit""",
    Kind.CAST: "bfloat16 clone contiguous double float half to type type_as",
    Kind.FRESH: "empty_like full_like new_empty new_full new_ones new_zeros ones_like zeros_like",
    Kind.POINTWISE: """
        absolute_ constant_ copy_ divide divide_ fill_ floor_divide floor_divide_ isclose
        masked_fill masked_fill_ multiply multiply_ subtract subtract_ where zero_""",
    Kind.POSITIONAL: """
        __setitem__ fill_diagonal_ index_add_ index_copy_ index_fill_ index_put_ index_reduce_
        masked_scatter_ put_ scatter_ scatter_add_ scatter_reduce_ tril_ triu_""",
    Kind.RANDOM: f"""
        bernoulli_ cauchy_ exponential_ geometric_ kaiming_uniform_ log_normal_ normal_ rand_like
        randint_like randn_like random_ uniform_ {internals.TRUNCATED_NORMAL}""",
    Kind.SAMPLED: """
        alpha_dropout bernoulli dropout dropout1d dropout2d dropout_ gumbel_softmax multinomial
        normal poisson rrelu rrelu_""",
    Kind.PRODUCT: """
        __matmul__ __rmatmul__ addmm addmv baddbmm bmm conv1d conv2d einsum embedding inner linear
        linear_cross_entropy matmul mm mv tensordot""",
    Kind.SPANNING: "cumprod_ cumsum_ renorm_",
    Kind.OTHER: "equal frexp max min",  # tagged as pointwise, but they may reduce or give a tuple
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift eq ne lt le gt ge"
_KINDS |= {f"__{on}{op}__": Kind.POINTWISE for op in _OPERATORS.split() for on in ("", "r", "i")}
_WRITING_OPERATORS = {"__setitem__", *(f"__i{op}__" for op in _OPERATORS.split())}
RESHAPE_IN_PLACE = {"squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"}
_CHANGE_NO_VALUE = {"detach_", "rename_", "requires_grad_", "share_memory_", *RESHAPE_IN_PLACE}


def name_of(function: Any) -> str:
    """The name of a function, of an operator without its overload, or of an attribute read."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", name)
    return name.partition(".")[0]


@cache
def kind_of(name: str) -> Kind:
    if name in _KINDS:
        return _KINDS[name]
    if name.startswith(internals.BATCHED_PREFIXES):
        return Kind.BATCHED
    packet = None if name.startswith("_") else getattr(torch.ops.aten, name.rstrip("_"), None)
    overloads = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    pointwise = any(torch.Tag.pointwise in overload.tags for overload in overloads)
    return Kind.POINTWISE if pointwise else Kind.OTHER


@cache
def writes_in_place(name: str) -> bool:
    if name.endswith("__"):
        return name in _WRITING_OPERATORS
    return name.endswith("_") and name not in _CHANGE_NO_VALUE


class Call:
    """A torch function with its arguments."""

    __slots__ = ("args", "function", "kind", "kwargs", "name", "tensors")

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.name = name_of(function)
        self.kind = kind_of(self.name)
        self.tensors = tensors_in((*args, *kwargs.values()))

    @property
    def target(self) -> Any:
        """What the call writes to, or None."""
        if (out := self.kwargs.get("out")) is not None:
            return out
        if self.tensors and (writes_in_place(self.name) or self.kwargs.get("inplace")):
            return self.tensors[0]
        return None

    @property
    def plain(self) -> list[Tensor]:
        """The operands that are no DTensors, but for scalars, which DTensor takes as they are."""
        return [each for each in self.tensors if not isinstance(each, DTensor) and each.ndim]

    def run(self) -> Any:
        """Call it."""
        return self.function(*self.args, **self.kwargs)

    def changing(self, change: Callable[[Any], Tensor], wanted: Callable[[Tensor], bool]) -> Call:
        """The same call on other tensors."""
        args, kwargs = replace_tensors((self.args, self.kwargs), wanted, change)
        return Call(self.function, args, kwargs)

    def with_tensor(self, old: Tensor, new: Tensor) -> Call:
        """The same call with `new` for `old`."""
        return self.changing(lambda _: new, lambda each: each is old)


def tensors_in(value: Any) -> list[Tensor]:
    found = []
    for each in value if isinstance(value, (list, tuple)) else (value,):
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, (list, tuple)):
            found += tensors_in(each)
    return found


def is_distributed(tensor: Any) -> bool:
    return isinstance(tensor, DTensor)


def is_tracked(tensor: Tensor) -> bool:
    """Whether autograd records what is done with it."""
    return tensor.requires_grad and torch.is_grad_enabled()


def in_custom_function() -> bool:
    """In an autograd Function's forward or backward, where `requires_grad` does not show data."""
    return internals.in_custom_forward() or engine.in_custom_function()
