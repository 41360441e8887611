"""The weight that a forward computes with: one lasting leaf for each sharded parameter.

[Note: The forms of a parameter]
A parameter has three forms.

- *Sharded.* A DTensor of this rank's rows. `parameters()` yields it, optimizers step it, and its
  `.grad` holds the reduced gradient.
- *Unsharded.* The `Weight`: a leaf `nn.Parameter` of the full shape, in the compute dtype. Modules
  hold it while their unit runs. It is the same object in every pass, so hooks, attributes and kept
  references need no code. Autograd accumulates into its `.grad`, and the engine takes that away.
- *Unreduced.* Under `no_sync`, the sharded parameter's `.grad` may be a `Partial("sum")` DTensor;
  see `ops/gradients.py` and [Note: What no_sync holds].

[Note: Freeing a weight]
An all-gather *fills* a weight by giving it the gathered memory, and resharding *frees* it by
giving it none. Whoever holds the weight therefore holds no memory, and must not read it:

- A freed weight has the class `FreedWeight`, which gathers it before any operator runs.
- Code in C++ does not ask the class. It finds a storage that raises when its address is taken.
- An alias, such as a view or `.data`, has neither guard. Nor has a graph that saved the weight
  without the engine's hook. While one of them exists the weight *lingers*: it keeps its memory,
  and the next gather is copied into that, so that the alias stays up to date.

A weight that is a tensor subclass, such as a tensor-parallel one, is filled and freed by replacing
its inner tensors. Its class cannot be changed, so it lingers whenever anything holds it.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl.resting.calls import Call

# What can be asked of a freed weight. So can its attributes, but for those that are views.
_NEED_NO_VALUES = {
    *("__hash__", "__len__", "dim", "size", "numel", "element_size", "get_device"),
    *("is_complex", "is_floating_point", "requires_grad_", "retain_grad", "backward", "grad"),
    *("register_hook", "register_post_accumulate_grad_hook"),
}
_VIEW_ATTRIBUTES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_COMMON_ATTRIBUTES = "T mT shape ndim dtype device layout is_cpu is_cuda is_leaf is_meta is_sparse"


class WeightSource(Protocol):
    """What a weight may ask of its running model."""

    def fill(self) -> Tensor:
        """Gather the weight unless it is there, and return it."""

    @property
    def in_forward(self) -> bool:
        """Whether the model is being called."""

    @property
    def is_shard_on_fsdp2(self) -> bool:
        """Whether a forward reads it from outside its unit, where FSDP2 would give the DTensor."""

    @property
    def is_between_passes(self) -> bool:
        """Whether the caller is outside the model, any backward and any autograd Function."""

    @property
    def awaits_backward(self) -> bool:
        """Whether a loss may yet give the weight a gradient."""

    def exact_data(self) -> Tensor | None:
        """What `.data` and `detach()` give, if not the weight's own values."""

    def set_trainable(self, mode: bool) -> None:
        """Freeze or unfreeze the sharded parameter."""


def _traceable_getter(name: str) -> Callable[[Tensor], Any]:
    """Under a default device, the compiler cannot trace what a subclass inherits from C++."""
    inherited = getattr(Tensor, name).__get__

    def read(weight: Tensor) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return name == "is_leaf" or getattr(weight.view_as(weight), name)
        return inherited(weight)

    return read


