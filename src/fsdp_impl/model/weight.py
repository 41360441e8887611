"""What a forward sees of a sharded parameter: a weight that passes for the parameter itself."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable
from itertools import repeat
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fsdp_impl import each, process
from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError


class WeightSource(Protocol):
    """What a weight may ask of the running model."""

    def exact_data(self) -> Tensor | None:
        """What `.data` and `detach()` give, if not the weight's own values."""

    def set_trainable(self, weight: Weight, mode: bool) -> None:
        """Freeze or unfreeze the parameter, and `weight` with it."""


class Identity:
    """What a parameter keeps from one weight to the next, as one lasting tensor would."""

    def __init__(self, name: str, dtensor: Tensor) -> None:
        self.name, self.dtensor = name, dtensor
        self.hooks: OrderedDict[int, Callable[[Tensor], Any]] = OrderedDict()
        self.grad: Tensor | None = None  # this rank's, assigned by hand in the present backward
        self.gave_data = False  # whether `.data` has been taken, through which a write is silent
        self.writes = 0  # in place, by forwards; a weight's version counts them, the shard's not
        self.owns_gradients = False  # known not to be handed buffers that are used again
        self.replaced = False  # by a new frozen parameter, in this forward
        self.source: WeightSource
        self.last: Callable[[], Weight | None] = type(None)  # a weak reference, or like a dead one

    def held(self) -> Weight | None:
        """The last weight of a forward, if anything still holds it."""
        return self.last()

    def remember(self, weight: Weight) -> None:
        """Have later forwards and recomputations use `weight` again, while it lives."""
        self.last = weakref.ref(weight)

    def adopt(self, tensor: Tensor) -> Weight:
        """A new weight on the memory of `tensor`, and in its place in a graph if it has one."""
        in_graph = tensor.requires_grad  # else it must be no view, which could not be written to
        weight: Any = tensor.as_subclass(Weight) if in_graph else internals.alias(Weight, tensor)
        weight.identity, weight.__dict__ = self, vars(self.dtensor)
        return weight

    def run_hooks(self, gradient: Tensor) -> Tensor:
        """`gradient` as the hooks that forwards have registered leave it."""
        for hook in list(self.hooks.values()):
            if (changed := hook(gradient)) is not None:
                gradient = changed
        return gradient


class Weight(nn.Parameter):
    """A gathered parameter. It has a place in the graph, but answers as a leaf does.

    It shares its attributes with the parameter at rest. Operators treat it as a plain tensor.
    """

    __slots__ = ("identity",)
    identity: Identity

    is_leaf = True
    grad_fn = None
    grad_dtype: Any = property(lambda self: self.dtype)

    @property
    def grad(self) -> Tensor | None:
        """What a backward has assigned. It joins this rank's gradient of the parameter."""
        return None if torch.compiler.is_compiling() else self.identity.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if internals.graph_task() is not None:
            self.identity.grad = value
        elif value is None:
            self.identity.dtensor.grad = None
        else:
            raise FSDPError(
                f"A forward assigned to the .grad of {self.identity.name}, where a weight is a "
                "gathered copy. Assign it in a backward, or between passes."
            )

    @property
    def data(self) -> Tensor:
        """The values, with no version counter. They count as written to from now on."""
        if torch.compiler.is_compiling():
            return super().data
        if (exact := self.identity.source.exact_data()) is not None:
            return exact
        self.identity.gave_data = True
        return self._held_by(super().data)

    @data.setter
    def data(self, value: Tensor) -> None:
        internals.set_data(self, value)

    def detach(self) -> Tensor:
        """The values, outside the graph."""
        if torch.compiler.is_compiling():
            return super().detach()
        exact = self.identity.source.exact_data()
        return self._held_by(super().detach()) if exact is None else exact

    def _held_by(self, alias: Tensor) -> Tensor:
        """A weight is kept up to date while it lives, so it must live as long as its aliases."""
        process.aliased_weights[alias] = self
        return alias

    requires_grad: Any = property(
        internals.requires_grad_of, lambda self, mode: self.requires_grad_(mode)
    )

    def requires_grad_(self, mode: bool = True) -> Weight:
        """Freeze or unfreeze the parameter."""
        if mode != self.requires_grad:
            self.identity.source.set_trainable(self, mode)
        return self

    def register_hook(self, hook: Callable[[Tensor], Any]) -> RemovableHandle:
        """Have `hook` see this rank's whole gradient, in every backward from now on."""
        handle = RemovableHandle(self.identity.hooks)
        self.identity.hooks[handle.id] = hook
        return handle

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> RemovableHandle:
        """Register `hook` on the parameter at rest, which is where gradients accumulate."""
        return self.identity.dtensor.register_post_accumulate_grad_hook(hook)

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


def adopt_each(identities: list[Identity], tensors: list[Tensor], *, remember: bool) -> list[Any]:
    """`Identity.adopt` for tensors in no graph, and perhaps `Identity.remember`."""
    weights = list(map(internals.alias, repeat(Weight), tensors))
    each.assign(weights, "identity", identities)
    each.assign(weights, "__dict__", each.read(identities, "dtensor.__dict__"))
    if remember:
        each.assign(identities, "last", map(weakref.ref, weights))
    return weights


def is_weight(tensor: Tensor) -> bool:
    """Whether it is a weight, or a view or an alias of one."""
    base = internals.base_of(tensor)
    return type(base) is Weight or base in process.aliased_weights


def at_rest(value: Any) -> Any:
    """The parameter that `value` stands for, if it is a weight."""
    return value.identity.dtensor if type(value) is Weight else value
