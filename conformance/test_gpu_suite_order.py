"""The GPU run reaches the most telling tests first, and keeps all its workers on them."""

import math
import re
from argparse import Namespace
from itertools import groupby

import pytest

from gpu_suite import stages

pytestmark = pytest.mark.cpu_only

SAMPLE = """
import os, pathlib, time, pytest

def note(what):
    with open(pathlib.Path(__file__).parents[1] / "notes", "a") as file:
        print(what, os.environ["PYTEST_XDIST_WORKER"], file=file)
"""
COSTLY_FIXTURE = """
@pytest.fixture(scope="module", params=[0, 1])
def launch(request):
    note(f"launch-{request.param}")

@pytest.mark.parametrize("case", range(4))
def test_it(launch, case): pass
"""
MANY = """
@pytest.mark.parametrize("case", range({count}))
def test_it(case):
    note("{name}")
    time.sleep(0.2)
"""


def run(folder, name, *more, device="cpu"):
    stage = stages.Stage(name, 1, log=folder / f"{name}.log")
    arguments = stages.arguments_of(stage, Namespace(device=device), 1, math.inf)
    stages.run(stage, [*arguments, *more], math.inf, list)
    assert stage.state == "passed", stage.log.read_text()
    return stage


def test_the_core_has_one_of_each_kind_first_and_no_test_is_lost_or_run_twice(tmp_path):
    # Without the root conftest, no test is left out for want of a device.
    listing = ["--collect-only", "-q", "--noconftest", "-p", "no:cacheprovider", "-n", "0"]
    (tmp_path / "accepts_device.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--device')"
    )
    listing += ["-p", "accepts_device", "-o", f"pythonpath=. {tmp_path}"]

    def listed(name, *more):
        log = run(tmp_path, name, *listing, *more).log.read_text()
        return re.findall(r"^\w+/\S+\.py::.*", log, re.M)

    core, rest = listed("core"), listed("conformance")
    files = [name.partition("::")[0].rpartition("/")[2] for name in core]
    assert [file for file, _ in groupby(files)][:7] == [
        "test_gradient_equivalence.py",
        "test_partial_sum.py",
        "test_streams.py",
        "test_host_waits.py",
        "test_offload_traffic.py",
        "test_compile.py",
        "test_data_parallel.py",
    ]
    first_round = core[: files.index("test_compile.py")]
    for kind in "no_step_makes_the_host_wait", "captured_and_replayed":
        assert any(kind in name for name in first_round)
    assert all("inductor" in name for name in core if re.search("_compile.py|_parallel.py", name))

    assert sorted(core + rest) == sorted(listed("conformance", "--part", "all"))
    assert any("test_compile.py" in name and "root-inductor" in name for name in rest)  # slow
    assert not any("test_native_backend" in name for name in rest)


def test_workers_share_a_file_take_files_in_turn_and_set_a_fixture_up_once(tmp_path):
    (folder := tmp_path / "conformance").mkdir()
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--device')"
    )
    (folder / "test_a.py").write_text(SAMPLE + MANY.format(count=16, name="a"))
    (folder / "test_b.py").write_text(SAMPLE + COSTLY_FIXTURE)
    (folder / "test_z.py").write_text(SAMPLE + MANY.format(count=1, name="z"))
    stage = run(tmp_path, "conformance", "-n", "2", "-c", tmp_path / "pytest.ini", folder)

    notes = [line.split() for line in (tmp_path / "notes").read_text().splitlines()]
    names = [name for name, _ in notes]
    assert stage.outcomes == {"passed": 25}
    assert {worker for name, worker in notes if name == "a"} == {"gw0", "gw1"}
    assert names.count("launch-0") == names.count("launch-1") == 1
    assert "a" in names[names.index("z") :], "the last file waited for the whole of the first"
