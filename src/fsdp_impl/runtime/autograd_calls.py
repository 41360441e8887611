"""What happens around each call of autograd's engine, so that sharded parameters take part in it.

[Note: Sharded parameters are not in the graph]
A forward computes with weights, so autograd knows nothing of the sharded parameters. Usually it
need not: reduced gradients are put straight into their `.grad`. Two things do need it:

- `autograd.grad` and `backward(inputs=...)` name sharded parameters. Their weights are added to
  the inputs, and the reduced gradients are given in place of the weights' own.
- A hook on a sharded parameter must see its total gradient, once. Part of that may come from a
  term of the loss that reads the shards, such as a penalty. So during the call such hooks are
  muted and those parts are held back. A second, tiny call then hands the totals to autograd.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.resting import with_subclass_functions
from fsdp_impl._torch.tracing import MISJUDGES_UNEVEN_STRIDES
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.weight import FreedWeight, slot_of
from fsdp_impl.resting import running
from fsdp_impl.resting.tensor import as_dtensors, put_to_rest
from fsdp_impl.resting.wholes import shard_like
from fsdp_impl.runtime.backward import Finished, abandon_failed_backwards
from fsdp_impl.runtime.passes import Passes, live_graphs, running_roots

_AWAITS_BACKWARD = attrgetter("awaits_backward")


class BackwardCall(NamedTuple):
    """The arguments of the engine's `run_backward`."""

    tensors: tuple[Any, ...]
    grad_tensors: tuple[Any, ...]
    keep_graph: bool
    create_graph: bool
    inputs: tuple[Any, ...] = ()
    allow_unreachable: bool = False
    accumulate_grad: bool = False  # false under `autograd.grad`


def run_backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for the engine's method. See [Note: Sharded parameters are not in the graph]."""
    for name in kwargs.keys() - BackwardCall._fields:  # options that a newer torch has added
        run = partial(run, **{name: kwargs.pop(name)})
    if running.offloaded_in_graph:
        run = partial(_on_this_thread, run)
    try:
        call = BackwardCall(*args, **kwargs)
        if FreedWeight in map(type, call.inputs):  # its class has turned the guards off
            run = partial(_with_freed_weights_guarded, run)
        may_reach = live_graphs or any(map(_AWAITS_BACKWARD, running.with_wholes))
        if not (may_reach or call.inputs):
            return run(*args, **kwargs)
        models = list(running_roots)
        with internals.without_compiled_autograd(bool(may_reach)):
            asked = _asked_for(models, call.inputs)
            hooked = _hooked(models) if asked or not call.inputs else []
            return (
                _Handover(models, asked, hooked).run(run, call) if asked or hooked else run(*call)
            )
    except BaseException:
        abandon_failed_backwards()
        raise


