"""Users' hooks on parameters. Collect has an edge to every one, so autograd would call them all."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any, cast

from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor

from fsdp_impl._torch import engine as internals
from fsdp_impl.resting.tensor import put_to_rest
from fsdp_impl.resting.wholes import shard_like


def skip_unused(params: list[Tensor]) -> None:
    """Have the backward that is running call no hook of a parameter that it gives no gradient."""
    for hooks in internals.gradient_hooks(params):
        _wrap(hooks, _GradientHook)
    all_hooks = internals.accumulation_hooks(params)
    for param, after in compress(zip(params, all_hooks, strict=True), all_hooks):
        _wrap(cast(dict[int, Any], after), _AccumulationHook)
        # Only its node sees whether anything arrives: a loss may have read the parameter too.
        get_gradient_edge(param).node.register_prehook(partial(_note_arrival, after))


def _wrap(hooks: dict[int, Any], cls: type) -> None:
    hooks.update({key: cls(hook) for key, hook in hooks.items() if type(hook) is not cls})


class _GradientHook:
    def __init__(self, hook: Callable[[Tensor], Any]) -> None:
        self._hook = hook

    def __call__(self, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None
        changed = self._hook(put_to_rest(gradient))
        # A product with a plain tensor, as in projecting a gradient, gives a whole.
        is_whole = type(changed) is Tensor and changed.shape == gradient.shape
        return shard_like(changed, cast(DTensor, gradient)) if is_whole else changed


class _AccumulationHook:
    def __init__(self, hook: Callable[[Tensor], Any]) -> None:
        self._hook, self.skips_next = hook, False

    def __call__(self, param: Tensor) -> Any:
        skips, self.skips_next = self.skips_next, False
        return None if skips else self._hook(param)


def _note_arrival(hooks: Any, gradients: tuple[Tensor | None, ...]) -> None:
    for hook in hooks.values():
        if type(hook) is _AccumulationHook:
            hook.skips_next = gradients[0] is None
