"""Awkward but ordinary programs come out as in one float64 process, or get their stated error."""

import functools
import os

import pytest
import torch

from fsdp_impl.harness.adapters import FsdpImplAdapter
from fsdp_impl.harness.cases.catalogue import Case, all_cases
from fsdp_impl.harness.cases.programs.kit import data, net, shard, train
from fsdp_impl.harness.cases.running import in_one_process, run_cases
from support import wires

CASES = {case.name: case for case in all_cases()}

# "hostile" has the delaying wire, and makes these tiny models take the paths of large ones.
QUICK = ["2-direct-hostile", "3-collective-plain", "2x2-direct-plain"]
SETTINGS = [
    f"{mesh}-{transport}-{wire}"
    for mesh in ("2", "3", "2x2")
    for transport in ("direct", "collective")
    for wire in ("plain", "hostile")
]


def is_quick(setting, name):
    """By default a case runs in the first setting, and in one of the other two."""
    return setting in (QUICK[0], QUICK[1 + len(name) % 2])


def prepare(transport, wire):
    os.environ["FSDP_IMPL_TRANSPORT"] = transport
    if wire == "hostile":
        wires.use(wire=wires.HostileWire)
        wires.use_sizes((64, 0, 0))


@pytest.fixture(scope="module")
def verdicts(request, ranks):
    """Runs all the selected cases of a setting in one launch, when the first is asked for."""
    selected = [
        item.callspec.params
        for item in request.session.items
        if getattr(item, "function", None) is test_case
    ]

    @functools.cache
    def verdicts(setting):
        mesh, transport, wire = setting.split("-")
        return run_cases(
            [CASES[params["name"]] for params in selected if params["setting"] == setting],
            FsdpImplAdapter(),
            tuple(map(int, mesh.split("x"))),
            prepare=functools.partial(prepare, transport, wire),
            launch=ranks.outcomes,
        )

    return verdicts


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        pytest.param(setting, name, marks=() if is_quick(setting, name) else pytest.mark.slow)
        for setting in SETTINGS
        for name in CASES
    ],
)
def test_case(verdicts, setting, name):
    verdict = verdicts(setting)[name]
    assert verdict.satisfies(CASES[name]), f"expected {CASES[name].expectation}, got {verdict}"


def test_a_rank_that_generates_alone_is_told_who_it_waits_for(ranks):
    def others_go_elsewhere(run):
        model = shard(run, net())
        train(run, model)
        if run.rank == 0:
            with torch.no_grad():
                model(data(0))

    case = Case(others_go_elsewhere)
    options = {"timeout": ranks.short_timeout, "launch": ranks.outcomes}
    verdict = run_cases([case], FsdpImplAdapter(), (2,), **options)[case.name]
    waiting, elsewhere = verdict.endings
    assert (waiting.kind, elsewhere) == ("FSDPError", None)
    assert "rank 1" in waiting.message


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("name", "record", "value"),
    [
        ("reentrant_checkpoint_with_two_forwards", "gradient of a.w", 11),
        ("reentrant_checkpoint_around_units_with_two_forwards", "gradient of a.w", 11),
        ("step_after_backward_raised", "gradient of b.w", 1),
        ("zero_grad_discards_unsynced_gradients", "gradient of a.w in step 0", 1),
        ("unit_skipped_after_a_deferred_all_reduce", "gradient of b.w in step 0", 100),
        ("unit_skipped_after_a_deferred_all_reduce", "gradient of b.w in step 1", 1),
        ("ranks_use_different_parameters_of_a_unit", "gradient of u.a in step 0", 0.5),
        ("ranks_use_different_parameters_of_a_unit", "gradient of u.b in step 0", 50),
        ("parameter_that_no_rank_uses", "gradient of u.unused in step 0", None),
        ("parameter_that_no_rank_uses", "u.unused after step 2", 1),
    ],
)
def test_one_process_gives_the_value_worked_out_by_hand(tmp_path, name, record, value):
    found = in_one_process(CASES[name], 2, tmp_path)[record]
    assert found is None if value is None else set(found.local.tolist()) == {value}
