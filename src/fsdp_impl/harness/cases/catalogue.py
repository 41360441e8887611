"""What a case is, and the list of all of them."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fsdp_impl.harness.cases.run import CaseRun

Program = Callable[[CaseRun], None]

GROUPS = {
    "ordinary": "Ordinary training",
    "backward": "Backward takes another way",
    "leftovers": "State left over",
    "paths": "Ranks take different paths",
    "parameters": "Parameters that are not plain",
    "habits": "Layers with habits",
    "resting": "Weights and gradients between passes",
    "optimizers": "Optimizers and their state",
    "mistakes": "Mistakes",
    "saved": "Saved state",
    "interrupted": "Saving and loading gone wrong",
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
        refused: Part of the error with which this engine must refuse it. None: it must be right.
        fsdp2_limit: What torch documents, or its error says, that rules this out for FSDP2.
        imports: Optional modules without which the case cannot run.
    """

    program: Program
    tolerance: float = FLOAT64
    refused: str | None = None
    fsdp2_limit: str | None = None
    imports: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """Its program's name, which the command line selects by."""
        return self.program.__name__

    @property
    def expectation(self) -> str:
        """This engine's verdict, in words."""
        return "right" if self.refused is None else f"refused with {self.refused!r}"

    @property
    def group(self) -> str:
        """The heading under which the scoreboard lists it."""
        return GROUPS.get(self.program.__module__.rpartition(".")[2], "Other")


def case(**fields: Any) -> Callable[[Program], Case]:
    """Turn a function into a `Case` with these fields, named after it."""
    return lambda program: Case(program, **fields)


def all_cases() -> list[Case]:
    modules = [importlib.import_module(f"{__package__}.programs.{name}") for name in GROUPS]
    return [item for module in modules for item in vars(module).values() if isinstance(item, Case)]
