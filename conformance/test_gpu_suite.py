"""The staged GPU run keeps what it has found, however it ends."""

import json
import math
import os
import shutil
import subprocess
import sys

import pytest

from gpu_suite import stages
from gpu_suite.summary import summarise

TESTS = """
import time, pytest
def test_good(): pass
def test_absent(): pytest.skip("needs a second card")
def test_bad(): assert 1 + 1 == {two}, "the sum is off"
def test_endless(): time.sleep({sleep})
def test_last(): pass
"""


def run_stage(folder, *, two=2, sleep=0, stop_after=None):
    """Returns each summary that was saved on the way."""
    (folder / "test_sample.py").write_text(TESTS.format(two=two, sleep=sleep))
    stage, summaries = stages.Stage("conformance", 1, log=folder / "log"), []

    def save():
        summaries.append(summarise("A machine.", [stage, stages.Stage("gate", 1)]))
        if stage.state == "running" and len(stage.tests) == stop_after:
            raise KeyboardInterrupt

    arguments = ["-m", "pytest", "-p", "gpu_suite.record", "--rootdir", folder, folder]
    if stop_after is None:
        stages.run(stage, arguments, math.inf, save)
    else:
        with pytest.raises(KeyboardInterrupt):
            stages.run(stage, arguments, math.inf, save)
    return summaries


@pytest.mark.cpu_only
class TestStages:
    def test_one_that_ends(self, tmp_path):
        summary = run_stage(tmp_path)[-1]
        assert "| conformance | passed | 4 passed, 1 skipped |" in summary
        assert "1 skipped: needs a second card" in summary and "| gate | not run |" in summary

    def test_an_interrupt_keeps_each_result_and_the_failures_traceback(self, tmp_path):
        *_, before, after = run_stage(tmp_path, two=3, sleep=600, stop_after=3)
        counts = "1 failed, 1 passed, 1 skipped, 2 not reached"
        assert f"| running | {counts} |" in before and f"| FAILED | {counts} |" in after
        assert "test_sample.py::test_bad\n    AssertionError: the sum is off" in before
        assert "assert (1 + 1) == 3" in (tmp_path / "log").read_text()

    def test_one_whose_time_is_up_is_ended_and_has_not_passed(self, tmp_path):
        stage = stages.Stage("parity", 1, log=tmp_path / "log")
        stages.run(stage, ["-c", "import time; time.sleep(600)"], 0.5, list)
        assert stage.state == "cut off"

    def test_one_that_fails_before_any_test_shows_its_log(self, tmp_path):
        stage = stages.Stage("parity", 1, log=tmp_path / "log")
        stages.run(stage, ["-c", "exit('no such driver')"], math.inf, list)
        assert "| FAILED |" in (summary := summarise("", [stage])) and "no such driver" in summary

    def test_one_that_fails_with_no_failed_test_shows_its_log(self, tmp_path):
        stage = stages.Stage("core", 1, log=tmp_path / "log", tests={"one": ("skipped", "why")})
        stages.run(stage, ["-c", "exit('a worker was lost')"], math.inf, list)
        assert "| FAILED |" in (summary := summarise("", [stage])) and "was lost" in summary


@pytest.mark.cpu_only
@pytest.mark.parametrize(("ci", "status"), [("", 0), ("true", pytest.ExitCode.USAGE_ERROR)])
def test_with_no_compiler_the_run_says_what_it_leaves_out_and_ci_fails(tmp_path, ci, status):
    shutil.copy(stages.ROOT / "conftest.py", tmp_path)
    for folder in "gpu_suite", "simulator", "support":
        shutil.copytree(stages.ROOT / folder, tmp_path / folder)
    command = [sys.executable, "-m", "pytest", "--device", "sim", "--if-buildable"]
    settings = {**os.environ, "CXX": "no-such-compiler", "CI": ci}
    done = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True)
    assert done.returncode == status and "needs no-such-compiler" in done.stdout + done.stderr
    assert ("LEFT OUT" in done.stdout + done.stderr) == (not ci)


@pytest.mark.sim_only
def test_two_stages_on_one_simulated_card(tmp_path, monkeypatch):
    monkeypatch.setenv("SIM_CARDS", "1")
    monkeypatch.delenv("FSDP_IMPL_SHARED_CARD", raising=False)
    command = [sys.executable, "-m", "gpu_suite", "backend", "parity", "--device", "sim"]
    options = ["--out", tmp_path, "--minutes", "inf"]
    done = subprocess.run([*command, *options], cwd=stages.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "SIMULATED" in done.stdout and (tmp_path / "summary.md").read_text() in done.stdout
    assert "share a card use simccl" in done.stdout and "| 3 passed |" in done.stdout
    report = json.loads((tmp_path / "parity" / "parity.json").read_text())
    assert [(each["comparison"], each["verdict"]) for each in report["results"]] == [
        (f"against {other}", "holds") for other in ("one process", "ddp", "fsdp2")
    ]


@pytest.mark.sim_only
def test_the_summary_says_why_a_shared_card_fell_back(tmp_path):
    command = [sys.executable, "-m", "gpu_suite", "backend", "--device", "sim", "--out", tmp_path]
    settings = {**os.environ, "SIM_CARDS": "1", "FSDP_IMPL_SHARED_CARD": "gloo: it was refused"}
    done = subprocess.run(command, cwd=stages.ROOT, env=settings, capture_output=True, text=True)
    assert "FELL BACK to gloo: it was refused" in done.stdout, done.stdout + done.stderr
    assert "| backend | passed | 2 passed, 1 skipped |" in done.stdout
