"""What the caller tells the ranks of a run, and what they tell it."""

from dataclasses import dataclass, field

from torch import Tensor

from fsdp_impl.harness.scripts.sketches import RankShare

REFERENCE, FSDP_IMPL, FSDP2 = "reference", "fsdp_impl", "fsdp2"
NAMES = {REFERENCE: "the reference", FSDP_IMPL: "fsdp_impl", FSDP2: "FSDP2"}

# How the reason begins for which the guard ends a run.
ABOUT_TO = "it was about to"
UNCOMPILED = "The script calls torch.compile, which had no effect: all runs were eager."
# How the name of a parameter begins that is in no sharded model. Its place in an optimizer follows.
STRAY = "optimizer's parameter"

# By step and parameter, what the first run gave its optimizer: a gradient, or a large one's norm.
Guide = dict[tuple[int, str], Tensor | float]


@dataclass(frozen=True)
class RunRequest:
    """One run of a script.

    Attributes:
        steps: How many steps each optimizer should take.
        in_the_kernel, aside: As for the `FileGuard`.
        updates: How many calls of `step` that came to in the first run. None in the first run.
        guides: By rank, the first run's.
        control: 0 adds in another precision. Higher numbers change last bits too.
        spacing: The first run's `Facts.spacing`.
        judged: The engine that the check is about.
        given: The weights that start as noise, because FSDP2 fills them in a way of its own.
    """

    argv: list[str]
    engine: str
    seed: int
    device: str
    steps: int
    in_the_kernel: bool
    aside: str
    updates: int | None = None
    guides: dict[int, Guide] = field(default_factory=dict)
    control: int | None = None
    spacing: float = 0.0
    judged: str = FSDP_IMPL
    given: frozenset[str] = frozenset()


@dataclass
class Facts:
    """What a rank has learnt of the script so far. Parameters are given by name.

    Attributes:
        spacing: Of the coarsest dtype that a forward computes in.
        sums_in_half: Whether the script asks for any gradient to be reduced in 16 bits.
        ties: The groups of names that are one parameter now.
        earlier_ties: Those that were before a module was sharded, moved or loaded.
        left_alone: Parameters that the script keeps out of its units.
        untrained: Parameters that have a gradient, and that no optimizer holds.
        learning: Whether any step had a learning rate above zero.
        shard_statistics: The lines that read a number of one shard.
        unfilled: Parameters that the script never filled.
        drawn: Parameters that were drawn at random as DTensors.
        redrawn: Whether any DTensor got other random numbers than it would have by itself.
        asks_for_memory: Whether the script gives `keep_gathered`.
        step_seconds: Of the quickest step.
    """

    sharded: bool = False
    spacing: float = 0.0
    sums_in_half: bool = False
    ties: list[list[str]] = field(default_factory=list)
    earlier_ties: list[list[str]] = field(default_factory=list)
    left_alone: set[str] = field(default_factory=set)
    untrained: list[str] = field(default_factory=list)
    learning: bool = False
    shard_statistics: dict[str, None] = field(default_factory=dict)
    unfilled: set[str] = field(default_factory=set)
    drawn: set[str] = field(default_factory=set)
    redrawn: bool = False
    asks_for_memory: bool = False
    peak_bytes: int | None = None
    step_seconds: float = 0.0
    notes: dict[str, None] = field(default_factory=dict)


@dataclass
class UpdateRecord:
    """One rank's record of one call of an optimizer's `step`, and of what led to it.

    Calls with no forward or backward between them belong to the same step.
    """

    step: int
    parts: dict[str, dict[str, RankShare | None]] = field(default_factory=dict)  # by kind and name
    guide: Guide = field(default_factory=dict)

    def of(self, kind: str) -> dict[str, RankShare | None]:
        """The parts of that kind, to add to."""
        return self.parts.setdefault(kind, {})


@dataclass(frozen=True)
class Done:
    """A rank has no more to record.

    Attributes:
        why: Empty if it took the steps that were asked for.
        ends_all: Whether it was stopped midway, so that other ranks may be waiting for it in vain.
    """

    why: str = ""
    ends_all: bool = False
