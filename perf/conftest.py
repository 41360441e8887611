"""The options of `pytest perf`, and the tables that it ends with."""

import sys
from pathlib import Path

import pytest

from perf.figures import Figures, markdown
from perf.instruments import Rig

_FIGURES = pytest.StashKey[Figures]()


def pytest_addoption(parser):
    group = parser.getgroup("perf")
    group.addoption(
        "--update-docs",
        action="store_true",
        help="rewrite the tables and the plot of docs/performance.md",
    )
    group.addoption(
        "--record-baseline",
        action="store_true",
        help="store the regression gate's ratios for this device model in perf/baselines.json",
    )
    group.addoption(
        "--effort",
        type=float,
        default=1.0,
        help="scale how long each benchmark measures: 0 is the least, 4 halves the noise",
    )
    group.addoption(
        "--job",
        action="append",
        help="measure only the everyday jobs whose names contain this; it may be repeated",
    )


def pytest_configure(config):
    device = config.getoption("--device")
    if sys.platform != "linux":
        raise pytest.UsageError("the benchmarks read /proc, so they need Linux")
    if not 0 <= config.getoption("--effort") < float("inf"):
        raise pytest.UsageError("--effort must be a number from 0 up")
    if config.getoption("--update-docs") and device != "cpu":
        raise pytest.UsageError("--update-docs needs --device cpu: the page describes CPU runs")
    config.stash[_FIGURES] = Figures(device)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            # They last as long as --effort says, and ranks that stall have a timeout of their own.
            item.add_marker(pytest.mark.timeout(0))


def pytest_terminal_summary(terminalreporter, config):
    figures = config.stash[_FIGURES]
    for name, table in figures.tables.items():
        terminalreporter.section(f"{name}: {table['measured on']}", sep="-")
        terminalreporter.line(markdown(table))
    if config.getoption("--update-docs") and figures.tables:
        figures.update_docs()
        terminalreporter.line(f"docs/performance.md now has: {', '.join(figures.tables)}")


@pytest.fixture
def figures(pytestconfig):
    return pytestconfig.stash[_FIGURES]


@pytest.fixture
def rig(pytestconfig):
    return Rig(pytestconfig.getoption("--device"), effort=pytestconfig.getoption("--effort"))


@pytest.fixture
def record(request):
    """`record(times, name)` hands pytest-benchmark the times that the ranks took for `name`.

    Its own timer cannot see into other processes, so it is given a clock that replays them.
    """
    now = 0.0

    def advance(samples):
        nonlocal now
        now += next(samples)

    def replay(times, name):
        benchmark.extra_info["seconds"] = times
        benchmark.pedantic(advance, (iter(times[name]),), rounds=len(times[name]))

    request.applymarker(pytest.mark.benchmark(timer=lambda: now))
    benchmark = request.getfixturevalue("benchmark")
    return replay
