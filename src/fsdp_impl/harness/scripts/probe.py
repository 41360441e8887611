"""Records a script from the side: at its forwards, backwards, clips and optimizer steps."""

import functools
import gc
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fsdp_impl.api.module import FSDPModule
from fsdp_impl.harness._torch.scripts import plain_local, wrap_clipping
from fsdp_impl.harness.records import (
    BUFFER,
    CLIPPED,
    GRADIENT,
    OUTPUT,
    START,
    START_BUFFER,
    STATE,
    WEIGHT,
    state_key,
)
from fsdp_impl.harness.scripts.messages import STRAY, Facts, RunRequest, UpdateRecord
from fsdp_impl.harness.scripts.meter import Meter
from fsdp_impl.harness.scripts.models import Models
from fsdp_impl.harness.scripts.sketches import RankShare, part_of
from fsdp_impl.harness.scripts.starts import Starts
from fsdp_impl.harness.scripts.steering import Steering
from fsdp_impl.harness.tensors import named_tensors, rounding_of

_MOST_CALLS = 8  # whose outputs are recorded in a step, with gradients and without
_MOST_BACKWARDS = 1024  # in one step
# An optimizer that steps less often than another is waited for up to so many times the steps.
_PATIENCE = 4


class Probe:
    """Sends `Facts`, an `UpdateRecord` for each optimizer step, and what is being done."""

    def __init__(
        self,
        request: RunRequest,
        rank: int,
        send: Callable[[Any], None],
        stop: Callable[[str], NoReturn],
    ) -> None:
        self.models, self.facts, self.updates = Models(), Facts(), 0
        self.starts, self._meter = Starts(request.given, self.facts), Meter(request.device)
        self.before_first_use: Callable[[nn.Module], None] = lambda model: None
        self.owners_keep_state = False  # whole, as under `shard_optimizer`
        self._request, self._send, self._stop = request, send, stop
        self._steering = Steering(request, rank)
        self._update = UpdateRecord(1)
        self._in_step: dict[Any, None] = {}  # models that have run, and names that are recorded
        self._stepped: list[Optimizer] = []  # in this step
        self._calls: Counter[str] = Counter()  # in this step
        self._used: set[nn.Module] = set()
        self._unclipped: dict[int, RankShare | None] = {}
        self._steps_of: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._numbers: dict[Optimizer, int] = {}
        self._computing = False
        self._open_steps: list[ExitStack] = []  # an optimizer may call another
        self._hooks: list[Any] = []

    def install(self) -> None:
        """For the rest of the process."""
        self.starts.install()
        for cls in nn.Module, FSDPModule:
            cls.__call__ = self._watching_calls(cls.__call__)  # type: ignore[method-assign]
        torch.autograd.backward = self._watching_backwards(torch.autograd.backward)
        torch.autograd.grad = self._unwatched(torch.autograd.grad)
        wrap_clipping(self.watching_clips)
        for name in ("to", "to_empty", "load_state_dict"):  # each can undo a tie
            setattr(nn.Module, name, self._noting_ties(getattr(nn.Module, name)))
        for name in ("item", "__float__"):  # this package's subclass has its own, for the whole
            setattr(DTensor, name, self._watching_numbers(getattr(DTensor, name)))
        add_group = Optimizer.add_param_group

        def add_param_group(optimizer: Optimizer, param_group: Any) -> None:
            self._steps_of.setdefault(optimizer, 0)
            add_group(optimizer, param_group)

        Optimizer.add_param_group = add_param_group  # type: ignore[method-assign,assignment]
        self._hook_steps()

    @contextmanager
    def sharding(
        self, modules: list[nn.Module], policy: Any, left_alone: Iterable[Tensor]
    ) -> Iterator[None]:
        """Around each call that shards `modules`."""
        self.models.note(modules, left_alone)
        self.models.note_trained(modules, self._held())  # sharding may replace the parameters
        if dtype := getattr(policy, "param_dtype", None):
            self._computes_in(dtype)
        if dtype := getattr(policy, "reduce_dtype", None) or dtype:
            self.facts.sums_in_half |= dtype.itemsize == 2
        if not self.facts.sharded:
            self.facts.sharded = True
            self._send(self.facts)
        self._send("sharding")
        yield
        for module in modules:
            self.models.add(module)
        self._hook_steps()

    def _noting_ties(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def noted(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            self.models.note([module])
            return method(module, *args, **kwargs)

        return noted

    def _hook_steps(self) -> None:
        """After the engine's hooks, which finish the gradients."""
        for hook in self._hooks:
            hook.remove()
        self._hooks = [
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ]

    def _computes_in(self, dtype: torch.dtype) -> None:
        self.facts.spacing = max(self.facts.spacing, torch.finfo(dtype).eps)

    # Forwards and backwards

    def _unwatched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What `function` calls is a part of it, as inner modules and recomputations are."""

        def call(*args: Any, **kwargs: Any) -> Any:
            before, self._computing = self._computing, True
            try:
                return function(*args, **kwargs)
            finally:
                self._computing = before

        return call

    def _watching_calls(self, call: Callable[..., Any]) -> Callable[..., Any]:
        unwatched, device = self._unwatched(call), self._request.device

        def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self._computing:
                if torch.is_autocast_enabled(device):
                    self._computes_in(torch.get_autocast_dtype(device))
                return call(module, *args, **kwargs)
            if isinstance(module, fsdp.FSDPModule) and self.models.root_of(module) is None:
                self.models.add(module)  # a deep copy
            if (root := self.models.root_of(module)) is None:
                return call(module, *args, **kwargs)
            self._go_on("forward")
            if root not in self._in_step:
                with self._meter.paused():
                    self._note_start(root)
            self._meter.start()
            output = unwatched(module, *args, **kwargs)
            label = "call" if torch.is_grad_enabled() else "no-grad call"
            self._note_output(f"{self.models.name_of(module)}(...)", label, output)
            return output

        return __call__

    def _watching_backwards(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        unwatched = self._unwatched(backward)

        def watched(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if not self._computing:
                self._go_on("backward")
                self._note_output("loss", "backward", tensors)
                self._unclipped.clear()
                if self._calls["backward"] > _MOST_BACKWARDS:
                    self._stop(f"it ran {_MOST_BACKWARDS} backwards with no optimizer step")
            unwatched(tensors, *args, **kwargs)

        return watched

    def _go_on(self, doing: str, next_step: bool | None = None) -> None:
        if self._stepped if next_step is None else next_step:
            self._update = UpdateRecord(self._update.step + 1)
            self._in_step, self._stepped, self._calls = {}, [], Counter()
        self._send(f"step {self._update.step}, {doing}")

    def _note_start(self, root: nn.Module) -> None:
        if not (self._used or self.updates):  # no name has been recorded yet
            self.models.note_trained(self.models.roots, self._held())
            self.models.put_trained_first()
        parameters = self.models.parameters(root)
        if root not in self._used:
            self._used.add(root)
            self.before_first_use(root)
            self.starts.complete(parameters)
        self._note(START, parameters)
        if self._update.step == 1:
            self._note(START_BUFFER, self.models.buffers(root))
        self._in_step |= dict.fromkeys([root, *parameters])
        for parameter in parameters.values():
            if parameter.requires_grad and parameter.is_floating_point():
                self._computes_in(parameter.dtype)
                self.facts.sums_in_half |= parameter.element_size() == 2
        self._steering.nudge(self._update.step, parameters, self._request.spacing)

    def _note_output(self, name: str, label: str, value: Any) -> None:
        self._calls[label] += 1
        if (number := self._calls[label]) <= _MOST_CALLS:
            tensors = named_tensors(value)
            with self._meter.paused():
                self._note(OUTPUT, {f"{name}{path} in {label} {number}": t for path, t in tensors})

    def _note(self, kind: str, tensors: dict[str, Any]) -> None:
        parts = {key: part_of(t) for key, t in {id(t): t for t in tensors.values()}.items()}
        self._update.of(kind).update({name: parts[id(t)] for name, t in tensors.items()})

    def watching_clips(self, clip: Callable[..., Any]) -> Callable[..., Any]:
        """Clipping hides a gradient's scale, so gradients are recorded before it too."""

        @functools.wraps(clip)
        def watched(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            with self._meter.paused():
                for parameter in parameters:
                    if id(parameter) not in self._unclipped:
                        self._unclipped[id(parameter)] = part_of(parameter.grad)
            return clip(parameters, *args, **kwargs)

        return watched

    def _watching_numbers(self, read: Callable[..., Any]) -> Callable[..., Any]:
        def watched(tensor: DTensor) -> Any:
            number, local = read(tensor), plain_local(tensor)
            sizes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
            unreduced = any(placement.is_partial() and size > 1 for placement, size in sizes)
            if unreduced and rounding_of(local) and number == local:
                caller = sys._getframe(1)
                line = f"{caller.f_code.co_filename}, line {caller.f_lineno}"
                self.facts.shard_statistics[line] = None
            return number

        return watched

    # Optimizer steps

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """`args` begin with the optimizer."""
        self._open_steps.append(undo := ExitStack())
        if len(self._open_steps) > 1:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            if self._only_makes_state():
                return None
            with self._meter.paused():
                self._take_gradients(optimizer, undo)
            return None
        calls = 0

        def closure_then_record() -> Any:
            nonlocal calls
            undo.close()
            self._open_steps.clear()  # the closure is the script's, and may raise
            loss = closure()
            self._open_steps.append(undo)
            if (calls := calls + 1) == 1:
                with self._meter.paused():
                    self._take_gradients(optimizer, undo)
            return loss

        if len(args) > 1:
            return (args[0], closure_then_record, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_record}

    def _only_makes_state(self) -> bool:
        """As torch's state dict functions do, by a step before any forward or backward."""
        return self.facts.sharded and not (self._used or self._calls or self.updates)

    def _parameters(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """Those that it can train, by name. A load may have replaced the frozen ones."""
        number = self._numbers.setdefault(optimizer, len(self._numbers) + 1)
        held = {id(parameter): parameter for parameter in _held_by(optimizer)}
        named = {name: p for name, p in self.models.parameters().items() if id(p) in held}
        known = set(map(id, named.values()))
        others = [(place, p) for place, p in enumerate(held.values()) if id(p) not in known]
        named |= {f"{STRAY} {number}.{place}": p for place, p in others}
        return {name: p for name, p in named.items() if p.requires_grad or p.grad is not None}

    def _take_gradients(self, optimizer: Optimizer, undo: ExitStack) -> None:
        self._go_on("the optimizer", next_step=optimizer in self._stepped)
        self._steering.restore()
        update, parameters = self._update, self._parameters(optimizer)
        self._note(START, {k: p for k, p in parameters.items() if k not in self._in_step})
        self._in_step |= dict.fromkeys(parameters)
        if not self._stepped:
            self._note(BUFFER, self.models.buffers())
            self._note_untrained()
        self._note(GRADIENT, {name: parameter.grad for name, parameter in parameters.items()})
        gradients = update.of(GRADIENT)
        for name, parameter in parameters.items():
            if id(parameter) in self._unclipped:
                update.of(CLIPPED)[name] = gradients[name]
                gradients[name] = self._unclipped[id(parameter)]
        for name, parameter in {id(p): (name, p) for name, p in parameters.items()}.values():
            if parameter.grad is not None:
                update.guide |= self._steering.steer(update.step, name, parameter.grad)
        self.facts.learning |= any(group.get("lr") != 0 for group in optimizer.param_groups)
        undo.enter_context(self._steering.updating())

    def _held(self) -> set[int]:
        """The ids of all optimizers' parameters."""
        return {id(parameter) for each in list(self._steps_of) for parameter in _held_by(each)}

    def _note_untrained(self) -> None:
        held = self._held()
        self.facts.untrained = [
            name
            for name, parameter in self.models.parameters().items()
            if id(parameter) not in held and parameter.grad is not None
        ]

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._open_steps.pop().close()
        if optimizer not in self._numbers and self._open_steps:
            self._steps_of.pop(optimizer, None)  # another optimizer's tool
        if self._open_steps or self._only_makes_state():
            return
        self._meter.lap(self._update.step)
        self.facts.step_seconds = min(self._meter.seconds.values())
        self.facts.peak_bytes = self._meter.peak()
        with self._meter.paused():
            self._record_update(optimizer)
        if self._has_enough():
            self._stop("")

    def _record_update(self, optimizer: Optimizer) -> None:
        parameters = self._parameters(optimizer)
        for name, parameter in parameters.items():
            cut_like = None if self.owners_keep_state else parameter
            state = optimizer.state.get(parameter, {})
            self._update.of(STATE).update(_state_parts(name, state, cut_like))
        self._note(WEIGHT, parameters)
        self.facts.ties = [names for names in self.models.names().values() if len(names) > 1]
        self.facts.earlier_ties = self.models.earlier_ties()
        self.facts.left_alone = self.models.left_alone()
        self._send(self.facts)
        self._send(self._update)
        self._update = UpdateRecord(self._update.step)
        self._stepped.append(optimizer)
        self._steps_of[optimizer] = self._steps_of.get(optimizer, 0) + 1
        self.updates += 1

    def _has_enough(self) -> bool:
        if self._request.updates is not None:
            return self.updates >= self._request.updates
        wanted = self._request.steps
        if max(self._steps_of.values()) < wanted:
            return False
        if min(self._steps_of.values()) == 0:
            gc.collect()  # an optimizer that the script has dropped will not step
        known = self.models.names()
        counts = [
            count
            for optimizer, count in list(self._steps_of.items())
            if count or any(id(parameter) in known for parameter in _held_by(optimizer))
        ]
        return min(counts) >= wanted or max(counts) >= _PATIENCE * wanted


def _held_by(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _state_parts(name: str, state: dict[Any, Any], cut_like: Any) -> dict[str, RankShare | None]:
    """Plain state with the shape of the shard of `cut_like` is taken for a shard."""
    local = plain_local(cut_like) if isinstance(cut_like, DTensor) else None
    parts = {}
    for key, value in state.items():
        if isinstance(value, int | float):
            value = torch.tensor(float(value), device="cpu")
        for path, tensor in named_tensors(value):
            fits = local is not None and tensor.ndim and tensor.shape == local.shape
            like = cut_like if fits and not isinstance(tensor, DTensor) else None
            parts[state_key(name, f"{key}{path}")] = part_of(tensor, like)
    return parts
