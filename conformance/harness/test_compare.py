"""`fsdp-impl compare`: its verdicts, its exit status and what it writes."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from fsdp_impl.harness.cli import main
from fsdp_impl.harness.compare import report
from fsdp_impl.harness.engines import find_engine
from fsdp_impl.harness.parity.running import ONE_PROCESS
from fsdp_impl.harness.reports.files import write_parity
from fsdp_impl.harness.reports.plots import plot_curves
from fsdp_impl.harness.reports.results import Parity
from fsdp_impl.harness.training.planning import make_config

pytestmark = pytest.mark.cpu_only

STEPS = np.arange(1, 201)
LOSS = 1 + 3 / np.sqrt(STEPS) + 0.05 * np.sin(STEPS)


def noisy(size, seed=0):
    return LOSS + size * np.random.default_rng(seed).standard_normal(len(LOSS))


def from_step(step, change):
    return LOSS + np.where(step <= STEPS, change, 0)


@pytest.fixture
def compare(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, run):
        if isinstance(run, str):
            (tmp_path / name).write_text(run)
            return name
        steps, losses = run if isinstance(run, tuple) else (STEPS, run)
        rows = map("{},{!r}\n".format, steps.tolist(), losses.tolist())
        (tmp_path / name).write_text("step,loss\n" + "".join(rows))
        return name

    def compare(a, b, *options, control=None, name="b.csv", draw=False):
        # Drawing takes far longer than the rest.
        monkeypatch.setattr(report, "plot_curves", plot_curves if draw else lambda *_, **__: None)
        if control is not None:
            options += ("--control", write("c.csv", control))
        status = main(["compare", write("a.csv", a), write(name, b), "--out", "out", *options])
        printed = capsys.readouterr()
        summary = json.loads((tmp_path / "out/compare.json").read_text()) if status < 2 else {}
        return SimpleNamespace(status=status, text=printed.out + printed.err, **summary)

    return compare


def test_rounding_noise_holds(compare, tmp_path):
    result = compare(LOSS, noisy(1e-5), draw=True)
    assert (result.status, result.holds, result.parted_at) == (0, True, None)
    assert "agree at all 200 compared steps" in result.text
    assert (tmp_path / "out/compare.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("change", [0.01, np.nan, np.inf])
def test_says_where_the_curves_part(compare, change):
    result = compare(LOSS, from_step(120, change), draw=True)
    assert (result.status, result.parted_at) == (1, 120)
    assert "part at step 120" in result.text


def test_a_control_tightens_and_widens_the_bound(compare):
    assert compare(LOSS, from_step(50, 2e-4), control=noisy(1e-6)).parted_at == 50
    assert compare(LOSS, noisy(5e-3, seed=1)).status == 1
    assert compare(LOSS, noisy(5e-3, seed=1), control=noisy(5e-3, seed=2)).status == 0


def test_a_useless_control_is_pointed_out(compare):
    assert "shows no noise" in compare(LOSS, LOSS, control=LOSS, draw=True).text
    assert "over a tenth of the loss" in compare(LOSS, LOSS, control=2 * LOSS).text
    assert compare(LOSS, LOSS, control=LOSS * np.nan).status == 2


def test_tolerance_and_rounded_logs(compare):
    assert compare(LOSS, LOSS.round(4), "--tolerance", "1e-9").status == 0
    assert compare(LOSS, (LOSS + 3e-4).round(4), "--tolerance", "1e-9").status == 1
    assert compare(LOSS, np.nextafter(LOSS, 9), "--tolerance", "0", draw=True).status == 1


def test_aligns_by_step_across_gaps_and_a_restart(compare):
    steps = np.concatenate([STEPS[:80], STEPS[50:150:2]])
    losses = np.concatenate([from_step(60, np.nan)[:80], LOSS[50:150:2]])
    result = compare(LOSS, (steps, losses))
    assert (result.status, result.shared_steps) == (0, 100)
    assert "restarts at step 51" in result.text
    assert "A alone logs steps 52, 54, 56 and 97 more" in result.text


def test_steps_where_both_runs_are_nan_are_not_compared(compare):
    result = compare(from_step(198, np.nan), from_step(198, np.nan), draw=True)
    assert "agree at all 197 compared steps" in result.text
    assert "neither run is finite at steps 198, 199, 200" in result.text


def text(line, steps=STEPS, header="", blank_from=None, blank=""):
    losses = {n: blank if blank_from and n >= blank_from else LOSS[n - 1] for n in steps}
    return header + "".join(line % pair + "\n" for pair in losses.items())


def table(steps=STEPS, step="step", **options):
    return text("%s,%s", steps, f"{step},loss\n", **options)


HALF_KNOWN = {
    "blank": (table(blank_from=60), "no loss at steps 60, 61, 62 and 138 more"),
    "blank near the end": (table(blank_from=199), "no loss at steps 199, 200"),
    "blank, every fifth": (table(STEPS[4::5], blank_from=200), "no loss at step 200"),
    "null": (text('{"step": %s, "loss": %s}', blank_from=60, blank="null"), "no loss at steps 60"),
    "stopped": (table(STEPS[:99]), "101 of its 200 steps"),
    "resumed": (table(STEPS[150:]), "150 of its 200 steps"),
    "a hole": (table([*STEPS[:20], *STEPS[180:]]), "160 of its 200 steps"),
    "the two ends": (table([1, 200]), "198 of its 200 steps"),
}


@pytest.mark.parametrize("name", HALF_KNOWN)
def test_runs_do_not_agree_where_a_loss_is_missing(compare, name):
    log, message = HALF_KNOWN[name]
    for result in compare(LOSS, log), compare(log, LOSS):
        assert result.status == 2
        assert message in result.text and "--partial" in result.text


def test_runs_that_are_both_mostly_nan_do_not_agree(compare):
    assert compare(from_step(60, np.nan), from_step(60, np.nan)).status == 2
    assert compare(table(blank_from=60), table(blank_from=60)).status == 2


def test_a_part_can_differ_or_be_asked_for(compare):
    assert compare(from_step(30, 0.1), table(blank_from=60)).parted_at == 30
    assert "agree at all 59 compared" in compare(LOSS, table(blank_from=60), "--partial").text


def test_runs_that_log_at_other_intervals_agree(compare):
    last_evaluation = "198,\n"
    b = table(STEPS[4:195:5], step="current_steps") + last_evaluation
    assert compare(table(STEPS[2::3]), b).shared_steps == 13


def test_an_unknown_step_column_is_asked_for_and_not_taken_for_a_difference(compare):
    b = table(STEPS[4::5], step="tick")
    result = compare(LOSS, b)
    assert result.status == 2 and "--step-column" in result.text
    assert compare(LOSS, b, "--step-column", "tick").shared_steps == 40


def test_a_text_log_against_a_table(compare):
    log = text("iter %s: loss %.4f, time 3ms")
    assert compare(from_step(120, 0.1), log, "--pattern", "nanogpt").parted_at == 120


def test_names_a_likely_cause(compare):
    assert "B is 4 times A" in compare(LOSS, 4 * LOSS).text
    assert "try --shift 1" in compare(LOSS, (STEPS - 1, LOSS)).text
    assert compare(LOSS, (STEPS - 1, LOSS), "--shift", "1").status == 0
    assert "within the bound again after step 7" in compare(LOSS, LOSS + (STEPS == 7)).text


@pytest.mark.parametrize(
    ("b", "options", "message"),
    [
        ((STEPS + 500, LOSS), (), "no step in common"),
        (LOSS, ("--tolerance", "nan"), "--tolerance must be"),
        (LOSS, ("--pattern", "nanogpt"), "no line of any log matches --pattern 'nanogpt'"),
        (LOSS, ("--step-column", "tick"), "no log has a step column 'tick'"),
        (LOSS, ("--control", "missing.csv"), "missing.csv: No such file"),
        (LOSS, ("--out", "a.csv"), "cannot write to a.csv"),
    ],
)
def test_bad_usage_gets_one_line(compare, b, options, message):
    result = compare(LOSS, b, *options)
    assert result.status == 2
    assert message in result.text
    assert result.text.count("\n") == 1


def test_file_names_stay_text(compare):
    assert "[red]$^$\\x1b.csv" in compare(LOSS, LOSS, name="[red]$^$\x1b.csv", draw=True).text


def test_reads_the_curves_that_parity_writes(tmp_path, capsys):
    curves = {"fsdp_impl": from_step(90, 0.1), ONE_PROCESS: LOSS, "ddp": noisy(1e-6)}
    config = make_config(*find_engine("fsdp_impl"), (3,))
    lists = {name: curve.tolist() for name, curve in curves.items()}
    write_parity(Parity("fsdp_impl", config, lists, [1e-4] * len(LOSS)), tmp_path)
    table, out = tmp_path / "curves.csv", f"--out={tmp_path}"
    assert main(["compare", f"{table}:{ONE_PROCESS}", f"{table}:ddp", out]) == 0
    assert main(["compare", f"{table}:ddp", str(tmp_path), out]) == 1
    assert "part at step 90" in capsys.readouterr().out


@pytest.mark.slow
def test_a_million_steps(compare):
    steps = np.arange(1_000_000)
    loss = 1 + 1 / (1 + steps)
    assert (
        compare((steps, loss), (steps, loss + (steps == 765_432)), draw=True).parted_at == 765_432
    )
