"""Making any of transformers' configurations tiny, by the names of its fields."""

import dataclasses
import re

import transformers as hf

WIDTH = 32
VOCABULARY = 101  # two ranks get shards of different sizes
ORDINARY_TOKENS = range(6, 70)  # special tokens are below, or are moved above
IMAGE = 32

# The largest value of an integer field, by the first pattern that is its whole name.
_LIMITS = {
    r"(.*_)?vocab_size(_per_layer_input)?|ngram_vocab_size_base|encoder_hash_byte_group_vocab": (
        VOCABULARY
    ),
    r"qk_(rope|nope)_head_dim|rotary_dim|(ssm_)?state_size|mamba_d_state|(mamba|time)_.*_rank": 8,
    r".*head_?dim|.*_head_size|d_head|d_kv|dim_head|kv_channels|mamba_d_head": WIDTH // 2,
    r"(n_)?mamba_(n_|num_)?heads": 4,
    r".*heads|n_head|num_query_groups|.*_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r".*num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"(n|num|o)_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r"(n|num)_(.*_)?layers?|(en|de)coder_(num_hidden_)?layers|depth|num_blocks": 2,
    r"num_self_attends_per_block|num_layers_per_stack|num_codebooks": 2,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|d_inner|dim_ff": 48,
    r"feed_forward_size|hidden_dim|mlp_dim|.*_out_channel|nemo_conv_channels": 48,
    r"mamba_d_ssm": 2 * WIDTH,
    r".*hidden_size.*|d_model|n_embd|dim|.*emb(ed|edding)?_(dim|size)|d_latents|lru_width": WIDTH,
    r"word_embed_proj_dim|projection_(dim|size)|project.*put_dim|pooler_output_size": WIDTH,
    r"intra_bottleneck_size|prediction_head_size|adapter_(in|out)_dim|adapter_input_size": WIDTH,
    r".*rank|.*chunk_size|attn_chunk_length|num_latents|num_queries|num_detection_tokens": 8,
    r"max_(2d_)?position_embeddings|n_positions|n_ctx|max_seq_len|max_.*_positions": 256,
    r"(pretrain_)?image_size": IMAGE,
    r"sliding_window(_size)?|attention_window|index_topk": 4,
    r"num_frames|window_size": 2,
}
_DEPTH = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_CHANCE = re.compile(r".*(drop(out)?(_.*)?|jitter.*)")


def tiny(kind, given, usual=None):
    """A configuration of the class `kind`, shrunk from `usual`, with the fields in `given`."""
    return kind(**given | _fields(usual or kind(), given))


def _fields(config, given):
    """Derived fields, which default to None, are left for the configuration to derive again."""
    fields, moved = {}, iter(range(ORDINARY_TOKENS.stop, VOCABULARY))
    layers = _layers_of_each_kind(config, given)
    for field in dataclasses.fields(config):
        name = field.name
        value = vars(config).get(config.attribute_map.get(name, name))
        if isinstance(value, hf.PreTrainedConfig) and isinstance(given.get(name, {}), dict):
            fields[name] = tiny(type(value), given.get(name, {}), value)
        elif name in given:
            continue
        elif _is_per_layer(config, value) and layers:
            fields[name] = [_limited(name.removesuffix("_per_layer"), value[i]) for i in layers]
        elif name in _DEPTH and layers:
            fields[name] = len(layers)
        elif re.fullmatch(r".*_token_(id|index)", name) and value is not None:
            is_kept = type(value) is int and value < ORDINARY_TOKENS.start
            fields[name] = value if is_kept else next(moved)
        elif _CHANCE.fullmatch(name) and type(value) is float:
            fields[name] = 0.0
        elif name in ("hidden_sizes", "embed_dims") and value:
            fields[name] = [16 * (1 + stage // 2) for stage in range(len(value))]
        elif name == "embed_dim" and "depths" in vars(config):  # each stage doubles it
            fields[name] = 8
        elif name == "depths" and value:
            fields[name] = [1 + (stage == 1) for stage in range(len(value))]
        elif field.default is not None and (small := _limited(name, value)) != value:
            fields[name] = small
    return fields


def _limited(name, value):
    if type(value) in (list, tuple):
        return type(value)(_limited(name, each) for each in value)
    limits = (most for pattern, most in _LIMITS.items() if re.fullmatch(pattern, name))
    return min(value, next(limits, value)) if type(value) is int else value


def _depth(config):
    return next((vars(config)[name] for name in _DEPTH if vars(config).get(name)), None)


def _is_per_layer(config, value):
    return type(value) in (list, tuple) and len(value) == _depth(config) and len(value) > 4


def _layers_of_each_kind(config, given):
    """The first layer of each kind, so that a hybrid keeps its attention, experts and all."""
    if type(_depth(config)) is not int:
        return []
    lists = [v for v in vars(config).values() if _is_per_layer(config, v) and type(v[0]) is str]
    kinds = list(zip(*lists, strict=True))
    first = {kinds.index(kind) for kind in kinds}
    wanted = next((given[name] for name in _DEPTH if name in given), 2)
    spare = [layer for layer in range(_depth(config)) if layer not in first]
    return sorted([*first, *spare[: max(wanted - len(first), 0)]])
