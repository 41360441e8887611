"""Reading the pickles of a checkpoint without running code of the checkpoint's choosing.

A pickle runs code by naming a function and calling it. So these unpicklers know only the names that
`torch.load(weights_only=True)` knows, the user's `add_safe_globals` included, and a few of plain
data. torch's own unpickler cannot be used: it fills no deque or defaultdict, which optimizers keep,
and it does not read the protocol of `.metadata`.
"""

import _compat_pickle
import io
import pickle
import sys
from collections import defaultdict, deque
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import _weights_only_unpickler as weights_only

from fsdp_impl._torch.engine import as_bytes

_BUILTINS = bool, bytes, dict, float, frozenset, int, list, range, slice, str, tuple
_PLAIN = {f"{cls.__module__}.{cls.__name__}": cls for cls in (*_BUILTINS, defaultdict, deque)}
_NUMPY_KINDS = "biufcSU"  # numbers and texts; the other dtypes can hold pointers
_IN_METADATA = "torch.distributed.checkpoint.", "pathlib.", "torch.serialization._get_layout"


def load_object(data: bytes) -> Any:
    """What `torch.save` wrote. `torch.load` would also take a TorchScript program."""
    archive = torch._C.PyTorchFileReader(io.BytesIO(data))
    return torch.serialization._load(archive, "cpu", SimpleNamespace(Unpickler=_Objects))


def load_compact_tensor(data: bytes, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """What `torch.save` wrote of a tensor that was all of its storage. It needs no unpickling."""
    archive = torch._C.PyTorchFileReader(io.BytesIO(data))
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    start = archive.get_record_offset("data/0")  # type: ignore[attr-defined]
    as_bytes(tensor).numpy().data[:] = memoryview(data)[start : start + tensor.nbytes]
    if archive.get_record("byteorder") != sys.byteorder.encode():
        tensor.untyped_storage().byteswap(dtype)
    return tensor


def load_metadata(data: bytes) -> Any:
    """torch's `.metadata`, with a `_Fields` in place of each of its objects."""
    return _Metadata(io.BytesIO(data)).load()


def _allowed(name: str) -> Any:
    for known in (weights_only._get_allowed_globals(), weights_only._get_user_allowed_globals()):
        if name in known:
            return known[name]
    if name in _PLAIN:
        return _PLAIN[name]
    if stand_in := _NUMPY.get(name.replace("._core.", ".core.")):
        return stand_in
    raise pickle.UnpicklingError(
        f"it names {name}, which could run any code. If you trust the checkpoint, allow that with "
        "torch.serialization.add_safe_globals, as for torch.load"
    )


class _Objects(pickle._Unpickler):
    """Python's unpickler in Python, whose instructions can be replaced."""

    dispatch: ClassVar[Any] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    metastack: list[list[Any]]

    def find_class(self, module: str, name: str) -> Any:
        renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name  # from Python 2's names
        return _allowed(".".join(_compat_pickle.NAME_MAPPING.get((module, name), renamed)))

    def load_build(self) -> None:
        """Give an object its state."""
        import numpy

        target, state = self.stack[-2:]
        if isinstance(target, type) or type(target) is type(_allowed):
            raise pickle.UnpicklingError(f"it would change {target!r}")
        if isinstance(target, numpy.dtype) and target.kind in _NUMPY_KINDS:
            version, _, *rest = target.__reduce__()[2]  # type: ignore[str-unpack]
            self.stack[-1] = (version, state[1], *rest)  # only the order of bytes is the pickle's
        super().load_build()  # type: ignore[misc]

    def load_setitem(self) -> None:
        _refuse_tensor(self.stack[-3])
        super().load_setitem()  # type: ignore[misc]

    def load_setitems(self) -> None:
        _refuse_tensor(self.metastack[-1][-1])
        super().load_setitems()  # type: ignore[misc]

    dispatch[pickle.BUILD[0]] = load_build
    dispatch[pickle.SETITEM[0]] = load_setitem
    dispatch[pickle.SETITEMS[0]] = load_setitems


def _refuse_tensor(target: Any) -> None:
    if isinstance(target, torch.Tensor | torch.TypedStorage | torch.UntypedStorage):
        raise pickle.UnpicklingError("it would write to a tensor's memory")


def _numpy_dtype(code: str, *_: Any) -> Any:
    import numpy

    if (dtype := numpy.dtype(str(code), copy=True)).kind not in _NUMPY_KINDS:
        raise pickle.UnpicklingError(
            f"it holds NumPy values of {dtype!r}. If you trust the checkpoint, allow numpy.dtype "
            "with torch.serialization.add_safe_globals"
        )
    return dtype


def _numpy_scalar(dtype: Any, data: bytes) -> Any:
    import numpy

    return numpy.frombuffer(data, dtype)[0] if data else dtype.type()


def _numpy_array(cls: Any, *_: Any) -> Any:
    """An empty one, which then gets its state."""
    import numpy

    return numpy.ndarray.__new__(numpy.ndarray if cls == "ndarray" else cls, 0)


# NumPy's own functions would make an array of pointers from any bytes.
_NUMPY = {
    "numpy.dtype": _numpy_dtype,
    "numpy.ndarray": "ndarray",
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy.core.multiarray._reconstruct": _numpy_array,
}


class _Fields:
    """Takes any arguments and any state, and does nothing with them."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})


class _Metadata(pickle.Unpickler):
    """It makes none of the classes that are named, so it can be the fast one in C."""

    def find_class(self, module: str, name: str) -> Any:
        found = None if (name := f"{module}.{name}").startswith(_IN_METADATA) else _allowed(name)
        is_value = isinstance(found, torch.dtype) or name in (
            "torch.Size",
            "collections.OrderedDict",
        )
        return found if is_value else _Fields
