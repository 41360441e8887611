"""A job that combines features, as values that print as the code that makes them."""

from property_tests.programs.program import _Data, data


@data
class Backward(_Data):
    paths: int | None = None  # A seed for each rank's way through the blocks. None: all, in order.
    sync: str = "on"  # on, off or no_all_reduce
    penalty: str | None = None  # On shards, and computed before or after the forward.


@data
class Raise(_Data):
    """The last rank runs out of memory in a pass. All must hear of it, and drop their gradients."""

    in_backward: bool = False


@data
class Step(_Data):
    clip: str | None = None  # engine or by_hand
    zero_grad: bool = True


@data
class Evaluate(_Data):
    paths: int | None = None
    alone: bool = False  # The first rank only, inside `unsharded`.


@data
class Stream(_Data):
    how: str = "drained"  # drained, left_early, around_a_backward or beside_a_backward
    max_bytes: int = 1 << 20


@data
class Save(_Data):
    how: str = "checkpoint"  # checkpoint, asynchronous, whole or state_dict


@data
class RollBack(_Data):
    """Load one of the earlier saves. If there is none yet, save instead."""

    save: int = 0
    anew: bool = False  # Into a new model and optimizer.


@data
class Write(_Data):
    """Change a block's shards between passes, so that any gathered copy of them is stale."""

    how: str = "in_place"  # A name in `playing.WRITES`.
    block: int = 0


@data
class Unfreeze(_Data):
    """The first block, if the program begins with it frozen."""


@data
class Mistake(_Data):
    """The only actions that may be refused. They must be, on every rank, and the job goes on."""

    name: str = "a_stream_is_read_after_a_step"  # or a_step_comes_before_the_backward


@data
class Program(_Data):
    actions: tuple[_Data, ...] = ()
    optimizer: str = "sgd"  # A name in `optimizers.OPTIMIZERS`.
    shard_optimizer: str | None = None  # plain, vouched (if that is true) or offloaded
    keep_gathered: int | str | None = None
    masters: bool = False  # The model is in float32, and its masters in float64.
    frozen: bool = False
    reshard: bool | int | None = None
    offload: bool = False
    reproducible: bool = False
    mesh: tuple[int, ...] = (2,)
    transport: str = "direct"
    sizes: tuple[int, int, int] | None = None  # For wires.use_sizes.
    hosts: str = "0000"  # The host of each rank.
