"""examples/finetune.py, stopped and resumed on another number of ranks, trains as one process."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers as hf

from support.huggingface_models import VOCABULARY, build, tokens

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"
pytestmark = pytest.mark.cpu_only


def in_ranks(ranks, world, *argv):
    def run():
        sys.argv = [str(EXAMPLE), *map(str, argv)]
        runpy.run_path(str(EXAMPLE))

    ranks(world, run)


def under_torchrun(_, world, *argv):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launch, f"--nproc-per-node={world}", EXAMPLE, *argv]
    subprocess.run(list(map(str, command)), check=True, timeout=280)


def in_one_process(model, ids, steps):
    optim = torch.optim.AdamW(model.parameters(), lr=5e-5)
    for step in range(1, steps + 1):
        picks = torch.randint(len(ids), (8,), generator=torch.Generator().manual_seed(step))
        model(ids[picks], labels=ids[picks]).loss.backward()
        optim.step()
        optim.zero_grad()
    return model


@pytest.mark.parametrize("start", [in_ranks, pytest.param(under_torchrun, marks=pytest.mark.slow)])
def test_load_train_resume_on_other_ranks_and_export(start, ranks, tmp_path, capfd):
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "tiny")
    build("llama").save_pretrained(tmp_path / "tiny")
    ids = tokens(0, 20, 32)
    (tmp_path / "text").write_text(" ".join(f"w{i}" for i in ids.flatten().tolist()))

    paths = tmp_path / "tiny", tmp_path / "text", tmp_path / "out"
    start(ranks, 2, *paths, 2)
    start(ranks, 3, *paths, 4)

    lines = [line for line in capfd.readouterr().out.splitlines() if line.startswith("step")]
    assert [line.split(":")[0] for line in lines] == [f"step {n}" for n in (1, 2, 3, 4)]
    exported = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out/model")
    expected = in_one_process(build("llama"), ids, 4)
    # A fiftieth of one step, each of which moves a weight by about the learning rate.
    torch.testing.assert_close(exported.state_dict(), expected.state_dict(), rtol=0, atol=1e-6)
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "out/model").encode("w5 w7") == [5, 7]
