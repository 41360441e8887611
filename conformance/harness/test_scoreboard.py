"""The scoreboard tells right from refused, wrong and hung, and is fair to FSDP2."""

import json
import os
import pickle
import time
from dataclasses import replace

import pytest
import torch

from fsdp_impl import FSDPError
from fsdp_impl.harness.adapters import FsdpImplAdapter
from fsdp_impl.harness.cases.catalogue import Case, all_cases
from fsdp_impl.harness.cases.judging import Failure, difference, judge
from fsdp_impl.harness.cases.running import run_cases
from fsdp_impl.harness.cli import main
from fsdp_impl.harness.records import Piece, piece_of

pytestmark = pytest.mark.cpu_only


def on_the_second_rank(name, act, **options):
    def program(run):
        run.record("value", torch.ones(3))
        if run.rank == 1:
            act(run)

    program.__name__ = name
    return Case(program, **options)


def refuse(run):
    raise FSDPError("no")


def test_each_ending_gets_its_verdict_and_spoils_no_later_case():
    cases = [
        on_the_second_rank("differs", lambda run: run.snapshots["value"].local.fill_(1 + 1e-8)),
        on_the_second_rank("raises", refuse, refused="no"),
        on_the_second_rank("exits", lambda run: os._exit(3)),
        on_the_second_rank("needs_a_package", refuse, imports=("no_such_package.models",)),
        on_the_second_rank("agrees", lambda run: time.sleep(0.1)),
    ]
    verdicts = run_cases(cases, FsdpImplAdapter(), (2,))
    assert [v.word for v in verdicts.values()] == [
        "wrong",
        "refused",
        "refused",
        "skipped",
        "right",
    ]
    assert verdicts["differs"].detail == "value holds 1.00000001, not 1 (rank 1)"
    assert "exit code 3" in verdicts["exits"].detail
    assert not verdicts["raises"].satisfies(cases[1]), "only one of the two ranks was told"


def test_a_wait_that_only_the_timeout_ends_is_a_hang():
    case = on_the_second_rank("waits", lambda run: run.barrier())
    assert run_cases([case], FsdpImplAdapter(), (2,), timeout=3)["waits"].word == "hung"


def test_only_the_stated_verdict_satisfies_a_case():
    refused, right = Case(refuse, refused="waiting for rank 1"), Case(refuse)
    clear = judge([Failure("FSDPError", "timed out waiting for rank 1")] * 2, {}, 0)
    assert clear.word == "refused"
    assert clear.satisfies(refused) and not clear.satisfies(right)
    assert not clear.satisfies(Case(refuse, refused="another error"))
    assert not judge([Failure("KeyError", "waiting for rank 1")] * 2, {}, 0).satisfies(refused)
    agreed = judge([{}, {}], {}, 0)
    assert agreed.satisfies(right) and not agreed.satisfies(refused)


@pytest.mark.parametrize(
    ("name", "refused", "status"),
    [
        ("plain_training", "anything", 1),
        ("ranks_build_different_shapes", None, 1),
        ("ranks_build_different_shapes", "the ranks disagree", 0),
    ],
)
def test_the_exit_status_follows_the_stated_verdict(capsys, monkeypatch, name, refused, status):
    cases = [replace(case, refused=refused) for case in all_cases() if case.name == name]
    monkeypatch.setattr("fsdp_impl.harness.cases.catalogue.all_cases", lambda: cases)
    assert main(["scoreboard", "--timeout", "60"]) == status
    assert (f"fsdp_impl fails {name}, which must be" in capsys.readouterr().out) == bool(status)


def test_a_shard_is_compared_with_its_own_slice():
    whole = piece_of(torch.arange(5.0))

    def shard(*values):
        return Piece(torch.tensor(values), (5,), [[0, 1, 2, 3], [4, 5, 6, 7]], (None, 0))

    assert difference(shard(2.0, 3.0), 1, whole, 0) is None
    assert difference(shard(2.0, 3.0), 5, whole, 0) is None
    assert difference(shard(), 3, whole, 0) is None
    for wrong, rank in (shard(2.0, 3.0), 0), (shard(4.0, 0.0), 2), (shard(torch.nan), 2), (None, 0):
        assert difference(wrong, rank, whole, 1e-3)
    assert difference(piece_of(torch.zeros(5)), 0, None, 1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int8, torch.complex64])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (5000,)])
