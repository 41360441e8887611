"""A pytest plugin that writes down each result at once, so that a run may be cut off."""

import json
import os

import pytest

VARIABLE = "GPU_SUITE_RESULTS"


def pytest_configure(config):
    # Neither xdist's workers nor a pytest that a test starts inherit the variable.
    if path := os.environ.pop(VARIABLE, None):
        config.pluginmanager.register(_Recorder(path))


class _Recorder:
    def __init__(self, path):
        self._path = path

    def _write(self, **entry):
        with open(self._path, "a") as file:
            print(json.dumps(entry), file=file)

    def pytest_collection_finish(self, session):
        self._write(planned=len(session.items))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        self._write(planned=len(ids))

    def pytest_collectreport(self, report):
        if not report.passed:
            self._note(report, collected=False)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._note(report)

    def _note(self, report, collected=True):
        reason = ""
        if report.skipped:
            reason = report.longrepr[-1].removeprefix("Skipped: ")
        elif report.failed:
            print(f"\n==== {report.nodeid}\n{report.longreprtext}", flush=True)
            crash = getattr(report.longrepr, "reprcrash", None)
            reason = crash.message if crash else report.longreprtext.splitlines()[-1]
        result = {"outcome": report.outcome, "reason": reason.partition("\n")[0]}
        self._write(test=report.nodeid, collected=collected, **result)
