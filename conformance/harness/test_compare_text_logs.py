"""What trainers print is read through `--pattern`, and without it the message says so."""

import math

import pytest

from fsdp_impl.harness.compare.columns import Choices
from fsdp_impl.harness.compare.reading import read_curve
from fsdp_impl.harness.errors import UsageError

pytestmark = pytest.mark.cpu_only

CURVE = {1: 10.5, 2: 9.25, 3: 8.125, 4: 7.75}


def titan(step, loss, rank=0, kind=""):
    return (
        f"[rank{rank}]:[titan] 2026-01-05 10:00:01,250 - root - INFO - \x1b[31m{kind}step: {step:2}"
        f"  \x1b[32mloss: {loss:8.5f}  \x1b[38;2;180;60;0mgrad_norm:  1.5000  \x1b[33mmemory: "
        " 1.25GiB(1.50%)  \x1b[34mtps: 12,345\x1b[39m\n"
    )


def megatron(step, loss):
    shown = f" lm loss: {loss:.6E} |" * (loss > 0)  # it prints no NaN
    return (
        f" [2026-01-05 10:00:01] iteration {step:8}/     100 | consumed samples: {8 * step:12} | "
        f"elapsed time per iteration (ms): 80.5 | learning rate: 1.000000E-04 |{shown} "
        "load_balancing_loss: 1.000000E+00 | loss scale: 1.0 | grad norm: 1.500 |\n"
    )


def nanogpt(step, loss):
    return f"iter {step}: loss {loss:.4f}, time 80.50ms, mfu -100.00%\n"


def lines(line, curve=CURVE):
    return "".join(line(step, loss) for step, loss in curve.items())


LOGS = {
    "torchtitan": "+ NGPU=8\n" + lines(titan) + titan(4, 3.0, kind="validate "),
    "megatron": "  calculate_per_token_loss ..... False\n  clip_grad ..... 1.0\n"
    + lines(megatron)
    + " validation loss at iteration 4 | lm loss value: 3.000000E+00 | lm loss PPL: 2.0E+01 |\n",
    "nanogpt": "step 0: train loss 10.9000, val loss 10.8000\n" + lines(nanogpt),
}


@pytest.fixture
def read(tmp_path):
    def read(text, *patterns, **choices):
        (tmp_path / "log").write_text(text, encoding="utf-8")
        return read_curve(str(tmp_path / "log"), Choices(patterns=patterns, **choices))

    return read


def points(curve):
    return dict(zip(curve.steps.tolist(), curve.losses.tolist(), strict=True))


@pytest.mark.parametrize("name", LOGS)
def test_a_ready_pattern_reads_the_training_loss_alone(read, name):
    assert points(read(LOGS[name], name)) == CURVE
    assert points(read(LOGS[name], *map(str.upper, LOGS))) == CURVE
    assert points(read(LOGS[name].replace(" ", "\N{NO-BREAK SPACE}"), name)) == CURVE


@pytest.mark.parametrize("name", LOGS)
@pytest.mark.parametrize("patterns", [(), ("cost=(?P<loss>.*)",)])
def test_without_its_pattern_the_message_names_it(read, name, patterns):
    with pytest.raises(UsageError, match=f"--pattern {name}$"):
        read(LOGS[name], *patterns)


def test_a_table_in_a_text_log_does_not_pass_for_the_log(read):
    with pytest.raises(UsageError, match="--pattern nanogpt"):
        read("step,loss\n0,0\n" + lines(nanogpt))


def test_ranks_that_print_the_same_loss_out_of_turn_are_no_restart(read):
    curve = read("".join(titan(step, CURVE[step]) for step in (1, 2, 1, 3, 2, 4, 3)), "torchtitan")
    assert (points(curve), curve.notes) == (CURVE, ())


def test_a_restart_may_repeat_a_value(read):
    text = lines(nanogpt, {**CURVE, 2: 5.0}) + lines(nanogpt, dict(list(CURVE.items())[1:]))
    assert points(read(text, "nanogpt")) == CURVE


def test_what_pipeline_stages_print_for_want_of_a_loss_is_none(read):
    both = lines(lambda step, loss: titan(step, loss, rank=7) + titan(step, -1))
    assert points(read(both, "torchtitan")) == CURVE
    with pytest.raises(UsageError, match="LOG_RANK"):
        read(lines(titan, dict.fromkeys(CURVE, -4)), "torchtitan")


def test_nan_is_not_passed_over(read):
    broken = {**CURVE, 4: math.nan}
    assert math.isnan(read(lines(titan, broken), "torchtitan").losses[-1])
    assert math.isnan(read(lines(nanogpt, broken), "nanogpt").losses[-1])
    assert read(lines(megatron, broken), "megatron").blanks.tolist() == [4]


@pytest.mark.parametrize(
    ("name", "rest"), [("nanogpt", "iter 5: loss 7."), ("megatron", " iteration 5/ 100 | cons")]
)
def test_a_last_line_that_is_cut_short_is_left_out(read, name, rest):
    curve = read(LOGS[name] + rest, name)
    assert (points(curve), curve.blanks.size) == (CURVE, 0)
    assert "cut short" in curve.notes[0]


def test_the_groups_of_a_pattern_are_columns(read):
    text = "starting\nn=10 cost=2,5 lr=0.1\nn=20 cost=1,5 lr=0.2"
    pattern = r"^n=(?P<step>\d+) cost=(?P<loss>\S+) lr=(?P<lr>\S+)$"
    assert points(read(text, pattern)) == {10: 2.5, 20: 1.5}
    assert points(read(text, pattern, metric="lr")) == {10: 0.1, 20: 0.2}
    with pytest.raises(UsageError, match="line 3: the loss 'oops' is not a number"):
        read(text.replace("1,5", "oops"), pattern)


@pytest.mark.parametrize(
    ("text", "patterns", "message"),
    [
        ("{'loss': 2.5, 'epoch': 0.1}\n{'loss': 2.25, 'epoch': 0.2}\n", (), "free text.*--pattern"),
        ("[12:00] Loss=2.5\n[12:01] Loss=2.25\n", (), "line 1 is free text.*--pattern"),
        ("Traceback\nOSError: no data\n", ("nanogpt",), "no line matches --pattern"),
        ("x", ("titan",), "not one of torchtitan, megatron, nanogpt"),
        ("x", (r"loss (\S+)",), "has no named group"),
        ("x", ("(?P<loss>",), "not a regular expression"),
        ("x", ("(?P<loss>x{99999999999999999999})",), "not a regular expression"),
    ],
)
def test_refusals(read, text, patterns, message):
    with pytest.raises(UsageError, match=message):
        read(text, *patterns)
