"""What runs, in which order, and how one stage is run until its time is up."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from gpu_suite import record

ROOT = Path(__file__).parents[1]
_BACKEND_TESTS = "conformance/test_native_backend.py"
_SECONDS_OF_A_FULL_GATE = 420
_SECONDS_TO_STOP = 5


@dataclass
class Stage:
    name: str
    share: float  # of the time; what a stage leaves goes to those after it
    state: str = "not run"  # running, passed, FAILED or cut off
    seconds: float = 0
    planned: int = 0
    tests: dict = field(default_factory=dict)  # by name: the outcome, and the reason for it
    log: Path | None = None

    @property
    def outcomes(self):
        return Counter(outcome for outcome, _ in self.tests.values())


def all_stages():
    """The most telling come first."""
    return [Stage("backend", 1.5), Stage("parity", 2), Stage("conformance", 4), Stage("gate", 2.5)]


def arguments_of(stage, options, cards, seconds):
    """For Python. `seconds` is the time that the stage has."""
    if stage.name == "parity":
        # Three ranks show uneven shards and the order of sums. On one card, two share it.
        world = ["--world", str(min(3, max(2, cards))), "--out", str(options.out / "parity")]
        return ["-m", "fsdp_impl", "parity", "--device", options.device, *world]
    pytest = ["-m", "pytest", "-p", "gpu_suite.record", "--device", options.device, "--tb=short"]
    if stage.name == "backend":
        return [*pytest, _BACKEND_TESTS]
    if stage.name == "gate":
        effort = "1" if seconds > _SECONDS_OF_A_FULL_GATE else "0"
        recording = ["--record-baseline"] * options.record_baseline
        return [*pytest, "perf/test_regression_gate.py", "--effort", effort, *recording]
    workers = str(max(2, min(8, (os.cpu_count() or 1) // 2)))
    parallel = ["-n", workers, "--dist", "loadfile", "--no-loadscope-reorder"]
    return [
        *pytest,
        *(parallel if find_spec("xdist") else []),
        *("--continue-on-collection-errors", "--deselect", _BACKEND_TESTS),
    ]


def run(stage, arguments, seconds, on_change):
    """Keeps `stage` up to date while it runs, and calls `on_change` about once a second."""
    started, stage.state = time.monotonic(), "running"
    paths = filter(None, [str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")])
    with tempfile.NamedTemporaryFile("r") as results, stage.log.open("w") as log:
        settings = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env={**os.environ, **settings, record.VARIABLE: results.name},
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        status = None
        try:
            while status is None and (left := started + seconds - time.monotonic()) > 0:
                with suppress(subprocess.TimeoutExpired):
                    status = process.wait(min(1, left))
                _update(stage, results.name, started)
                on_change()
        finally:
            _update(stage, results.name, started)
            failed = status or stage.outcomes["failed"]
            stage.state = "FAILED" if failed else "cut off" if status is None else "passed"
            on_change()
            _stop(process)


def _update(stage, results, started):
    stage.seconds = time.monotonic() - started
    *lines, _unfinished = Path(results).read_text().split("\n")
    for entry in map(json.loads, lines):
        if "planned" in entry:
            stage.planned = entry["planned"]
        else:
            stage.tests[entry["test"]] = entry["outcome"], entry["reason"]


def _stop(process):
    """Ctrl-C first, which leaves the ranks' stacks in the log. Ranks end with their caller."""
    for request in signal.SIGINT, signal.SIGKILL:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, request)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_STOP)
