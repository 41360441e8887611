"""Every change that this package makes to torch, for the whole process.

Importing changes nothing. Each function makes its change once, and says why torch's own hooks will
not do. docs/migrating.md lists them for users, and a test compares that list with what happens.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch import Tensor
from torch._functorch import eager_transforms
from torch.autograd.function import BackwardCFunction
from torch.distributed import _state_dict_utils, fsdp
from torch.distributed.tensor import _redistribute
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fsdp_impl._torch.data_loader import start_shielded
from fsdp_impl._torch.engine import (
    SavedTensorHooks,
    current_saved_tensor_hooks,
    frame_outside_compiler,
    outside_compiler,
)
from fsdp_impl._torch.optimizers import BATCHED_CLASSES, IS_SHARDED
from fsdp_impl._torch.resting import TRUNCATED_NORMAL

_HOOKED = Optimizer.profile_hook_step(print).__code__
_BODY = "_fsdp_impl_body"
_REDISTRIBUTE = "redistribute_local_tensor"


# Autograd


@cache
def around_backward(wrapper: Callable[..., Any]) -> None:
    """From now on, each call of autograd's engine is `wrapper(run_backward, *arguments)`.

    Autograd has no hook for its calls, so its Python front is replaced by a subclass.
    """

    class Engine(type(torch.autograd.Variable._execution_engine)):  # type: ignore[misc]
        @outside_compiler
        def run_backward(self, *args: Any, **kwargs: Any) -> Any:
            return wrapper(super().run_backward, *args, **kwargs)

    torch.autograd.Variable._execution_engine = Engine()


@cache
def filter_saved_tensors(change: Callable[[tuple[Any, ...]], tuple[Any, ...]]) -> None:
    """From now on, a custom Function's `ctx.saved_tensors` pass through `change`.

    Under saved-tensor hooks autograd makes those anew, and has no hook that sees the result.
    """
    unpack = torch._C._FunctionBase.saved_tensors.__get__  # type: ignore[attr-defined]
    BackwardCFunction.saved_tensors = property(lambda ctx: change(unpack(ctx)))  # type: ignore[assignment]


@cache
def filter_custom_gradients(change: Callable[[Any, Sequence[Any]], Sequence[Any]]) -> None:
    """From now on, what a custom Function's backward returns passes through `change`.

    A hook on its node would do, but nothing tells an input which node it is given to.
    """
    original = BackwardCFunction.apply

    @frame_outside_compiler
    def apply(node: Any, *args: Any, original: Any = original) -> Any:
        gradients = original(node, *args)
        return tuple(change(node, gradients if isinstance(gradients, tuple) else (gradients,)))

    BackwardCFunction.apply = apply  # type: ignore[method-assign]
    if boxed := getattr(BackwardCFunction, "apply_boxed", None):  # from torch 2.13
        BackwardCFunction.apply_boxed = functools.partialmethod(apply, original=boxed)  # type: ignore


@cache
def set_hooks_aside_for_transforms(are_ours: Callable[[SavedTensorHooks], bool]) -> None:
    """From now on, hooks that `are_ours` make way for `torch.func.grad`, which refuses any."""
    autograd: Any = torch._C._autograd
    disable, enable = autograd._saved_tensors_hooks_disable, autograd._saved_tensors_hooks_enable
    aside = threading.local()

    def put_back() -> None:
        for hooks in reversed(vars(aside).pop("hooks", ())):
            autograd._push_saved_tensors_default_hooks(*hooks)

    @functools.wraps(disable)
    def disabling(*args: Any, **kwargs: Any) -> None:
        while (hooks := current_saved_tensor_hooks()) and are_ours(hooks):
            vars(aside).setdefault("hooks", []).append(hooks)
            autograd._pop_saved_tensors_default_hooks()
        disable(*args, **kwargs)

    @functools.wraps(enable)
    def enabling() -> None:
        enable()
        put_back()

    autograd._saved_tensors_hooks_disable = disabling
    autograd._saved_tensors_hooks_enable = enabling


@cache
def take_for_plain_parameters(classes: frozenset[type]) -> None:
    """From now on, `nn.Parameter(tensor)` treats a tensor of `classes` as a plain parameter.

    It goes by the exact class, and refuses any other whose `detach()` gives a plain tensor.
    """
    original = torch.nn.Parameter.__new__

    @functools.wraps(original)
    def new(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        return original(cls, Tensor.detach(data) if type(data) in classes else data, requires_grad)

    torch.nn.Parameter.__new__ = staticmethod(new)  # type: ignore[method-assign]


def split_pipeline_backwards(to_inputs: Callable[..., Any], to_weights: Callable[..., Any]) -> None:
    """Have pipeline stages call these for the halves of a backward, with torch's own to fall to."""
    stages: Any = sys.modules.get("torch.distributed.pipelining.stage")
    if stages and not isinstance(stages.stage_backward_input, partial):
        stages.stage_backward_input = partial(to_inputs, stages.stage_backward_input)
        stages.stage_backward_weight = partial(to_weights, stages.stage_backward_weight)


