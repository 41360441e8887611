"""A torch that the package has not met: it warns once, and does without what only adds speed."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.cpu_only

# torch's own step still finds the method, but the class no longer has it.
ON_A_LATER_TORCH = """
import warnings

import torch
import torch._dynamo
import torch.distributed as dist

collect = torch.optim.Adam._init_group
del torch.optim.Adam._init_group

def missing(self, name):
    if name != "_init_group":
        raise AttributeError(name)
    return collect.__get__(self)

torch.optim.Adam.__getattr__ = missing
torch.__version__ = type(torch.__version__)("9.0.0")
warnings.filterwarnings("error", ".*is tested")

from support.engine import sharded_twins, train_both

warnings.filterwarnings("ignore", ".*is tested")
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for optimizer in torch.optim.AdamW, torch.optim.SGD:
    train_both(*sharded_twins(), optimizer=optimizer)
"""


def test_it_imports_in_silence_and_trains_where_adam_has_no_init_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    command = [sys.executable, "-c", ON_A_LATER_TORCH]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
