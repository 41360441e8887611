"""All that follows from a model's units and options."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache, partial

from fsdp_impl import each
from fsdp_impl._torch import engine as internals
from fsdp_impl.comm.agreement import digest
from fsdp_impl.comm.handshake import copy_first_rank
from fsdp_impl.comm.hosts import HostTier, Survey
from fsdp_impl.comm.mesh import DataMesh
from fsdp_impl.errors import FSDPError
from fsdp_impl.model.bucket import Bucket, make_buckets, pairable
from fsdp_impl.model.index import ModelIndex
from fsdp_impl.model.parameter import ShardedParam
from fsdp_impl.model.unit import Unit, model_wide
from fsdp_impl.model.weight import WeightSlot


class Structure:
    """A root's units, parameters and buckets. A model that changes gets a new one.

    Only which parameters are trainable is brought up to date, by `refresh_trainable`.
    """

    def __init__(self, root: Unit, slots: Mapping[int, WeightSlot] | None = None) -> None:
        """`slots` are those of an earlier structure, by the ids of their sharded parameters."""
        self.root, self.settings = root, root.settings
        self.index = index = ModelIndex(root)
        self.name = index.names[root]
        self.number_of = {unit: number for number, unit in enumerate(index.names)}
        self.options = ModelOptions(index.names)
        self.params = list(index.params.values())
        for key, slot in (slots or {}).items():
            if key in index.params:
                index.params[key].slot = slot
        self.mesh = mesh = _widest_mesh(index)
        self.transport = self.settings.transport_on(mesh.backend, mesh.device)
        keep = self.options.keep_gathered
        self.buckets = make_buckets(
            self.params, index.names, self.settings, self.transport, keep_gathered=keep
        )
        self.sharded = [bucket for bucket in self.buckets if bucket.shard_wire]
        self.scheduled = [bucket for bucket in self.buckets if bucket.is_scheduled]
        self.has_bus = any(each.read(self.buckets, "bus"))
        self.has_tier = False  # whether any can be sent in two stages
        self.device_bytes = 0  # of the smallest, once it is placed
        self.per_host: tuple[int, ...] = ()  # how many of each bucket's shards share a host
        self.pairable = pairable(self.buckets, root.mesh, self.settings.sizes)
        self.parts = [part for bucket in self.buckets for part in bucket.parts]
        self.part_of = {param: part for part in self.parts for param in part.params}
        self.parts_of = {
            unit: list(dict.fromkeys(self.part_of[p] for h in holders for p in h.params.values()))
            for unit, holders in index.holders.items()
        }
        self.device = self.buckets[0].device if self.buckets else mesh.device
        self.signature = digest(repr(self.describe()).encode())
        self._trainable: list[bool] = []
        if self.options.reproducible:
            _refuse_custom_reductions(index.names)

    def place(self, survey: Survey) -> None:
        """Find out how the buckets' shards lie on hosts."""
        self.device_bytes, count = survey.device_bytes, cache(survey.ranks_per_host)
        self.settle_hosts([tuple(count(bucket.kind.mesh) for bucket in self.buckets)])

    def settle_hosts(self, per_host: Collection[tuple[int, ...]]) -> None:
        """Go by the `per_host` of all ranks. The meshes of their experts may lie differently."""
        self.per_host = tuple(n[0] if len(set(n)) == 1 else 1 for n in zip(*per_host, strict=True))
        make_tier = cache(partial(HostTier, settings=self.settings))
        for bucket, count in zip(self.buckets, self.per_host, strict=True):
            mesh = bucket.kind.mesh
            is_tiered = 1 < count < mesh.shards and self.options.keep_gathered != 0
            tier = make_tier(mesh, count) if is_tiered else None
            bucket.place_on(tier, spans_hosts=count < mesh.shards)
        self.has_tier = any(each.read(self.buckets, "tier"))

    def describe(self) -> list[str]:
        """What all ranks must have in common, in words, so that a difference can be shown."""
        names = self.index.names
        return [
            f"the transport is {self.transport.name}",
            *(f"{name} was sharded by call {unit.serial[0]}" for unit, name in names.items()),
            *(line for bucket in self.buckets for line in _describe(bucket)),
        ]

    def leaves_weights_whole(self) -> bool:
        """Whether FSDP2 would have every weight gathered after a forward."""
        return all(bucket.stays_whole for bucket in self.sharded)

    def retains_weights(self) -> bool:
        """Whether it would after a backward too."""
        return all(bucket.stays_whole and bucket.is_retained for bucket in self.sharded)

    def refresh_trainable(self) -> bool:
        """Read `requires_grad` again. True if it has changed."""
        before = self._trainable
        with internals.without_subclass_functions():
            self._trainable = list(map(internals.requires_grad_of, self.index.dtensors))
            for bucket in self.buckets if self._trainable != before else ():
                bucket.refresh_trainable()
                each.call(WeightSlot.follow_requires_grad, bucket.slots)
        return self._trainable != before

    def prefetch_depths(self, *, backward: bool) -> tuple[tuple[int, int], ...]:
        """The numbers of the units that are to gather more than one ahead, with how many."""
        depths = (u.backward_prefetch if backward else u.forward_prefetch for u in self.number_of)
        return tuple((number, depth) for number, depth in enumerate(depths) if depth > 1)

    def set_trainable(self, param: ShardedParam, mode: bool) -> None:
        """Change `requires_grad` in the middle of a pass. The next refresh reports a change."""
        param.dtensor.requires_grad_(mode)
        self.part_of[param].bucket.refresh_trainable()
        self._trainable = []

    def even_out_replicas(self) -> None:
        """Copy the first replica's weights, if they were made after sharding and so may differ."""
        newborn = [unit for unit in self.index.names if unit.born_on_meta]
        for param in self.params if newborn else ():
            if param.unit.born_on_meta and param.unit.storage != "per_rank":
                dims = param.mesh.device_mesh.ndim - (not param.replicated)
                copy_first_rank(param.dtensor, param.mesh, param.name, dims=dims)
        for unit in newborn:
            unit.born_on_meta = False


