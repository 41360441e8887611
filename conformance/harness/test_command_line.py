"""`fsdp-impl check` and `fsdp-impl parity` as a user meets them: exit status, words and files."""

import csv
import json
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from fsdp_impl.harness.checking.check import _MeshCheck
from fsdp_impl.harness.cli import main
from fsdp_impl.harness.jobs.demo import read_text
from fsdp_impl.harness.jobs.loading import load_job
from fsdp_impl.harness.launch import devices

pytestmark = pytest.mark.cpu_only

ODD_NAME = "<b>[red]$x^$&\x1b"
JOB_FILE = f"""
import threading
import torch
from fsdp_impl.harness import Job, register_engine
from fsdp_impl.harness.engines import DDP

lock = threading.Lock()  # cannot be pickled

def model():
    net = torch.nn.Sequential()
    net.add_module({ODD_NAME!r}, torch.nn.Linear(3, 1))  # the first gradient is one number
    return net

def batch(index):
    with lock:
        return torch.randn(4, 3)

job = Job(model, batch, lambda model, x: model(x).square().mean())
not_a_job = 3

class Tripled(DDP):
    def backward(self, loss):
        super().backward(3 * loss)

class Late(DDP):
    steps = 0
    def step(self):
        self.steps += 1
        if self.steps != 4:
            super().step()

class Raises(DDP):
    def step(self):
        assert torch.distributed.get_rank() == 0, "not on this rank"

for engine in Tripled, Late, Raises:
    register_engine(engine.__name__.lower(), engine)
"""


def fsdp_impl(arguments):
    return main(arguments.split())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "my-job.py").write_text(JOB_FILE)
    (tmp_path / "broken.py").write_text("import torch\nraise OSError('no\\x1b[2J\\ndata')")
    (tmp_path / "short.txt").write_text("hello")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(devices, "accelerator", lambda: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def test_check_reports_a_difference_in_every_format(folder, capsys):
    assert fsdp_impl("check my-job.py:job --world 2 --steps 1 --engine tripled --out out") == 1
    spelled = ODD_NAME.replace("\x1b", "\\x1b")
    printed = capsys.readouterr().out
    assert f"step 1: gradient {spelled}.bias differs by 2.0e+00" in printed
    assert "Likely cause: a constant factor of 3." in printed

    report = json.loads((folder / "out/report.json").read_text())
    assert (report["format_version"], report["verdict"]) == (1, "differs")
    assert report["results"][0]["finding"]["measure"]["name"] == f"{ODD_NAME}.bias"
    suite = ElementTree.parse(folder / "out/junit.xml").find("testsuite")
    assert suite.get("failures") == "1"
    assert spelled in suite.find("testcase/failure").get("message")
    page = (folder / "out/report.html").read_text()
    assert "&lt;b&gt;[red]" in page and "<b>[red]" not in page
    assert "data:image/png;base64," in page and "http" not in page.split("base64")[0]


def test_a_terminated_check_removes_its_records(monkeypatch):
    folders = []

    def terminated(bench, run):
        folders.append(run.folder.parent)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(_MeshCheck, "check", terminated)
    before = signal.signal(signal.SIGTERM, signal.SIG_IGN)  # so that a failure spares pytest
    try:
        assert fsdp_impl("check my-job.py") == 130
    finally:
        signal.signal(signal.SIGTERM, before)
    assert not folders[0].exists()


def test_check_takes_a_hugging_face_folder(folder, capsys):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=11)
    config.save_pretrained(folder / "gpt")
    assert fsdp_impl("check gpt --world 2 --steps 1") == 0
    printed = capsys.readouterr()
    assert "fsdp_impl holds" in printed.out
    assert printed.err.index("Mesh 2, against DDP: holds") < printed.err.index("mesh 2, sum")


