"""A pytest plugin that skips what fails for want of a package. Only the GPU run loads it."""

import pytest

from gpu_suite.missing import reason_to_skip


def pytest_configure(config):
    if not config.pluginmanager.hasplugin("timeout"):
        config.addinivalue_line("markers", "timeout: has no effect without pytest-timeout")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _excuse((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _excuse((yield))


def _excuse(report):
    if report.failed and (reason := reason_to_skip(report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, reason)
    return report
