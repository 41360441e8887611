"""Loss logs as people really save them give the same curve, or a message that names the cause."""

import json
import math
import os
import tracemalloc

import pytest
from torch.utils.tensorboard import SummaryWriter

from fsdp_impl.harness.compare.columns import Choices
from fsdp_impl.harness.compare.curve import MOST_BYTES, MOST_RECORDS
from fsdp_impl.harness.compare.reading import read_curve
from fsdp_impl.harness.errors import UsageError

pytestmark = pytest.mark.cpu_only

CURVE = {10: 2.5, 999: 1.75, 2000: 0.125}
CSV = "step,loss\n10,2.5\n999,1.75\n2000,0.125\n"
RECORDS = [{"step": step, "loss": loss} for step, loss in CURVE.items()]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
EXTRA = [{"step": 2000, "eval_loss": 9.0}, {"step": 2000, "train_loss": 1.4, "total_flos": 1e9}]
TRAINER = json.dumps({"global_step": 2000, "log_history": RECORDS + EXTRA}, indent=2)


def points(curve):
    return dict(zip(curve.steps.tolist(), curve.losses.tolist(), strict=True))


@pytest.fixture
def read(tmp_path):
    def read(content, suffix="", **choices):
        path = tmp_path / "log"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_curve(f"{path}{suffix}", Choices(**choices))

    return read


SAME = {
    "plain": CSV,
    "byte-order mark and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "UTF-16 with tabs": CSV.replace(",", "\t").encode("utf-16"),
    "Windows title": ("Läufe; März\n\n" + CSV).encode("cp1252"),
    "coloured title": "\x1b[1mRun 7\x1b[0m\n" + CSV,
    "zeros after a power cut": CSV + "\0" * 4097,
    "title like a header": "Training loss, by step\nlr,0.001\n\n" + CSV,
    "decimal commas": "sep=;\nStep;LOSS\n10;2,5\n;\n999;1,75\n2.000;0,125\n",
    "quoted decimal commas": 'step,loss\n10,"2,5"\n999,"1,75"\n"2 000","0,125"\n',
    "thousands": CSV.replace("2000", '"2,000"'),
    "aligned": "# step  loss\n   10  2.5\n  999  1.75\n 2e3  1.25e-1\n",
    "markdown": "| Step | Training Loss |\n|---|---|\n| 10 | 2.5 |\n|999|1.75|\n| 2000 | .125 |",
    "units and a total": CSV.replace("loss\n", "Loss (nats)\ncount,nats\n") + "Total,4.375\n",
    "no header": CSV.removeprefix("step,loss\n"),
    "newest first": "loss,step\n0.125,2000\n1.75,999\n2.5,10\n",
    "appended after a restart": "step,loss\n10,2.5\n999,7\n1500,8\nstep,loss\n999,1.75\n2000,.125",
    "killed while writing": CSV + "20",
    "TensorBoard export": "Wall time,Step,Value\n1.5,10,2.5\n2.5,999,1.75\n3.5,2000,0.125\n",
    "sparse columns": "step,val_loss,train_loss\n10,,2.5\n10,3,\n999,,1.75\n2000,,0.125\n",
    "W&B export": "Step,a - loss,a - loss__MIN\n10,2.5,0\n999,1.75,0\n2000,0.125,0\n",
    **{
        f"W&B run {run}": f"Step,{run} - lr,{run} - lr__MIN,{run} - train/loss,{run} - eval/loss\n"
        "10,1,1,2.5,9\n999,1,1,1.75,9\n2000,1,1,0.125,9\n"
        for run in ("test-run", "max-loss-7", "dev - 2")
    },
    "splits before a dash": "step,val - loss,train - loss\n10,9,2.5\n999,9,1.75\n2000,9,.125\n",
    "steps so far and in all": JSONL.replace('"step"', '"total_steps": 2000, "current_steps"'),
    "printed tensors": CSV.replace("2.5", '"tensor(2.5, grad_fn=<Mean>)"'),
    "JSON Lines": '{"lr": 0.1}\n\n' + JSONL + '{"step": 2001, "lo',
    "nested": "\n".join(json.dumps({"Iter": s, "train": {"Loss": v}}) for s, v in CURVE.items()),
    "commented JSON": "// run 7\n" + JSONL,
    "titled JSON": "Run 7, on 8 ranks\n\n" + JSONL,
    "validation rows": "step,Split,loss\n10,train,2.5\n10,Val,9\n999,train,1.75\n2000,,.125\n",
    "validation records": JSONL + '{"step": 999, "loss": 9, "mode": "eval"}\n',
    "one rank, restarted": "rank,step,loss\n0,10,2.5\n0,999,7\n0,999,1.75\n0,2000,.125\n",
    **{name: CSV.replace("step", name) for name in ("GLOBALSTEP", "iter_num", "num_updates")},
    **{name: CSV.replace("step", name) for name in ("steps_done", "cur_iter", "optimizerSteps")},
    "JSON list": json.dumps(RECORDS),
    "JSON columns": json.dumps({"steps": list(CURVE), "loss": list(CURVE.values())}),
    "Trainer": TRAINER,
}


