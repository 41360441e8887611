"""Reading a module's tables without the engine, for layers below it and for the harness."""

from typing import Any

from torch import Tensor, nn


def stored_parameters(module: nn.Module) -> dict[str, Tensor]:
    """A module's own parameters, read past any table that would gather them."""
    table: Any = module._parameters
    items = dict.items(table) if isinstance(table, dict) else table.items()
    return {name: parameter for name, parameter in items if parameter is not None}