def test_a_piece_leaves_its_process_unchanged(dtype, shape):
    piece = Piece((9 * torch.randn(shape)).to(dtype), (7,), [0, 1], (0,))
    arrived = pickle.loads(pickle.dumps(piece))
    torch.testing.assert_close(arrived.local, piece.local, rtol=0, atol=0)
    assert (arrived.shape, arrived.ranks, arrived.dims) == ((7,), [0, 1], (0,))


def test_cases_have_names_of_their_own():
    names = [case.name for case in all_cases()]
    assert len(set(names)) == len(names)


def test_fsdp2_gets_its_options_and_its_documented_limits(capsys):
    words = ["plain training", "own_seed", "evaluation_before_clipping", "different_parameters"]
    assert main(["scoreboard", *words, "--timeout", "60", "--format", "json"]) == 0
    found = {case["name"]: case for case in json.loads(capsys.readouterr().out)["cases"]}
    assert {case["fsdp_impl"]["verdict"] for case in found.values()} == {"right"}
    assert found["plain_training"]["fsdp2"] == {"verdict": "right", "detail": "", "note": ""}
    assert found["evaluation_before_clipping"]["fsdp2"]["verdict"] == "right"
    seeds = found["each_rank_has_its_own_seed"]["fsdp2"]
    assert seeds["verdict"] == "wrong" and seeds["note"].startswith("by design")
    if hasattr(torch.distributed.fsdp.FSDPModule, "set_reduce_scatter_unused_params"):
        assert found["ranks_use_different_parameters_of_a_unit"]["fsdp2"]["verdict"] == "right"


def test_what_ranks_print_stays_out_of_the_json(capfd, monkeypatch):
    # FSDP2 prints "reduce-scatter expects uniform gradient dtype" before it raises it.
    cases = [case for case in all_cases() if case.name.startswith("bf16_branch_first_runs")]
    cases.append(on_the_second_rank("prints", lambda run: print("a log line")))
    monkeypatch.setattr("fsdp_impl.harness.cases.catalogue.all_cases", lambda: cases)
    assert main(["scoreboard", "--timeout", "60", "--format", "json"]) == 0
    assert len(json.loads(capfd.readouterr().out)["cases"]) == 2


def test_markdown_lists_only_what_is_not_right_on_both_engines(capsys):
    words = ["plain_training", "own_seed", "ranks_shard_in_different_orders"]
    assert main(["scoreboard", *words, "--timeout", "60", "--format", "markdown"]) == 0
    out = capsys.readouterr().out
    assert "- fsdp_impl: 2 right, 1 refused, 0 wrong, 0 hung." in out
    assert "- **FSDP2, by design:** 1 of these 2 cases" in out
    assert "- **fsdp_impl, refused:** ranks shard in different orders" in out
    assert "plain training" not in out and "Ordinary training" not in out


@pytest.mark.parametrize("form", ["table", "markdown"])
def test_a_fault_of_this_engine_exits_with_1(capsys, monkeypatch, form):
    class Summing(FsdpImplAdapter):
        def fully_shard(self, module, **options):
            super().fully_shard(module, grad_reduction="sum", **options)

    monkeypatch.setattr("fsdp_impl.harness.cases.scoreboard.FsdpImplAdapter", Summing)
    assert main(["scoreboard", "plain_training", "--timeout", "60", "--format", form]) == 1
    out = capsys.readouterr().out
    assert "fsdp_impl: 0 right, 0 refused, 1 wrong, 0 hung." in out
    assert f"FSDP2 of torch {torch.__version__}: 1 right" in out


@pytest.mark.parametrize(
    "arguments",
    [["[nonsense]"], ["--mesh", "1"], ["--mesh", "2x2x2"], ["--mesh", "99"], ["--timeout", "nan"]],
)
def test_bad_usage_gets_one_line(capsys, arguments):
    assert main(["scoreboard", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert arguments[-1] in line
