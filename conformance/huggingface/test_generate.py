"""`generate` gives the tokens that the unsharded model gives."""

import pytest
import torch
import torch.distributed as dist

from fsdp_impl import auto_shard, unsharded
from support import wires
from support.huggingface_models import LARGE, build, tokens, with_lora

WIDE = {"initializer_range": 0.5}  # with the usual weights a tiny model repeats one token
MODELS = {
    "gpt2": lambda: build("gpt2", **WIDE),
    "t5": lambda: build("t5", initializer_factor=3.0),
    "llama+lora": lambda: with_lora(build("llama", **WIDE)),
    "t5+lora": lambda: with_lora(build("t5", initializer_factor=3.0)),
}
SEARCHES = {"greedy": {}, "beams": {"num_beams": 2}, "sampling": {"do_sample": True}}


def generated(model, **search):
    """Each rank has prompts of another length, and is done after another number of tokens."""
    rank = dist.get_rank()
    torch.manual_seed(rank)
    prompts = tokens(rank, 2, 3 + 2 * rank)
    return model.generate(input_ids=prompts, max_new_tokens=5 - 2 * rank, **search).tolist()


def generate_all():
    wires.use_sizes(LARGE)
    found = {}
    for name, make in MODELS.items():
        plain, model = make().eval(), auto_shard(make()).eval()
        with unsharded(model):
            alone = generated(model) if dist.get_rank() == 0 else None
        found[name, "alone"] = alone, generated(plain) if dist.get_rank() == 0 else None
        for search, options in SEARCHES.items():
            found[name, search] = generated(model, **options), generated(plain, **options)
    return found


@pytest.fixture(scope="module")
def runs(ranks):
    return ranks(2, generate_all)


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("name", MODELS)
def test_every_rank_generates_from_its_own_prompts(runs, name, search):
    for found in runs:
        ours, expected = found[name, search]
        assert ours == expected


@pytest.mark.parametrize("name", MODELS)
def test_one_rank_generates_alone_inside_unsharded(runs, name):
    ours, expected = runs[0][name, "alone"]
    assert ours == expected
    assert len({token for row in expected for token in row[-5:]}) > 1
