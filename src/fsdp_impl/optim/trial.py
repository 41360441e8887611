"""A trial of an optimizer that the user has vouched for. It can refute that word, never prove it.

It takes three steps on a miniature of all its parameters. Then it takes them as two owners would,
each with half the parameters in two waves. Any bit that differs shows that tensors are coupled.
"""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.optimizers import as_plain
from fsdp_impl.boxes import same_bits
from fsdp_impl.errors import FSDPError
from fsdp_impl.optim import calls
from fsdp_impl.optim.calls import Calls, SavedAttributes, Traits, Update
from fsdp_impl.state import randomness
from fsdp_impl.state.optimizer_owners import parameters, split_subclasses
from fsdp_impl.state.tree import Path, leaves, map_leaves

_STEPS, _STEP_WITH_GAPS = 3, 1
_SIDE = 12  # of a miniature; it can be cut into two, three or four heads
_RATE = 1e-2  # in place of a learning rate that a warm-up has set to zero
# Those that hide least come first. Batched operations need the others, as they take no empty list.
_CANDIDATES = [
    Traits(per_tensor=True, skips_idle=idle, skips_empty_groups=groups)
    for groups in (False, True)
    for idle in (False, True)
]


def try_by_tensor(optimizer: Optimizer, body: Callable[..., Any]) -> Traits:
    """The first way of calling it that the trial does not refute. Nothing is changed by this."""
    trial = _Trial(optimizer, body)
    if (whole := trial.run(Traits())) is None:  # it may count on every parameter having a gradient
        trial.has_gaps = False
        whole = trial.run(Traits())
    if whole is None:  # it cannot take miniatures
        return _CANDIDATES[0]
    for traits in _CANDIDATES:
        halves = (trial.run(traits, half) for half in (0, 1))
        if all(part is not None and (trial.is_random or _agree(part, whole)) for part in halves):
            return traits
    raise FSDPError(
        f"per_tensor=True does not hold for {type(optimizer).__name__}, which couples its "
        "parameters or keeps their state outside `state`: on small tensors, a few at a time gave "
        "another result than all at once. Leave per_tensor out."
    )


def _agree(part: dict[Path, Any], whole: dict[Path, Any]) -> bool:
    return all(path in whole and _same(value, whole[path]) for path, value in part.items())


def _same(one: Any, other: Any) -> bool:
    """Objects are not looked into. What differs in them shows in the weights."""
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return same_bits(one, other)
    is_value = isinstance(one, int | float | complex | str)
    return type(one) is type(other) and (not is_value or repr(one) == repr(other))


class _Trial:
    """Runs of the optimizer's own code, all from the same miniatures and gradients."""

    def __init__(self, optimizer: Optimizer, body: Callable[..., Any]) -> None:
        self._optimizer, self._body, self._params = optimizer, body, parameters(optimizer)
        self.has_gaps, self.is_random = True, False
        generator = torch.Generator().manual_seed(0)
        self._values = [_draw(p, index, generator) for index, p in enumerate(self._params)]
        self._start = SavedAttributes(optimizer, with_arrays=True)

    def run(self, traits: Traits, half: int = 0) -> dict[Path, Any] | None:
        """What one process, or one of two owners, ends with. None if the code raises."""
        optimizer, generators = self._optimizer, randomness.capture()
        with ExitStack() as stack:
            stack.callback(self._start.restore)
            stack.callback(randomness.restore, generators)
            stack.enter_context(warnings.catch_warnings())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(internals.bookkeeping(grad=True))
            warnings.simplefilter("ignore")
            state = defaultdict(dict, calls.shared_state(optimizer))
            for param, (weight, *_) in zip(self._params, self._values, strict=True):
                stack.enter_context(as_plain(param, weight.clone()))
                state[param] = _shrunk(optimizer.state.get(param, {}), weight.device)
            hooks = calls.without_hooks(optimizer)
            stack.enter_context(calls.replacing(optimizer, state=state, **hooks))
            try:
                outcome = self._take_steps(traits, half)
            except Exception:
                return None
            self.is_random |= randomness.capture() != generators
            return outcome

    def _take_steps(self, traits: Traits, half: int) -> dict[Path, Any]:
        optimizer, state, params = self._optimizer, self._optimizer.state, self._params
        for group in optimizer.param_groups:
            if isinstance(rate := group.get("lr"), Tensor | float | int) and not rate:
                group["lr"] = rate + _RATE
        owned = range(half, len(params), 1 + traits.per_tensor)
        for step in range(_STEPS):
            due = [self._update(index, step) for index in owned]
            due = [update for update in due if update.wholes[1:] or not traits.skips_idle]
            waves = [due[::2], due[1::2]] if traits.per_tensor and due[1:] else [due]
            made = Calls(optimizer, lambda: self._body(optimizer), traits)
            for wave in waves:
                made.call(wave)
            made.commit()
            state.update({update.param: update.state or {} for update in due})
        # Real numbers in attributes may be statistics that only later steps act on.
        numbers = {
            name: value
            for name, value in vars(optimizer).items()
            if isinstance(value, float) or (type(value) is Tensor and not value.ndim)
        }
        ends = {index: [params[index].data, state[params[index]]] for index in owned}
        settings = list(map(calls.settings_of, optimizer.param_groups))
        found = leaves(split_subclasses([ends, settings, calls.shared_state(optimizer), numbers]))
        return {path: x.detach().clone() if isinstance(x, Tensor) else x for path, x in found}

    def _update(self, index: int, step: int) -> Update:
        param, skips = self._params[index], step == _STEP_WITH_GAPS and index % 2 == 0
        learns = (param.is_floating_point() or param.is_complex()) and not (skips and self.has_gaps)
        grads = [self._values[index][1 + step].clone()] if learns else []
        return Update(param, wholes=[param, *grads], state=self._optimizer.state[param])


def _draw(param: Tensor, index: int, generator: torch.Generator) -> list[Tensor]:
    """A small weight, on which any update shows, and gradients of very different sizes."""
    device: Any = param.device_mesh.device_type if isinstance(param, DTensor) else param.device
    scales = [0.01, *(30.0 ** ((index + step) % 3 - 1) for step in range(_STEPS))]
    shape = [min(size, _SIDE) for size in param.shape]
    values = (torch.randn(shape, generator=generator, device="cpu") * scale for scale in scales)
    return [each.to("cpu" if str(device) == "meta" else device, param.dtype) for each in values]


def _shrunk(state: Any, device: torch.device) -> Any:
    """State that the optimizer has made already."""

    def shrink(_: Path, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return copy.deepcopy(leaf)
        shape = [min(size, _SIDE) for size in leaf.shape]
        if type(leaf) is not Tensor or leaf.is_meta:
            return torch.full(shape, 0.01, device=device).to(leaf.dtype)
        return leaf.detach()[tuple(map(slice, shape))].clone()

    return map_leaves(shrink, state)
