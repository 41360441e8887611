"""The options that hold for a whole model."""

from __future__ import annotations

from fsdp_impl.errors import FSDPError
from fsdp_impl.model.unit import Unit, model_wide


class ModelOptions:
    """Options that any one unit may be given for all. Those with setters are read at each use."""

    def __init__(self, units: dict[Unit, str]) -> None:
        self._units = units
        self.reduction: str | None = model_wide(units, "grad_reduction")
        self.reproducible = bool(model_wide(units, "reproducible"))

    def static_graph(self) -> bool:
        """Whether the user has promised that all ranks always take the same path."""
        return bool(model_wide(self._units, "static_graph"))

    def may_adapt(self) -> bool:
        """Whether to adapt to the size of batches, which takes talk and can reorder sums."""
        return not (self.reproducible or self.static_graph())

    def divide_factor(self) -> float | None:
        """What summed gradients are divided by. None stands for the size of each unit's mesh."""
        factor = model_wide(self._units, "divide_factor")
        if self.reduction != "sum":
            return factor
        if factor not in (None, 1):
            raise FSDPError(
                'grad_reduction="sum" divides by nothing, but '
                f"set_gradient_divide_factor({factor}) was called too. Use one of the two."
            )
        return 1
