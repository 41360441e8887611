"""`check --script` loses no file, and leaves none that a later run could resume from."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

from fsdp_impl.harness import UsageError
from fsdp_impl.harness.cli import main
from fsdp_impl.harness.launchers import Host
from fsdp_impl.harness.scripts.guard import FileGuard
from fsdp_impl.harness.scripts.intercepting import MAKE, Change
from support.scripts import judge, told, write

pytestmark = pytest.mark.cpu_only

IMPORTS = "import ctypes, mmap, numpy, safetensors.numpy, safetensors.torch, shutil, sqlite3\n"
OLD = "kept/model.bin"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kept").mkdir()
    (tmp_path / OLD).write_text("a week of training")
    return tmp_path


@pytest.fixture(params=["by the kernel", "by Python"])
def watched(request, monkeypatch):
    if request.param == "by Python":
        without_the_kernel(monkeypatch)


def without_the_kernel(monkeypatch):
    monkeypatch.setattr("fsdp_impl.harness.scripts.check.kernel_intercepts", lambda *_: False)


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def assert_is_stopped(folder, act):
    (folder / "link").symlink_to(OLD)
    script = write(folder, f"{IMPORTS}if rank == 1: {act}; sys.exit()")
    with pytest.raises(UsageError, match=r"about to (write over|move|delete) /.* first; give"):
        judge(script)
    assert (folder / OLD).read_text() == "a week of training"
    assert files_in(folder) == [OLD, "link", "train.py"]


IN_PYTHON = [
    f"open('{OLD}', 'w')",
    "open('link', 'r+b').write(b'x')",
    "shutil.rmtree('kept')",
    "os.rename('kept', 'old')",
    f"os.remove('{OLD}')",
    "os.remove('link')",
    f"shutil.copy('train.py', '{OLD}')",
    f"open('new', 'w'); os.replace('new', '{OLD}')",
    f"os.truncate('{OLD}', 0)",
    f"torch.save(0, '{OLD}')",
    f"safetensors.torch.save_file({{}}, '{OLD}')",
    f"safetensors.numpy.save_file({{}}, '{OLD}')",
    f"os.link('{OLD}', 'new'); open('new', 'w')",
    "os.symlink('kept', 'new'); open('new/model.bin', 'w')",
    f"open('{OLD}', 'a+').truncate(0)",
    f"mmap.mmap(os.open('{OLD}', os.O_RDWR | os.O_APPEND), 0)[0] = 0",
    f"os.ftruncate(os.open('{OLD}', os.O_WRONLY | os.O_APPEND), 0)",
    f"os.open('{OLD}', os.O_RDONLY | os.O_TRUNC)",
    "os.remove('model.bin', dir_fd=os.open('kept', os.O_RDONLY))",
    "os.open('model.bin', os.O_WRONLY | os.O_TRUNC, dir_fd=os.open('kept', os.O_RDONLY))",
    "os.rename('model.bin', 'new', src_dir_fd=os.open('kept', os.O_RDONLY))",
    "os.chdir('kept'); numpy.memmap('model.bin', mode='r+')[0] = 0",
    f"os.wait() if os.fork() else os.remove('{OLD}')",
]
BEYOND_PYTHON = [
    "os.system('rm -r kept')",
    f"os.system('echo >{OLD}')",
    f"os.system('sed -i s/a/b/ {OLD}')",
    f"os.system('mv {OLD} new')",
    f"os.system('setsid cp train.py {OLD}')",
    f"ctypes.PyDLL(None).unlink(b'{OLD}')",
    f"ctypes.CDLL(None).creat(b'{OLD}', 0)",
    f"open('{OLD}', 'a').truncate(0)",
    f"""open(f"/proc/self/fd/{{os.open('{OLD}', os.O_RDONLY)}}", "w")""",
    f"sqlite3.connect('{OLD}')",
]


def mostly_slow(acts, *words):
    """Those with one of the words are in the default run."""
    slow = [pytest.param(a, marks=pytest.mark.slow) for a in acts]
    return [a if any(w in a for w in words) else s for a, s in zip(acts, slow, strict=True)]


@pytest.mark.parametrize("act", mostly_slow(IN_PYTHON, "os.link", "a+", "numpy.save", " dir_fd"))
def test_no_way_to_lose_a_file_from_python_gets_through(folder, watched, act):
    assert_is_stopped(folder, act)


@pytest.mark.parametrize("act", mostly_slow(BEYOND_PYTHON, "rm -r", "PyDLL"))
def test_native_code_and_other_programs_are_stopped_too(folder, act):
    assert_is_stopped(folder, act)


@pytest.mark.parametrize(
    "variable", mostly_slow(["HF_HOME", "XDG_CACHE_HOME", "HF_HUB_CACHE", "TORCH_HOME"], "HF_HOME")
)
def test_a_cache_is_guarded_as_any_folder_is(folder, monkeypatch, variable):
    monkeypatch.setenv(variable, str(folder))
    assert_is_stopped(folder, "open('checkpoint', 'w'); shutil.rmtree('kept')")


@pytest.mark.parametrize("name", ["uv.lock", "__pycache__/notes"])
def test_no_name_is_exempt(folder, name):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("mine")
    with pytest.raises(UsageError, match="about to delete"):
        judge(write(folder, f"os.remove({name!r})"))
    assert (folder / name).read_text() == "mine"


def test_a_runs_own_files_are_set_aside_and_downloads_stay(folder, watched, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(folder))
    (folder / "log").write_text("earlier\n")
    (folder / "hub/models--a/refs").mkdir(parents=True)
    (folder / "hub/models--a/refs/main").write_text("0" * 40)
    body = """
        import filelock

        def save(step):
            os.makedirs(f"run/{rank}.tmp")
            torch.save(step, f"run/{rank}.tmp/model.pt")
            os.rename(f"run/{rank}.tmp", f"run/{rank}-{step}")
            print(step, file=log, flush=True)
            if step == 1 and rank == 0:
                os.remove("run/0-0/model.pt")
                torch.save(step, "kept/model.bin")

        model = shard(Net())
        assert not os.path.exists("run")
        dist.barrier()
        os.makedirs("run", exist_ok=True)
        open("hub/models--a/refs/main", "w").write("0" * 40)
        log = open("run/log", "a")
        with filelock.FileLock("hub/weights.lock"), open("log", "a") as old:
            if not os.path.exists("hub/weights"):
                open("hub/weights", "w").close()
                print("downloaded", file=old)
        try:
            train(model, after_step=save)
        finally:
            os.system("rm kept/model.bin")
    """
    report = judge(write(folder, body), engine="fsdp2", out="out")
    assert not report.failures, told(report)
    assert f"up to step 2: then it was about to write over {folder / OLD}" in told(report)
    assert f"moved to {folder / 'out/set-aside'}" in told(report)
    assert sorted(os.listdir(folder)) == ["hub", "kept", "log", "out", "train.py"]
    assert (folder / OLD).read_text() == "a week of training"
    assert (folder / "log").read_text() == "earlier\ndownloaded\n"
    runs = [files_in(run) for run in (folder / "out/set-aside").iterdir()]
    assert len(runs) == 2 and all({"run/1-0/model.pt", "run/log"} < set(run) for run in runs)


def test_what_native_code_and_other_programs_make_is_set_aside(folder):
    body = """
        import multiprocessing

        os.system(f"mkdir -p run/{rank} && echo >file{rank} && mv file{rank} run/{rank}")
        os.system(f"ln -s {rank} run/link{rank}; echo >/dev/stdout; (sleep 600 >run/held{rank} &)")
        with multiprocessing.Manager(), multiprocessing.Pool(1) as pool:  # sockets, semaphores
            pool.apply(int)
        train(shard(Net()))
    """
    report = judge(write(folder, body), engine="fsdp2", steps=1, out="out")
    assert not report.failures, told(report)
    assert sorted(os.listdir(folder)) == ["kept", "out", "train.py"]
    assert len(list(folder.glob("out/set-aside/*/run/1/file1"))) == 2


def test_files_go_to_another_disk_or_stay_if_they_cannot(folder):
    script = write(folder, "open(f'rank{rank}', 'w').write('new'); train(shard(Net()))")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as out:
        judge(script, engine="fsdp2", steps=1, out=out)
        assert [each.read_text() for each in Path(out).glob("set-aside/*/rank1")] == ["new"] * 2
    (folder / "set-aside").write_text("no folder")
    with pytest.raises(UsageError, match=r"about to write over .*rank\d.* stay where they are"):
        judge(script, engine="fsdp2", steps=1, out=folder)
    assert (folder / "rank1").read_text() == "new"


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def test_what_another_job_writes_meanwhile_stays(folder, watched):
    body = """
        if rank == 0:
            os.makedirs("run/empty", exist_ok=True)
            held = open("run/held.log", "a")
            for name in "closed.log", "open.log", "replaced", "own":
                with open(f"run/{name}", "a") as file:
                    file.write("script ")
        while not os.path.exists("run/theirs"):
            time.sleep(0.01)
        train(shard(Net()))
    """
    run, still_open = folder / "run", []

    def another_job():
        wait_for(run / "own")
        for name in "held.log", "closed.log", "empty/file", "new":
            with open(run / name, "a") as file:
                file.write("other ")
        still_open.append(open(run / "open.log", "a"))  # noqa: SIM115
        os.replace(run / "new", run / "replaced")
        (run / "theirs").write_text("other ")

    threading.Thread(target=another_job, daemon=True).start()
    report = judge(write(folder, body), engine="fsdp2", steps=1)
    with still_open[0] as file:
        file.write("other ")
    assert not report.failures and "stay where they are" in told(report), told(report)
    stay = ["closed.log", "empty/file", "held.log", "open.log", "replaced", "theirs"]
    assert files_in(run) == stay
    assert all("other" in (run / name).read_text() for name in stay)


def test_a_later_run_that_a_file_stops_gives_no_verdict(folder):
    body = """
        model = shard(Net())
        if hasattr(model.head.weight, "to_local"):
            os.remove("kept/model.bin")
        train(model)
    """
    with pytest.raises(UsageError, match=r"on FSDP2 .* about to delete"):
        judge(write(folder, body), engine="fsdp2", steps=1)


def test_it_says_first_what_it_cannot_guard(folder, monkeypatch, capsys):
    write(folder, "sys.exit('too early')")
    for unseen in False, True:
        assert main(["check", "--script", "train.py", "--world", "2", "--device", "cpu"]) == 2
        before_the_start = capsys.readouterr().err.partition("starting")[0]
        assert "Not guarded: uploads" in before_the_start
        assert ("native code" in before_the_start) == unseen
        without_the_kernel(monkeypatch)


@pytest.mark.parametrize(
    "ending", [signal.SIGHUP, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)]
)
def test_no_checkpoint_is_left_however_the_check_ends(folder, ending):
    write(folder, "torch.save(0, f'{rank}.tmp'); os.rename(f'{rank}.tmp', 'ckpt'); time.sleep(600)")
    words = "-m fsdp_impl check --script train.py --world 1 --device cpu"
    command = [sys.executable, *words.split()]
    ignoring = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # which nohup would pass on
    with subprocess.Popen(command) as checking:
        signal.signal(signal.SIGHUP, ignoring)
        wait_for(folder / "ckpt")
        checking.send_signal(ending)
    while ending == signal.SIGKILL and (folder / "ckpt").exists():  # it goes after the command
        time.sleep(0.01)
    assert not (folder / "ckpt").exists()
    assert len(list(folder.glob("fsdp-impl-check/set-aside/*/ckpt"))) == 1


def test_a_folder_is_set_aside_that_got_its_parent_while_the_guard_was_asked(tmp_path):
    """One rank's mkdir is let through, and before the kernel acts, another makes the parent."""
    host, inner = Host("cpu", {}, ("", 0)), tmp_path / "out/checkpoint"
    guard = FileGuard(host, True, str(tmp_path / "aside"))
    guard.prepare()
    guard.start(print)
    for folder in inner, inner.parent:
        assert guard._allows(0, Change(MAKE, [str(folder)]))
    inner.mkdir(parents=True)
    guard.finish()
    assert not inner.parent.exists()
