"""What the clients' tests share. Nothing is downloaded, and nothing is reported to anyone."""

import os
import socket

import pytest

# Before any client is imported, since they read these once.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    DO_NOT_TRACK="1",
    AXOLOTL_DO_NOT_TRACK="1",
    WANDB_MODE="disabled",
    TOKENIZERS_PARALLELISM="false",
    GLOO_SOCKET_IFNAME=socket.if_indextoname(1),  # loopback
)


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """`pretrained(name, **config)` is a folder with a tiny random model and its tokenizer."""
    import tokenizers
    import transformers

    from clients.scripts.corpus import WORDS
    from support.huggingface_models import build

    vocabulary = {word: i for i, word in enumerate(["<pad>", "<s>", "</s>", "<unk>", *WORDS, "."])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        model_input_names=["input_ids", "attention_mask"],
    )

    def make(name="llama", **config):
        folder = tmp_path_factory.mktemp(name)
        build(name, vocab_size=len(vocabulary), **config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    return make
