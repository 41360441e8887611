"""A checkpoint from someone else runs no code, and changes only the files that were asked for."""

import json
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from fsdp_impl import load_checkpoint, save_checkpoint
from fsdp_impl.checkpoint import storage
from fsdp_impl.harness.cli import main
from fsdp_impl.state import huggingface, randomness
from fsdp_impl.state.folder import DraftFolder
from support.huggingface_models import build
from support.state import adamw, assert_same, net, refusal, shard, shards

pytestmark = pytest.mark.cpu_only


@dataclass
class Calls:
    """Unpickling it calls a function."""

    reduced: tuple

    def __reduce__(self):
        return self.reduced


def touching(path):
    return Calls((Path.touch, (path,)))


@dataclass
class Progress:
    step: int


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


@pytest.mark.parametrize("place", ["extra", "settings", "random", "module", "torch", "metadata"])
def test_no_pickle_is_run_by_a_load_or_an_export(tmp_path, monkeypatch, place):
    path, code = tmp_path / "saved", touching(tmp_path / "ran")
    model = WithExtraState(2, 2)
    model.note, optim = code if place == "module" else None, adamw(model)
    optim.param_groups[0]["note"] = code if place == "settings" else None
    if place == "random":
        monkeypatch.setattr(randomness, "capture", lambda: code)
    if place in ("torch", "metadata"):
        dcp.save({"model": model.state_dict(), "step": code}, checkpoint_id=path, no_dist=True)
        optim = None
    else:
        monkeypatch.setattr("copy.deepcopy", lambda value: value)  # which would call it
        save_checkpoint(path, model, optim, extra=code if place == "extra" else None)
    if place == "metadata":
        metadata = dcp.FileSystemReader(path).read_metadata()
        metadata.planner_data["unused"] = code
        (path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "add_safe_globals" in refusal(load_checkpoint, path, model, optim)
    main(["export", str(path), str(tmp_path / "out")])
    assert not (tmp_path / "ran").exists()


def test_a_users_class_is_allowed_as_for_torch_load(ranks, tmp_path):
    def run():
        save_checkpoint(tmp_path, shard(net(seed=1)), extra=Progress(3))
        before = shards(model := shard(net()))
        assert f"{__name__}.Progress" in refusal(load_checkpoint, tmp_path, model)
        assert_same(shards(model), before)
        with torch.serialization.safe_globals([Progress]):
            assert load_checkpoint(tmp_path, model) == Progress(3)

    ranks(2, run)


def test_plain_data_needs_no_permission(tmp_path):
    extra = {
        "containers": [defaultdict(list, a=[1]), deque([2], 3), {4}, frozenset([5]), range(6)],
        "others": [OrderedDict(a=b""), 1j, 2**3000, torch.bfloat16, torch.Size([1]), slice(1)],
        "numbers": [np.float64(0.1), np.int8(2), np.bool_(True), np.str_("three")],
        "arrays": [np.arange(6, dtype="i4").reshape(2, 3).T, np.array(["a", "bc"]), torch.ones(2)],
        "random": np.random.get_state(),
    }
    save_checkpoint(tmp_path, net(), extra=extra)
    assert repr(load_checkpoint(tmp_path, net())) == repr(extra)


@pytest.mark.parametrize(
    "value",
    [
        np.array([{}]),
        Calls((np.ndarray, ((1,), "O", bytes(8)))),
        defaultdict(print),
    ],
    ids=["array of objects", "array on given memory", "function in a container"],
)
def test_what_only_looks_like_plain_data_is_refused(tmp_path, value):
    save_checkpoint(tmp_path, net(), extra=value)
    assert "cannot be read" in refusal(load_checkpoint, tmp_path, net())


def test_a_pickle_cannot_change_a_class_that_it_may_name(tmp_path, monkeypatch):
    # collections.Counter, and then the state (None, {"changed": 1}) for it.
    changing = b"\x80\x02ccollections\nCounter\nN}X\x07\x00\x00\x00changedK\x01s\x86b."

    class Pickler(storage._Pickler):
        def __init__(self, file, protocol):
            super().__init__(file, protocol)
            self.file = file

        def dump(self, value):
            self.file.write(changing) if value == "here" else super().dump(value)

    monkeypatch.setattr(storage, "_Pickler", Pickler)
    save_checkpoint(tmp_path, nn.Identity(), extra="here")
    assert "cannot be read" in refusal(load_checkpoint, tmp_path, nn.Identity())
    assert not hasattr(Counter, "changed")


def test_an_export_takes_only_configs_and_fetches_no_kernel(tmp_path, monkeypatch):
    files = huggingface.config_files(model := build("llama"))
    config = json.loads(files["config.json"]) | {"attn_implementation": "no such attention"}
    files |= {"config.json": json.dumps(config), "sitecustomize.py": ""}
    monkeypatch.setattr(huggingface, "config_files", lambda _: files)
    save_checkpoint(tmp_path / "saved", model)
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "out")]) == 0
    written = {path.name for path in (tmp_path / "out").iterdir()}
    assert written == {"config.json", "generation_config.json", "model.safetensors"}


def test_a_leftover_in_a_checkpoint_removes_no_file_outside_it(tmp_path):
    save_checkpoint(tmp_path / "saved", net())
    (tmp_path / "mine").touch()
    draft = DraftFolder(tmp_path / "saved")
    (draft.path.parent / "plan").write_text(json.dumps([[], ["../mine"], []]))
    draft.close()
    assert "is damaged" in refusal(save_checkpoint, tmp_path / "saved", net())
    assert (tmp_path / "mine").exists()