class ModelOptions:
    """Options that any one unit may be given for all. Those with setters are read at each use."""

    def __init__(self, units: dict[Unit, str]) -> None:
        self._units = units
        self.reduction: str | None = model_wide(units, "grad_reduction")
        self.reproducible = bool(model_wide(units, "reproducible"))
        if (keep_gathered := model_wide(units, "keep_gathered")) is None:
            keep_gathered = next(iter(units)).default_keep_gathered
        self.keep_gathered: int | str | None = keep_gathered

    def static_graph(self) -> bool:
        """Whether the user has promised that all ranks always take the same path."""
        return bool(model_wide(self._units, "static_graph"))

    def skips_sync(self) -> bool:
        """Whether any unit is under `no_sync`."""
        return not all(each.read(self._units, "sync_gradients"))

    def may_adapt(self) -> bool:
        """Whether to adapt to the size of batches, which takes talk and can reorder sums."""
        return not (self.reproducible or self.static_graph())

    def divide_factors(self) -> dict[Unit, float]:
        """What summed gradients are divided by, where that is not the number of their ranks."""
        factors: dict[Unit, float] = {}
        for unit in self._units:  # parents come first
            factor = unit.divide_factor or factors.get(unit.parent)  # type: ignore[arg-type]
            if self.reduction == "sum" and factor not in (None, 1):
                raise FSDPError(
                    'grad_reduction="sum" divides by nothing, but '
                    f"set_gradient_divide_factor({factor}) was called too. Use one of the two."
                )
            if factor or self.reduction == "sum":
                factors[unit] = factor or 1
        return factors


def _describe(bucket: Bucket) -> list[str]:
    if bucket.kind.in_lockstep:  # other ranks may hold other experts
        count, ranks = len(bucket.params), bucket.kind.mesh.size
        return [f"{bucket.name} has {count} parameters on a mesh of {ranks}"]
    return [
        f"{param.name} is {param.dtensor.dtype}{list(param.dtensor.shape)}, computed in "
        f"{bucket.kind.compute} and sent with {bucket.name}"
        + f", in {bucket.kind.registered} memory" * bool(bucket.kind.registered)
        + f", with gradients in {param.grad_dtype}" * (param.grad_dtype != param.dtensor.dtype)
        for param in bucket.params
    ]


def _refuse_custom_reductions(names: dict[Unit, str]) -> None:
    for unit, name in names.items():
        if unit.collectives and unit.collectives.take_part_in_reductions:
            raise FSDPError(
                f"Reproducible mode adds gradients itself, so the reduction or hook that {name} "
                "was given would never run. Use one of the two."
            )


def _widest_mesh(index: ModelIndex) -> DataMesh:
    """One that holds the ranks of all the others. They all exchange the control messages."""
    names = {unit.mesh: name for unit, name in index.names.items()}
    names = {param.mesh: param.name for param in index.params.values()} | names
    ranks = {rank for mesh in names for rank in mesh.ranks}
    widest = max(reversed(names), key=lambda mesh: mesh.size)
    if len(ranks) == widest.size:
        return widest
    # Experts may be sharded over ranks that are tensor-parallel to the rest of the model.
    for mesh in dict.fromkeys(param.spec.mesh for param in index.params.values()):
        if ranks.issubset((joint := replace(widest, device_mesh=mesh)).ranks):
            return joint
    stray = next(mesh for mesh in names if not set(mesh.ranks).issubset(widest.ranks))
    raise FSDPError(
        f"{names[stray]} is sharded over ranks that {names[widest]} is not. "
        "One unit's mesh must hold the ranks of all the others."
    )
