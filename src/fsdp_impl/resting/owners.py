"""What a running model does for a loss that reads one of its weights. See `runtime/lending.py`."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fsdp_impl import process
from fsdp_impl._torch import engine as internals

Memory = tuple[int, int]


class Period:
    """The time from a forward until a backward or a write ends it."""

    def __init__(self, averages: bool) -> None:
        self.averages = averages  # whether gradients are, so that a penalty counts once
        self.shadows = WeakIdKeyDictionary()  # by DTensor; see `shadows.py`


class Shadow(NamedTuple):
    """The whole of a DTensor, computed on this rank from a forward's weights."""

    period: Period
    whole: Tensor
    version: int  # of the DTensor
    has_data: bool  # whether plain tensors have gone into it, which may differ by rank


def shadow_of(tensor: Tensor) -> Shadow | None:
    for lender in process.lenders:
        shadow = lender.period.shadows.get(tensor)
        if shadow and shadow.version == internals.version_of(tensor):
            return shadow
    return None


class Owner(Protocol):
    """A model's side of one parameter."""

    @property
    def parameter(self) -> Tensor:
        """The parameter itself, of which a tensor on its memory may be only an alias."""

    @property
    def period(self) -> Period | None:
        """The one that the last forward began, unless it has ended."""

    @property
    def is_at_hand(self) -> bool:
        """Whether it is the root's own, and every rank still has the forward's whole of it."""

    def reduction(self) -> tuple[tuple[int, ...], float]:
        """The mesh dimensions that gradients are summed over, and their divisor."""

    def keep_at_rest(self) -> None:
        """Leave the parameter its class in passes too, as the loss's backward may read it."""

    def lend(self) -> Tensor | None:
        """The whole as the forward had it. Only the first call of a period may communicate."""

    def take(self, gradient: Tensor, *, lent: bool) -> bool:
        """Have this rank's whole gradient reduced with the model's own, if that can be done."""


def memory_of(tensor: Tensor) -> Memory:
    """Where a shard begins. Small gradients share a storage."""
    local = internals.local_of(tensor)
    return internals.storage_key(local), int(local.storage_offset())


def owner_of(memory: Memory) -> Owner | None:
    """That of the parameter whose shard lies in `memory`, once its model has run."""
    lenders = [passes.lender for passes in process.running_models]
    if len(lenders) > 1:  # two models may share it, and all ranks must choose the same
        lenders.sort(key=lambda lender: (lender.period is None, lender.serial))
    return next(filter(None, (lender.owner_of(memory) for lender in lenders)), None)


def note_writes(memories: Collection[Memory]) -> None:
    for lender in list(process.lenders):
        if any(map(lender.owner_of, memories)):
            lender.close()
