"""distilgpt2, read slice by slice from the Hub's files, has DDP's gradients and its own tokens."""

import pytest
import torch
import torch.distributed as dist
import transformers as hf

from conformance.test_gradient_equivalence import beyond_bound
from fsdp_impl import auto_shard

NAME = "distilbert/distilgpt2"
TEXTS = ["The ranks each hold a part of", "A long time ago, in a small village by the sea,", "Yes"]

pytestmark = pytest.mark.pretrained


def backward(model, ids):
    torch.manual_seed(dist.get_rank())  # dropout stays on
    model.train()(ids, labels=ids).loss.backward()


def under_ddp(ids, dtype):
    model = hf.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).to(ids.device)
    backward(torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), ids)
    return model.eval(), {name: param.grad for name, param in model.named_parameters()}


def compare():
    text = TEXTS[dist.get_rank()] + " the"
    ids = torch.tensor([hf.AutoTokenizer.from_pretrained(NAME).encode(text)])
    _, truth = under_ddp(ids, torch.float64)
    plain, ddp = under_ddp(ids, torch.float32)
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(NAME))
    backward(auto_shard(model, weights=NAME), ids)
    ours = {name: param.grad.full_tensor() for name, param in model.named_parameters()}
    found = {"tokens": [m.eval().generate(ids, max_new_tokens=6).tolist() for m in (model, plain)]}
    if dist.get_rank() == 0:  # the gradients are too large to send back
        found["differ"] = beyond_bound(ours, ddp, ddp, truth)
        for gradient in ours.values():
            gradient.mul_(1.001)
        found["let through"] = truth.keys() - beyond_bound(ours, ddp, ddp, truth)
    return found


def test_gradients_and_generated_tokens(ranks):
    answers = ranks(len(TEXTS), compare, timeout=580)
    assert answers[0]["differ"] == []
    assert answers[0]["let through"] == set()
    for found in answers:
        ours, expected = found["tokens"]
        assert ours == expected
