"""What a language model's forward does around its head, which a loss of the user's must repeat.

It is found by watching, since one setting may multiply in one model and divide in another.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CASTS = {"float", "to", "contiguous"}


@dataclass(frozen=True)
class Logits:
    """The methods that follow the head, with their numbers, and whether they are all there is."""

    steps: tuple[tuple[str, tuple[float, ...]], ...] = ()
    is_complete: bool = True

    def apply(self, tensor: Tensor) -> Tensor:
        for name, numbers in self.steps:
            tensor = getattr(tensor, name)(*numbers)
        return tensor

    def as_code(self, code: str) -> str:
        return code + "".join(
            f".{name}({', '.join(map(repr, numbers))})" for name, numbers in self.steps
        )


def logits_of(model: Any) -> Logits:
    """From a forward of a model on the meta device, in which the body is stood in for."""
    head, watch = model.get_output_embeddings(), _Watch()
    tokens = torch.zeros(1, 2, dtype=torch.int64, device="meta")
    hidden = head.weight.new_empty(1, 2, head.weight.size(-1))

    def start(_: Any, args: Any, output: Tensor) -> None:
        watch.last = output if args[0].untyped_storage() is hidden.untyped_storage() else None

    try:
        with ExitStack() as stack, head.register_forward_hook(start), torch.no_grad(), watch:
            for body in {model.base_model, model.get_decoder()} - {model}:  # OPT calls the second
                stack.enter_context(patch.object(body, "forward", return_value=_Output(hidden)))
            logits = model(input_ids=tokens).logits
    except Exception:
        return Logits(is_complete=False)
    has_router_loss = getattr(model.config.get_text_config(), "output_router_logits", False)
    return Logits(tuple(watch.steps), logits is watch.last and not has_router_loss)


class _Output(tuple[Tensor]):
    """A body's output, with nothing but the hidden states."""

    def __new__(cls, hidden: Tensor) -> "_Output":
        return super().__new__(cls, [hidden])

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


class _Watch(TorchFunctionMode):
    """Follows `last` through scaling, `tanh` and casts."""

    def __init__(self) -> None:
        self.last: Tensor | None = None
        self.steps: list[tuple[str, tuple[float, ...]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if args and self.last is not None and args[0] is self.last:
            name, numbers = func.__name__, tuple(args[1:])
            if name in _CASTS:
                self.last = result
            elif name in ("mul", "div", "tanh") and all(type(n) in (int, float) for n in numbers):
                self.last = result
                self.steps += [(name, numbers)] * (numbers != (1,))
        return result
