"""A model with habits and its training, as values that print as the code that makes them."""

from property_tests.programs.program import _Data, data


@data
class Layer(_Data):
    habits: tuple[str, ...] = ()  # Names in `habits.HABITS`, applied in this order.
    around: str = "nothing"  # A name in `habits.WRAPPERS`, for the root's call of the layer.
    inside: str = "nothing"  # The same, for the layer's own work.
    is_unit: bool = True
    reshard: bool | None = None
    frozen: bool = False
    tied_to_first: bool = False


@data
class Step(_Data):
    forwards: int = 1  # For each backward.
    microbatches: int = 1
    syncs_early: bool = True  # Whether microbatches before the last are reduced.
    evaluates_first: bool = False
    keeps_loss: bool = False  # And with it the graph, through the next step.
    saves: bool = False  # A checkpoint, afterwards.


@data
class Program(_Data):
    layers: tuple[Layer, ...] = (Layer(),)
    steps: tuple[Step, ...] = (Step(), Step())
    transform: str = "nothing"  # A name in `habits.TRANSFORMS`.
    loss: str = "reads_no_weight"  # A name in `losses.LOSSES`.
    head_is_tied: bool = False  # To a weight that the forward uses.
    mesh: tuple[int, ...] = (2,)
    transport: str = "direct"
    sizes: tuple[int, int, int] | None = None  # For wires.use_sizes.
    hosts: str = "0000"  # The host of each rank.
    offload: bool = False
