"""Whether the ranks saw what one process saw, and how closely they must."""

import math

from fsdp_impl.harness.cases.catalogue import FLOAT64
from fsdp_impl.harness.cases.judging import judge
from property_tests.programs import program as p
from property_tests.programs.model import Model, Route

# Sums of some ten terms near 1, each rounded to float32, judged against a floor of 1e-3.
FLOAT32 = 2**-24 * 10 / 1e-3


def tolerance(program):
    weights = [weight for layer in program.layers for weight in layer.weights]
    if any(w.float32 for w in weights) or any(layer.compute_float32 for layer in program.layers):
        return FLOAT32
    return 0.0 if _promised_same_bits(program) else FLOAT64


def _promised_same_bits(program):
    """Reproducible sums equal those of one process that accumulates microbatches one by one."""
    return (
        program.reproducible
        and program.reduction == "sum"
        and not any(isinstance(action, p.Clip) for action in program.actions)
        and not _meets_a_weight_again(program)
        # A reentrant checkpoint adds to .grad part-way through a microbatch.
        and not any(
            "reentrant" in (layer.checkpoint_around, layer.checkpoint_inside)
            for layer in program.layers
        )
    )


def _meets_a_weight_again(program):
    """Each gather adds up its own uses first, so then only meshes agree with each other."""
    backwards = [action for action in program.actions if isinstance(action, p.Backward)]
    forwards = [action for action in program.actions if isinstance(action, p.Forward)]
    keeps_losses = forwards or any(action.retain for action in backwards)
    if keeps_losses and any(action.losses == "all" for action in backwards):
        return True
    model, ranks = Model(program), range(math.prod(program.mesh))
    actions = [*forwards, *backwards, p.Backward()]  # every program ends with a plain one
    return any(
        model.reuses_a_weight(Route.of(program, action.detours, rank))
        for action in actions
        for rank in ranks
    )


def verdict(program, endings, expected):
    """No program is due a refusal, so an error on any rank is a fault."""
    return judge(endings, expected, tolerance(program))
