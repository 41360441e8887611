"""Updating, under mixed precision, the weights of a unit that is not running.

The gathered copy is rounded, so a write to it cannot be kept: a moving average would stall. But
element-wise arithmetic on weights and numbers needs no copy. It runs on the shards as well.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.nested import replace_tensors
from fsdp_impl.resting.calls import Call, is_distributed
from fsdp_impl.resting.tensor import put_to_rest

_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "neg", "lerp", "clamp", "addcmul", "clone")
_WRITES = {
    *(
        f"{prefix}{name}_"
        for name in (*_ARITHMETIC, "copy", "zero")
        for prefix in ("", "_foreach_")
    ),
    *(f"__i{name}__" for name in _ARITHMETIC),
}
_READS = {form.format(name) for name in _ARITHMETIC for form in ("{}", "__{}__", "__r{}__")}


class Rounded(Tensor):
    """A weight, or a value computed from weights, which also knows this rank's exact rows."""

    _param: ShardedParam  # whose layout the rows have
    _rows: Tensor | None  # None for the weight itself, whose rows are the shard
    _values: Callable[[], Tensor]  # the whole, as it is now
    _seen: int  # the version of the whole that `_rows` belong to

    @classmethod
    def weight(cls, param: ShardedParam, read: Callable[[], Tensor]) -> Rounded:
        """What stands for the weight of `param`, which `read` gives."""
        weight = cls._of(param, None, read)
        vars(weight).update(vars(param.dtensor), **{internals.IS_PARAMETER: True})
        return weight

    @classmethod
    def _of(cls, param: ShardedParam, rows: Tensor | None, read: Callable[[], Tensor]) -> Rounded:
        made: Any = internals.alias(cls, values := read())
        made._param, made._rows, made._values = param, rows, read
        made._seen = internals.version_of(values)
        return made

    @property
    def data(self) -> Tensor:
        """The same, outside the graph."""
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        with torch.no_grad():
            self.copy_(value)

    def detach(self) -> Tensor:
        """The same, outside the graph."""
        twin: Any = internals.alias(Rounded, self)
        vars(twin).update(vars(self), _values=lambda: Tensor.detach(self._values()))
        return twin if self._rows is None else self

    # The weight's own, if it has them.
    full_tensor = property(lambda self: self._values().full_tensor)
    to_local = property(lambda self: self._values().to_local)

    def _exact_rows(self) -> Tensor | None:
        if self._rows is None:
            return self._param.local
        return self._rows if internals.version_of(self._values()) == self._seen else None

    def _as_dtensor(self) -> Tensor:
        if self._rows is None:
            return self._param.dtensor.detach()
        rows = self._exact_rows()
        return (
            self._values() if rows is None else put_to_rest(internals.wrap(rows, self._param.spec))
        )

    @classmethod
    @internals.outside_compiler
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call, name = (args, kwargs or {}), getattr(function, "__name__", "")

        def run(form: Callable[[Any], Any]) -> Any:
            new_args, new_kwargs = replace_tensors(call, lambda t: type(t) is Rounded, form)
            return function(*new_args, **new_kwargs)

        if name in _WRITES and _on_like_shards(name, call):
            targets = internals.flatten(args[0])
            if all(target._rows is None for target in targets):
                with internals.bookkeeping():
                    run(Rounded._exact_rows)
                    torch.autograd.graph.increment_version([t._param.dtensor for t in targets])
                return args[0]
        if _is_for_shards(on := Call(function, args, kwargs or {})):
            result = run(Rounded._as_dtensor)
            return on.target if type(on.target) is Rounded and result is not None else result
        result = run(lambda each: each._values())
        if name in _READS and _on_like_shards(name, call) and not result.requires_grad:
            with internals.bookkeeping():
                return cls._of(args[0]._param, run(Rounded._exact_rows), lambda: result)
        return result


def _is_for_shards(call: Call) -> bool:
    """Whether it writes to a weight or meets a shard, between passes. Shards take any call."""
    target: Any = call.target
    concerns = (type(target) is Rounded and target._rows is None) or any(
        map(is_distributed, call.tensors)
    )
    rounded = (each for each in call.tensors if type(each) is Rounded)
    return concerns and all(each._param.slot.source.is_between_passes for each in rounded)


def _on_like_shards(name: str, call: Any) -> bool:
    """Whether all tensors in the call have exact rows, cut as those that they meet are."""
    tensors: list[Any] = [each for each in internals.flatten(call) if isinstance(each, Tensor)]
    if not all(type(each) is Rounded and each._exact_rows() is not None for each in tensors):
        return False
    forms = [(t._param.layout, t._param.mesh, t._param.local.device) for t in tensors]
    width = len(call[0][0]) if name.startswith("_foreach_") else 1
    return "out" not in call[1] and forms == forms[:width] * (len(forms) // width)
