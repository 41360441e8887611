"""Reading a weight from outside its unit, which gathers it on demand."""

from typing import Any, cast

import torch
from torch import Tensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.weight import Weight
from fsdp_impl.runtime.passes import Passes
from fsdp_impl.runtime.rounded import Rounded


def read(passes: Passes, dtensor: Any, by_name: bool) -> Any:
    """What a module gives for a parameter while its unit is not running."""
    param = passes.structure.index.params.get(id(dtensor))
    if param is None:
        return dtensor
    if passes.depth or (internals.in_gradient_formula() and (by_name or torch.is_grad_enabled())):
        return cast(WeightSource, param.identity.source).lend()
    if passes.views.shown and not torch.compiler.is_compiling():
        passes.views.use_on_current_stream()
    return passes.views.shown.get(param, dtensor)


class WeightSource:
    """Gives a running model the weight of one parameter, and does what the model asks of it."""

    def __init__(self, passes: Passes, param: ShardedParam) -> None:
        self._passes, self._param = passes, param
        self._lends_rounded = False

    @internals.outside_compiler
    def lend(self) -> Tensor:
        """The weight, for a reader outside its unit."""
        weight = self._weight()
        self._lends_rounded = type(weight) is Weight and weight.dtype != self._param.dtensor.dtype
        tracked = weight.requires_grad and torch.is_grad_enabled()
        rounded = None if tracked else self._rounded()
        return weight if rounded is None else rounded

    def exact_data(self) -> Tensor | None:
        """The values with their exact rows, if the weight is rounded and its unit rests."""
        rounded = self._rounded()
        return None if rounded is None else rounded.detach()

    @internals.outside_compiler
    def set_trainable(self, weight: Tensor, mode: bool) -> None:
        """Freeze or unfreeze the parameter, and `weight` with it."""
        passes, param = self._passes, self._param
        if (
            passes.recomputing
            and internals.in_custom_function()
            and weight is param.identity.held()
        ):
            raise FSDPError(
                f"A recomputation changed requires_grad of {param.name}, whose gradient its "
                "Function may ask for. Use weight.detach(), or torch's own checkpoint."
            )
        part = passes.structure.part_of[param]
        passes.structure.set_trainable(param, mode)
        if mode:
            versions = list(map(internals.version_of, part.bucket.dtensors))
            with internals.bookkeeping(grad=True):
                passes.graph.attach(part, [param], {param: weight}, versions, passes.recomputing)
        else:
            weight.detach_()

    def _rounded(self) -> Rounded | None:
        passes, param = self._passes, self._param
        if not self._lends_rounded or not passes.depth or param.unit.active or passes.views.shown:
            return None
        return Rounded.weight(param, lambda: self._weight() if passes.computing else param.dtensor)

    def _weight(self) -> Tensor:
        passes, param = self._passes, self._param
        part, grad_enabled = passes.structure.part_of[param], torch.is_grad_enabled()
        with internals.bookkeeping():
            passes.join_backward()
            return passes.residency.weights(part, grad_enabled, param)[param]
