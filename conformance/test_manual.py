"""The manual is true: its tutorial runs, and its reference, messages and links are current."""

import ast
import os
import re
import shutil
import socket
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fsdp_impl
from docs import make_api
from perf import figures

ROOT = Path(__file__).parents[1]
DOCS = sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))

pytestmark = pytest.mark.cpu_only


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", read(page), re.M | re.S)


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", output)}


def run_as_typed(command, folder):
    environ = os.environ | {
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        "CUDA_VISIBLE_DEVICES": "",
        "PET_LOCAL_ADDR": "127.0.0.1",  # torchrun's --local-addr
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),  # loopback
    }
    done = subprocess.run(
        command, shell=True, cwd=folder, env=environ, capture_output=True, text=True
    )
    assert done.returncode == 0, f"$ {command}\n{done.stdout}{done.stderr}"
    return done.stdout


def test_the_tutorial_gives_the_plain_scripts_losses_and_passes_its_check(tmp_path):
    for code in blocks("docs/tutorial.md", "python"):
        (tmp_path / re.match(r"# (\w+\.py)\n", code)[1]).write_text(code, encoding="utf-8")
    sessions = [block.removeprefix("$ ") for block in blocks("docs/tutorial.md", "console")]
    plain, sharded, resumed, check = (session.splitlines()[0] for session in sessions)

    def run(*commands):
        return [run_as_typed(command, tmp_path) for command in commands]

    with ThreadPoolExecutor() as pool:  # most of the time goes into importing torch
        runs = [pool.submit(run, *each) for each in ([plain], [sharded, resumed], [check])]
    outputs = [output for each in runs for output in each.result()]

    expected, before, after, _ = map(losses, outputs)
    assert max(before) < min(after), "the second run did not start from the checkpoint"
    assert before | after == pytest.approx(expected, abs=2e-4)
    assert "fsdp_impl holds" in outputs[-1]
    assert (tmp_path / "fsdp-impl-check" / "report.html").exists()
    for shown, output in zip(sessions, outputs, strict=True):
        assert losses(shown) == pytest.approx(losses(output), abs=1e-3)


def test_the_api_reference_is_current():
    assert read("docs/api.md") == make_api.page(), "it is stale: run `python docs/make_api.py`"


def test_the_api_reference_names_no_private_module():
    named = set(re.findall(r"\bfsdp_impl(?:\.\w+)+", read("docs/api.md")))
    public = {*make_api.MODULES, *(f"fsdp_impl.{name}" for name in fsdp_impl.__all__)}
    assert named and named <= public


@pytest.fixture(scope="module")
def source():
    """Every node of the package's syntax trees, whichever file it is in."""
    files = (ROOT / "src").rglob("*.py")
    return [node for path in files for node in ast.walk(ast.parse(read(path)))]


def as_text(node):
    """What a string literal says, with "…" for each field of an f-string. None for other nodes."""
    if isinstance(node, ast.JoinedStr):
        return "".join(p.value if isinstance(p, ast.Constant) else "…" for p in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def quoted_messages():
    page = read("docs/troubleshooting.md")
    rows = "".join(re.findall(r"^\| Message \|.*\n((?:\|.*\n)+)", page, re.M))
    return re.findall(r"`(.+?)`", " ".join(row.split("|")[1] for row in rows.splitlines()))


def test_troubleshooting_quotes_messages_that_exist(source):
    strings, quotes = "\0".join(filter(None, map(as_text, source))), quoted_messages()
    assert len(quotes) > 100
    assert [quote for quote in quotes if quote not in strings] == []


def test_troubleshooting_has_every_message_that_is_given_to_fsdp_error(source):
    calls = [node for node in source if isinstance(node, ast.Call) and node.args]
    errors = [call for call in calls if getattr(call.func, "id", None) == "FSDPError"]
    messages, quotes = [text for e in errors if (text := as_text(e.args[0]))], quoted_messages()
    assert len(messages) > 100
    assert [text for text in messages if not any(quote in text for quote in quotes)] == []


def test_no_measured_table_was_edited_by_hand(tmp_path):
    store, page = (Path(shutil.copy(path, tmp_path)) for path in (figures.STORE, figures.PAGE))
    figures.Figures("cpu").update_docs(store, page, tmp_path / figures.PLOT.name)
    assert read(page) == read(figures.PAGE)


def test_each_figure_of_the_readme_stands_on_the_page_that_it_links_to():
    rows = re.findall(r"^\|.*\| (\d+\.\d+) \| \[M\w+\]\(([^#)]+)", read("README.md"), re.M)
    assert len(rows) > 2
    assert [row for row in rows if not re.search(rf"[|:] {re.escape(row[0])}", read(row[1]))] == []


def prose(page):
    return re.sub(r"^ *```.*?^ *```$", "", read(page), flags=re.M | re.S)


def links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    return re.findall(r"\]\(([^)\s]+)", text) + re.findall(r"^\[.+?\]: +(\S+)", text, re.M)


def anchors(page):
    """Those that GitHub gives the headings. It numbers the second and later ones of a name."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    names = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {*names, *(f"{name}-{n}" for name in names for n in range(1, names.count(name)))}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = (ROOT / page).parent / path if path else ROOT / page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_relative_link_and_anchor_resolves():
    found = [(page, link) for page in ["README.md", *DOCS] for link in links(page)]
    relative = [(page, link) for page, link in found if not re.match(r"\w+:", link)]
    assert len(relative) > 100
    assert [each for each in relative if not leads_somewhere(*each)] == []


def test_the_readme_has_a_row_for_every_page():
    assert sorted(re.findall(r"^\| \[.+?\]\((.+?)\)", read("README.md"), re.M)) == DOCS
