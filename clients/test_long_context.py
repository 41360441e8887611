"""TRL's savings for long sequences. Its loss is chunked by default."""

import json

import pytest
from trl import SFTTrainer  # noqa: F401  the ranks need not import it

from clients.jobs import FP32, Job, assert_same, trainer_arguments

SELECTIVE = {"gradient_checkpointing_kwargs": json.dumps({"selective": True})}
OFFLOADED = pytest.param({"activation_offloading": True}, marks=pytest.mark.device_only)


@pytest.mark.parametrize("saving", [SELECTIVE, OFFLOADED], ids=["selective", "offloaded"])
def test_sft_trains_as_on_ddp_without_it(ranks, tmp_path, pretrained, saving):
    folder = pretrained()

    def run(engine, **options):
        arguments = ["sft", *trainer_arguments(folder, **options)]
        return Job(ranks, tmp_path, "trl_trainer.py", arguments).run(engine)

    plain = run("ddp", gradient_checkpointing="False")
    assert_same(run("fsdp_impl", fsdp=True, **saving), plain, **FP32)
