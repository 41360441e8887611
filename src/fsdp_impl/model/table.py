"""The parameter dictionary of a module that has sharded weights."""

from __future__ import annotations

import copy
import weakref
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.modules import stored_parameters
from fsdp_impl._torch.resting import call_directly
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.placement import ModelParallel
from fsdp_impl.model.weight import at_rest
from fsdp_impl.resting import running

SHOWN_FOR = "_fsdp_impl_shown_for"  # on a parameter that `unsharded` shows: its shard's id


@dataclass(frozen=True)
class Origin:
    """What a parameter was before sharding, where its DTensor does not say."""

    shape: tuple[int, ...]  # under tensor parallelism, of this rank's part
    stride: tuple[int, ...] | None  # None if contiguous
    mesh: DeviceMesh  # that the sharded parameter lives on
    data_mesh: DataMesh  # that it is sharded over
    data_dims: tuple[int, ...]  # of `mesh`: those that replicate it, then the one that shards it
    model_parallel: ModelParallel | None
    offloaded: bool
    keeps_dtype: bool  # whatever its unit computes in

    def __deepcopy__(self, memo: dict[int, Any]) -> Origin:
        return self


class Reader(Protocol):
    """The model that has run with a table's parameters. `runtime/borrowing.py` has it."""

    def read(self, dtensor: Any, by_name: bool) -> Any:
        """What a module gives for a parameter while its unit is not running."""

    def lists_shards(self) -> bool:
        """Whether a loop over the parameters may take them as they are."""


class _Listing(dict[str, Any]):
    """A module's parameters, for as long as a loop runs over them."""


listings: weakref.WeakValueDictionary[int, _Listing] = weakref.WeakValueDictionary()


class ParameterTable(dict[str, Any]):
    """Holds the sharded parameters, and answers a running model with gathered ones.

    This is how a read from outside a weight's own unit gathers on demand. While its unit runs, a
    module holds a plain dictionary of gathered weights instead, which is faster and traceable.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.ignored: set[str] = set()
        self.origins: dict[str, Origin] = {}
        self.residents: dict[str, Tensor] = {}  # the sharded parameters, also while swapped out
        self.reader: Reader | None = None
        self._seen: dict[str, tuple[weakref.ref[Tensor], Any]] = {}

    @classmethod
    def of(cls, module: nn.Module) -> ParameterTable:
        """The module's table, which takes the place of its plain dictionary at first use."""
        table = internals.own_parameters(module)
        if not isinstance(table, ParameterTable):
            table = vars(module)[internals.PARAMETERS] = cls(table)
        return table

    def __getitem__(self, name: str) -> Any:
        param = super().__getitem__(name)
        return param if self.reader is None else self.reader.read(param, True)

    def __setitem__(self, name: str, value: Any) -> None:
        """Code that swaps a parameter back in may have read it in an unsharded form."""
        resident = self.residents.get(name)
        is_same = at_rest(value) is resident or getattr(value, SHOWN_FOR, None) == id(resident)
        super().__setitem__(name, resident if is_same else value)

    def items(self) -> Any:
        return dict.items(self._as_read())

    def values(self) -> Any:
        return dict.values(self._as_read())

    def _as_read(self) -> dict[str, Any]:
        found: dict[str, Any] = self
        if (reader := self.reader) is not None and not reader.lists_shards():
            found = {name: reader.read(param, False) for name, param in super().items()}
        if not torch.compiler.is_dynamo_compiling() and running.with_wholes:
            found = _Listing(found)
            listings[id(found)] = found
        return found

    def refuse_lost_writes(self, prefix: str) -> None:
        """Raise if `p.data = x` was used: a DTensor then has new storage and its old values."""
        lost = []
        for name, param in dict.items(self):
            if isinstance(param, DTensor) and name not in self.ignored:
                local = internals.local_of(param)
                storage = call_directly(Tensor.untyped_storage, (), (param,))
                if (seen := self._seen.get(name)) and seen[0]() is local:
                    if seen[1] is storage:
                        continue
                    lost.append(prefix + name)
                self._seen[name] = (weakref.ref(local), storage)
        if lost:
            raise FSDPError(
                f"`.data = ...` was assigned on {', '.join(lost)}, and torch drops such a write "
                "to a sharded parameter. Write in place instead: under torch.no_grad(), "
                "`param.copy_(value)` or `param.mul_(factor)`."
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> ParameterTable:
        twin = ParameterTable(copy.deepcopy(dict(self), memo))
        twin.ignored, twin.origins = set(self.ignored), dict(self.origins)
        twin.refuse_lost_writes("")
        return twin

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def holds_shards(module: nn.Module) -> bool:
    """Whether any parameter of its own is sharded, and so neither ignored nor added later."""
    table = internals.own_parameters(module)
    ignored = table.ignored if isinstance(table, ParameterTable) else ()
    stored = stored_parameters(module).items()
    return any(isinstance(at_rest(p), DTensor) and name not in ignored for name, p in stored)


def is_offloaded(module: nn.Module, name: str) -> bool:
    """Whether the shard belongs in host memory, also while it is on the meta device."""
    table = internals.own_parameters(module)
    return (
        isinstance(table, ParameterTable)
        and name in table.origins
        and table.origins[name].offloaded
    )
