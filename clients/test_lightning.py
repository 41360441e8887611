"""Lightning's `ModelParallelStrategy`, in the Trainer and in Fabric."""

import sys

import lightning  # noqa: F401  the ranks then need not import it
import pytest

from clients.jobs import (
    FP32,
    Job,
    assert_matches_fsdp2,
    assert_resumes,
    assert_rounds_like_fsdp2,
    assert_same,
)

pytestmark = pytest.mark.cpu_only  # Lightning knows devices by name

SCRIPTS = ["lightning_trainer.py", "lightning_fabric.py"]
CASES = {
    "sharded checkpoint": (3, ["--data_parallel", 3]),
    "tensor parallel": (4, ["--tensor_parallel", 2]),
}


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("world, arguments", CASES.values(), ids=CASES)
def test_it_trains_saves_and_resumes_as_on_fsdp2(ranks, tmp_path, script, world, arguments):
    assert_matches_fsdp2(Job(ranks, tmp_path, script, arguments, world=world))


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_model_on_meta_starts_as_a_whole_one_and_resumes_from_one_file(ranks, tmp_path, script):
    """FSDP2 draws other first weights for shards than for wholes, so it is given wholes."""
    theirs = Job(ranks, tmp_path, script, ["--single_file"]).run("fsdp2")
    job = Job(ranks, tmp_path, script, ["--single_file", "--meta"])
    assert_same(ours := job.run("fsdp_impl"), theirs, **FP32)
    assert_resumes(job, ours)


@pytest.mark.parametrize(
    "script, precision", zip(SCRIPTS, ["bf16-mixed", "bf16-true"], strict=True)
)
def test_half_precision(ranks, tmp_path, script, precision):
    half = Job(ranks, tmp_path, script, ["--precision", precision])
    assert_rounds_like_fsdp2(half, Job(ranks, tmp_path, script))


def test_the_ranks_that_lightning_starts_are_switched_too(ranks, tmp_path):
    job = Job(ranks, tmp_path, "lightning_fabric.py")
    assert_same(job.launch(sys.executable), job.run("fsdp2"), **FP32)
