"""One sharded parameter, however many modules hold it."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from fsdp_impl import quantised
from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.hosts import HostTier
from fsdp_impl.layout import ShardLayout
from fsdp_impl.model import masters
from fsdp_impl.model.table import Origin
from fsdp_impl.model.unit import Unit
from fsdp_impl.model.weight import WeightSlot
from fsdp_impl.precision import may_be_cast


class ShardedParam:
    """One parameter of a `Structure`. See [Note: The forms of a parameter].

    `dtensor` is its sharded form, and `slot` holds its weight. A *whole* is the plain tensor that
    an all-gather makes of the shards, whose memory the weight is given.
    """

    position: int  # in its bucket
    bit: int  # for that position
    tier: HostTier | None = None  # its bucket's

    def __init__(
        self, name: str, param: Tensor, unit: Unit, origin: Origin | None, module: torch.nn.Module
    ) -> None:
        self.name, self.dtensor, self.unit, self.module = name, param, unit, module
        self.slot = WeightSlot(name, param)
        self.spec = self.grad_spec = spec = internals.spec_of(param)
        self.grad_dtype = (param.is_leaf and param.grad_dtype) or param.dtype
        if self.grad_dtype != param.dtype:
            self.grad_spec = internals.make_spec(
                spec.mesh, spec.placements, param.shape, self.grad_dtype
            )
        if origin is not None and origin.mesh != self.spec.mesh:
            origin = None  # of another parameter, which had this one's name
        self.mesh = mesh = origin.data_mesh if origin else unit.mesh
        self.data_dims = origin.data_dims if origin else tuple(range(mesh.device_mesh.ndim))
        placement = self.spec.placements[self.data_dims[-1]]
        self.replicated = placement.is_replicate()
        self.model_parallel = split = origin.model_parallel if origin else None
        self.is_dtensor_in_forward = split is not None and split.gives_dtensors
        self._keeps_dtype = origin is not None and origin.keeps_dtype
        shape = origin.shape if origin and split else tuple(param.shape)
        self.stride = origin.stride if origin and origin.shape == shape else None
        if self.replicated or mesh.shards == 1:
            self.layout, self.rank = ShardLayout(shape, 1), 0
        else:
            self.layout = ShardLayout(shape, mesh.shards, placement.dim)  # type: ignore[attr-defined]
            self.rank = mesh.shard_rank
        self.extended = hasattr(self.local, "fsdp_pre_all_gather") or quantised.is_wrapped(param)
        self.packed = quantised.check_packed(name, param)
        self.device = torch.device("meta") if param.is_meta else mesh.device  # of the whole
        # Whether an earlier rank holds the same values.
        copies = mesh.replica_rank or (self.replicated and mesh.shard_rank)
        self.is_copy = bool(copies) and unit.storage != "per_rank"

    local: Any = property(internals.local_of_param, doc="This rank's shard.")

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype of the weight."""
        own = masters.model_dtype(self.dtensor)
        if not own.is_floating_point or self.packed or quantised.keeps_dtype(self.dtensor):
            return own
        wanted = self.unit.precision.param_dtype or own
        return wanted if may_be_cast(self.module, wanted) and not self._keeps_dtype else own

    @cached_property
    def specs(self) -> tuple[internals.Spec, ...]:
        """The specs of a gradient, by `Pending`. A column's is that of an unreduced whole."""
        partial = [
            [Partial() if dim in dims else each for dim, each in enumerate(self.spec.placements)]
            for dims in (self.data_dims[:-1], self.data_dims)
        ]
        mesh, shape, dtype = self.spec.mesh, self.dtensor.shape, self.grad_dtype
        replicas, everyone = (internals.make_spec(mesh, each, shape, dtype) for each in partial)
        return self.grad_spec, replicas, everyone, everyone

    def weight_from(self, whole: Tensor) -> Tensor:
        """A new tensor on the memory of `whole`, with the parameter's attributes."""
        weight = whole.detach()
        if self.model_parallel is not None:
            weight = self.model_parallel.weight(weight)
        vars(weight).update(vars(self.dtensor))
        return weight

    def values_for_weight(self, whole: Tensor) -> Tensor:
        """`whole` as what the weight is: a plain tensor, or else a new one of its subclass."""
        if self.packed:
            return quantised.as_packed(self.weight_from(whole))
        is_plain = type(whole) is Tensor and not self.is_dtensor_in_forward
        return whole if is_plain else self.weight_from(whole)

    def whole_from(self, weight: Tensor) -> Tensor:
        """A weight, or a tensor like it, as a dense tensor that is no DTensor."""
        if type(weight) is Tensor:
            return weight if weight.layout is torch.strided else weight.to_dense()
        if isinstance(weight, DTensor):
            split = self.model_parallel
            weight = split.own_part(weight) if split else weight.full_tensor()
        return weight.wait() if hasattr(weight, "wait") else weight

    def term_from(self, gradient: Tensor) -> Tensor:
        """What a weight's gradient adds to the sum over the data-parallel ranks."""
        split = self.model_parallel
        return self.whole_from(split.placed_gradient(gradient) if split else gradient)
