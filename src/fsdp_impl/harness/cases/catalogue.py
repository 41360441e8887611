"""What a case is, and the list of all of them."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fsdp_impl.harness.cases.engines import Run

Program = Callable[["Run"], None]

GROUPS = {
    "ordinary": "Ordinary training",
    "backward": "Backward takes another way",
    "leftovers": "State left over",
    "paths": "Ranks take different paths",
    "parameters": "Parameters that are not plain",
    "mistakes": "Mistakes",
    "saved": "Saved state",
}

# Relative error allowed. Correct float64 gradients differ by about 1e-16, and a few steps of Adam
# amplify that; the smallest fault seen in any case is above 1e-5.
FLOAT64 = 1e-9
# Four roundings to bf16, for cases whose own arithmetic is exact in it.
BFLOAT16 = 4 * 2**-9


@dataclass(frozen=True)
class Case:
    """A program, and what may be asked of an engine that runs it.

    Attributes:
        may_refuse: A clear error is as good an answer as one process's result.
        fsdp2_limit: What torch documents, or its error says, that rules this out for FSDP2.
        imports: Optional modules without which the case cannot run.
    """

    program: Program
    tolerance: float = FLOAT64
    may_refuse: bool = False
    fsdp2_limit: str | None = None
    imports: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.program.__name__

    @property
    def group(self) -> str:
        return GROUPS.get(self.program.__module__.rpartition(".")[2], "Other")


def case(
    *,
    tolerance: float = FLOAT64,
    may_refuse: bool = False,
    fsdp2_limit: str | None = None,
    imports: tuple[str, ...] = (),
) -> Callable[[Program], Case]:
    """Turn a function into a case, named after it."""
    return lambda program: Case(program, tolerance, may_refuse, fsdp2_limit, imports)


def all_cases() -> list[Case]:
    modules = [importlib.import_module(f"{__package__}.programs.{name}") for name in GROUPS]
    return [item for module in modules for item in vars(module).values() if isinstance(item, Case)]