def test_classifiers_get_the_tokens_that_they_look_for(folder):
    import transformers as hf

    sizes = {"vocab_size": 5, "num_attention_heads": 1, "bos_token_id": 1, "eos_token_id": 2}
    layers = {"encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 1}
    for name, config in (
        ("GPT2", hf.GPT2Config(n_layer=1, n_embd=4, **sizes)),
        ("Bart", hf.BartConfig(d_model=4, **layers, **sizes)),
    ):
        config.architectures = [f"{name}ForSequenceClassification"]
        config.save_pretrained(folder / name)
        job = load_job(name)
        assert all(job.loss(job.model(), job.batch(index)).isfinite() for index in range(3))


def test_parity_shows_where_curves_part(folder, capsys):
    arguments = "parity my-job.py --world 2 --steps 8 --engine late --against ddp --out out"
    assert fsdp_impl(arguments) == 1
    assert "step 5: loss curve differs" in capsys.readouterr().out
    with open(folder / "out/curves.csv") as file:
        rows = list(csv.DictReader(file))
    assert [row["late"] == row["ddp"] for row in rows] == [True] * 4 + [False] * 4
    assert (folder / "out/curves.png").read_bytes().startswith(b"\x89PNG")


def test_parity_sees_a_scale_that_adam_hides(capsys):
    assert fsdp_impl("parity my-job.py --world 2 --steps 2 --engine tripled --against none") == 1
    assert "a constant factor of 3" in capsys.readouterr().out


def test_parity_ends_with_the_traceback_of_a_rank_that_raised(capsys):
    assert fsdp_impl("parity my-job.py --world 2 --engine raises") == 1
    assert "rank 1 raised AssertionError: not on this rank" in capsys.readouterr().err


def test_reproducible_parity_is_exact(folder, capsys):
    assert fsdp_impl("parity --reproducible --steps 5") == 0
    assert "exactly zero" in capsys.readouterr().out
    found = json.loads((folder / "fsdp-impl-parity/parity.json").read_text())
    assert found["curves"]["fsdp_impl"] == found["curves"]["one process"]
    measures = found["results"][0]["measures"]
    assert {"gradient", "weight", "loss"} <= {measure["kind"] for measure in measures}
    assert all(measure["difference"] == measure["bound"] == 0 for measure in measures)


@pytest.mark.slow
def test_parity_under_torchrun(folder):
    torchrun = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, "-m", *f"{torchrun} -m fsdp_impl parity --steps 5".split()]
    run = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("Parity holds") == 1 and "2 ranks" in run.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "required: COMMAND"),
        ("check nowhere.py:job", "there is no file nowhere.py"),
        ("check my-job.py:other", "defines no 'other': its jobs are job"),
        ("check my-job.py:not_a_job", "not a fsdp_impl.harness.Job"),
        ("check broken.py:job", "broken.py, line 2"),
        ("check broken.py", "OSError: no\\x1b[2J"),
        ("check my-job", "for the job in my-job.py, name that file"),
        ("check ./nowhere", "not FILE.py:JOB, a folder or a name on the Hub"),
        ("check short.txt:job", "not a Python file"),
        ("check my-job.py --engine zero", "unknown engine 'zero'"),
        ("check my-job.py --world 2,0", "'0' is not a mesh"),
        ("check my-job.py --mesh 2x2x2", "'2x2x2' is not a mesh"),
        ("check my-job.py --world 4096", "too many"),
        ("check my-job.py --steps 0", "steps must be a positive number"),
        ("check my-job.py --timeout nan", "timeout must be a positive number"),
        ("check my-job.py --out short.txt", "cannot write the reports"),
        ("parity --world 2,3", "one mesh"),
        ("parity --text nowhere.txt", "cannot read nowhere.txt"),
        ("parity --text short.txt", "5 bytes"),
        ("parity my-job.py --text short.txt", "not allowed with"),
        ("parity --engine fsdp2 --reproducible", "no reproducible mode"),
        ("parity --reproducible --reduction mean", "only with the reduction sum"),
        ("parity --engine compiled --reduction mean", "only sum"),
        ("parity --against ddp,zero", "unknown engine 'zero'"),
    ],
)
def test_bad_usage_gets_one_line_and_exit_2(arguments, words, capsys):
    assert fsdp_impl(arguments) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert words in line


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_text_reads_the_same_however_it_was_saved(folder, encoding):
    text = "Grüße aus Köln\n" * 9
    (folder / "text").write_text(text, encoding=encoding, newline="\r\n")
    assert read_text("text") == text.encode()
