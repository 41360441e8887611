"""The example survives a killed rank under torchrun, and loses not one bit by it."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from fsdp_impl.pretrained.export import export_checkpoint
from support.state import assert_same

EXAMPLE = Path(__file__).parents[2] / "examples" / "survive_restart.py"


@pytest.mark.slow
@pytest.mark.cpu_only
def test_a_killed_run_ends_as_an_undisturbed_one(ranks, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--max-restarts=1"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", EXAMPLE, tmp_path / "killed"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    run = subprocess.run(
        [*command, "--steps=9", "--kill-at=8"], capture_output=True, text=True, env=environment
    )
    assert run.returncode == 0, run.stderr
    assert "resumed after step 5" in run.stdout

    ranks(2, lambda: runpy.run_path(EXAMPLE)["train"](tmp_path / "calm", 9, "cpu"))
    for name in ("killed", "calm"):
        export_checkpoint(tmp_path / name, tmp_path / name)
    assert_same(*(load_file(tmp_path / name / "model.safetensors") for name in ("killed", "calm")))
