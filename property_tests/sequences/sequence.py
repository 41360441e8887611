"""A sequence as data. Indices wrap around, so every value is valid and shrinks freely."""

from property_tests.programs.program import _Data, data


@data
class Step(_Data):
    """One of `operations.ALL`. It is left out if a plain tensor refuses it."""

    operation: str = "clone"
    # Tensors, counted back from the newest result, down to the weights and their gradients.
    x: int = 0
    y: int = 0
    n: int = 0  # A position, a size or a seed.


@data
class Sequence(_Data):
    steps: tuple[Step, ...] = ()
    shape: tuple[int, ...] = (5, 3)  # Of the weight. With few rows, some shards are empty.
    mesh: tuple[int, ...] = (2,)
    shard_dim: int = 0
    synced: bool = True  # Whether the gradients are reduced.
    transport: str = "direct"
    sizes: tuple[int, int, int] | None = None
    hosts: str = "0000"  # The host of each rank.
