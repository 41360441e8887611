"""A training job as data. Indices wrap around, so every value is a valid job and shrinks freely."""

from dataclasses import dataclass, fields


class _Data:
    def __repr__(self):
        """Source code for the value, without its defaults."""
        values = {field: repr(getattr(self, field.name)) for field in fields(self)}
        given = [f"{f.name}={value}" for f, value in values.items() if value != repr(f.default)]
        return f"{type(self).__name__}({', '.join(given)})"

    def _repr_pretty_(self, printer, cycle):
        printer.text(repr(self))


data = dataclass(frozen=True, repr=False)


@data
class Weight(_Data):
    kind: str = "gain"  # gain, bias, scalar, matrix, columns, transposed, channels_last
    rows: int = 5  # Of the kinds that are matrices. With few, some shards are empty.
    float32: bool = False
    frozen: bool = False
    tied_to: int | None = None  # An earlier weight of the model, to be used in place of this one.


@data
class Layer(_Data):
    """A module. Its operations are its weights, then its children, then its reads."""

    parent: int = 0  # An earlier layer. The first is the root.
    weights: tuple[Weight, ...] = ()
    reads: tuple[int, ...] = ()  # Weights of any layer, used here without calling that layer.
    unit: str = "own"  # own, none, or listed: one unit with the sibling before.
    reshard: bool | int | None = None
    compute_float32: bool = False
    checkpoint_around: str | None = None  # plain or reentrant
    checkpoint_inside: str | None = None
    returns: str = "tensor"  # tensor, view (which the caller changes in place) or object


@data
class Detour(_Data):
    """One layer runs these of its operations, in this order, instead of each once."""

    layer: int = 0
    operations: tuple[int, ...] = ()
    rank: int | None = None  # None is every rank.


@data
class Forward(_Data):
    """Keep a loss for a later backward, which may never come."""

    detours: tuple[Detour, ...] = ()


@data
class Backward(_Data):
    """Backward through kept losses, or through a new forward with `detours` if there are none."""

    detours: tuple[Detour, ...] = ()
    losses: str = "newest"  # newest, oldest or all
    sync: str = "on"  # on, off or no_all_reduce
    retain: bool = False


@data
class Evaluate(_Data):
    detours: tuple[Detour, ...] = ()
    inference_mode: bool = False


@data
class Raise(_Data):
    """Every rank raises and catches: in `layer` if it runs it, and otherwise in the root."""

    detours: tuple[Detour, ...] = ()
    layer: int = 0
    in_backward: bool = False


@data
class Clip(_Data):
    order: str = "2"
    careless: bool = False  # Do not sync unsynced gradients first. The job ends after it.


@data
class Step(_Data):
    zero_grad: bool = True
    careless: bool = False


@data
class ZeroGrad(_Data):
    set_to_none: bool = True


@data
class Save(_Data):
    """Write a checkpoint, which must change nothing."""


@data
class Toggle(_Data):
    """Freeze a weight, or unfreeze it."""

    weight: int = 0


@data
class Program(_Data):
    layers: tuple[Layer, ...] = (Layer(),)
    actions: tuple[_Data, ...] = ()
    mesh: tuple[int, ...] = (2,)
    transport: str = "direct"
    sizes: tuple[int, int, int] | None = None  # For wires.use_sizes.
    hosts: str = "0000"  # The host of each rank.
    reduction: str = "mean"
    reproducible: bool = False
    foreach: bool = False
    # What makes every loss differentiable: the input, or a weight of the root used first or last.
    anchor: str = "input"
