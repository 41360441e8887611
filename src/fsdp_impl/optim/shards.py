"""torch's element-wise optimizers, run on the shards. See [Note: How an optimizer steps].

The step's own code runs, on a twin of the optimizer, which keeps its DTensors throughout. The lists
that a steady step of Adam works on are made with no Python for a parameter. Nothing is kept for the
next step, which would hold memory that the user may move or free.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain, compress, repeat
from operator import and_, eq, is_, is_not, itemgetter, le, not_
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.engine import copy_each, local_of, spec_of
from fsdp_impl._torch.optimizers import (
    AdamGroup,
    adam_state_names,
    below_autograd,
    give_adam_lists,
    grad_of,
    has_own_collector,
)
from fsdp_impl._torch.resting import set_local
from fsdp_impl.each import read
from fsdp_impl.layout import merge_neighbours
from fsdp_impl.resting.tensor import put_to_rest

SCALAR_STATE = frozenset({"step", "mu_product", "eta", "mu"})
Columns = list[list[Tensor]]  # shards of the weights, gradients and moments; then the step counts

_WAVE_BYTES = 1 << 20
_TINY_BYTES = 1 << 12  # up to which copying a shard in and out costs less than its operations do


class _NeedsDTensor(Exception):
    """Something is not laid out as its parameter is, or has ways of its own."""


def step_on_shards(optimizer: Optimizer, body: Callable[..., Any]) -> bool:
    """Take the step, with no closure. False, with nothing changed, if it is one for DTensor."""
    groups, twin = optimizer.param_groups, object.__new__(type(optimizer))
    if any(map(_has_special_settings, groups)) or has_own_collector(optimizer):
        return False
    vars(twin).update(vars(optimizer))
    shards = _Shards(optimizer.state)
    with internals.without_subclass_functions():
        if batches := _adam_tensors(optimizer):
            give_adam_lists(twin, [wave for batch in batches for wave in batch.waves])
        else:
            try:
                twin.param_groups, twin.state = list(map(shards.group_like, groups)), shards.state
            except _NeedsDTensor:
                return False
    _bring_scale_to_host(twin)
    given = dict(vars(twin))
    try:
        for shard, grad in shards.gradients:
            shard.grad = grad
        with below_autograd():
            body(twin)
            for batch in batches:
                batch.hand_back()
    finally:
        shards.hand_back()
    vars(optimizer).update({k: v for k, v in vars(twin).items() if v is not given.get(k, given)})
    return True


def _bring_scale_to_host(twin: Optimizer) -> None:
    """A fused step on offloaded shards would read a `GradScaler`'s numbers before they arrive."""
    for name in vars(twin).keys() & {"grad_scale", "found_inf"}:
        params = (param for group in twin.param_groups for param in group["params"])
        if isinstance(number := vars(twin)[name], Tensor) and any(read(params, "is_cpu")):
            vars(twin)[name] = number.cpu()


def _has_special_settings(group: dict[str, Any]) -> bool:
    return group.get("differentiable") or any(isinstance(v, DTensor) for v in group.values())


def as_stored(name: str, value: Any, param: Tensor) -> Any:
    """An entry of a shard's state, in the form that a step on DTensors gives it."""
    if isinstance(value, Tensor) and isinstance(param, DTensor) and name not in SCALAR_STATE:
        return put_to_rest(internals.wrap(value, spec_of(param)))
    return value


class _Shards:
    """Those of the parameters that have gradients. They are given gradients and state."""

    def __init__(self, stored: dict[Tensor, Any]) -> None:
        self._stored = stored
        self.state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.gradients: list[tuple[Tensor, Tensor]] = []
        self._entries: list[tuple[Tensor, dict[str, Any], dict[str, Any]]] = []
        self._plain: list[Tensor] = []

    def group_like(self, group: dict[str, Any]) -> dict[str, Any]:
        params = group["params"]
        pairs = zip(params, map(grad_of, params), strict=True)
        return {**group, "params": [self._add(p, grad) for p, grad in pairs if grad is not None]}

    def _add(self, param: Tensor, grad: Tensor) -> Tensor:
        entries = dict(self._stored.get(param, ()))
        if isinstance(param, DTensor):
            shard, spec = local_of(param), spec_of(param)
            if type(shard) is not Tensor:
                raise _NeedsDTensor
            self.gradients.append((shard, _shard_of(grad, spec)))
            for name, value in entries.items():
                if name not in SCALAR_STATE and isinstance(value, Tensor):
                    entries[name] = _shard_of(value, spec)
        else:
            self._plain.append(shard := param)
        self.state[shard] = entries
        self._entries.append((param, entries, entries.copy()))
        return shard

    def hand_back(self) -> None:
        """Store the entries that the step has made."""
        for shard, _ in self.gradients:
            shard.grad = None
        for param, entries, before in self._entries:
            for name, value in entries.items():
                if value is not before.get(name, before):
                    self._stored[param][name] = as_stored(name, value, param)
        torch.autograd.graph.increment_version(self._plain)


