"""Reports as files: JSON, JUnit XML, CSV, PNG and one self-contained HTML page."""

import base64
import csv
import dataclasses
import io
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from fsdp_impl.harness.errors import UsageError
from fsdp_impl.harness.reports import plots
from fsdp_impl.harness.reports.results import LOSS, Parity, Report, Result, figure
from fsdp_impl.harness.reports.wording import check_verdict, parity_title, printable

FORMAT_VERSION = 1
_JSON_KEYS = {"config": "recipe"}  # fields that the format knows by another name


@contextmanager
def _writing(folder: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write the reports to {folder}: {error.strerror}") from error


def make_folder(path: str | Path) -> Path:
    """Called before the work, so that a bad `--out` does not cost a run."""
    with _writing(path):
        Path(path).mkdir(parents=True, exist_ok=True)
    if not os.access(path, os.W_OK):
        raise UsageError(f"cannot write the reports to {path}: Permission denied")
    return Path(path)


def _write_json(path: Path, found: Report | Parity) -> None:
    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    fields = {_JSON_KEYS.get(k, k): v for k, v in dataclasses.asdict(found).items()}
    data = {"format_version": FORMAT_VERSION, "verdict": found.verdict, **fields}
    path.write_text(json.dumps(finite(data), indent=1) + "\n")


def write_parity(found: Parity, folder: Path) -> None:
    steps = range(1, len(found.bound) + 1)
    measures = [measure for result in found.results for measure in result.measures]
    parted = [measure.step for measure in measures if measure.kind == LOSS and not measure.holds]
    with _writing(folder):
        _write_json(folder / "parity.json", found)
        with open(folder / "curves.csv", "w", newline="", encoding="utf-8") as file:
            rows = zip(steps, *found.curves.values(), found.bound, strict=True)
            csv.writer(file).writerows([("step", *found.curves, "bound"), *rows])
        plots.plot_curves(
            folder / "curves.png",
            steps,
            found.curves,
            found.differences(),
            found.bound,
            title=parity_title(found),
            parted_at=min(parted, default=None),
        )


def write_check(report: Report, folder: Path) -> None:
    with _writing(folder):
        _write_json(folder / "report.json", report)
        _junit(report).write(folder / "junit.xml", encoding="utf-8", xml_declaration=True)
        (folder / "report.html").write_text(_html(report), encoding="utf-8")


def _junit(report: Report) -> ElementTree.ElementTree:
    tags = {"differs": "failure", "hung": "error", "crashed": "error", "skipped": "skipped"}
    found = [tags.get(result.verdict) for result in report.results]
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name=printable(f"fsdp-impl check {report.job}"),
        tests=str(len(found)),
        failures=str(found.count("failure")),
        errors=str(found.count("error")),
        skipped=str(found.count("skipped")),
    )
    for result, tag in zip(report.results, found, strict=True):
        group = printable(f"{report.engine}.mesh {result.mesh}")
        case = ElementTree.SubElement(suite, "testcase", classname=group, name=result.comparison)
        if tag is not None:
            account = printable(result.account())
            ElementTree.SubElement(case, tag, message=account.splitlines()[0]).text = account
    return ElementTree.ElementTree(root)


def _html(report: Report) -> str:
    import jinja2

    source = resources.files(__package__).joinpath("check.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["figure"] = figure
    meshes: dict[str, list[Result]] = {}
    for result in report.results:
        meshes.setdefault(result.mesh, []).append(result)
    pictures = {mesh: _picture(results) for mesh, results in meshes.items()}
    return environment.from_string(source).render(
        report=report, verdict=check_verdict(report), meshes=meshes, pictures=pictures
    )


def _picture(results: list[Result]) -> str:
    """Differences and bounds in the order in which they were compared, as base64 PNG."""
    measures = [(result.comparison, measure) for result in results for measure in result.measures]
    if not measures:
        return ""
    buffer = io.BytesIO()
    plots.plot_measures(buffer, measures)
    return base64.b64encode(buffer.getvalue()).decode()
