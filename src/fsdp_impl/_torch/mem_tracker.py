"""The private side of torch's `FSDPMemTracker`. Only a program that uses it has imported it."""

import sys
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any, Literal

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

_MODULE = "torch.distributed._tools.fsdp2_mem_tracker"
_ON_EXIT = "_deregister_module_and_optimizer_hooks"

Kind = Literal[
    "SHARDED_PARAM",
    "SHARDED_GRAD",
    "UNSHARDED_PARAM",
    "UNSHARDED_GRAD",
    "ALL_GATHER",
    "REDUCE_SCATTER",
]


def tracker_running(frame: FrameType) -> Any:
    """The tracker whose code runs in `frame`, or None."""
    return frame.f_locals.get("self") if frame.f_globals.get("__name__") == _MODULE else None


def is_adapted(tracker: Any) -> bool:
    return _ON_EXIT in vars(tracker)


class AdaptedTracker:
    """A tracker that is told what memory is for. Its own methods return when it exits."""

    def __init__(self, tracker: Any, on_exit: Callable[[], None]) -> None:
        self._tracker, self._names = tracker, sys.modules[_MODULE]
        self.model: nn.Module = tracker._root_mod
        self.allocating: Kind | None = None  # None leaves new memory to the tracker's own rules
        stock = type(tracker)

        def dispatch(_: Any, function: Any, types: Any, *args: Any, **kwargs: Any) -> Any:
            if any(issubclass(each, DTensor) for each in types):  # it knows only the exact class
                return NotImplemented
            tracker._fsdp_state = None  # by which it takes any collective's buffer for FSDP2's
            return stock.__torch_dispatch__(tracker, function, types, *args, **kwargs)

        def track(_: Any, kind: Any, tensor: Tensor) -> None:
            kind = self._names._FSDPRefType[self.allocating] if self.allocating else kind
            stock._track(tracker, kind, tensor)

        def end(_: Any) -> None:
            on_exit()
            getattr(stock, _ON_EXIT)(tracker)
            for name in methods:
                delattr(tracker, name)

        methods: dict[str, Any] = {"__torch_dispatch__": dispatch, "_track": track, _ON_EXIT: end}
        vars(tracker).update({name: MethodType(each, tracker) for name, each in methods.items()})

    def label(self, tensor: Tensor, kind: Kind) -> None:
        """Count the memory of `tensor` as `kind` from now on."""
        self._tracker._update_and_maybe_create_winfos(tensor, self._names._FSDPRefType[kind])

    def pre_forward(self, module: nn.Module, enter: Callable[[], tuple[Any, Any]]) -> Any:
        """Call `enter` between two snapshots. It returns the forward's arguments."""
        self._tracker._mod_tracker._get_mod_name(module)  # its hook has yet to see a root
        return self._tracker._fsdp_state_pre_forward(module, enter)()

    def post_forward(self, module: nn.Module, leave: Callable[[], Any]) -> Any:
        """Call `leave` between two snapshots."""
        return self._tracker._fsdp_state_post_forward(module, leave)()

    def pre_backward(self, module: nn.Module) -> None:
        """Begin to look for the peak of the module's backward."""
        if module in self._tracker.memory_tracking:
            self._tracker._fsdp_param_group_pre_backward(module, lambda: None)()

    def snapshot(self, module: nn.Module, moment: Literal["BEF_POST_BW", "AFT_POST_BW"]) -> None:
        """Note what is held now."""
        if stats := self._tracker.memory_tracking.get(module):
            taken = stats.snapshots.setdefault(self._names._FSDPModState[moment], [])
            taken.append(self._tracker.get_tracker_snapshot())
