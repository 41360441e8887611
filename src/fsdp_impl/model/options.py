"""The options that hold for a whole tree."""

from __future__ import annotations

from fsdp_impl.errors import FSDPError
from fsdp_impl.model.unit import Unit, tree_wide


class TreeOptions:
    def __init__(self, units: dict[Unit, str]) -> None:
        self._units = units
        self.reduction: str | None = tree_wide(units, "grad_reduction")
        self.reproducible = bool(tree_wide(units, "reproducible"))

    def static_graph(self) -> bool:
        return bool(tree_wide(self._units, "static_graph"))

    def may_adapt(self) -> bool:
        """To the size of batches. It needs the ranks to talk, and can change the order of sums."""
        return not (self.reproducible or self.static_graph())

    def divide_factor(self) -> float | None:
        """None divides each unit's gradients by the size of its mesh."""
        factor = tree_wide(self._units, "divide_factor")
        if self.reduction != "sum":
            return factor
        if factor not in (None, 1):
            raise FSDPError(
                'grad_reduction="sum" divides by nothing, but '
                f"set_gradient_divide_factor({factor}) was called too. Use one of the two."
            )
        return 1