class Weight(nn.Parameter):
    """An unsharded parameter. It shares its attributes with the sharded one.

    Operators treat it as a plain tensor. The subclass only reports what no version counter shows.
    """

    __slots__ = ("slot",)
    slot: WeightSlot

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(weight)(values)` makes a plain parameter. Only a slot makes a weight."""
        return nn.Parameter(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        """The values, with no version counter. They count as written to from now on."""
        if torch.compiler.is_compiling():
            return self.view_as(self).data
        if (exact := self.slot.source.exact_data()) is not None:
            return exact
        self.slot.gave_data += 1
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        self.slot.gave_data += 1
        internals.set_data(self, value)

    @property
    def grad(self) -> Any:
        """What autograd has left here. Once the engine has taken that, the sharded parameter's."""
        source = None if torch.compiler.is_compiling() else self.slot.source
        if source and source.is_between_passes and not source.awaits_backward:
            return self.slot.dtensor.grad
        with internals.without_subclass_functions():
            return internals.grad_of_weight(self)

    @grad.setter
    def grad(self, value: Any) -> None:
        source = self.slot.source
        is_for_shard = source.is_between_passes and (value is None or not source.awaits_backward)
        with internals.without_subclass_functions():
            internals.set_grad(self, None if is_for_shard else value)
        if is_for_shard:
            self.slot.dtensor.grad = value

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def detach(self) -> Tensor:
        """The values, outside the graph."""
        exact = None if torch.compiler.is_compiling() else self.slot.source.exact_data()
        return super().detach() if exact is None else exact

    requires_grad: Any = property(
        _traceable_getter("requires_grad"), lambda self, mode: self.requires_grad_(mode)
    )

    grad_dtype: Any = property(
        internals.grad_dtype_of, lambda self, dtype: setattr(self.slot.dtensor, "grad_dtype", dtype)
    )

    def requires_grad_(self, mode: bool = True) -> Weight:
        """Freeze or unfreeze the parameter."""
        if mode != self.requires_grad:
            internals.set_requires_grad(self, mode)
            self.slot.source.set_trainable(mode)
        return self

    @property
    def full_tensor(self) -> Callable[..., Tensor]:
        """For code that was written for a DTensor. Its layer must not take the weight for one."""
        source = None if torch.compiler.is_compiling() else self.slot.source
        if source and source.in_forward and not source.is_shard_on_fsdp2:
            raise AttributeError("full_tensor")
        return self._full_tensor

    @property
    def to_local(self) -> Callable[..., Tensor]:
        """The shard's, for a forward that reads the weight of a unit which is not running."""
        if torch.compiler.is_compiling() or not self.slot.source.is_shard_on_fsdp2:
            raise AttributeError("to_local")
        return self.slot.dtensor.to_local  # type: ignore[attr-defined]

    def _full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        shard: Any = self.slot.dtensor
        if grad_placements is None and self.dtype == shard.dtype:
            return self.clone()  # an alias would follow later steps
        return shard.full_tensor(grad_placements=grad_placements)

    def record_stream(self, stream: Any) -> None:
        """As for any tensor."""
        internals.record_stream(self, stream)

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        """Setting it to itself, as registering a parametrization does, is no write."""
        is_self = len(args) == 1 and args[0] is self
        return self if is_self else super().set_(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(
            id(self), nn.Parameter(Tensor.detach(self).clone(), self.requires_grad)
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(Tensor.detach(self), self.requires_grad).__reduce_ex__(protocol)


for _name in _COMMON_ATTRIBUTES.split():
    setattr(Weight, _name, property(_traceable_getter(_name)))


class FreedWeight(Weight):
    """A weight whose bucket is not gathered. See [Note: Freeing a weight]."""

    __slots__ = ()

    @classmethod
    @internals.outside_compiler
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        target = (call := Call(function, args, kwargs or {})).target
        if type(target) is FreedWeight and target.slot.source.is_between_passes:
            result = call.with_tensor(target, target.slot.dtensor).run()  # no gather, no rounding
            return target if result is target.slot.dtensor else result
        if _needs_values(function):
            weights = [t for t in internals.flatten((args, kwargs)) if isinstance(t, Weight)]
            weights.sort(key=lambda weight: type(weight) is FreedWeight)
            try:
                for weight in weights:
                    weight.slot.is_operand = True
                    weight.slot.source.fill()
            finally:
                for weight in weights:
                    weight.slot.is_operand = False
            if FreedWeight not in map(type, weights):
                return function(*args, **kwargs or {})
        with internals.without_subclass_functions():
            return function(*args, **kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FreedWeight({self.slot.name}, size={tuple(self.shape)}, dtype={self.dtype})"


# `isinstance` would run Python, in the metaclass of `nn.Parameter`.
WEIGHT_CLASSES = frozenset({Weight, FreedWeight})


def _needs_values(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return function.__self__.__name__ in _VIEW_ATTRIBUTES
    return name not in _NEED_NO_VALUES


class WeightSlot:
    """Holds the weight of one parameter, and fills and frees it. It outlives a `Structure`.

    Its methods are called with `__torch_function__` turned off.
    """

    source: WeightSource
    gradient_arrived: Callable[[], None]  # autograd is through with it, in the running backward

    def __init__(self, name: str, dtensor: Tensor) -> None:
        self.name, self.dtensor = name, dtensor
        self.weight: Any = None  # until the first gather
        self.was_frozen = not dtensor.requires_grad  # when the model first ran
        self.lingers = False  # whether it is resharded, and has its memory still
        self.is_operand = False  # of an operator whose other weights are being gathered
        self.owns_memory = True  # false while that is a shard's, or a shown parameter's
        self.gave_data = 0  # how often `.data` has been taken, through which a write is silent
        self.replaced = False  # by a new frozen parameter, in this forward
        self._shard_version = 0  # at the last fill
        self._no_memory: Tensor | None = None

    def take_over(self, name: str, source: WeightSource, arrived: Callable[[], None]) -> None:
        """Serve a new `Structure`, in which the parameter may have another dtype or device."""
        self.name, self.source, self._no_memory = name, source, None
        self.gradient_arrived = arrived
        if isinstance(self.weight, Weight):
            self.weight.__dict__ = vars(self.dtensor)

    def fill(self, values: Tensor, shard_version: int) -> None:
        """Give the weight the memory of `values`. Its version moves if the shard's has."""
        weight = self.weight
        if type(values) is Tensor and type(weight) in WEIGHT_CLASSES:
            internals.set_data(weight, values)
            weight.__class__ = Weight
        elif type(values) is type(weight) and _form(values) == _form(weight):
            _replace_inner_tensors(weight, values)
        else:
            weight = self.weight = self._make(values)
        self.follow_requires_grad()
        if shard_version != self._shard_version:
            internals.increment_versions((weight,))
        self._shard_version, self.lingers = shard_version, False

    def follow_requires_grad(self) -> None:
        """Freeze or unfreeze the weight, as the sharded parameter is."""
        trainable = internals.requires_grad_of(self.dtensor)
        if self.weight is not None and internals.requires_grad_of(self.weight) != trainable:
            internals.set_requires_grad(self.weight, trainable)

    def free(self, gathered: Tensor | None = None) -> None:
        """Take the weight's memory, unless it must linger. `gathered` is no alias that counts."""
        weight = self.weight
        # Beside Python, its gradient accumulator holds a trainable weight.
        in_graph = internals.holders_of(weight) > 1 + internals.requires_grad_of(weight)
        if not in_graph and (self.lingers or internals.hidden_transforms):
            # Under `no_grad` it may have no accumulator, while a transform's graph holds it.
            in_graph = internals.has_holders_beside_its_accumulator(weight)
        self.lingers = in_graph or self.is_operand
        if type(weight) not in WEIGHT_CLASSES:
            is_fake = type(weight) is internals.FakeTensor  # it stands for a `Weight`
            del weight
            self.lingers = self.lingers or (not is_fake and are_held([self]))
            return None if self.lingers else self._free_subclass()
        weight.__class__ = FreedWeight
        if self.owns_memory and not self.lingers:
            self.lingers = internals.has_aliases(weight, but=gathered)
        if not self.lingers:
            if self._no_memory is None or self._no_memory.dtype != weight.dtype:
                self._no_memory = self._without_memory(weight)
            internals.set_data(weight, self._no_memory)

    def copy_into_lingering(self, whole: Tensor) -> Tensor:
        """`whole`, in the memory that the weight has kept if that fits, so that aliases follow."""
        weight = self.weight
        fits = (
            isinstance(weight, Weight) and type(whole) is Tensor and _form(weight) == _form(whole)
        )
        return internals.data_of(weight).copy_(whole) if fits and self.owns_memory else whole

    def _make(self, values: Tensor) -> Tensor:
        weight: Any = values
        if type(values) is Tensor:
            weight = internals.alias(Weight, internals.data_of(values))
            weight.slot, weight.__dict__ = self, vars(self.dtensor)
        if weight.is_floating_point() or weight.is_complex():
            internals.set_requires_grad(weight, True)  # or it would take no hook
            weight.register_post_accumulate_grad_hook(_ArrivalHook(self))
        return weight

    def _free_subclass(self) -> None:
        weight = self.weight
        if not internals.requires_grad_of(weight):  # no graph can need this very object
            self.weight = None
        elif internals.is_wrapper(weight):
            for name in weight.__tensor_flatten__()[0]:
                if isinstance(inner := getattr(weight, name), Tensor):
                    setattr(weight, name, self._without_memory(inner))
        elif internals.has_plain_memory(weight):
            internals.set_data(weight, self._without_memory(weight))
        else:
            for name, inner in list(vars(weight).items()):
                if isinstance(inner, Tensor) and name not in vars(self.dtensor):
                    setattr(weight, name, self._without_memory(inner))

    def _without_memory(self, like: Tensor) -> Tensor:
        return internals.without_memory(
            like,
            f"The weight {self.name} was read while it is resharded, by code that bypasses "
            "__torch_function__. Read it from its module where it is used, or have autograd save "
            "it with ctx.save_for_backward.",
        )


class _ArrivalHook:
    """Holds its slot weakly, since the garbage collector cannot see a cycle through a hook."""

    def __init__(self, slot: WeightSlot) -> None:
        self.slot = weakref.ref(slot)

    def __call__(self, _: Tensor) -> None:
        if slot := self.slot():
            slot.gradient_arrived()


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _replace_inner_tensors(weight: Any, values: Any) -> None:
    vars(weight).update(vars(values))
    if internals.is_wrapper(weight):
        for name in values.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(values, name), Tensor):
                setattr(weight, name, inner)
    elif internals.has_plain_memory(values):
        internals.set_data(weight, values)


def _references(slots: Iterable[Any]) -> Iterable[tuple[bool, int]]:
    """Python's count for each weight, and whether C++ holds it, which newer torch counts too."""
    weights = [weight for weight in each.read(slots, "weight") if weight is not None]
    shared = [holders > 1 for holders in map(internals.holders_of, weights)]
    return zip(shared, list(map(sys.getrefcount, weights)), strict=True)


def _references_of_a_slot_alone() -> set[tuple[bool, int]]:
    slots = [SimpleNamespace(weight=torch.empty(0, device="cpu")) for _ in range(2)]
    _view = slots[0].weight.view(-1)
    return set(_references(slots))


_NOT_HELD = _references_of_a_slot_alone()


def are_held(slots: Iterable[WeightSlot]) -> bool:
    """Whether Python code has a reference to any of these weights, as on a Function's `ctx`."""
    return not _NOT_HELD.issuperset(_references(slots))


def slot_of(tensor: Any) -> WeightSlot | None:
    """That of a weight which can have a gradient, whatever its class."""
    hooks = internals.accumulation_hooks([tensor])[0] if isinstance(tensor, Tensor) else None
    first = next(iter(hooks.values())) if hooks else None
    return first.slot() if isinstance(first, _ArrivalHook) else None


def at_rest(value: Any) -> Any:
    """The sharded parameter that `value` stands for, if it is a weight."""
    return value.slot.dtensor if isinstance(value, Weight) else value
