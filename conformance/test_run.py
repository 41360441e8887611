"""`python -m fsdp_impl run SCRIPT` is `python SCRIPT`, with torch's `fully_shard` made ours."""

import os
import socket
import subprocess
import sys

import pytest

from fsdp_impl.harness import cli

pytestmark = pytest.mark.cpu_only

RUN = ["-m", "fsdp_impl", "run"]

DESCRIBES_ITSELF = """
import pickle, sys
class Local: pass
print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sys.flags)
print(type(pickle.loads(pickle.dumps(Local()))), "torch" in sys.modules, sys.stdout.write_through)
print(input(), getattr(sys, "customized", None))
"""

# The first rank is this process, and the others start as Lightning's and mp.spawn's do.
STARTS_ITS_RANKS = """
import multiprocessing, subprocess, sys

def train(rank):
    if rank == 1:
        import fsdp_impl
    if rank == 2:
        import safetensors.torch  # half imported when it imports torch
    import torch
    from torch.distributed.fsdp import fully_shard

    store = f"file://{__file__}.store"
    torch.distributed.init_process_group("gloo", store, world_size=3, rank=rank)
    model = fully_shard(torch.nn.Linear(3, 3))
    model(torch.ones(3)).sum().backward()
    sys.stdout.write(type(model).__mro__[1].__module__.partition(".")[0] + "\\n")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()

if __name__ == "__main__":
    if sys.argv[1:]:
        train(1)
    else:
        again = subprocess.Popen([sys.executable, sys.argv[0], "again"])
        spawned = multiprocessing.get_context("spawn").Process(target=train, args=[2])
        spawned.start()
        train(0)
        spawned.join()
        sys.exit(again.wait() or spawned.exitcode)
"""


def python(*arguments, cwd, path=()):
    environ = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),  # loopback
        "PYTHONPATH": os.pathsep.join([*path, *filter(None, [os.environ.get("PYTHONPATH")])]),
    }
    command = [sys.executable, *arguments]
    done = subprocess.run(
        command, cwd=cwd, env=environ, input="typed", capture_output=True, text=True, timeout=200
    )
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("flags", [[], ["-u", "-O"]], ids=["plain", "flags"])
@pytest.mark.parametrize("target", [["jobs/train.py"], ["-m", "jobs.train"]], ids=" ".join)
@pytest.mark.parametrize(
    "ending, status", [("", 0), ("sys.exit(7)", 7), ("1 / 0", 1)], ids=["ends", "exits", "raises"]
)
def test_a_script_cannot_tell_it_from_python(tmp_path, flags, target, ending, status):
    for folder in ("jobs", "site"):
        (tmp_path / folder).mkdir()
    (tmp_path / "jobs/train.py").write_text(DESCRIBES_ITSELF + ending)
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.customized = True")
    arguments = [*target, "--help", "-m", "--", "two words"]
    where = {"cwd": tmp_path, "path": [str(tmp_path / "site")]}

    expected = python(*flags, *arguments, **where)
    assert expected[0] == status and expected[1].endswith("typed True\n")
    assert python(*flags, *RUN, *arguments, **where) == expected


@pytest.mark.parametrize("run", [RUN, ["fsdp-impl", "run"]], ids=["module", "command"])
def test_it_imports_torch_only_when_the_script_does(tmp_path, run):
    (tmp_path / "fsdp-impl").write_text("from fsdp_impl.harness.cli import main\nmain()")
    (tmp_path / "train.py").write_text("import json")
    status, _, imports = python("-X", "importtime", *run, "train.py", cwd=tmp_path)
    assert status == 0 and " json\n" in imports and "torch" not in imports


@pytest.mark.slow
def test_the_processes_that_a_script_starts_are_switched_too(tmp_path):
    (tmp_path / "train.py").write_text(STARTS_ITS_RANKS)
    status, output, errors = python(*RUN, "train.py", cwd=tmp_path)
    assert (status, output.split()[-3:]) == (0, ["fsdp_impl"] * 3), errors
    assert "fully_shard is now fsdp_impl's" in errors


