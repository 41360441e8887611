"""`fsdp-impl check --script` raises no false alarm on the frameworks' scripts."""

import json

import pytest

from clients.jobs import SCRIPTS, trainer_arguments
from clients.test_accelerate import CHECKPOINTED, ON_META, TIED, USUAL
from support.scripts import assert_all_hold, judge, told, verdicts

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def check(tmp_path):
    def run(script, *arguments, **options):
        report = judge(SCRIPTS / script, *arguments, "--output_dir", tmp_path / "out", **options)
        assert not (tmp_path / "out").exists(), "it left the checkpoint of step 2 behind"
        return report

    return run


def with_fsdp(folder, **config):
    (file := folder / "fsdp.json").write_text(json.dumps(config))
    return ["--fsdp", "--fsdp_config", file]


@pytest.mark.parametrize(
    "config, model, precision",
    [({}, {"name": "gpt2"}, "no"), (ON_META | CHECKPOINTED, TIED, "bf16")],
    ids=["dropout", "bf16, on meta, checkpointed, tied"],
)
def test_accelerate(check, pretrained, monkeypatch, config, model, precision):
    asked = {"accelerate_use_fsdp": "true", "accelerate_mixed_precision": precision}
    for name, value in (USUAL | config | asked).items():
        monkeypatch.setenv(name.upper(), str(value))
    assert_all_hold(check("accelerate_loop.py", "--model", pretrained(**model)))


@pytest.mark.parametrize("changes", [{}, {"lora": True}], ids=["whole", "lora"])
def test_the_stock_trainer(check, pretrained, tmp_path, changes):
    arguments = trainer_arguments(pretrained(), eval_strategy="steps", eval_steps=2, **changes)
    assert_all_hold(check("stock_trainer.py", *arguments, *with_fsdp(tmp_path)))


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_trl(check, pretrained, tmp_path, method):
    generating = {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}
    arguments = trainer_arguments(pretrained(), **generating if method == "grpo" else {})
    assert_all_hold(check("trl_trainer.py", method, *arguments, *with_fsdp(tmp_path)))


def test_our_own_trainer(check, pretrained):
    report = check("trl_trainer.py", "sft", *trainer_arguments(pretrained(), base="first"))
    assert verdicts(report)["against the reference"] == report.verdict == "holds", told(report)


def test_lightning(check):
    assert_all_hold(check("lightning_trainer.py"))


def test_fabric(check):
    """It saves after two steps, and only a model that has DTensors."""
    assert_all_hold(check("lightning_fabric.py", steps=2))
    longer = check("lightning_fabric.py")
    assert verdicts(longer)["against FSDP2"] == longer.verdict == "holds", told(longer)
