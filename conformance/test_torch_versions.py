"""A torch that the package has not met: it warns once, and does without what only adds speed."""

import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

from fsdp_impl import auto_shard, auto_wrap_bn, data_parallel, fully_shard
from support.engine import Stack, make_mesh

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"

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


FRONT_ENDS = {
    "fully_shard": lambda: fully_shard(Stack()),
    "auto_shard": lambda: auto_shard(Stack()),
    "auto_wrap_bn": lambda: auto_wrap_bn(nn.Sequential(nn.BatchNorm1d(3))),
    "data_parallel": lambda: data_parallel(Stack(), make_mesh((1,))),
}


def warnings_of_each_sharding(version, names):
    torch.__version__ = type(torch.__version__)(version)
    found = []
    for name in names:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            FRONT_ENDS[name]()
        found.append([str(each.message) for each in caught if "is tested" in str(each.message)])
    return found


def newest_in_the_readme():
    named = re.search(r"is tested on Linux with .* and (\d+)\.(\d+)\.", README.read_text())
    return int(named[1]), int(named[2])


@pytest.mark.parametrize("first", FRONT_ENDS)
def test_only_the_first_sharding_warns_of_a_newer_torch(ranks, first):
    major, minor = newest_in_the_readme()
    version = f"{major}.{minor + 1}.0.dev20270101+cu130"
    [[(warning,), *later]] = ranks(1, warnings_of_each_sharding, version, [first, *FRONT_ENDS])
    assert version in warning and f"up to {major}.{minor}" in warning
    assert not any(later)


def test_a_patch_release_of_the_newest_tested_torch_gets_no_warning(ranks):
    major, minor = newest_in_the_readme()
    [found] = ranks(1, warnings_of_each_sharding, f"{major}.{minor}.9+cpu", FRONT_ENDS)
    assert not any(found)
