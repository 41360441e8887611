"""Optimizers whose code we have read, and so know to keep their parameters apart.

No trial could tell us that: a class may clip by a global norm from its thousandth step on.
"""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer

from fsdp_impl._torch.optimizers import is_hook_table, step_methods

_NAMES = "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"
ELEMENTWISE = tuple(getattr(torch.optim, name) for name in _NAMES.split())
_ELEMENTWISE_CODE = {tuple(map(inspect.unwrap, step_methods(c, c.step))) for c in ELEMENTWISE}
# By a package and the name of a step in it, so that none has to be imported.
_PER_TENSOR = {
    ("torch", "Adafactor.step"),
    ("torch", "Muon.step"),
    ("transformers", "Adafactor.step"),
    ("bitsandbytes", "Optimizer8bit.step"),
    ("torchao", "_AdamBase.step"),
}
_PACKAGES = {"fsdp_impl", *(package for package, _ in _PER_TENSOR)}


def _is_elementwise(cls: type, body: Callable[..., Any]) -> bool:
    """Whether `body`, as the step of `cls`, runs only the code of one of `ELEMENTWISE`."""
    methods = step_methods(cls, body)
    is_torchs = tuple(map(inspect.unwrap, methods)) in _ELEMENTWISE_CODE
    return is_torchs and all(map(_is_unchanged, filter(None, methods)))


is_elementwise: Callable[[Any, Any], bool] = cache(_is_elementwise)


def is_per_tensor(optimizer: Optimizer, body: Callable[..., Any]) -> bool:
    """Whether it is of a class in `_PER_TENSOR`, with no method or hook of the user's."""
    cls, step, own = type(optimizer), inspect.unwrap(body), vars(optimizer)
    if (_package_of(step), getattr(step, "__qualname__", "")) not in _PER_TENSOR:
        return False
    members = [item for base in cls.__mro__[:-2] for item in vars(base).items()]
    members += [(name, own[name]) for name in own if name != "step" and hasattr(cls, name)]
    methods = [value for name, value in members if name != "__init__" and callable(value)]
    has_hooks = any(own[name] for name in own if is_hook_table(name))
    return not has_hooks and all(map(_is_unchanged, methods))


def draws_random_numbers(optimizer: Optimizer) -> bool:
    """Of one that is known."""
    return bool(getattr(optimizer, "bf16_stochastic_round", False))


def _package_of(function: Any) -> str:
    """By its globals, which `functools.wraps` does not copy to a decorator."""
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]


def _is_unchanged(method: Any) -> bool:
    """Whether it and all its decorators are from the packages that we know."""
    if not isinstance(method, staticmethod) and _package_of(method) not in _PACKAGES:
        return False
    return not hasattr(method, "__wrapped__") or _is_unchanged(method.__wrapped__)


def options_by_place(
    optimizer: Any, groups: list[Any], places: Mapping[int, tuple[int, int]]
) -> dict[str, Any]:
    """Attributes to replace during a call that is shown only `groups`.

    bitsandbytes finds a parameter's own options by its place in `param_groups`. With them,
    transformers keeps embeddings' state in 32 bits.
    """
    manager: Any = vars(optimizer).get("mng")
    if not type(manager).__module__.startswith("bitsandbytes"):
        return {}
    if not optimizer.initialized:
        optimizer.check_overrides()
    own = copy.copy(manager)
    own.module_weight_config_triple = []
    own.index2config = {
        (number, position): manager.index2config.get(places[id(param)], {})
        for number, group in enumerate(groups)
        for position, param in enumerate(group["params"])
    }
    return {"mng": own}
