"""Saving and loading while another job uses the same folder."""

import fcntl
import itertools
import os
import shutil
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from safetensors.torch import load_file

from fsdp_impl import (
    auto_shard,
    export_safetensors,
    full_state_dict,
    load_checkpoint,
    save_checkpoint,
)
from fsdp_impl.checkpoint import storage
from fsdp_impl.pretrained import export as exporting
from fsdp_impl.pretrained import tensor_files
from fsdp_impl.pretrained.export import export_checkpoint
from fsdp_impl.state import snapshot
from fsdp_impl.state.folder import DraftFolder
from support.state import assert_same, net, refusal, shard

pytestmark = pytest.mark.cpu_only


def save(path, version):
    save_checkpoint(path, net(seed=version), extra=version)


def export(path, version):
    export_safetensors(net(seed=version), path, max_file_size=400)


def version_of(model):
    state = full_state_dict(model)
    [version] = [n for n in (1, 2) if state["a.bias"].equal(net(seed=n).a.bias)]
    assert_same(state, net(seed=version).state_dict())
    return version


def load(path):
    model = shard(net(seed=9))
    version = load_checkpoint(path, model)
    assert version == version_of(model)
    return version


def load_weights(path):
    return version_of(auto_shard(net(seed=9), weights=path))


def test_the_users_own_hidden_folders_are_left_alone(tmp_path):
    theirs = [tmp_path / "run" / ".unfinished" / "notes", tmp_path / ".new.unfinished" / "notes"]
    for path in theirs:
        path.parent.mkdir(parents=True)
        path.write_text("mine")
    for write, name in itertools.product((save, export), ("run", "new")):
        write(tmp_path / name, 1)
    assert [path.read_text() for path in theirs] == ["mine"] * 2


def test_two_hosts_whose_locks_do_not_meet_both_save_whole(ranks, tmp_path):
    def run():
        fcntl.flock = lambda *_: None
        socket.gethostname = lambda: threading.current_thread().name
        left, found = [-1], []

        def audit(event, args):
            changes = event in ("os.rename", "os.remove") or (event == "open" and args[1] == "x")
            if changes and str(args[0]).startswith(str(tmp_path)):
                left[0] -= 1
                if left[0] == 0:
                    with ThreadPoolExecutor() as other_host:
                        other_host.submit(save, tmp_path, 2).result()

        save(tmp_path, 1)
        sys.addaudithook(audit)
        for moment in itertools.count(1):
            left[0] = moment
            save(tmp_path, 1)
            if left[0] > 0:
                return found
            found.append(load_checkpoint(tmp_path, model := net(seed=9)))
            assert found[-1] == version_of(model)

    assert [version for version, _ in itertools.groupby(ranks(1, run)[0])] == [1, 2]
    assert len(list(tmp_path.iterdir())) == 2


def test_another_hosts_draft_is_cleared_once_nothing_has_written_to_it_for_long(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", lambda: "elsewhere")
        other = DraftFolder(tmp_path)
    (data := other.path / "data").write_text("half")
    for fresh in (data, None):
        for path in set(tmp_path.rglob("*")) - {fresh}:
            os.utime(path, (time.time() - 3600,) * 2)
        save(tmp_path, 1)
        assert data.exists() == bool(fresh)
    other.close()


@pytest.mark.parametrize("kept_open", [True, False])
def test_a_checkpoint_is_replaced_at_each_stage_of_a_load(ranks, tmp_path, kept_open):
    path = tmp_path / "run"

    def become(version):  # in the order of a save
        before = set(path.glob("*.distcp"))
        for file in sorted((tmp_path / str(version)).iterdir(), reverse=True):
            os.replace(shutil.copy(file, tmp_path / "copy"), path / file.name)
        for file in before:
            if not (tmp_path / str(version) / file.name).exists():
                file.unlink()

    def replace_before(owner, name):
        function = getattr(owner, name)

        def once(*args):
            setattr(owner, name, function)
            dist.barrier(side)
            if dist.get_rank() == 0:
                become(2)
            dist.barrier(side)
            return function(*args)

        setattr(owner, name, once)

    def run():
        nonlocal side
        side, found = dist.new_group(), []
        if not kept_open:  # as on NFS, where a removed file is gone for readers too
            snapshot.MOST_OPEN = 0
        for stage in ((storage, "decode_metadata"), (storage.Reader, "load")):
            if dist.get_rank() == 0:
                become(1)
            replace_before(*stage)
            found.append(load(path))
        return found

    side = None
    path.mkdir()
    for version in (1, 2):
        save(tmp_path / str(version), version)
    assert ranks(2, run) == [[2, 1 if kept_open else 2]] * 2


@pytest.mark.parametrize("kept_open", [True, False])
def test_an_export_is_replaced_after_its_first_tensor_is_read(ranks, tmp_path, kept_open):
    def run():
        read = tensor_files._read

        def read_and_replace(*args):
            tensor, tensor_files._read = read(*args), read
            for file in (tmp_path / "2").iterdir():
                file.replace(tmp_path / "1" / file.name)
            return tensor

        tensor_files._read = read_and_replace
        if kept_open:
            assert load_weights(tmp_path / "1") == 1
        else:
            snapshot.MOST_OPEN = 0
            assert "was replaced while it was read" in refusal(load_weights, tmp_path / "1")

    for version in (1, 2):
        export(tmp_path / str(version), version)
    ranks(1, run)


def test_the_export_command_starts_again_if_the_checkpoint_is_replaced(tmp_path, monkeypatch):
    def replace_and_decode(data):
        monkeypatch.undo()
        with ThreadPoolExecutor() as other_job:
            other_job.submit(save, tmp_path / "run", 2).result()
        return storage.decode_metadata(data)

    save(tmp_path / "run", 1)
    monkeypatch.setattr(storage, "decode_metadata", replace_and_decode)
    export_checkpoint(tmp_path / "run", tmp_path / "out")
    exported = load_file(tmp_path / "out" / "model.safetensors")
    assert_same(exported["a.weight"], net(seed=2).a.weight.detach())


def test_an_export_waits_for_the_asynchronous_save_that_holds_its_folder(tmp_path, monkeypatch):
    write, wait, waiting = storage.write_data, exporting.wait, threading.Event()
    monkeypatch.setattr(storage, "write_data", lambda *args: waiting.wait(60) and write(*args))
    monkeypatch.setattr(exporting, "wait", lambda saves: waiting.set() or wait(saves))
    saving = save_checkpoint(tmp_path, net(seed=1), extra=1, asynchronous=True)
    export(tmp_path, 2)
    assert saving.done() and load_checkpoint(tmp_path, net()) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("write", "read"), [(save, load), (export, load_weights)])
def test_every_load_succeeds_beside_a_job_that_saves_without_pause(ranks, tmp_path, write, read):
    def keep_writing():
        for version in itertools.takewhile(lambda _: not done.is_set(), itertools.cycle((2, 1))):
            write(tmp_path, version)

    write(tmp_path, 1)
    done = threading.Event()
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(keep_writing)
        try:
            found = ranks(2, lambda: [read(tmp_path) for _ in range(60)])
        finally:
            done.set()
    writing.result()
    assert found[0] == found[1] and set(found[0]) == {1, 2}
