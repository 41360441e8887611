"""Buckets that lie on other ranks than their root, as the experts of expert parallelism do.

Such a model has collectives of its own inside a unit. A rank whose experts got no rows would be in
one of those while the others wait for it to serve a gather or a reduction. So all ranks ask for
these buckets at places that all reach: where the backward enters their unit, and the next such.
"""

from typing import Any

from fsdp_impl._torch import engine as internals
from fsdp_impl.model.bucket import Bucket
from fsdp_impl.runtime import outputs
from fsdp_impl.runtime.passes import Passes


def hook_output(passes: Passes, buckets: list[Bucket], since: int, output: Any) -> None:
    """Have the backward of a call into a unit, which began at `since`, keep `buckets` in step."""
    clock, entered = passes.residency.clock, set[int | None]()

    @internals.outside_compiler
    def enter(_: Any) -> None:
        if (task := internals.graph_task()) not in entered:
            entered.add(task)
            passes.join_backward()
            if passes.backward_is_open:
                with internals.bookkeeping():
                    _enter(passes, buckets, since, clock)

    for node in outputs.nodes_of(output):
        node.register_prehook(enter)


def _enter(passes: Passes, buckets: list[Bucket], since: int, clock: int) -> None:
    backward = passes.current_backward()
    left, backward.lockstep = backward.lockstep, []
    for bucket in left:
        passes.finish_with(bucket, even_if_empty=True)
    backward.lockstep = buckets
    for bucket in buckets:
        passes.residency.gathered_again(bucket, since, clock)
