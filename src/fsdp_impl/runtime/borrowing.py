"""Reading a weight from outside its unit, which gathers it on demand."""

from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.resting import in_custom_forward
from fsdp_impl._torch.tracing import at_trace_time
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.table import listings
from fsdp_impl.model.weight import Weight
from fsdp_impl.resting import running
from fsdp_impl.runtime.passes import Passes, running_roots
from fsdp_impl.runtime.rounded import Rounded


class ParameterReader:
    """Answers for the `ParameterTable`s of one root."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes

    def read(self, dtensor: Any, by_name: bool) -> Any:
        """What a module gives for a parameter while its unit is not running."""
        passes = self._passes
        param = passes.structure.index.params.get(id(dtensor))
        if param is None:
            return dtensor
        if passes.depth or (
            internals.in_gradient_formula() and (by_name or torch.is_grad_enabled())
        ):
            return cast(WeightSource, param.slot.source).lend()
        if passes.lender.loss_may_follow and param not in passes.views.shown:
            if by_name:
                return _for_loss(passes, param)
            running.settle()
        if passes.views.shown and not torch.compiler.is_compiling():
            passes.views.use_on_current_stream()
        return passes.views.shown.get(param, dtensor)

    def lists_shards(self) -> bool:
        """Whether a loop over the parameters may take them as they are."""
        passes = self._passes
        is_busy = passes.depth or passes.views.shown or running.unsettled
        return not (is_busy or internals.in_gradient_formula())


def _for_loss(passes: Passes, param: ShardedParam) -> Tensor:
    """See [Note: Weights in a loss]."""
    if torch.compiler.is_dynamo_compiling():
        if not (param.unit.stays_whole and type(param.slot.weight) is Weight):
            return param.dtensor
        _note_compiled_read(id(param.dtensor))
        return param.slot.weight
    if listings:  # a loop over `parameters()` may compare its shards with this one
        return param.dtensor
    weight = passes.lender.weight_of(param)
    rounded = None if torch.is_grad_enabled() else param.slot.source.exact_data()
    return weight if rounded is None else rounded


@at_trace_time
def _note_compiled_read(key: int) -> None:
    for passes in running_roots:
        if param := passes.structure.index.params.get(key):
            passes.lender.note_compiled_read(param)


class WeightSource:
    """Gives a running model the weight of one parameter, and does what the model asks of it."""

    def __init__(self, passes: Passes, param: ShardedParam) -> None:
        self._passes, self._param = passes, param
        self._lends_rounded = False

    @internals.outside_compiler
    def lend(self) -> Tensor:
        """The weight, for a reader outside its unit."""
        weight = self.fill()
        self._lends_rounded = type(weight) is Weight and weight.dtype != self._param.dtensor.dtype
        tracked = weight.requires_grad and torch.is_grad_enabled()
        rounded = None if tracked else self._rounded()
        return weight if rounded is None else rounded

    @property
    def in_forward(self) -> bool:
        """Whether the model is being called."""
        return self._passes.depth > 0

    @property
    def is_shard_on_fsdp2(self) -> bool:
        """Whether a forward reads it from outside its unit, where FSDP2 would give the DTensor."""
        return self.in_forward and not (self._param.unit.active or self._param.unit.stays_whole)

    @property
    def is_between_passes(self) -> bool:
        """Whether the caller is outside the model, any backward and any autograd Function."""
        return not (self._passes.depth or in_custom_forward()) and internals.graph_task() is None

    @property
    def awaits_backward(self) -> bool:
        """Whether a loss may yet give the weight a gradient."""
        return self._passes.lender.awaits_backward

    def exact_data(self) -> Tensor | None:
        """The values with their exact rows, if the weight is rounded and its unit rests."""
        rounded = self._rounded()
        return None if rounded is None else rounded.detach()

    @internals.outside_compiler
    def set_trainable(self, mode: bool) -> None:
        """Freeze or unfreeze the sharded parameter."""
        self._passes.structure.set_trainable(self._param, mode)

    def _rounded(self) -> Rounded | None:
        passes, param = self._passes, self._param
        if passes.lender.last_forward and self.is_between_passes and passes.lender.has(param):
            if type(param.slot.weight) is not Weight or param.compute_dtype == param.dtensor.dtype:
                return None
            return Rounded.weight(param, partial(passes.lender.weight_of, param))
        if not self._lends_rounded or not passes.depth or param.unit.active or passes.views.shown:
            return None
        return Rounded.weight(param, lambda: self.fill() if passes.computing else param.dtensor)

    @internals.outside_compiler
    def fill(self) -> Tensor:
        """Gather the weight unless it is there, and return it."""
        passes, param = self._passes, self._param
        part, grad_enabled = passes.structure.part_of[param], torch.is_grad_enabled()
        if self.is_between_passes:
            passes.lender.note_lent(param)
        with internals.bookkeeping():
            passes.join_backward()
            return passes.residency.weights(part, grad_enabled, param)[param]
