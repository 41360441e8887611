"""The stock Trainer, with accumulation and no option of ours, on two hosts of two ranks."""

from dataclasses import replace
from itertools import pairwise

import pytest

from clients.jobs import FP32, Job, assert_rounds_alike, assert_same, trainer_arguments
from support.hosts import hosts, why_not

pytestmark = pytest.mark.cpu_only

# Large enough that control messages and packet headers are little beside the weights.
MODEL = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 3}


@pytest.fixture
def job(ranks, tmp_path, pretrained):
    if reason := why_not():
        pytest.skip(f"LEFT OUT: {reason}")
    model = pretrained(**MODEL)

    def make(name, **changes):
        usual = {"gradient_accumulation_steps": 4, "per_device_train_batch_size": 1}
        usual |= {"save_strategy": "no", "learning_rate": 1e-3, "fsdp": True}
        (folder := tmp_path / name).mkdir()
        arguments = trainer_arguments(model, **usual | changes)
        return Job(ranks, folder, "stock_trainer.py", arguments, world=4)

    return make


def on_two_hosts(job):
    """The result, and the most bytes for each parameter that left a host in a step."""
    with hosts(2) as made:
        result = replace(job, environ={"CLIENTS_COUNT_BYTES": "1"}).launch_on(made)
    steps = []
    for host in made:
        counts = (result.folder / f"sent-host{host.number}.txt").read_text().split()
        steps += [after - before for before, after in pairwise(map(int, counts))]
    sent = max(steps) / sum(weight.numel() for weight in result.weights.values())
    print(f"{sent:.2f} bytes a parameter")
    return result, sent


def test_float32_weights_and_gradients_cross_once(job):
    job = job("fp32")
    ours, sent = on_two_hosts(job)
    assert_same(ours, job.run("fsdp2"), **FP32)
    assert sent == pytest.approx((4 + 4) / 2, rel=0.1)


def test_bf16_weights_and_gradients_cross_once(job):
    """With `--bf16` the Trainer has gradients reduced in bf16 too."""
    half = job("bf16", bf16=True)
    ours, sent = on_two_hosts(half)
    assert_rounds_alike(ours, half.run("fsdp2"), job("fp32").run("fsdp2"))
    assert sent == pytest.approx((2 + 2) / 2, rel=0.1)