def test_an_interpreter_that_would_not_be_switched_is_refused(tmp_path):
    (tmp_path / "train.py").write_text("print('ran')")
    package = os.path.dirname(os.path.dirname(os.path.dirname(cli.__file__)))
    status, output, errors = python("-E", *RUN, str(tmp_path / "train.py"), cwd=package)
    assert (status, output) == (2, "") and "fsdp_impl.install()" in errors


def test_the_command_hands_over_the_same_arguments(monkeypatch, capsys):
    calls = []
    monkeypatch.setattr(os, "execve", lambda _, command, environ: calls.append(command[1:]))
    cli.main(["run", "train.py", "--help", "-m", "--", "x"])
    cli.main(["run", "-m", "jobs.train", "-m"])
    assert calls == [["train.py", "--help", "-m", "--", "x"], ["-m", "jobs.train", "-m"]]
    assert cli.main(["run"]) == cli.main(["run", "-m"]) == 2
    assert "SCRIPT" in capsys.readouterr().err


# It imports a stand-in for the package, so that no test waits for torch.
SAYS_ITS_OPTION = """
import os, subprocess, sys
os.chdir("stand-ins")
sys.path.insert(0, os.getcwd())
import fsdp_impl
print(sys.argv[1:], sys.flags.optimize, flush=True)
subprocess.run([sys.executable, "-c", "import fsdp_impl"])
"""


@pytest.mark.parametrize(
    "option, installed",
    [
        ([], {}),
        (["--keep-gathered", "auto"], {"keep_gathered": "auto"}),
        (["--report-every", "7", "--keep-gathered", "0"], {"keep_gathered": 0, "report_every": 7}),
        (["--keep-gathered=1.5GiB", "--report-to=out"], {"keep_gathered": 3 << 29}),
    ],
)
def test_the_options_reach_install_in_every_process(tmp_path, option, installed):
    (tmp_path / "stand-ins").mkdir()
    (tmp_path / "stand-ins/fsdp_impl.py").write_text("def install(**given): print(given)")
    (tmp_path / "train.py").write_text(SAYS_ITS_OPTION)
    own = ["--keep-gathered", "the script's"]
    expected = (0, f"{installed}\n{own} 1\n{installed}\n", "")
    assert python("-O", *RUN, *option, "train.py", *own, cwd=tmp_path) == expected
    assert python("-O", *RUN, *option, "-m", "train", *own, cwd=tmp_path) == expected


def test_the_command_hands_over_the_options(monkeypatch, tmp_path):
    calls = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execve", lambda _, command, environ: calls.append(environ))
    cli.main(["run", "--keep-gathered", "2KiB", "--report-to", "out", "train.py"])
    cli.main(["run", "-m", "--keep-gathered", "auto", "--report-every", "3", "train"])
    assert [(each["FSDP_IMPL_INSTALL"], each.get("FSDP_IMPL_REPORT_TO")) for each in calls] == [
        ('{"keep_gathered": 2048}', str(tmp_path / "out")),
        ('{"keep_gathered": "auto", "report_every": 3}', None),
    ]


@pytest.mark.parametrize(
    "flag, takes, values",
    [
        ("--keep-gathered", "auto or a size such as 8GiB", ["plenty", "-1", "", "8Gbit"]),
        ("--report-every", "a number of steps", ["0", "-1", "", "1.5"]),
        ("--report-to", "a folder", ["train.py", ""]),
    ],
)
def test_a_bad_option_starts_nothing(tmp_path, flag, takes, values):
    (tmp_path / "train.py").write_text("print('ran')")
    for value in values:
        status, output, errors = python(*RUN, flag, value, "train.py", cwd=tmp_path)
        assert (status, output) == (2, "") and f"{flag} takes {takes}" in errors
