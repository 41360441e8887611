"""Whatever happens to a save, its path holds the old checkpoint or the new one, whole."""

import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch.distributed as dist

from fsdp_impl import load_checkpoint, save_checkpoint
from fsdp_impl.checkpoint import storage
from fsdp_impl.state.folder import DraftFolder
from support.state import assert_same, net, refusal, shard

pytestmark = pytest.mark.cpu_only


def version_in(path):
    """Which save the path holds, having checked that the weights are of that save."""
    if not path.exists():
        return None
    model = net(seed=9)
    version = load_checkpoint(path, model)
    assert_same(model.state_dict(), net(seed=version).state_dict())
    return version


def die_before(count, root):
    """Kill this process just before its `count`th change to the files under `root`."""
    left = itertools.count(count, -1)

    def step():
        if next(left) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    def audit(event, args):
        creates = event == "open" and "x" in str(args[1])
        changes = creates or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir")
        if changes and str(args[0]).startswith(str(root)):
            step()

    def sync(handle, sync=os.fsync):
        step()
        sync(handle)

    sys.addaudithook(audit)
    os.fsync = sync


@pytest.mark.parametrize(
    ("victim", "reused", "asynchronous"),
    [
        (0, True, False),
        (1, True, True),
        pytest.param(0, False, False, marks=pytest.mark.slow),
        pytest.param(0, True, True, marks=pytest.mark.slow),
        pytest.param(1, True, False, marks=pytest.mark.slow),
    ],
)
def test_a_rank_is_killed_before_each_change_to_the_disk(
    ranks, tmp_path, victim, reused, asynchronous
):
    old, path = tmp_path / "old", tmp_path / "run" / "saved"

    def save(path, version, count=None):
        model = shard(net(seed=version))
        if count is not None and dist.get_rank() == victim:
            die_before(count, path.parent)
        saving = save_checkpoint(path, model, extra=version, asynchronous=asynchronous)
        return saving and saving.result()

    ranks(2, save, old, 1)
    found = []
    for count in itertools.count():
        shutil.rmtree(path.parent, ignore_errors=True)
        if reused:
            shutil.copytree(old, path)
        outcomes = ranks.outcomes(2, save, path, 2, count)
        found.append(version_in(path))
        if outcomes[victim].status != "died":
            break
        assert outcomes[1 - victim].status != "returned" or found[-1] == 2
        # The next save takes over whatever the dead one left.
        save_checkpoint(path, net(seed=3), extra=3)
        assert version_in(path) == 3
        assert len(list(path.parent.rglob("*"))) == 3
    assert [outcome.status for outcome in outcomes] == ["returned"] * 2
    assert [version for version, _ in itertools.groupby(found)] == [1 if reused else None, 2]


def test_a_new_path_does_not_exist_until_its_checkpoint_is_whole(tmp_path, monkeypatch):
    seen, sync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda f: (seen.append(version_in(tmp_path / "new")), sync(f)))
    save_checkpoint(tmp_path / "new", net(seed=1), extra=1)
    assert seen == [None, None, None, 1]


def test_the_others_raise_when_a_rank_dies_halfway_through_its_file(ranks, tmp_path):
    def run():
        model = shard(net(seed=2))
        if dist.get_rank() == 1:
            signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
            resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
        return refusal(save_checkpoint, tmp_path, model, extra=2)

    save_checkpoint(tmp_path, net(seed=1), extra=1)
    survivor, victim = ranks.outcomes(2, run)
    assert victim.status == "died"
    assert survivor.status == "stopped" or "has died" in survivor.value
    assert version_in(tmp_path) == 1


def test_a_full_disk_raises_on_every_rank_and_keeps_the_old_checkpoint(ranks, tmp_path):
    def run():
        model, limits = shard(net(seed=2)), resource.getrlimit(resource.RLIMIT_FSIZE)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        if dist.get_rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
        message = refusal(save_checkpoint, tmp_path, model, extra=2)
        assert "-1.distcp failed" in message and "(on rank 1)" in message
        assert "distcp failed" in refusal(
            save_checkpoint(tmp_path, model, asynchronous=True).result
        )
        save_checkpoint(tmp_path, model, asynchronous=True)  # and nobody asks how that went
        assert "asynchronous save before it failed" in refusal(save_checkpoint, tmp_path, model)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    save_checkpoint(tmp_path, net(seed=1), extra=1)
    before = set(tmp_path.iterdir())
    ranks(2, run)
    assert version_in(tmp_path) == 1 and set(tmp_path.iterdir()) == before


def test_the_disk_fills_while_the_metadata_is_written(tmp_path, monkeypatch):
    save_checkpoint(tmp_path, net(seed=1), extra=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr(storage, "encode_metadata", lambda _: bytes(2 << 24))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 24, limits[1]))
    try:
        assert ".metadata failed" in refusal(save_checkpoint, tmp_path, net(seed=2), extra=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert version_in(tmp_path) == 1


def test_other_peoples_files_are_left_alone(tmp_path):
    theirs = {"notes.txt": "mine", "mine.distcp": "also mine", "logs/a": "deep"}
    for name, text in theirs.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    for version in (1, 2):
        save_checkpoint(tmp_path, net(seed=version), extra=version)
    assert version_in(tmp_path) == 2 and len(list(tmp_path.iterdir())) == 5

    assert "not a folder" in refusal(save_checkpoint, tmp_path / "notes.txt", net())
    (tmp_path / "logs" / ".metadata").write_text("of another program")
    assert "would be lost" in refusal(save_checkpoint, tmp_path / "logs", net())
    assert "URL" in refusal(save_checkpoint, "s3://bucket/run", net())
    assert "path of a folder" in refusal(save_checkpoint, "", net())
    assert {name: (tmp_path / name).read_text() for name in theirs} == theirs


def test_two_writers_cannot_share_a_path(tmp_path):
    other = DraftFolder(tmp_path)
    assert "another process" in refusal(save_checkpoint, tmp_path, net())
    assert other.path.exists()
    other.close()
    save_checkpoint(tmp_path, net(seed=1), extra=1)
    assert version_in(tmp_path) == 1


def last_save_fails(path, *, asks):
    storage.write_data = lambda *_: 1 / 0
    saving = save_checkpoint(path, net(), asynchronous=True)
    if asks:
        refusal(saving.result)


def test_a_script_whose_last_save_fails_exits_with_1_after_its_own_hooks(tmp_path):
    script = """
import atexit, sys, torch, fsdp_impl
from fsdp_impl.checkpoint import storage
atexit.register(print, "the script's own hook")
log = open(sys.argv[1] + "/log", "w")
log.write("never flushed")
storage.write_data = lambda *_: 1 / 0
fsdp_impl.save_checkpoint(sys.argv[1], torch.nn.Linear(1, 1), asynchronous=True)
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 1 and "ZeroDivisionError" in done.stderr
    assert "own hook" in done.stdout and (tmp_path / "log").read_text() == "never flushed"


def test_so_does_a_child_of_multiprocessing_unless_it_has_seen_the_error(ranks, tmp_path):
    def exit_code(asks):
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=last_save_fails, args=[tmp_path], kwargs={"asks": asks})
        child.start()
        child.join()
        return child.exitcode

    assert ranks(1, lambda: [exit_code(False), exit_code(True)]) == [[1, 0]]
