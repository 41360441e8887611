"""Saves and loads on mounts that cannot rename, or that show other hosts' files late."""

import errno
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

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
from fsdp_impl.state import disk
from support.state import assert_same, net, refusal, shard

pytestmark = pytest.mark.cpu_only


@pytest.fixture(scope="module")
def cannot_rename():
    """Inside `cannot_rename(test)`, renaming fails for the paths that pass the test."""
    tests = []

    def audit(event, args):
        if event == "os.rename" and any(test(Path(args[0])) for test in tests):
            raise OSError(errno.ENOTSUP, "cannot rename")

    @contextmanager
    def inside(test):
        tests.append(test)
        yield
        tests.clear()

    sys.addaudithook(audit)
    return inside


def version_in(path):
    version = load_checkpoint(path, model := net(seed=9))
    assert_same(model.state_dict(), net(seed=version).state_dict())
    return version


def test_a_new_path_needs_no_rename_of_a_folder(tmp_path, cannot_rename):
    with cannot_rename(Path.is_dir):
        for version in (1, 2):
            save_checkpoint(tmp_path / "saved", net(seed=version), extra=version)
            assert version_in(tmp_path / "saved") == version
        export_safetensors(net(), tmp_path / "out", max_file_size=400)
    assert_same(load_file(min(tmp_path.glob("out/model-*")))["scale"], net().scale)
    assert not list(tmp_path.rglob("*.unfinished"))


@pytest.mark.parametrize("fails", [Path.exists, lambda path: not path.name.endswith(".distcp")])
def test_a_save_whose_renames_fail_is_kept_until_another_succeeds(tmp_path, cannot_rename, fails):
    path = tmp_path / "saved"
    with cannot_rename(fails):
        assert "are whole" in refusal(save_checkpoint, path, net(seed=1), extra=1)
    assert version_in(path) == 1
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "full")):
        refusal(save_checkpoint, path, net(seed=2), extra=2)
    assert version_in(path) == 1
    save_checkpoint(path, net(seed=3), extra=3)
    assert version_in(path) == 3 and len(list(tmp_path.rglob("*"))) == 3

    with cannot_rename(fails):
        message = refusal(save_checkpoint, path, net(seed=4), extra=4)
    [rest] = tmp_path.rglob("*.unfinished/new")
    assert version_in(path) == 3 and str(rest) in message
    for file in rest.iterdir():
        file.replace(path / file.name)
    assert version_in(path) == 4


def test_so_is_an_export(tmp_path, cannot_rename):
    with cannot_rename(Path.exists):
        message = refusal(export_safetensors, net(), tmp_path / "out")
    [kept] = tmp_path.rglob("model.safetensors")
    assert str(kept.parent) in message
    assert_same(load_file(kept)["scale"], net().scale)


@contextmanager
def remembering_as_missing(hidden, for_good=False):
    """As NFS does, until the folder above is listed."""
    listed, stat, listdir = set(), os.stat, os.listdir

    def cached(path, **options):
        if isinstance(path, Path) and hidden(path) and (for_good or path.parent not in listed):
            raise FileNotFoundError(errno.ENOENT, "cached", path)
        return stat(path, **options)

    def listing(folder):
        listed.add(Path(folder))
        return listdir(folder)

    with mock.patch("os.stat", cached), mock.patch("os.listdir", listing):
        yield


def test_files_that_show_late_are_waited_for_and_those_that_never_do_are_refused(ranks, tmp_path):
    def run():
        model, rank, saved = shard(net(seed=1)), dist.get_rank(), tmp_path / "saved"
        with remembering_as_missing(lambda p: p.name == "new" if rank else "-1.distcp" in p.name):
            save_checkpoint(saved, model, extra=1)
        for name in ("saved", ".metadata"):
            with remembering_as_missing(lambda path, name=name: rank and path.name == name):
                assert load_checkpoint(saved, shard(net())) == 1
        export_safetensors(model, tmp_path / "out")
        with remembering_as_missing(lambda path: rank and path.name == "out"):
            loaded = auto_shard(net(), weights=tmp_path / "out")
        assert_same(full_state_dict(loaded), net(seed=1).state_dict())

        disk.SHOWS_WITHIN_SECONDS = 0
        with remembering_as_missing(lambda path: rank and path.name == "new", for_good=True):
            assert "all ranks share (on rank 1)" in refusal(save_checkpoint, saved, model)

    ranks(2, run)
    assert version_in(tmp_path / "saved") == 1
