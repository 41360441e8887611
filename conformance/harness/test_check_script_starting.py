"""`check --script` starts what a user has: a module, a script for a GPU, or the Trainer's."""

import json

import pytest

from fsdp_impl.harness.cli import main
from fsdp_impl.harness.launch import devices
from support.scripts import assert_all_hold, judge, write


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.cpu_only
def test_a_module_runs_as_under_python(folder, capsys):
    (package := folder / "project").mkdir()
    (package / "sizes.py").write_text("WIDTH = 9")
    body = """
        from .sizes import WIDTH

        assert sys.argv == [__file__, "-m", "own"] and __name__ == "__main__"
        train(shard(Net(WIDTH)))
    """
    write(package, body, "train.py")
    words = "check -m project.train --world 2 --steps 1 --device cpu -- -m own"
    assert main(words.split()) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("Safe to switch")


@pytest.mark.device_only
def test_every_card_is_used_unasked(folder, ranks, monkeypatch):
    cards = min(4, max(2, devices.count(ranks.device)))
    monkeypatch.setattr(devices, "count", lambda device, count=devices.count: min(4, count(device)))
    body = """
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
        torch.set_default_device(torch.accelerator.current_accelerator())
        train(shard(Net()))
    """
    assert main(["check", "--script", str(write(folder, body)), "--steps", "1"]) == 0
    report = json.loads((folder / "fsdp-impl-check/report.json").read_text())
    assert report["device"] == ranks.device
    assert {result["mesh"] for result in report["results"]} == {str(cards)}


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.parametrize("bf16", [False, True])
def test_the_trainer_shards_with_no_gpu(folder, bf16):
    pytest.importorskip("accelerate")
    body = f"""
        import transformers
        from support.huggingface_models import build

        model, tokens = build("llama"), torch.randint(3, 20, (40, 8))
        arguments = transformers.TrainingArguments("out", fsdp=True, bf16={bf16}, report_to="none")
        data = [dict(input_ids=row, labels=row) for row in tokens]
        transformers.Trainer(model, arguments, train_dataset=data).train()
    """
    assert_all_hold(judge(write(folder, body), steps=2))
