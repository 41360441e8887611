"""What scripts do to a transformers model after it is sharded."""

import pytest
import torch
import transformers

from fsdp_impl import FSDPError, auto_shard
from support.engine import whole


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 11, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=13, num_hidden_layers=1, pad_token_id=9, **sizes)
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config)


def test_it_initialises_as_in_one_process_and_refuses_to_be_resized(ranks):
    def body():
        models = auto_shard(llama()), llama()
        for model in models:
            model.to_empty(device=torch.get_default_device())
            torch.manual_seed(0)
            model.apply(model._init_weights)
        with pytest.raises(FSDPError, match="resize_token_embeddings"):
            models[0].resize_token_embeddings(16)
        for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
            assert torch.equal(whole(ours), theirs)

    ranks(2, body)
