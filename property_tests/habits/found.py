"""Programs that once went wrong."""

from property_tests.habits.program import Layer, Program, Step

SMALL = (150, 600, 500)

FOUND = {
    "a swapped weight in a recomputation": Program(
        (Layer(("swaps_it_for_one_call",), inside="by_hand_keeping"),)
    ),
    "a caller swaps a weight of another unit": Program(
        (Layer(("runs_a_neighbours_child_with_it",)), Layer(("linear",)))
    ),
    "a saved weight whose unit ran again": Program(
        (Layer(("keeps_a_neighbours_weight",), inside="by_hand_saving"), Layer(("linear",))),
        sizes=(0, 0, 0),
    ),
    "a kept weight under a checkpoint": Program(
        (Layer(("keeps_a_neighbours_weight",), around="checkpoint"), Layer(("linear",))),
        sizes=SMALL,
    ),
    "a recomputation finds a weight by its identity": Program(
        (Layer(("finds_it_by_identity",), inside="checkpoint"),),
        (Step(), Step(), Step(forwards=2)),
        mesh=(3,),
        sizes=(0, 0, 0),
    ),
    "TorchScript takes the head after an evaluation under vmap": Program(
        steps=(Step(evaluates_first=True),), transform="vmap", loss="torchscript_takes_it"
    ),
    "ranks take the head whole unequally often in an evaluation": Program(
        steps=(Step(evaluates_first=True),), loss="ranks_take_it_whole_unequally_often"
    ),
    "a transform saves a weight that has no gradient accumulator": Program(
        (Layer(("keeps_a_reference",), reshard=True),),
        (Step(evaluates_first=True),),
        transform="vjp",
    ),
    "a freed weight is read in an autograd.grad that is given another": Program(
        (
            Layer(
                ("function_adds_to_grad", "hooks_add_up_its_tiles"),
                inside="by_hand_keeping",
                frozen=True,
            ),
            Layer(("linear",)),
        ),
        sizes=(0, 0, 0),
    ),
    "an extension holds a tied weight that a later forward has gathered": Program(
        (
            Layer(("linear",), reshard=True),
            Layer(
                ("calls_a_parametrized_child", "extension_keeps_it", "clamps_it"),
                tied_to_first=True,
            ),
            Layer(("linear",), reshard=False, frozen=True, tied_to_first=True),
        ),
        (Step(forwards=2),),
        sizes=(1000, 300, 0),
    ),
    "an extension holds a weight that a checkpoint gathers again": Program(
        (
            Layer(("linear",)),
            Layer(
                ("function_keeps_it", "extension_keeps_it", "function_fills_a_shared_buffer"),
                around="checkpoint",
                inside="by_hand_saving",
            ),
        ),
        (Step(syncs_early=False), Step(syncs_early=False)),
        sizes=(0, 0, 0),
    ),
    "one gradient is copied and another is asked for": Program(
        (Layer(("linear", "function_fills_a_shared_buffer"), inside="by_hand_saving"),),
        (Step(microbatches=2), Step()),
    ),
}
