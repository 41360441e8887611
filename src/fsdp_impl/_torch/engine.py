"""What the engine needs of torch's internals."""

import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, wraps
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses import FakeTensor as FakeTensor
from torch.autograd.function import BackwardCFunction
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils import _python_dispatch, _pytree
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

F = TypeVar("F", bound=Callable[..., Any])
SavedTensorHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

# Tensors

Spec = DTensorSpec
StridedShard = _StridedShard
local_of: Callable[[Tensor], Tensor] = attrgetter("_local_tensor")
local_of_param: Callable[[Any], Tensor] = attrgetter("dtensor._local_tensor")
stored_local = DTensor._local_tensor.__get__  # type: ignore[attr-defined]  # past a subclass's property
set_local = DTensor._local_tensor.__set__  # type: ignore[attr-defined]
spec_of: Callable[[Tensor], Spec] = attrgetter("_spec")
version_of: Callable[[Tensor], int] = attrgetter("_version")
# As torch has them, whatever a subclass says.
node_of: Callable[[Tensor], Any] = torch._C.TensorBase.grad_fn.__get__  # type: ignore[union-attr]
requires_grad_of = torch._C.TensorBase.requires_grad.__get__  # type: ignore[attr-defined]
grad_dtype_of = torch._C.TensorBase.grad_dtype.__get__  # type: ignore[union-attr]
alias = Tensor._make_subclass
data_of = torch._C.TensorBase.data.__get__  # type: ignore[attr-defined]
set_data = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]
grad_of_weight = torch._C.TensorBase.grad.__get__  # type: ignore[union-attr]
set_grad = torch._C.TensorBase.grad.__set__  # type: ignore[union-attr]
increment_versions = torch._C._increment_version
set_requires_grad = torch._C.TensorBase.requires_grad_
is_wrapper = _python_dispatch.is_traceable_wrapper_subclass
concatenate_flat = torch._C._nn.flatten_dense_tensors
add_each = torch._foreach_add_
copy_each = torch._foreach_copy_
scale_each = torch._foreach_mul_
subtract_each = torch._foreach_sub_
divide_each = torch._foreach_div_
norm_each = torch._foreach_norm
# On `Partial` DTensors, torch 2.13 raises for the first, and 2.11 silently skips the others.
SCALINGS = (torch._foreach_zero_, torch._foreach_mul_, torch._foreach_div_)
without_subclass_functions = torch._C.DisableTorchFunctionSubclass


def versions_of(tensors: Sequence[Tensor]) -> list[int]:
    with without_subclass_functions():
        return list(map(version_of, tensors))


def make_spec(
    mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int], dtype: torch.dtype
) -> Spec:
    stride = torch._prims_common.make_contiguous_strides_for(tuple(shape))
    meta = TensorMeta(torch.Size(shape), tuple(stride), dtype)
    return DTensorSpec(mesh, tuple(placements), tensor_meta=meta)


def wrap(local: Tensor, spec: Spec, cls: type[DTensor] = DTensor) -> DTensor:
    """`DTensor.from_local` without its checks, copies and autograd node: thirty times faster."""
    return DTensor.__new__(cls, local, spec, requires_grad=False)


def wrap_each(
    shards: Sequence[Tensor], specs: Sequence[Spec], cls: type[DTensor]
) -> Iterator[DTensor]:
    return map(partial(DTensor.__new__, cls, requires_grad=False), shards, specs)


