"""The examples run as their first lines say, and learn."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "name",
    [
        "train.py",
        "int8_all_gather.py",
        pytest.param("pretrain_muon.py", marks=pytest.mark.slow),
        pytest.param("long_context.py", marks=pytest.mark.slow),
    ],
)
def test_under_torchrun(name):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", EXAMPLES / name]
    output = subprocess.check_output(
        command, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 3
