"""Whatever happens to an export, its folder holds the old model or the new one, whole."""

import errno
import itertools
import os
import shutil
import signal
import sys

import pytest
import torch
import transformers as hf

from fsdp_impl import FSDPError, auto_shard, export_safetensors, full_state_dict
from fsdp_impl.pretrained.loading import open_weights
from support.state import assert_same, refusal
from support.state_models import build

pytestmark = pytest.mark.cpu_only

ONE_FILE, TWO_FILES, THREE_FILES = 10**9, 2200, 1400
CHANGES = ("os.rename", "os.remove", "os.symlink", "os.link")


def version(number):
    """Versions differ in their weights and in their config."""
    return build("llama", seed=number, num_hidden_layers=1, max_position_embeddings=number)


def version_in(folder):
    """Which one transformers loads, having checked that all of it is, and that we read the same."""
    theirs, ours = hf.LlamaForCausalLM.from_pretrained(folder), version(9)
    open_weights(ours, folder).load_into(ours, "cpu")
    number = theirs.config.max_position_embeddings
    for model in (theirs, ours):
        assert_same(model.state_dict(), version(number).state_dict())
    return number


def crash_images(ranks, root, old_size, new_size, links=True):
    """Copies of the folder from before each change that an export over an earlier one makes."""

    def run():
        images, copying = [], []

        def copy():
            copying.append(True)
            images.append(shutil.copytree(root / "out", root / str(len(images)), symlinks=True))
            copying.clear()

        def audit(event, args):
            if event in CHANGES and not copying:
                if not links and event.endswith("link"):
                    raise OSError(errno.EPERM, "no links on this file system")
                if any(os.path.dirname(str(each)) == str(root / "out") for each in args):
                    copy()

        export_safetensors(version(1), root / "out", max_file_size=old_size)
        (root / "out" / "tokenizer.json").write_text("mine")
        sys.addaudithook(audit)
        export_safetensors(version(2), root / "out", max_file_size=new_size)
        return [*images, root / "out"]

    return ranks(1, run)[0]


def assert_the_next_export_tidies_up(folder):
    export_safetensors(version(3), folder)
    names = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert {path.name for path in folder.iterdir() if not path.is_symlink()} == names
    assert len(list(folder.iterdir())) == len(names)


@pytest.mark.parametrize(
    ("old_size", "new_size"),
    [
        (TWO_FILES, TWO_FILES),
        pytest.param(ONE_FILE, TWO_FILES, marks=pytest.mark.slow),
        pytest.param(TWO_FILES, ONE_FILE, marks=pytest.mark.slow),
        pytest.param(ONE_FILE, ONE_FILE, marks=pytest.mark.slow),
        pytest.param(THREE_FILES, TWO_FILES, marks=pytest.mark.slow),
    ],
)
def test_weights_and_config_change_at_one_instant(ranks, tmp_path, old_size, new_size):
    images = crash_images(ranks, tmp_path, old_size, new_size)
    assert [number for number, _ in itertools.groupby(map(version_in, images))] == [1, 2]
    for image in images:
        assert_the_next_export_tidies_up(image)
    assert version_in(images[1]) == 3


def test_without_links_a_cut_export_is_refused_until_its_files_are_moved_in(ranks, tmp_path):
    first, *cut, last = crash_images(ranks, tmp_path, TWO_FILES, TWO_FILES, links=False)
    assert (version_in(first), version_in(last)) == (1, 2) and cut
    for image in cut:
        with pytest.raises(OSError, match="no file named"):
            hf.LlamaForCausalLM.from_pretrained(image)
        rest = refusal(open_weights, version(9), image).partition("move in the rest from ")[2]
        for name in os.listdir(rest):
            os.replace(os.path.join(rest, name), image / name)
        assert version_in(image) == 2
        assert_the_next_export_tidies_up(image)


@pytest.mark.slow
@pytest.mark.parametrize("killed", [True, False])
def test_a_rank_is_killed_or_fails_between_two_renames(ranks, tmp_path, killed):
    def export():
        def audit(event, args):
            second = event == "os.rename" and "model-00002" in str(args[1])
            if second and not os.path.islink(args[0]):
                if killed:
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.EIO, "the disk has failed")

        model = auto_shard(version(2))
        sys.addaudithook(audit)
        export_safetensors(model, tmp_path, max_file_size=TWO_FILES)

    def load():
        with torch.device("meta"):
            model = version(9)
        return full_state_dict(auto_shard(model, weights=tmp_path))

    export_safetensors(version(1), tmp_path, max_file_size=TWO_FILES)
    writer, other = ranks.outcomes(2, export)
    assert writer.status == ("died" if killed else "raised") and isinstance(other.error, FSDPError)
    assert_same(ranks(2, load)[0], version(2).state_dict())
    assert version_in(tmp_path) == 2
