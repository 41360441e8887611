"""The parts of a model that a rehearsal never ran, and whose memory it therefore left out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook


class Idle(NamedTuple):
    """The number of parameters in each such part, and whether `--images` may make some run."""

    parts: dict[str, int]
    wants_images: bool


@contextmanager
def watching_calls() -> Iterator[set[nn.Module]]:
    """Gives the modules that are called inside."""
    called: set[nn.Module] = set()
    with register_module_forward_pre_hook(lambda module, _: called.add(module)):
        yield called


def idle_parts(model: nn.Module, called: set[nn.Module], *, wants_images: bool) -> Idle | None:
    """The outermost modules in which nothing was called or got a gradient."""
    parts = dict(_idle_in(model, "", called))
    return Idle(parts, wants_images) if parts else None


def _idle_in(parent: nn.Module, prefix: str, called: set[nn.Module]) -> Iterator[tuple[str, int]]:
    for name, module in parent.named_children():
        params, has_layers = list(module.parameters()), any(True for _ in module.children())
        if not called.isdisjoint(module.modules()) or any(p.grad is not None for p in params):
            yield from _idle_in(module, f"{prefix}{name}.", called)
        # A single frozen layer may have been read by its parent, which leaves no sign.
        elif any(p.requires_grad for p in params) or (params and has_layers):
            yield prefix + name, sum(p.numel() for p in params)
