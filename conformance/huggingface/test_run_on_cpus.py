"""Under `run`, accelerate and the Trainer shard on CPUs if the script asks for FSDP."""

import pytest

from conformance.test_run import RUN, python

pytestmark = pytest.mark.cpu_only

# Each case is a fork of one process, since accelerate's state is global and its import is slow.
SCRIPT = """
import os, sys, traceback
import torch
assert not {"accelerate", "transformers"} & sys.modules.keys()
from accelerate import Accelerator, FullyShardedDataParallelPlugin, PartialState
from transformers import TrainingArguments

def configured():
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_VERSION="2")
    return PartialState().distributed_type.value, Accelerator().distributed_type.value

def plugin():
    return Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(2)).distributed_type.value

def plugin_after_a_state():
    return PartialState().distributed_type.value, plugin()

def trainer():
    return TrainingArguments("out", fsdp=True, bf16=True).parallel_mode.value

def unasked():
    return TrainingArguments("out").use_cpu, Accelerator().distributed_type.value

def not_launched():
    del os.environ["LOCAL_RANK"]
    return TrainingArguments("out", fsdp=True).use_cpu

def with_an_accelerator():
    torch.accelerator.is_available = lambda: True
    return TrainingArguments("out", fsdp=True, ddp_backend="gloo").use_cpu

for case in sys.argv[1:]:
    if not os.fork():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", OMP_NUM_THREADS="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        try:
            print(case, globals()[case](), flush=True)
        except Exception:
            traceback.print_exc()
        os._exit(0)
    os.wait()
"""

EXPECTED = {
    "configured": ("MULTI_CPU", "FSDP"),
    "plugin": "FSDP",
    "plugin_after_a_state": ("NO", "FSDP"),
    "trainer": "distributed",
    "unasked": (False, "NO"),
    "not_launched": False,
    "with_an_accelerator": False,
}


def test_only_a_cpu_rank_that_asks_for_fsdp_is_changed(tmp_path):
    pytest.importorskip("accelerate")
    (tmp_path / "train.py").write_text(SCRIPT)
    _, output, errors = python(*RUN, "train.py", *EXPECTED, cwd=tmp_path)
    assert output.splitlines() == [f"{case} {found}" for case, found in EXPECTED.items()], errors
