"""torch's own FSDP2 functions, which stay its own after `install()`, and how those are replaced."""

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.distributed import fsdp

REDUCES_IN_STORED_DTYPE = torch.__version__ >= "2.15"  # where a policy has no reduce_dtype

# A function can only be given code with as many free variables as it had. It also keeps its
# globals, so the target comes as a default.
_FORWARDER = """
def enclosing({free}):
    def forwarder(*args, _target, **kwargs):
        {use_free}
        return _target(*args, **kwargs)
    return forwarder.__code__
"""


def redirect(name: str, target: Callable[..., Any]) -> None:
    """Have torch's function `name` call `target`.

    The function itself changes, not the names that are bound to it. So every import path, alias,
    `partial` and default argument follows, and attributes such as `fully_shard.state` stay.
    """
    function = getattr(fsdp, name)
    free = function.__code__.co_freevars
    source = _FORWARDER.format(free=", ".join(free), use_free=f"[{', '.join(free)}]")
    namespace: dict[str, Any] = {}
    exec(compile(source, "<fsdp_impl.install>", "exec"), namespace)
    function.__signature__ = inspect.signature(function)
    function.__kwdefaults__ = {"_target": target}
    function.__code__ = namespace["enclosing"](*free).replace(co_name=name)


def _copy_of(name: str) -> Any:
    function = getattr(fsdp, name)
    copy = FunctionType(
        function.__code__, function.__globals__, name, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__module__, copy.__qualname__ = __name__, name  # where pickle looks for it
    return copy


fully_shard = _copy_of("fully_shard")
register_fsdp_forward_method = _copy_of("register_fsdp_forward_method")
share_comm_ctx = _copy_of("share_comm_ctx")


def is_registered_forward_method(value: Any) -> bool:
    """Whether torch's `register_fsdp_forward_method` made it, to call FSDP2's runtime."""
    made = register_fsdp_forward_method.__code__.co_consts
    return type(value) is MethodType and getattr(value, "__code__", value) in made
