"""Private torch names that the traceable front end needs."""

import torch
import torch.distributed._functional_collectives  # registers the operators' tracing rules
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.distributed.device_mesh import DeviceMesh

# In the backward of `to_local`. Some ranks alone then gather the gradient, to lay it out again.
MISJUDGES_UNEVEN_STRIDES = torch.__version__ < "2.13"


def all_gather(piece: Tensor, size: int, group: str) -> Tensor:
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_gather_into_tensor(piece.contiguous(), size, group))


def reduce_scatter(whole: Tensor, size: int, group: str) -> Tensor:
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.reduce_scatter_tensor(whole.contiguous(), "sum", size, group))


def all_reduce(part: Tensor, group: str) -> Tensor:
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_reduce(part.contiguous(), "sum", group))


def own_parameters(module: nn.Module) -> dict[str, Tensor | None]:
    """A plain function, because the compiler traces it."""
    return module._parameters  # type: ignore[return-value]


def are_disjoint_slices(one: DeviceMesh, other: DeviceMesh) -> bool:
    """Whether two meshes are different dimensions of one named mesh."""
    names, other_names = one.mesh_dim_names, other.mesh_dim_names
    if not names or not other_names or set(names) & set(other_names):
        return False
    return one._get_root_mesh() == other._get_root_mesh()


def is_plain(tensor: Tensor) -> bool:
    return type(tensor.detach()) in (Tensor, FakeTensor) and tensor.layout is torch.strided


class PlainSubclass(Tensor):
    """A base for subclasses that operators treat as a plain tensor, as they do `nn.Parameter`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, tensor: Tensor) -> Tensor:
        return Tensor._make_subclass(cls, tensor)


class WriteProbe:
    """Tells whether a tensor has been written in place, without keeping its memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._alias = tensor.detach()  # shares the version counter, and keeps it past `.data =`
        self._alias.data = tensor.new_empty(0)
        self.reset()

    def reset(self) -> None:
        self._version = self._alias._version

    def written(self) -> bool:
        return self._alias._version != self._version