@pytest.mark.parametrize("name", SAME)
def test_same_curve(read, name):
    assert points(read(SAME[name])) == CURVE


ENCODINGS = {
    "UTF-8": lambda text: text.encode(),
    "UTF-8 with BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16 LE": lambda text: f"\ufeff{text}".encode("utf-16-le"),
    "UTF-16 BE": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "Windows-1252": lambda text: text.encode("cp1252"),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("letter", "xä€°Ã")
def test_a_single_character_is_read_as_written(read, encoding, letter):
    """A guess from letter frequencies goes wrong on so little evidence."""
    encode, name = ENCODINGS[encoding], f"l{letter}ss"
    for text in f"{name}\n3\n", f"step,{name}\n1,3\n", f'{{"step": 1, "{name}": 3}}\n':
        curve = read(encode(text), metric=name)
        assert (curve.metric, points(curve)) == (name, {1: 3})


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_only_sign_of_the_encoding_may_come_last(read, encoding):
    rows = "".join(f"{step},2.5\n" for step in range(1, 30_000))
    curve = read(ENCODINGS[encoding](f"step,loss\n{rows}30\N{NO-BREAK SPACE}000,1.5\n"))
    assert points(curve)[30_000] == 1.5


def test_reading_logs_nothing(read, caplog):
    read("損失、記録\n".encode("cp932") + CSV.encode())
    with pytest.raises(UsageError, match="it is empty"):
        read(b"")
    assert not caplog.records


REFUSED = [
    ("\n", "it is empty"),
    ("step,loss\n", "no value of 'loss'"),
    ("step,accuracy\n1,0.5\n", "nothing is named like a training loss among 'step', 'accuracy'"),
    ("step,lm_loss,aux_loss\n1,2,3\n", "may be any of 'lm_loss', 'aux_loss'"),
    ("step,loss,loss\n1,2,3\n", "several columns are named 'loss'"),
    (CSV.replace("1.75", "#REF!"), "line 3: the loss '#REF!' is not a number"),
    (CSV.replace("999", "oops"), "line 3: 'oops' under 'step'"),
    (CSV.replace("999", "9.5"), "line 3: the step '9.5' is not a whole number"),
    (CSV.replace("1.75", "1,75"), "line 3 has 3 fields where the header has 2"),
    (CSV.replace("1.75", '"1,75"'), "line 3: the loss '1,75' is not a number in the style"),
    (CSV.replace("1.75", '"1.75'), "line 3 is not valid CSV"),
    ('step,loss\n1,"2,345"\n', "line 2: the comma in '2,345' may mark decimals or thousands"),
    ("step,loss\n" + "".join(f"{i // 2},{i}\n" for i in range(20)), "several values"),
    ("epoch,step,loss\n0,1,3\n0,2,2\n1,1,1\n", "line 4: the step starts again with each epoch"),
    ("rank,step,loss\n0,1,3\n0,2,2\n1,1,4\n1,2,3\n", "line 4: .* for 'rank' '0', '1'"),
    ("step,metric,value\n1,loss,3\n1,lr,.1\n", "several values, for 'metric' 'loss', 'lr'"),
    ("step 1: loss 2.5\nstep 2: loss 2.25\n", "line 1 is free text"),
    ("Run 7\n" + JSONL.replace("1.75}", "1.75"), "line 3 is not valid JSON"),
    ("1,2,3\n4,5,6\n", "no header"),
    (JSONL.replace("1.75}", "1.75"), "line 2 is not valid JSON"),
    (JSONL.replace("1.75", "true"), "line 2: the loss 'True' is not a number"),
    (JSONL.replace('"step": 999, ', ""), "line 2: the step .* is not a number"),
    (JSONL.replace("0.125}", "0.125,}"), "line 3 is not valid JSON"),
    (CSV.replace("999", "9" * 5000), "line 3: the step '9+' is too large"),
    (JSONL.replace("999", "9" * 5000), "line 2 has a number of 5,000 digits"),
    (TRAINER.replace("999", "9" * 5000), "line 9 has a number of 5,000 digits"),
    ("Step,test-run - loss,b - loss\n1,2,3\n", "any of 'test-run - loss', 'b - loss'"),
    ("gen_steps,disc_steps,loss\n1,2,3\n", "the step may be any of 'gen_steps', 'disc_steps'"),
    (JSONL + "\n" * 600 + "[]", "line 604 is not an object"),
    (json.dumps([{}] * 600 + [3]), "record 601 is not an object"),
    (TRAINER[:-3], "cut short"),
    ("[" * 100_000, "nested too deeply"),
    (b"PK\x03\x04", "save the sheet as CSV"),
    (CSV.encode("utf-16-le"), "if it is UTF-16, save it again with a byte-order mark"),
    (bytes(range(256)), "neither text nor"),
    ("step,loss" + "\n" * (MOST_RECORDS + 1), "over 5,000,000 records"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_refusal_names_the_file_and_the_cause(read, content, message):
    with pytest.raises(UsageError, match=f"log: .*{message}"):
        read(content)


def test_the_user_settles_what_is_unclear(read):
    assert points(read("t,a,b\n5,2,3\n", ":B", step="T")) == {5: 3}
    assert points(read(TRAINER, metric="eval_loss")) == {2000: 9}
    assert points(read('step,loss\n1,"2,345"\n', decimal=",")) == {1: 2.345}
    assert points(read('step,loss\n1,"2,345"\n', decimal=".")) == {1: 2345}


def test_nan_is_a_value_and_a_blank_is_a_gap(read):
    curve = read("step,loss\n1,NaN\n2,\n3,-inf\n4,n/a\n")
    assert curve.steps.tolist() == [1, 3]
    assert math.isnan(curve.losses[0])
    assert curve.losses[1] == -math.inf


def test_what_was_assumed_is_said(read):
    assert "restarts at step 999" in read(SAME["appended after a restart"]).notes[0]
    assert "line 5 is cut short" in read(SAME["killed while writing"]).notes[0]
    assert "numbered from 1" in read("loss\n3\n2\n").notes[0]
    assert "numbered from 1" in read("loss,ms_per_step,it/s\n3,70,5\n2,71,6\n").notes[0]
    assert "1 row is left out" in read(SAME["validation rows"]).notes[0]
    assert "out of order" in read("step,loss\n10,3\n20,9\n15,2\n").notes[0]
    assert not read(SAME["newest first"]).notes


def test_too_large_a_file_is_refused_unread(tmp_path):
    path = tmp_path / "log.csv"
    path.touch()
    os.truncate(path, MOST_BYTES + 1)
    with pytest.raises(UsageError, match="over 512 MiB"):
        read_curve(str(path), Choices())


def test_running_out_of_memory_is_said(read, monkeypatch):
    monkeypatch.setattr(json, "loads", lambda text: bytearray(2**62))
    with pytest.raises(UsageError, match=r"log: .*not enough memory"):
        read(JSONL)


def test_json_lines_take_a_few_times_their_size(read):
    text = "".join(f'{{"step": {step}, "loss": 2.5}}\n' for step in range(20_000))
    tracemalloc.start()
    try:
        assert len(read(text).steps) == 20_000
        assert tracemalloc.get_traced_memory()[1] < 10 * len(text)
    finally:
        tracemalloc.stop()


def write_events(folder, curve, **options):
    with SummaryWriter(folder) as writer:
        writer.add_text("notes on the loss", "text")
        for step, loss in curve.items():
            writer.add_scalar("train/loss", loss, step, **options)
            writer.add_scalar("eval/loss", 9.0, step)
            writer.add_scalar("lr", 0.5, step)


def test_event_files_of_a_restarted_run(tmp_path):
    write_events(tmp_path / "run", {10: 2.5, 999: 7.0, 1500: 8.0})
    write_events(tmp_path / "run", {999: 1.75, 2000: 0.125}, new_style=True)
    assert points(read_curve(str(tmp_path), Choices())) == CURVE
    assert set(read_curve(f"{tmp_path}:LR", Choices()).losses) == {0.5}
    with pytest.raises(UsageError, match="no 'accuracy' among 'eval/loss', 'lr', 'train/loss'"):
        read_curve(f"{tmp_path}:accuracy", Choices())
    write_events(tmp_path / "other", CURVE)
    with pytest.raises(UsageError, match=r"several runs \('other', 'run'\)"):
        read_curve(str(tmp_path), Choices())


def test_cut_and_damaged_event_files(tmp_path, read):
    write_events(tmp_path / "run", CURVE)
    data = next((tmp_path / "run").iterdir()).read_bytes()
    assert points(read(data[:-5])) == CURVE
    damaged = bytearray(data)
    damaged[data.rindex(b"train/loss") + 12] ^= 1
    with pytest.raises(UsageError, match="damaged at byte"):
        read(bytes(damaged))


def test_a_trainer_folder_gives_its_latest_checkpoint(tmp_path):
    for step, state in ((900, "{}"), (2000, TRAINER)):
        (tmp_path / f"checkpoint-{step}").mkdir()
        (tmp_path / f"checkpoint-{step}" / "trainer_state.json").write_text(state)
    assert points(read_curve(str(tmp_path), Choices())) == CURVE