def _on_this_thread(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.autograd.set_multithreading_enabled(False):
        return run(*args, **kwargs)


def _with_freed_weights_guarded(run: Callable[..., Any], *args: Any) -> Any:
    with with_subclass_functions():
        return run(*args)


def _asked_for(models: list[Passes], inputs: Sequence[Any]) -> dict[ShardedParam, Passes]:
    ids = [id(_tensor_of(target)) for target in inputs]
    found = ((m.structure.index.params.get(key), m) for m in models for key in ids)
    return {param: passes for param, passes in found if param is not None}


def _tensor_of(target: Any) -> Any:
    return getattr(target.node, "variable", None) if isinstance(target, GradientEdge) else target


def _hooked(models: list[Passes]) -> list[Tensor]:
    """An inner backward leaves them to the one around it."""
    if internals.graph_task() is not None:
        return []
    shards = (passes.structure.index.dtensors for passes in models)
    some = (t for of_model in shards if internals.any_needs_autograd(of_model) for t in of_model)
    with internals.without_subclass_functions():
        return list({id(t): t for t in some if t.is_leaf and internals.needs_autograd(t)}.values())


class _Handover:
    """One call of the engine that concerns sharded parameters."""

    def __init__(
        self, models: list[Passes], asked: dict[ShardedParam, Passes], hooked: list[Tensor]
    ) -> None:
        self._models, self._asked, self._hooked = models, asked, hooked
        self._totals: dict[int, tuple[Tensor, Tensor]] = {}  # by id: a parameter and its gradient

    def run(self, run: Callable[..., Any], call: BackwardCall) -> Any:
        with ExitStack() as undo:
            for passes in self._models:
                undo.enter_context(passes.handing_over_to(self._take_reduced))
            if self._hooked:
                self._hold_back(undo)
            results = run(*self._with_weights(call, undo))
        if call.accumulate_grad:
            return self._hand_to_autograd(run, call, list(self._totals))
        keys = [id(_tensor_of(target)) for target in call.inputs]
        from_graph = dict(zip(keys, results, strict=False))
        for shard in {id(param.dtensor): param.dtensor for param in self._asked}.values():
            if (part := from_graph[id(shard)]) is not None:
                self._add(shard, part)
        hooked = [id(shard) for shard in self._hooked if id(shard) in self._totals]
        found = {key: total for key, (_, total) in self._totals.items()}
        found.update(zip(hooked, self._hand_to_autograd(run, call, hooked) or (), strict=True))
        results = tuple(map(found.get, keys, results))
        if not call.allow_unreachable and any(result is None for result in results):
            raise RuntimeError(
                "One of the differentiated Tensors appears to not have been used in the graph. "
                "Set allow_unused=True if this is the desired behavior."
            )
        return results

    def _add(self, shard: Tensor, gradient: Tensor) -> None:
        if id(shard) in self._totals:
            with as_dtensors([earlier := self._totals[id(shard)][1], gradient]):
                gradient = earlier + gradient
        self._totals[id(shard)] = shard, gradient

    def _take_reduced(self, finished: Finished) -> None:
        for param, gradient in finished.items():
            self._add(param.dtensor, gradient)

    def _hold_back(self, undo: ExitStack) -> None:
        """Mute the shards' hooks, and take what reaches them from the graph."""
        shards = self._hooked
        _ShardGradientHook.mute(internals.gradient_hooks(shards), undo)
        _ShardHook.mute(filter(None, internals.accumulation_hooks(shards)), undo)
        nodes = internals.accumulators_of(shards)
        undo.callback(nodes.clear)  # a leaf does not keep its accumulator alive
        handles: list[RemovableHandle] = []
        undo.callback(each.call, RemovableHandle.remove, handles)
        for shard, node in zip(shards, nodes, strict=True):
            handles.append(node.register_prehook(partial(self._take_from_graph, shard)))

    def _take_from_graph(self, shard: Tensor, gradients: Sequence[Tensor | None]) -> tuple[None]:
        if gradients[0] is not None:
            self._add(shard, gradients[0])
        return (None,)

    def _with_weights(self, call: BackwardCall, undo: ExitStack) -> BackwardCall:
        """The same call, with the weights of the sharded inputs after the inputs."""
        if not self._asked:
            return call
        slots = (param.slot for param in self._asked if param.slot.weight is not None)
        weights = [slot.weight for slot in slots if internals.requires_grad_of(slot.weight)]
        for weight in [] if call.accumulate_grad else weights:
            is_wanted_too = any(weight is target for target in call.inputs)
            hook = partial(_accumulate_by_hand, weight, is_wanted_too)
            undo.enter_context(weight.register_hook(hook))
        # Every rank must open the pass, also one whose own path has none of these weights.
        reached = _reached(call.tensors, set(self._asked.values()))
        openers = [_opener(passes) for passes in reached]
        return call._replace(
            tensors=(*call.tensors, *(output for output, _ in openers)),
            grad_tensors=(*call.grad_tensors, *(output.detach() for output, _ in openers)),
            inputs=(*call.inputs, *weights, *(leaf for _, leaf in openers)),
            allow_unreachable=True,
        )

    def _hand_to_autograd(
        self, run: Callable[..., Any], call: BackwardCall, keys: list[int]
    ) -> Any:
        if not keys:
            return None
        shards, totals = zip(*map(self._totals.pop, keys), strict=True)
        inputs = () if call.accumulate_grad else shards
        if call.accumulate_grad and MISJUDGES_UNEVEN_STRIDES:
            # Autograd's copy of a first gradient would gather it, though other ranks may have no
            # hook. Adding to minus zero changes no bit.
            for shard, total in zip(shards, totals, strict=True):
                if shard.is_leaf and shard.grad is None:
                    zeros = torch.full_like(internals.local_of(total), -0.0)
                    shard.grad = internals.wrap(zeros, internals.spec_of(total))
        return run(*call._replace(tensors=shards, grad_tensors=totals, inputs=inputs))


def _accumulate_by_hand(weight: Tensor, is_wanted_too: bool, gradient: Tensor | None) -> Any:
    """`autograd.grad` would accumulate nothing, and keep every whole gradient until it returns."""
    if gradient is not None:
        weight.grad = gradient.clone()
    if slot := slot_of(weight):
        slot.gradient_arrived()
    if type(gradient) is Tensor and gradient.layout is torch.strided and not is_wanted_too:
        return gradient.new_zeros(()).expand_as(gradient)
    return None


def _opener(passes: Passes) -> tuple[Tensor, Tensor]:
    """An output whose backward opens a pass, and the leaf that it depends on."""
    with torch.enable_grad():
        leaf = passes.arrivals.token.detach().requires_grad_()
        output: Any = leaf.clone()
    output.grad_fn.register_prehook(partial(_open, passes))
    return output, leaf


@internals.outside_compiler
def _open(passes: Passes, _: Any) -> None:
    with internals.bookkeeping():
        passes.current_backward()


def _reached(outputs: Iterable[Any], models: set[Passes]) -> list[Passes]:
    """Those whose weights the outputs depend on. Autograd comes to the last in the list first."""
    owners = {id(t): m for m in models for b in m.structure.buckets for t in b.weights()}
    owners |= {id(passes.arrivals.token): passes for passes in models}
    starts = (t.node if isinstance(t, GradientEdge) else internals.node_of(t) for t in outputs)
    nodes, found = list(dict.fromkeys(filter(None, starts))), set[Passes]()
    seen = set(nodes)
    for node in nodes:
        if owner := owners.get(id(getattr(node, "variable", None))):
            found.add(owner)
        if found == models:
            break
        new = {child for child, _ in node.next_functions if child is not None} - seen
        nodes += new
        seen |= new
    return sorted(found, key=lambda passes: passes.structure.root.serial)


class _ShardHook:
    """A user's hook on a sharded parameter, which can be muted."""

    def __init__(self, hook: Callable[[Tensor], Any]) -> None:
        self._hook, self._muted = hook, False

    @classmethod
    def mute(cls, tables: Iterable[dict[int, Any]], undo: ExitStack) -> None:
        """Make each hook in `tables` one of this class, and mute it until `undo` is closed."""
        hooks: list[_ShardHook] = []
        for table in tables:
            table.update({key: cls(hook) for key, hook in table.items() if type(hook) is not cls})
            hooks += table.values()
        undo.callback(each.assign, hooks, "_muted", each.read(hooks, "_muted"))
        each.assign(hooks, "_muted", repeat(True))

    def __call__(self, tensor: Tensor) -> Any:
        return None if self._muted else self._hook(tensor)


class _ShardGradientHook(_ShardHook):
    def __call__(self, tensor: Tensor) -> Any:
        changed: Any = None if self._muted else self._hook(put_to_rest(tensor))
        # A product with a plain tensor, as in projecting a gradient, gives a whole.
        is_whole = type(changed) is Tensor and changed.shape == tensor.shape
        return shard_like(changed, cast(DTensor, tensor)) if is_whole else changed