def as_dtensor(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    """`DTensor.from_local`, except that an offloaded shard stays where it is."""
    return wrap(local, make_spec(mesh, placements, shape, local.dtype))


def local_or_plain(tensor: Tensor) -> Tensor:
    return local_of(tensor) if isinstance(tensor, DTensor) else tensor


def concatenate_meshes(*meshes: DeviceMesh) -> DeviceMesh:
    return DeviceMesh._concatenate(list(meshes)) if meshes[1:] else meshes[0]


def flattened(mesh: DeviceMesh, names: tuple[str, ...]) -> DeviceMesh:
    """The named dimensions as one. The first call for several of them makes a process group."""
    return mesh[names]._flatten("_".join(names)) if names[1:] else mesh[names[0]]


# Identifies a storage while it lives, also one with no memory behind it.
storage_key: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
has_storage = torch._C._has_storage


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


holders_of = torch._C.TensorBase._use_count  # type: ignore[attr-defined]  # its Python object, views, graphs


def _storage_holders(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


_ONE_TENSOR = _storage_holders(torch.empty(0, device="cpu"))


def has_holders_beside_its_accumulator(leaf: Tensor) -> bool:
    """Exact, but slow: it makes the accumulator, in case there is none."""
    if not requires_grad_of(leaf) or holders_of(leaf) != 2:
        return holders_of(leaf) > 1
    with bookkeeping(grad=True):
        _keeps_the_accumulator = leaf.view_as(leaf).grad_fn
    return holders_of(leaf) > 2


def has_aliases(tensor: Tensor, *, but: Tensor | None) -> bool:
    """Whether another tensor is on its storage, apart from `but`."""
    key = storage_key(tensor)
    known = but is not None and storage_key(but) == key
    if torch._C._storage_Use_Count(key) == 1 + known:
        return False
    return _storage_holders(tensor) > _ONE_TENSOR + known  # its Python object may be the other


def without_memory(like: Tensor, message: str) -> Tensor:
    """A plain tensor of the same shape, dtype and device, on a storage that refuses to be read.

    Only torch's builds for GPUs can refuse every read, with `message`. In the others, taking the
    address raises, and an operator finds one NaN in every place.
    """
    if type(like) is FakeTensor:
        tensor = data_of(like.new_empty(()).expand(like.shape))
        tensor.untyped_storage().resize_(0)
        return tensor
    refuse_reads = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
    with torch._C._DisableTorchDispatch():  # no mode is to count or trace it
        element = torch.empty((), dtype=like.dtype, device=like.device)
        tensor = data_of(element.expand(like.shape))
        if refuse_reads is not None:
            tensor.untyped_storage().resize_(0)
            refuse_reads(storage_key(tensor), message)
        else:
            element.fill_(torch.nan if like.is_floating_point() or like.is_complex() else 0)
            torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def mark_untouched(tensors: Iterable[Tensor]) -> bool:
    """Have `is_untouched` hold for each, until anything asks for its address in order to write.

    The mark is torch's for copy-on-write. With no second owner, a write removes it and copies
    nothing. False if their memory cannot bear it, as that of a pluggable allocator cannot.
    """
    try:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            deque(map(torch._lazy_clone, tensors), maxlen=0)
    except RuntimeError:
        return False
    return True


is_untouched: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def record_stream(tensor: Tensor, stream: Any) -> None:
    """The allocator would not know memory that has the mark for its own."""
    tensor.data_ptr()
    Tensor.record_stream(tensor, stream)


def has_plain_memory(tensor: Tensor) -> bool:
    """Whether a subclass has its values in its own storage, and not in tensors inside it."""
    cls = type(tensor)
    return cls.__torch_dispatch__ is Tensor.__torch_dispatch__ or cls is FakeTensor


def leaves(tensor: Any) -> list[Tensor]:
    """The plain tensors that hold the data of a tensor, which may be a subclass."""
    if type(tensor) is Tensor or not is_wrapper(tensor):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [leaf for each in inner if isinstance(each, Tensor) for leaf in leaves(each)]


def interleave(tensors: Sequence[Tensor], out: Tensor) -> None:
    """Fill row r of `out` with chunk r of each tensor, padded with zeros."""
    torch._chunk_cat(list(tensors), dim=0, num_chunks=out.size(0), out=out)


flatten = _pytree.tree_leaves


def as_bytes(contiguous: Tensor) -> Tensor:
    """The same memory as bytes, which every backend can send whatever the dtype."""
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


IS_PARAMETER = "_is_param"  # makes a subclass pass for an nn.Parameter


def user_attributes(param: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(param).items() if name != IS_PARAMETER}


# Autograd


will_run: Callable[[Any], bool] = torch._C._will_engine_execute_node


def graph_task() -> int | None:
    """The backward call that this thread works for."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def in_gradient_formula() -> bool:
    """In a backward, and not in a hook that is handed a parameter's finished gradient."""
    node = torch._C._current_autograd_node()
    return node is not None and not isinstance(node, torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def running_node() -> int | None:
    """A number that tells the node which autograd is running from the others."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def in_custom_function() -> bool:
    """In the backward of a `torch.autograd.Function`."""
    return isinstance(torch._C._current_autograd_node(), BackwardCFunction)


class _Edges(torch.autograd.Function):
    """A node with an edge to each input: the cheapest way to the accumulators of many leaves."""

    @staticmethod
    def forward(ctx: Any, *leaves: Tensor) -> list[Any]:
        return [node for node, _ in ctx.next_functions if node is not None]


# Past the Python of `apply`, which looks at each input for the sake of `torch.func`.
_follow_edges = super(torch.autograd.Function, _Edges).apply


def accumulators_of(leaves: Sequence[Tensor]) -> list[Any]:
    """The nodes that fill `.grad` of those that are trainable."""
    with without_subclass_functions(), bookkeeping(grad=True):
        return _follow_edges(*leaves)


def count_reached(leaves: Sequence[Tensor]) -> int:
    """How many of `leaves` the running backward call gives a gradient, or has given one."""
    return sum(map(_will_run_or_is_asked_for, accumulators_of(leaves)))


def _will_run_or_is_asked_for(node: Any) -> bool:
    try:
        return will_run(node)
    except RuntimeError:  # torch's answer for an input of `autograd.grad`
        return True


def backward_fills_every_grad() -> bool:
    """False under `autograd.grad` and `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


backward_keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def without_compiled_autograd(wanted: bool) -> AbstractContextManager[Any]:
    """It would trace the engine's hooks instead of running them."""
    module: Any = sys.modules.get("torch._dynamo.compiled_autograd")
    return module._disable() if wanted and module and module.compiled_autograd_enabled else _NOTHING


def wait_for_autograd_thread(device: torch.device) -> None:
    """It may be in a node still when a backward raises. An empty backward queues behind that."""
    with bookkeeping(grad=True):
        nothing = torch.empty(0, device=device, requires_grad=True)
        torch._C._ImperativeEngine().run_backward(
            (nothing,), (nothing.detach(),), False, False, (), True, True
        )


def gradient_hooks(params: Sequence[Tensor]) -> list[dict[int, Callable[..., Any]]]:
    """Of those that have any."""
    with without_subclass_functions():
        return list(filter(None, map(attrgetter("_backward_hooks"), params)))


def accumulation_hooks(params: Sequence[Tensor]) -> list[dict[int, Callable[..., Any]] | None]:
    """Each one's hooks after accumulation."""
    with without_subclass_functions():
        return list(map(attrgetter("_post_accumulate_grad_hooks"), params))


def move_gradient_hooks(source: Tensor, target: Tensor) -> None:
    """The same dictionaries, so that the handles still remove them."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if getattr(source, name):
            setattr(target, name, getattr(source, name))
            setattr(source, name, OrderedDict())


def needs_autograd(param: Tensor) -> bool:
    """Whether writing `.grad` directly would skip something."""
    with without_subclass_functions():
        hooked = param._backward_hooks or param._post_accumulate_grad_hooks
        return param.requires_grad if hooked else not param.is_leaf


def any_needs_autograd(params: Sequence[Tensor]) -> bool:
    """As `needs_autograd`, but a hook on a frozen parameter counts too."""
    hooks = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")
    with without_subclass_functions():
        hooked = any(any(map(of, params)) for of in hooks)
        return hooked or not all(map(attrgetter("is_leaf"), params))


under_function_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active


def unwrapped(tensor: Tensor) -> Tensor:
    """What lies under the wrappers of `torch.func`'s transforms."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def saved_tensor_hooks_allowed() -> bool:
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def current_saved_tensor_hooks() -> SavedTensorHooks | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def unseen_by_checkpoints(pack: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """From torch 2.16, a selective checkpoint raises under hooks that it takes for the user's."""
    user_hooks = getattr(torch.utils.checkpoint, "_current_user_saved_tensors_hooks", None)
    if user_hooks is None:
        return pack
    marked = partial(pack)
    vars(marked).update(
        __self__=getattr(pack, "__self__", None),
        _checkpoint_internal=True,
        _user_hooks=user_hooks(),
    )
    return marked


# Modes


def disable_compiler(function: F) -> F:
    """`torch.compiler.disable`, without importing the compiler until the first call."""
    return cast(F, torch._disable_dynamo(function))


def outside_compiler(function: F) -> F:
    """The same, for a function that passes call often: torch's wrapper runs only if it must."""
    disabled = disable_compiler(function)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (function if _compiler_in_force() is None else disabled)(*args, **kwargs)

    vars(frame_outside_compiler(call)).update(_torchdynamo_disable_recursive=True)
    return cast(F, call)


_compiler_in_force = torch._C._dynamo.eval_frame.get_eval_frame_callback


def frame_outside_compiler(function: F) -> F:
    """The same for this function's own code alone: what it calls is still compiled.

    torch's wrapper for that would refuse `torch.export`, and cost two more calls.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, skip)
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_recursive=False)
    return function


@frame_outside_compiler  # in traced code, torch 2.11 always says that it is exporting
def is_recording_a_graph() -> bool:
    """Under `torch.export` or `jit.trace`, whose graphs must hold nothing of the engine's."""
    return torch.compiler.is_exporting() or torch._C._get_tracing_state() is not None


def bookkeeping(*, grad: bool = False) -> AbstractContextManager[Any]:
    """Hide the engine's own operations from the modes that the user's model runs under.

    Inference tensors have no version counter, `torch.func` cannot transform a collective,
    selective checkpointing expects a recomputation to repeat the forward's operations, and
    `allow_mutation_on_saved_tensors` cannot follow a write to a list of tensors.
    """
    modes = torch._C._len_torch_dispatch_stack()
    if modes or torch.is_inference_mode_enabled() or under_function_transform():
        return _outside_modes(grad)
    return torch.set_grad_enabled(grad)


@contextmanager
def _outside_modes(grad: bool) -> Iterator[None]:
    mode = _python_dispatch._get_current_dispatch_mode()
    cloning = torch.autograd.graph._CloneArgBeforeMutateMode
    meddles = isinstance(mode, (_CachingTorchDispatchMode, _CachedTorchDispatchMode, cloning))
    with (
        _python_dispatch._pop_mode_temporarily() if meddles else _NOTHING,
        torch.inference_mode(False) if torch.is_inference_mode_enabled() else _NOTHING,
        _outside_transforms() if under_function_transform() else _NOTHING,
        torch.set_grad_enabled(grad),
    ):
        yield


@contextmanager
def _outside_transforms() -> Iterator[None]:
    with temporarily_clear_interpreter_stack() as stack:
        hidden_transforms.append(stack)
        try:
            yield
        finally:
            hidden_transforms.pop()


hidden_transforms: list[Any] = []  # those of `torch.func` that `bookkeeping` has set aside
_NOTHING = nullcontext()


def profiled(action: str, subject: str) -> AbstractContextManager[Any]:
    """A named range in `torch.profiler` traces, free when none is being recorded."""
    if torch.autograd.profiler._is_profiler_enabled:
        return torch.profiler.record_function(f"fsdp_impl::{action} ({subject})")
    return _NOTHING


def current_stream(device: torch.device) -> torch.Stream | None:
    if device.type in ("cpu", "meta"):
        return None
    if torch._C._len_torch_dispatch_stack() and torch._guards.active_fake_mode():
        return None
    return torch.accelerator.current_stream(device.index)


def is_capturing(device: torch.device) -> bool:
    """Whether work is being recorded into a CUDA graph, where the host may ask for nothing."""
    return getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)()


# Modules

PARAMETERS = "_parameters"
CALL = "_call_impl"
COMPILED_CALL = "_compiled_call_impl"
ScriptModule: Any = getattr(torch.jit, "ScriptModule", ())  # torch is removing it
BatchNorm = nn.modules.batchnorm._BatchNorm
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter(PARAMETERS)
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
own_children: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")


def keeps_running_statistics(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.instancenorm._InstanceNorm):
        return module.track_running_stats
    return isinstance(module, BatchNorm)


def call_with_hooks(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module)._call_impl(module, *args, **kwargs)


def refresh_rnn(module: nn.RNNBase) -> None:
    """Recurrent layers keep a second list of their weights."""
    parameters = own_parameters(module)
    weights = [dict.get(parameters, name) for name in module._flat_weights_names]
    if all(weight is not None for weight in weights):
        module._flat_weights = weights
        module._flat_weight_refs = [weakref.ref(weight) for weight in weights]  # type: ignore[arg-type]


def announce_collective_forward(module: nn.Module, collective: bool) -> None:
    """Tell transformers whether every rank must go on generating until the last one is done.

    The compiler drops its guards on a module with this mark, so only generators get it.
    """
    if hasattr(type(module), "generate"):
        vars(module).update(_is_fsdp_managed_module=collective, _fsdp_use_orig_params=True)