def _shard_of(tensor: Tensor, spec: internals.Spec) -> Tensor:
    if isinstance(tensor, DTensor) and type(shard := local_of(tensor)) is Tensor:
        own = spec_of(tensor)
        if own is not spec and own == spec:
            set_local(tensor, shard, spec)  # so that the next step finds that out at a glance
        if own is spec or (own.placements, own.mesh, own.shape, shard.dtype) == _outline(spec):
            return shard
    raise _NeedsDTensor


def _outline(spec: Any) -> tuple[Any, ...]:
    return spec.placements, spec.mesh, spec.shape, spec.tensor_meta.dtype


class _AdamTensors:
    """One parameter group. On the CPU, its biases and norms are stepped as one joined copy."""

    def __init__(self, group: dict[str, Any], columns: Columns) -> None:
        self.waves: list[AdamGroup] = []
        self._tiny: Columns = []
        self._joined: list[Tensor] = []
        if not columns[0] or not columns[0][0].is_cpu:
            self.waves.append((group, columns))
            return
        sizes = read(columns[0], "nbytes")
        vectors = map(eq, read(columns[0], "ndim"), repeat(1))
        is_tiny = list(map(and_, vectors, map(le, sizes, repeat(_TINY_BYTES))))
        tiny = [list(compress(column, is_tiny)) for column in columns]
        if not group["fused"] and _can_join(tiny):
            with below_autograd():
                self._joined = [*map(torch.cat, tiny[:-1]), tiny[-1][0].clone()]
            self._tiny, others = tiny, list(map(not_, is_tiny))
            self.waves.append((group, [[each] for each in self._joined]))
            columns = [list(compress(column, others)) for column in columns]
            sizes = list(compress(sizes, others))
        # Each operation would drag all of a shard through the cache again, or `foreach` all shards.
        most = _WAVE_BYTES * torch.get_num_threads()
        if not group["fused"] and max(sizes, default=0) > most:
            rows = (row for whole in zip(*columns, strict=True) for row in _in_chunks(whole, most))
            columns = list(map(list, zip(*rows, strict=True)))
            sizes = read(columns[0], "nbytes")
        for wave in merge_neighbours(sizes, most if group["foreach"] else sum(sizes)):
            self.waves.append((group, [column[wave.start : wave.stop] for column in columns]))

    def hand_back(self) -> None:
        """Copy what the step has made of the joined tensors to their parts."""
        if self._tiny:
            *pairs, (step, steps) = zip(self._joined, self._tiny, strict=True)
            del pairs[1]  # the gradients
            sizes = list(map(Tensor.numel, self._tiny[0]))
            for joined, parts in pairs:
                torch.split_with_sizes_copy(joined, sizes, out=parts)
            copy_each(steps, [step] * len(steps))


def _in_chunks(row: tuple[Tensor, ...], nbytes: int) -> Iterable[tuple[Tensor, ...]]:
    """One parameter's tensors as those of several. Only the first has the real count of steps."""
    *values, step = row
    if values[0].nbytes <= nbytes or not all(map(Tensor.is_contiguous, values)):
        return [row]
    with below_autograd():
        chunks = [each.view(-1).split(nbytes // values[0].itemsize) for each in values]
        return zip(*chunks, (step, *step.repeat(len(chunks[0]) - 1)), strict=True)


def _can_join(columns: Columns) -> bool:
    """Fused and 16-bit kernels round the end of a tensor otherwise than the rest."""
    *values, steps = columns
    return (
        set(read(chain(*values), "dtype")) in ({torch.float32}, {torch.float64})
        and all(read(values[0], "is_cpu"))
        and len(set(map(id, steps))) == len(steps) > 1
        and len(set(map(Tensor.item, steps))) == 1
    )


def _adam_tensors(optimizer: Optimizer) -> list[_AdamTensors]:
    """Empty for any other optimizer, for a step that makes state, and for unusual tensors."""
    states, lists = dict(zip(map(id, optimizer.state), optimizer.state.values(), strict=True)), []
    for group in optimizer.param_groups:
        if not (names := adam_state_names(optimizer, group)):
            return []
        grads = list(map(grad_of, group["params"]))
        due = list(map(is_not, grads, repeat(None)))
        params, grads = list(compress(group["params"], due)), list(compress(grads, due))
        try:
            entries = list(map(states.__getitem__, map(id, params)))
            *moments, steps = (list(map(itemgetter(name), entries)) for name in (*names, "step"))
            specs = list(map(spec_of, params))
            alike = all(all(map(is_, map(spec_of, each), specs)) for each in (grads, *moments))
        except (KeyError, AttributeError):  # no state yet, or a tensor that is no DTensor
            return []
        columns = [list(map(local_of, each)) for each in (params, grads, *moments)]
        if not alike or set(map(type, chain(*columns))) - {Tensor}:
            return []
        lists.append((group, [*columns, steps]))
    return [_AdamTensors(*each) for each in lists]
