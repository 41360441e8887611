"""Combinations that once went wrong."""

from property_tests.features.program import Backward, Program, RollBack, Save, Step, Unfreeze

FOUND = {
    "each rank's state dict is loaded after a block has been unfrozen": Program(
        (
            Backward(),
            Step(),
            Save("state_dict"),
            Unfreeze(),
            RollBack(anew=True),
            Backward(),
            Step(),
        ),
        optimizer="adafactor",
        shard_optimizer="plain",
        frozen=True,
        mesh=(4,),
    ),
}
