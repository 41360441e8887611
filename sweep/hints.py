"""The fields and inputs that cannot be guessed, by class name or else by model type."""

import torch
import transformers as hf

from sweep.shrinking import IMAGE, VOCABULARY, WIDTH, tiny

_HEAD = {"head_dim": WIDTH // 2}
_LARGER = {"image_size": 2 * IMAGE}
_RESNET = {"backbone_config": tiny(hf.ResNetConfig, {"out_indices": [3, 4]})}
_QUARTER = {"depth_multiplier": 0.25}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}
_DRAFTING = {
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "num_kv_shared_layers": 2,
    "per_layer_config": {},
}
_PERCEIVER = {"max_position_embeddings": 8, "num_cross_attention_heads": 1}

FIELDS = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"use_cache": False},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 3, 3],
            }
        }
    },
    "cvt": {"depth": [1, 2, 3]},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": WIDTH},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "depth_pro": {
        "patch_size": IMAGE,
        "intermediate_hook_ids": [1, 0],
        "intermediate_feature_dims": [8, 8],
        "scaled_images_feature_dims": [16, 16, 8],
    },
    "doge": {"is_moe": True},
    "donut-swin": _LARGER,
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1, "use_cache": False},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note": {"per_layer_config": {}},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.3, "hidden_dim": 128},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1, "mask_token_id": 2},
    "esmc": {"vocab_size": VOCABULARY},
    "flint": {"mlp_only_layers": [0]},
    "gemma3n_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
    },
    "gemma4_assistant": hf.Gemma4AssistantConfig(  # whose defaults contradict each other
        text_config=tiny(hf.Gemma4TextConfig, _DRAFTING), backbone_hidden_size=WIDTH
    ),
    "gemma4_unified_assistant": {"text_config": _DRAFTING},
    "git": {"vision_config": {"patch_size": 16}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hgnet_v2": {
        "stem_channels": [3, 8, 8],
        "stage_in_channels": [8, 16, 16, 32],
        "stage_mid_channels": [8] * 4,
        "stage_out_channels": [16, 16, 32, 32],
        "stage_numb_of_layers": [2] * 4,
    },
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        "kv_source_layers": [0, 1, 1],
        "index_num_heads": 1,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "Llama4VisionModel": {"intermediate_size": 4 * WIDTH},
    "longcat_flash": {"head_dim": 8},
    "lw_detr_vit": {"num_windows": 4, "patch_size": 8, "window_block_indices": [0]},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "ministral": _HEAD,
    "MllamaVisionModel": {"intermediate_layers_indices": [0]},
    "mobilenet_v1": _QUARTER,
    "mobilenet_v2": _QUARTER,
    "mobilevitv2": {"width_multiplier": 0.25, **_LARGER},
    "nemotron": {"num_key_value_heads": 1},
    "perceiver": _PERCEIVER,
    "pp_lcnet": {"scale": 0.25},
    "pp_lcnet_v3": {"scale": 0.25, "conv_symmetric_num": 2},
    "qwen4_exp": _INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {
        "axial_pos_embds_dim": [8, WIDTH - 8],
        "axial_pos_shape": [2, 4],
        "attn_layers": ["local", "lsh"],
        "local_attn_chunk_length": 4,
        "lsh_attn_chunk_length": 4,
        "hash_seed": 0,  # or it draws from the system's entropy
    },
    "rf_detr_dinov2": {"patch_size": 4},
    "rwkv": {"rescale_every": 1},  # or evaluation would leave two layers as they are
    "shieldgemma2": {"yes_token_index": 7, "no_token_index": 8},
    "swin": _LARGER,
    "textnet": {"stem_out_channels": 16},
    "t5gemma": {"is_encoder_decoder": False},
    "uvdoc_backbone": {
        "resnet_head": [[3, 8], [8, 8]],
        "resnet_configs": [[[8, 8, 1, False]], [[8, 16, 1, True], [16, 16, 3, False]]],
        "stage_configs": [[[16, 1]], [[16, 2], [16, 1]]],
    },
    "videoprism_vision_model": {"tubelet_size": [1, 8, 8]},
    "xlstm": {"use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
    **dict.fromkeys(
        ["conditional_detr", "dab-detr", "deformable_detr", "detr", "table-transformer"], _RESNET
    ),
}


def _codebooks(inputs):
    """Two for each row, which the ids have along their rows and the labels last."""
    ids = inputs["input_ids"]
    return {"input_ids": ids.repeat(2, 1), "labels": torch.stack([ids, ids.flip(0)], -1)}


def _with_an_image(inputs):
    return {"pixel_values": torch.randn(len(inputs["input_ids"]), 3, IMAGE, IMAGE)}


def _from_a_larger_model(inputs):
    rows, length = inputs["input_ids"].shape
    kinds = ("full_attention", "sliding_attention")
    return {
        "inputs_embeds": torch.randn(rows, length, 2 * WIDTH),
        "shared_kv_states": {k: tuple(torch.randn(2, rows, 2, length, WIDTH // 2)) for k in kinds},
        "labels": None,
    }


def _as_patches(inputs):
    patches = inputs["pixel_values"].view(-1, 4, 3 * 16 * 16)
    return {
        "pixel_values": patches,
        "pixel_attention_mask": torch.ones(patches.shape[:2], dtype=torch.long),
        "spatial_shapes": torch.full((len(patches), 2), 2),
    }


def _as_tiles(inputs):
    rows = len(inputs["pixel_values"])
    return {
        "pixel_values": torch.randn(rows, 1, 4, 3, IMAGE, IMAGE),
        "aspect_ratio_ids": torch.full((rows, 1), 6),
        "aspect_ratio_mask": torch.ones(rows, 1, 4, dtype=torch.long),
    }


# Each gives the changes to the usual inputs, where None takes one away.
INPUTS = {
    "depth_pro": lambda inputs: {"pixel_values": inputs["pixel_values"].repeat(1, 1, 4, 4)},
    "gemma4_assistant": _from_a_larger_model,
    "gemma4_unified_assistant": _from_a_larger_model,
    "git": _with_an_image,
    "MllamaVisionModel": _as_tiles,
    "musicgen": _codebooks,
    "musicgen_melody": _codebooks,
    "shieldgemma2": lambda inputs: {"labels": None},
    "siglip2": _as_patches,
}
