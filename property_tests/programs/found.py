"""Programs that once showed a fault, by what they showed."""

from property_tests.programs.program import (
    Backward,
    Detour,
    Forward,
    Layer,
    Program,
    Raise,
    Toggle,
    Weight,
    ZeroGrad,
)

ONE_WEIGHT = (Layer(weights=(Weight(),)),)

FOUND = {
    "a rank's output depends on no weight": Program(
        ONE_WEIGHT, (Backward(detours=(Detour(rank=0),)),)
    ),
    "that rank raises in backward": Program(
        ONE_WEIGHT, (Raise(detours=(Detour(rank=2),), in_backward=True),), mesh=(3,)
    ),
    "a weight is frozen while its gradient is unsynced": Program(
        ONE_WEIGHT, (Backward(sync="off"), Toggle())
    ),
    "a foreach optimizer zeroes unsynced gradients in place": Program(
        ONE_WEIGHT, (Backward(sync="off"), ZeroGrad(set_to_none=False)), foreach=True
    ),
    "a checkpointed unit reads its parent's weight": Program(
        (*ONE_WEIGHT, Layer(reads=(0,), checkpoint_around="plain"))
    ),
    "one rank's first of two forwards uses no weight": Program(
        ONE_WEIGHT, (Forward(detours=(Detour(rank=0),)), Forward(), Backward(losses="all"))
    ),
    "a retained graph meets a forward that uses no weight on one rank": Program(
        ONE_WEIGHT,
        (Backward(retain=True), Forward(detours=(Detour(rank=1),)), Backward(losses="all")),
    ),
}
