"""Whether the ranks saw what one process saw, and how closely they must."""

import math
import re

import torch

from fsdp_impl.harness.cases.catalogue import FLOAT64
from fsdp_impl.harness.cases.judging import judge
from fsdp_impl.harness.records import Piece
from property_tests.programs import program as p
from property_tests.programs.model import Model, Route

# Sums of some ten terms near 1, each rounded to float32, judged against a floor of 1e-3.
FLOAT32 = 2**-24 * 10 / 1e-3
# Away from that floor, the error as a part of the value, or of 1 if the value is smaller.
# The worst in 200 generated programs with float32 in them was 21 roundings.
FLOAT32_LARGE = 2**-24 * 256


def _tolerances(program, expected):
    """By record. float32 loosens only what its rounding can have reached."""
    computes = any(layer.compute_float32 for layer in program.layers)
    if not computes and not any(w.float32 for layer in program.layers for w in layer.weights):
        return dict.fromkeys(expected, 0.0 if _promised_same_bits(program) else FLOAT64)
    # A float32 weight is widened exactly. Its gradient is rounded, which a clip or a step spreads.
    spreading = [n for n, a in enumerate(program.actions) if isinstance(a, p.Clip | p.Step)]
    tolerances = dict.fromkeys(expected, FLOAT64)
    for name, value in expected.items():
        if isinstance(value, Piece) and value.local.numel():
            spread = any(_action_of(name) >= action for action in spreading)
            if computes or spread or value.local.dtype == torch.float32:
                size = value.local.abs().max().item()
                tolerances[name] = min(FLOAT32, FLOAT32_LARGE / min(size, 1)) if size else FLOAT32
    return tolerances


def _action_of(name):
    found = re.search(r"in action (\d+)$", name)
    return int(found[1]) if found else math.inf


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
    tolerances = _tolerances(program, expected)
    found = judge(endings, expected, max(tolerances.values()))
    for name, tolerance in tolerances.items():
        if found.word != "right":
            break
        seen = [{name: records[name]} if name in records else {} for records in endings]
        found = judge(seen, {name: expected[name]}, tolerance)
    return found
