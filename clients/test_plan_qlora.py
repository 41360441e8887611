"""`plan --qlora` needs no bitsandbytes. Its peak is that of real ranks which use it."""

import pytest
import torch
import transformers

from conformance.harness.test_plan import LLAMA
from conformance.harness.test_plan_savings import assert_is_real
from fsdp_impl.harness.plan.workload import Workload

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_the_printed_lines_give_the_planned_peak(ranks, monkeypatch, tmp_path, dtype):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the profiler sees only one thread
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 16}
    config = transformers.LlamaConfig(**LLAMA | sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    run = Workload((2,), dtype, batch=2, seq_len=128, qlora=8, checkpointing=True)
    assert_is_real(ranks, monkeypatch, str(tmp_path), run)
