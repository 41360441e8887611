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
from gpu_suite.core import CORE
from gpu_suite.missing import reason_to_skip

ROOT = Path(__file__).parents[1]
USUAL_MOST_RANKS = 4  # of a test; with fewer cards, some share one
_BACKEND_TESTS = "conformance/test_native_backend.py"
_PLUGINS = ("-p", "gpu_suite.record", "-p", "gpu_suite.skips")
_MARKS = "not pretrained and (inductor or not slow)"
_NO_TESTS_COLLECTED = 5  # pytest's exit status
_SECONDS_OF_A_FULL_GATE = 420
_SECONDS_TO_STOP = 5


@dataclass
class Stage:
    name: str
    share: float  # of the time; what a stage leaves goes to those after it
    state: str = "not run"  # running, passed, FAILED, skipped or cut off
    seconds: float = 0
    planned: int = 0
    tests: dict = field(default_factory=dict)  # by name: the outcome, and the reason for it
    reached: set = field(default_factory=set)  # those of `tests` that were planned
    log: Path | None = None

    @property
    def outcomes(self):
        return Counter(outcome for outcome, _ in self.tests.values())


def all_stages():
    """The most telling come first. The last has more tests than time, and takes what is left."""
    shares = {
        "backend": 1.5,
        "core": 4.5,
        "offload": 1.5,
        "parity": 1.5,
        "gate": 2,
        "conformance": 1.5,
    }
    return [Stage(name, share) for name, share in shares.items()]


def arguments_of(stage, options, cards, seconds):
    """For Python. `seconds` is the time that the stage has."""
    if stage.name == "parity":
        # Three ranks show uneven shards and the order of sums. On one card, two share it.
        world = ["--world", str(min(3, max(2, cards))), "--out", str(options.out / "parity")]
        return ["-m", "fsdp_impl", "parity", "--device", options.device, *world]
    pytest = ["-m", "pytest", *_PLUGINS, "--device", options.device, "--tb=short"]
    if stage.name == "backend":
        return [*pytest, _BACKEND_TESTS]
    if stage.name == "offload":
        return [*pytest, "-s", "perf/test_offload.py::test_passes_on_one_device"]
    if stage.name == "gate":
        effort = "1" if seconds > _SECONDS_OF_A_FULL_GATE else "0"
        recording = ["--record-baseline"] * options.record_baseline
        return [*pytest, "perf/test_regression_gate.py", "--effort", effort, *recording]
    workers = str(max(2, min(8, (os.cpu_count() or 1) // 2)))
    pytest += ["-p", "gpu_suite.order", "-m", _MARKS, "--continue-on-collection-errors"]
    if find_spec("xdist"):
        pytest += ["-n", workers, "--dist", "loadgroup"]
    if stage.name == "core":
        return [*pytest, "--part", "core", *dict.fromkeys(file for file, _ in CORE)]
    return [*pytest, "--part", "rest", "--deselect", _BACKEND_TESTS]


def run(stage, arguments, seconds, on_change):
    """Keeps `stage` up to date while it runs, and calls `on_change` about once a second."""
    started, stage.state = time.monotonic(), "running"
    paths = filter(None, [str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")])
    with tempfile.NamedTemporaryFile("r") as results, stage.log.open("w") as log:
        settings = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
        settings["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each rank starts a process per core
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
            _conclude(stage, status)
            on_change()
            _stop(process)


def _conclude(stage, status):
    """`status` is None for a process that still runs."""
    log = stage.log.read_text(errors="replace")
    if status and not stage.tests and (why := reason_to_skip(log)):
        stage.tests[stage.name], status = ("skipped", why), 0
    if set(stage.outcomes) == {"skipped"} and status in (0, _NO_TESTS_COLLECTED):
        stage.state = "skipped"
    elif status or stage.outcomes["failed"]:
        stage.state = "FAILED"
    else:
        stage.state = "cut off" if status is None else "passed"


def _update(stage, results, started):
    stage.seconds = time.monotonic() - started
    *lines, _unfinished = Path(results).read_text().split("\n")
    for entry in map(json.loads, lines):
        if "planned" in entry:
            stage.planned = entry["planned"]
        else:
            stage.tests[entry["test"]] = entry["outcome"], entry["reason"]
            if entry["collected"]:
                stage.reached.add(entry["test"])


def _stop(process):
    """Ctrl-C first, which leaves the ranks' stacks in the log. Ranks end with their caller."""
    for request in signal.SIGINT, signal.SIGKILL:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, request)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_STOP)
