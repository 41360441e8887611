"""In the GPU run, a package that is not installed skips what needs it, and fails nothing."""

import math
import os
import re
import subprocess
import sys
import sysconfig
import venv
from argparse import Namespace
from pathlib import Path

import pytest

from gpu_suite import missing, stages
from gpu_suite.summary import summarise

pytestmark = pytest.mark.cpu_only

FILES = {
    "at_import": "import bs4",
    "in_a_test": "def test_it(): from matplotlib import pyplot",
    "in_a_fixture": "@pytest.fixture\ndef text(): import bs4\ndef test_it(text): pass",
    "in_a_process": """
def test_it():
    done = subprocess.run([sys.executable, "-c", "import rich"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
""",
    "sound": "@pytest.mark.timeout(60)\ndef test_it(): pass",
}
FAULTS = {
    "ours": "import fsdp_impl.no_such_module",
    "misspelt": "def test_it(): import bs5",
    "part_of_one_that_is_there": "def test_it(): import jinja2.no_such_module",
    "wrong": "def test_it(): assert 'bs4' == 'rich'",
}


@pytest.fixture
def hide(tmp_path, monkeypatch):
    """`hide(*packages)` has stages run in an environment that is this one less those."""

    def hide(*packages):
        venv.create(home := tmp_path / "venv", symlinks=True)
        [site] = home.glob("lib/*/site-packages")
        names = {package.replace("-", "_") for package in packages}
        names |= {module for module, package in missing.PACKAGES.items() if package in packages}
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if re.split(r"[-.]", entry.name)[0].lower() not in names:
                (site / entry.name).symlink_to(entry)
        monkeypatch.setattr(sys, "executable", str(home / "bin" / "python"))
        others = [entry for entry in sys.path if entry != sysconfig.get_path("purelib")]
        monkeypatch.setattr(sys, "path", [*others, str(site)])
        for name in names:
            monkeypatch.delitem(sys.modules, name, raising=False)

    return hide


def run(folder, name, *more):
    stage = stages.Stage(name, 1, log=folder / "log")
    options = Namespace(device="cpu", out=folder, record_baseline=False)
    stages.run(stage, [*stages.arguments_of(stage, options, 1, math.inf), *more], math.inf, list)
    return stage, summarise("", [stage])


def sample(folder, files):
    """The arguments that have pytest run these files."""
    (folder := folder / "sample").mkdir()
    option = "def pytest_addoption(parser): parser.addoption('--device')"
    (folder / "conftest.py").write_text(option)
    for name, text in files.items():
        (folder / f"test_{name}.py").write_text(f"import pytest, subprocess, sys\n{text}\n")
    return ["-c", stages.ROOT / "pyproject.toml", "--rootdir", folder, folder]


@pytest.mark.parametrize("plugins", [[], ["pytest-xdist", "pytest-timeout"]], ids=["xdist", "bare"])
def test_what_needs_a_missing_package_is_skipped_by_its_name(tmp_path, hide, plugins):
    hide("beautifulsoup4", "matplotlib", "rich", *plugins)
    _, summary = run(tmp_path, "conformance", *sample(tmp_path, FILES))
    assert "| conformance | passed | 1 passed, 4 skipped |" in summary
    for count, package in (2, "beautifulsoup4"), (1, "matplotlib"), (1, "rich"):
        assert f"{count} skipped: needs {package}," in summary


def test_other_failures_stay_failures(tmp_path, hide):
    hide("beautifulsoup4", "rich", "pytest-xdist")
    _, summary = run(tmp_path, "conformance", *sample(tmp_path, FAULTS))
    assert "| conformance | FAILED | 4 failed |" in summary


def test_outside_the_gpu_run_a_missing_package_fails(tmp_path, hide):
    hide("beautifulsoup4")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--co",
        "conformance/harness/test_compare_reading.py",
    ]
    settings = {**os.environ, "PYTHONPATH": str(stages.ROOT / "src")}
    done = subprocess.run(command, cwd=stages.ROOT, env=settings, capture_output=True, text=True)
    assert done.returncode == pytest.ExitCode.INTERRUPTED and "named 'bs4'" in done.stdout


@pytest.mark.parametrize(
    ("name", "package"),
    [("backend", "pytest"), ("core", "cloudpickle"), ("parity", "rich")],
)
def test_a_stage_that_cannot_start_is_skipped(tmp_path, hide, name, package):
    hide(package)
    _, summary = run(tmp_path, name)
    assert f"| {name} | skipped |" in summary and f"skipped: needs {package}," in summary


ESSENTIAL = {"pytest", "cloudpickle", "jinja2"}  # torch itself needs jinja2
OPTIONAL = sorted({*missing.PACKAGES.values()} - ESSENTIAL)


@pytest.mark.parametrize(
    "packages",
    [
        pytest.param(OPTIONAL, id="all"),
        *(pytest.param([each], id=each, marks=pytest.mark.slow) for each in OPTIONAL),
    ],
)
def test_the_real_tests_are_collected_without(tmp_path, hide, packages):
    hide(*packages)
    tests = ["conformance", "property_tests", "perf/test_regression_gate.py"]
    stage, summary = run(tmp_path, "conformance", "--collect-only", "--part", "all", *tests)
    assert stage.state != "FAILED" and stage.planned > 1000, summary


def test_every_package_that_the_project_declares_is_known():
    text = (stages.ROOT / "pyproject.toml").read_text()
    lists = text[text.index("\ndependencies") : text.index("[project.scripts]")]
    declared = set(re.findall(r'"([\w-]+)[>=<]', lists))
    assert declared - {*missing.PACKAGES.values()} == {"torch", "numpy"}
