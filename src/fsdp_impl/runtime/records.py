"""What `Passes` remembers of passes, and what ranks tell each other about them."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from fsdp_impl.ops.columns import Stock
from fsdp_impl.protocol.plan import PlanBook
from fsdp_impl.runtime.arrivals import Versions
from fsdp_impl.runtime.headroom import Headroom
from fsdp_impl.runtime.keeping import Proposal


class Phase(Enum):
    """The kind of pass whose schedule is open. The way from one to another leads through IDLE."""

    IDLE = auto()  # none, though a forward and backwards may be suspended
    FORWARD = auto()
    BACKWARD = auto()  # also of no graph at all, to reduce what `no_sync` left
    UNSHARDING = auto()  # gathers that no forward or backward asked for


@dataclass
class History:
    """What outlives a `Structure`, which one rank alone may have to make anew."""

    plans: PlanBook = field(default_factory=PlanBook)
    steps: int = 0  # of optimizers, since the last pass
    has_unreduced: bool = False  # whether a backward has left a gradient unreduced
    accumulating: bool = False  # whether the last backward ran under `no_sync`, with no step since
    skipped_sync: tuple[bool, bool] = (False, False)  # whether any did, last step and this one
    backwards: tuple[int, int] = (0, 0)  # that filled `.grad`, last step and this one
    headroom: Headroom = field(default_factory=Headroom)


@dataclass
class Forward:
    """A forward in progress, open or suspended."""

    entry: int  # the number of the unit that was called
    grad_enabled: bool
    solo: bool
    task: int | None  # the backward call that it runs in, if any
    proposal: Proposal | None
    turns: int = 0  # how often it has opened a schedule


@dataclass(eq=False)
class Graph:
    """That of one forward. The hooks on its output hold this."""

    versions: Versions


class Report(NamedTuple):
    """What a rank tells the others when it closes a forward's schedule."""

    last: bool = False  # the forward ends, and is not just suspended
    differentiable: bool = False
    large_activations: bool = False
    audited: bool = False
    large_output: bool = False
    whole: bool = False  # it has every weight, and leaves them so


class Hint(NamedTuple):
    """What a rank tells the others when it opens a pass. It may differ, and picks the plan."""

    of_pass: Any
    per_host: tuple[int, ...]
    columns: Stock | None
    has_spare: bool  # memory for one more reduction