# Tensors at rest


@cache
def introduce_tensor_class(cls: Any) -> None:
    """Have torch's optimizers, clipping, initialisers and transforms know a DTensor subclass."""
    for classes in BATCHED_CLASSES:
        classes.append(cls)
    for each in cls, *cls.__subclasses__():  # axolotl and NeMo Automodel go by the name
        each.__name__ = "DTensor"
    _offer_truncated_normal(cls)
    _offer_transform_inputs(cls)
    _offer_total_norm(cls)
    _announce_redistributions(cls)
    _announce_whole_state_dicts(cls)


def _offer_truncated_normal(cls: Any) -> None:
    """Hand `nn.init.trunc_normal_` of a `cls` to its `__torch_function__` in one piece.

    It draws again while any value is out of bounds, which a shard alone cannot tell.
    """
    original = getattr(torch.nn.init, TRUNCATED_NORMAL)

    @functools.wraps(original)
    def offering(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(tensor, cls):
            return original(tensor, *args, **kwargs)
        with torch.no_grad():
            return cls.__torch_function__(original, (cls,), (tensor, *args), kwargs)

    setattr(torch.nn.init, TRUNCATED_NORMAL, offering)


def _offer_total_norm(cls: Any) -> None:
    """Have torch's clipping ask `cls.total_norm`, and so make no DTensor for each gradient."""
    original = clip_grad._get_total_norm

    @functools.wraps(original)
    def total_norm(
        tensors: Any,
        norm_type: Any = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
        *args: Any,  # from torch 2.16, a dtype
        **kwargs: Any,
    ) -> Any:
        is_usual = type(tensors) is list and tensors and type(tensors[0]) is cls
        if is_usual and not (any((*args, *kwargs.values())) or torch.compiler.is_compiling()):
            with torch.no_grad():
                total = cls.total_norm(tensors, float(norm_type))
            if total is not None and (not error_if_nonfinite or total.isfinite()):
                return total
        return original(tensors, norm_type, error_if_nonfinite, foreach, *args, **kwargs)

    clip_grad._get_total_norm = torch.nn.utils.get_total_norm = total_norm


def _offer_transform_inputs(cls: Any) -> None:
    """Have `torch.func.grad` and its kin take `tensor.for_transform()` for a tensor of `cls`."""
    original = eager_transforms._wrap_tensor_for_grad

    def wrap(tensor: Any, level: int) -> Any:
        return original(tensor.for_transform() if type(tensor) is cls else tensor, level)

    eager_transforms._wrap_tensor_for_grad = wrap  # type: ignore[assignment]


def _announce_redistributions(cls: Any) -> None:
    """Have DTensor change placements through `cls.redistribute_shard(original, *arguments)`.

    Nothing else tells whether an operation is about to communicate.
    """
    original = _redistribute.redistribute_local_tensor
    redistribute = outside_compiler(partial(cls.redistribute_shard, original))
    _replace_imported(_REDISTRIBUTE, original, redistribute)


def _announce_whole_state_dicts(cls: Any) -> None:
    """Have torch gather a state dict inside `cls.gathering_all(state)`.

    Nothing else tells that the next tensors' collectives belong together.
    """
    original = _state_dict_utils._gather_state_dict

    @functools.wraps(original)
    def gather(state_dict: Any, **kwargs: Any) -> Any:
        with cls.gathering_all(state_dict):
            return original(state_dict, **kwargs)

    _replace_imported(original.__name__, original, gather)


def _replace_imported(name: str, original: Any, replacement: Any) -> None:
    """In its own module, and in those that have imported it by name."""
    for path, module in list(sys.modules.items()):
        if path.startswith("torch.distributed.") and vars(module).get(name) is original:
            vars(module)[name] = replacement


# Optimizers


@cache
def before_optimizer_steps(hook: Callable[..., Any]) -> None:
    """From now on, every optimizer calls `hook` before its step."""
    register_optimizer_step_pre_hook(hook)


def wrap_step(cls: type, around: Callable[..., Any]) -> Callable[..., Any] | None:
    """From now on, `around(body, compiling, optimizer, ...)` runs between the step hooks of `cls`.

    That holds for an optimizer with the attribute `IS_SHARDED`. It is put inside torch's wrapper,
    of which schedulers and accelerate keep copies. So a pre-hook may do this for the step that it
    precedes. Returns the body, or None if `cls` has no hooks.
    """
    hooked = inspect.unwrap(cls.step, stop=_runs_hooks)  # type: ignore[attr-defined]
    if not _runs_hooks(hooked):
        return None
    cell = hooked.__closure__[_HOOKED.co_freevars.index("func")]
    if _BODY not in vars(hooked) or vars(hooked)[_BODY][0] is not cell:
        body = cell.cell_contents

        @functools.wraps(body)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if IS_SHARDED not in self.__dict__:
                return body(self, *args, **kwargs)
            return around(body, torch.compiler.is_compiling(), self, *args, **kwargs)

        cell.cell_contents, vars(hooked)[_BODY] = step, (cell, body)
    return vars(hooked)[_BODY][1]


def _runs_hooks(function: Any) -> bool:
    return getattr(function, "__code__", None) is _HOOKED


@cache
def around_zero_grad(around: Callable[..., None]) -> None:
    """From now on, `zero_grad` is `around(original, optimizer, set_to_none)` if `IS_SHARDED`."""
    original = Optimizer.zero_grad

    @functools.wraps(original)
    def zero_grad(self: Optimizer, set_to_none: bool = True) -> None:
        if IS_SHARDED in self.__dict__:
            around(original, self, set_to_none)
        else:
            original(self, set_to_none)

    Optimizer.zero_grad = zero_grad  # type: ignore[method-assign]


@cache
def before_optimizer_loads(hook: Callable[..., Any]) -> None:
    """From now on, `hook` is the last pre-hook of every optimizer's `load_state_dict`."""
    original = Optimizer.load_state_dict

    @functools.wraps(original)
    def load_state_dict(self: Optimizer, state_dict: Any) -> None:
        with self.register_load_state_dict_pre_hook(hook):
            original(self, state_dict)

    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]


# Data loaders


@cache
def shield_loader_workers() -> None:
    """From now on, a data loader's workers outlive the signals that their rank handles.

    A loader's only hook, `worker_init_fn`, is the user's to set.
    """
    start = BaseProcess.start
    BaseProcess.start = lambda self: start_shielded(start, self)  # type: ignore[method-assign]


# Collectives, and FSDP2 itself


def before_every_collective(hook: Callable[[], None]) -> Callable[[], None]:
    """Have every process group's operations call `hook` first, until the result is called.

    All of them pass through the dispatcher, also those that C++ issues for DTensor or DDP.
    """
    library, key = torch.library.Library("c10d", "IMPL"), torch._C.DispatchKey.BackendSelect
    below = torch._C._dispatch_keyset_full_after(key)

    def kernel(operator: Any, keys: Any, *args: Any) -> Any:
        hook()
        return operator.redispatch(keys & below, *args)

    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::"):
            operator = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            library.impl(name, partial(kernel, operator), key.name, with_keyset=True)
    return library._destroy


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
