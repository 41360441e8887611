"""torch's element-wise optimizers, run on the shards themselves so that nothing is dispatched.

The step's own code runs, on a twin of the optimizer. The optimizer keeps its DTensors throughout.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdp_impl._torch import engine as internals
from fsdp_impl._torch.engine import local_of, spec_of
from fsdp_impl._torch.optimizers import below_autograd, give_adam_lists, grad_of, step_methods
from fsdp_impl._torch.resting import set_local
from fsdp_impl.optim import adam

_NAMES = "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"
ELEMENTWISE = tuple(getattr(torch.optim, name) for name in _NAMES.split())
SCALAR_STATE = frozenset({"step", "mu_product", "eta", "mu"})
_step_methods: Callable[..., Any] = cache(step_methods)
_METHODS = {step_methods(cls, cls.step) for cls in ELEMENTWISE}


class _NeedsDTensor(Exception):
    """Something is not laid out as its parameter is, or has ways of its own."""


def is_elementwise(cls: type, body: Callable[..., Any]) -> bool:
    """Whether `body`, as the step of `cls`, runs only the code of one of `ELEMENTWISE`."""
    return _step_methods(cls, body) in _METHODS


def step_on_shards(optimizer: Optimizer, body: Callable[..., Any]) -> bool:
    """Take the step, with no closure. False, with nothing changed, if it is one for DTensor."""
    groups, twin = optimizer.param_groups, object.__new__(type(optimizer))
    if any(map(_has_special_settings, groups)):
        return False
    vars(twin).update(vars(optimizer))
    shards = _Shards(optimizer.state)
    with internals.without_subclass_functions():
        if batches := adam.tensors_by_group(optimizer):
            give_adam_lists(twin, [wave for batch in batches for wave in batch.waves])
        else:
            try:
                twin.param_groups, twin.state = list(map(shards.group_like, groups)), shards.state
            except _NeedsDTensor:
                return False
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


def _has_special_settings(group: dict[str, Any]) -> bool:
    return group.get("differentiable") or any(isinstance(v, DTensor) for v in group.values())


def as_stored(name: str, value: Any, param: Tensor) -> Any:
    """An entry of a shard's state, in the form that a step on DTensors gives it."""
    if isinstance(value, Tensor) and isinstance(param, DTensor) and name not in SCALAR_STATE:
        return internals.wrap(value, spec_of(param))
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
