"""What the general rules of `shrinking` cannot know about a model type."""

from typing import Any

from grpo.coverage.sizes import HEAD, HIDDEN, WINDOW

_FOUR_LAYERS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_SHARED_KEYS = _FOUR_LAYERS | {"num_kv_shared_layers": 2}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_CONVOLUTION = {"layer_types": ["conv", "full_attention"]}
_NGRAMS = {"ple_layer_ids": [1], "split_ngram_parts": 2}
_ZAMBA = {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "linear_attention", "hybrid"]}

# The default config lacks a feature that released models have, or cannot be built as it is.
_AS_RELEASED: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": _FOUR_LAYERS
    | {
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]},
            "full_attention": None,
        },
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 2.0, "rope_theta": 1e4},
        "ffn_config": {"hidden_size": HIDDEN, "ffn_hidden_size": 32, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "emu3": {"vocabulary_map": {"<image>": 3}},
    "gemma4_text": _SHARED_KEYS | {"global_head_dim": 2 * HEAD},
    "gemma4_unified_text": _SHARED_KEYS | {"global_head_dim": 2 * HEAD},
    "granitemoehybrid": _HYBRID,
    "hunyuan_v1_dense": {"head_dim": HEAD},
    "hunyuan_v1_moe": {"head_dim": HEAD, "num_experts": 8, "moe_topk": 2},
    "lfm2": _CONVOLUTION,
    "lfm2_moe": _CONVOLUTION,
    "minimax_m3_vl_text": {
        "index_n_heads": 2,
        "layer_types": ["full_attention", "indexed_attention"],
        "index_block_size": 16,
        "index_topk_blocks": WINDOW // 16,
    },
    "ministral": {"head_dim": HEAD},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _NGRAMS
    | {
        "indexer_n_heads": 24,
        "indexer_kv_heads": 1,
        "indexer_head_dim": HEAD,
        "indexer_budget": WINDOW,
        "indexer_compress_ratio": 4,
    },
}

# Sizes that must agree with each other, and layers that are named by number.
_CONSISTENT: dict[str, dict[str, Any]] = {
    "deepseek_v4": {
        "o_groups": 2,
        "index_topk": WINDOW // 4,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
    },
    "dory": {"initializer_range": 0.25, "n_input_layers": 1, "n_output_layers": 1} | _FOUR_LAYERS,
    "dots3_note_text": {
        "sliding_window": WINDOW,
        "head_dim": 24,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_q_lora_rank": 24,
        "swa_kv_lora_rank": 32,
        "swa_head_dim": 32,
        "swa_qk_nope_head_dim": 24,
        "swa_v_head_dim": HEAD,
    },
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1], "codebook_size": 16, "num_res_blocks": 1},
    "falcon_h1": {"mamba_d_ssm": 2 * HIDDEN},
    "gemma3n_text": _SHARED_KEYS | {"intermediate_size": 96, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hrm_text": {"num_layers_per_stack": None, "L_cycles": 2},
    "inkling2_loop_text": {
        "num_hidden_layers": 3,
        "layer_types": ["hybrid", "hybrid_sliding", "hybrid"],
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "n_layers_per_attn_res_block": 1,
    },
    "inkling2_text": {"n_layers_per_attn_res_block": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "index_num_heads": 2,
        "index_compression": 4,
        "index_pool_size": 80,
        "index_num_local_tokens": 8,
        "mlp_only_layers": [0],
    },
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "qwen4_moe_text": _NGRAMS | {"indexer_n_heads": 24},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"attn_layers": ["local", "lsh"], "axial_pos_embds_dim": [16, 48], "axial_pos_shape": [16, 16]},
    "xlstm": {"hidden_size": 2 * HIDDEN},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
}

OVERRIDES = _AS_RELEASED | _CONSISTENT
