"""Each family has a tiny config here, in the words of transformers."""

from testbed.models.deepseek import TINY_V4, TINY_V41

COMMON = {
    "vocab_size": 258,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
}
_HYBRID = _EXPERTS | {
    "head_dim": 32,
    # A narrow head's output can be near zero, where a norm with less would magnify rounding.
    "rms_norm_eps": 1e-3,
    "shared_expert_intermediate_size": 64,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5},
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 300.0,
    "factor": 4.0,
    "original_max_position_embeddings": 2048,
}
_QWEN4 = _HYBRID | {
    "model_type": "qwen4_exp_text",
    "output_gate_type": "sigmoid",
    "eos_token_id": 1,
    "hc_count": 4,
    "hc_lowrank": 32,
    # A query reads 16 of its earlier tokens, so prompts of 30 and more drop keys.
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 24,
    "ple_layer_ids": [2],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 500,
    "split_ngram_parts": 4,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_SIGMOID_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.7,
    "first_k_dense_replace": 1,
    "scoring_func": "sigmoid",
}
_LATENT = _SIGMOID_EXPERTS | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
}
_KDA = {"num_heads": 4, "head_dim": 16, "short_conv_kernel_size": 4, "gate_lower_bound": -0.5}
_GLM5 = _LATENT | {
    "model_type": "glm5_next_text",
    "rms_norm_eps": 1e-3,  # as for the other hybrids
    "pad_token_id": None,
    "layer_types": ["linear_attention", "indexed_attention"] * 2,
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "linear_attn_config": _KDA,
    "q_lora_rank": 64,
    "qk_rope_head_dim": 0,
    "mla_use_nope": True,
    # A query reads 16 of its earlier tokens, so prompts of 30 and more drop keys.
    "index_topk": 16,
    "index_kpool": 4,
    "index_n_heads": 32,
    "index_head_dim": 24,
    "swiglu_limit": 1.5,
    "hc_sinkhorn_iters": 3,
    "hc_eps": 1e-3,
}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 11,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 4.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 300.0,
            "partial_rotary_factor": 0.25,
        },
    },
}
# Every setting is away from its default, so that ignoring one shows.
VARIANTS = {
    "granitemoe": {
        "model_type": "granitemoe",
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "attention_multiplier": 0.4,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.7,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
    },
    "llama": {"model_type": "llama", "head_dim": 32, "rms_norm_eps": 1e-2},
    "llama-llama3-rope": {"model_type": "llama", "rope_parameters": _LLAMA3_ROPE},
    "llama-linear-rope": {
        "model_type": "llama",
        "rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0},
    },
    "llama-yarn": {"model_type": "llama", "rope_parameters": _YARN},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 6, "num_experts_per_tok": 2},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "qwen3_moe": _EXPERTS | {"model_type": "qwen3_moe", "head_dim": 32, "rope_parameters": _YARN},
    "qwen3_next": _HYBRID | {"model_type": "qwen3_next"},
    "qwen3_5_moe": _HYBRID | {"model_type": "qwen3_5_moe_text"},
    "qwen3_5": {key: value for key, value in _HYBRID.items() if key not in _EXPERTS}
    | {"model_type": "qwen3_5_text"},
    "gpt_oss": {
        "model_type": "gpt_oss",
        "head_dim": 32,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "sliding_window": 13,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "rope_parameters": _YARN | {"truncate": False},
    },
    "glm4_moe": _SIGMOID_EXPERTS
    | {
        "model_type": "glm4_moe",
        "head_dim": 32,
        "attention_bias": True,
        "use_qk_norm": True,
        "rope_parameters": _HYBRID["rope_parameters"],
    },
    "deepseek_v3": _LATENT
    | {
        "model_type": "deepseek_v3",
        "q_lora_rank": 64,
        "n_group": 4,
        "topk_group": 2,
        "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
    },
    "deepseek_v4": TINY_V4,
    "deepseek_v41": TINY_V41,
    "minimax_m2": {
        "model_type": "minimax_m2",
        "head_dim": 32,
        "rotary_dim": 16,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "scoring_func": "sigmoid",
        "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
    },
    "gemma4": _GEMMA4
    | {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 32,
    },
    "qwen2": {
        "model_type": "qwen2",
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "rope_parameters": _YARN,
    },
    "mistral3": {
        "model_type": "ministral3",
        "head_dim": 32,
        "max_position_embeddings": 512,
        # Queries grow at every sixteenth position.
        "rope_parameters": _YARN
        | {"original_max_position_embeddings": 16, "factor": 32.0, "llama_4_scaling_beta": 0.3}
        | {"mscale": 1.0, "mscale_all_dim": 0.7},
    },
    "flint": _EXPERTS
    | {
        "model_type": "flint",
        "head_dim": 32,
        "sliding_window": 13,
        "layer_types": ["full_attention", "sliding_attention"] * 2,
        "mlp_only_layers": [0],
        "shared_expert_intermediate_size": 64,
        "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
        # The published config has these too, which only llama.cpp's converter needs.
        "no_rope_layer_indices": [0, 2],
        "router_score_function": "sigmoid",
    },
    "qwen4_moe": {key: value for key, value in _QWEN4.items() if not key.startswith("ple_")}
    | {"model_type": "qwen4_moe_text", "indexer_head_dim": 32, "hc_lowrank": 16},
    "glm5_next": _GLM5,
    "qwen4_exp": _QWEN4,
    "qwen4_exp-yarn": _QWEN4 | {"rope_parameters": _YARN | {"partial_rotary_factor": 0.5}},
}
# Other choices within a family, which change no cache, and so are checked on a whole prompt only.
OPTIONS = {
    "qwen3_moe-dense-layers": VARIANTS["qwen3_moe"] | {"mlp_only_layers": [0, 3]},
    "qwen3_moe-plain-weights": VARIANTS["qwen3_moe"] | {"norm_topk_prob": False},
    "glm4_moe-air": VARIANTS["glm4_moe"] | {"use_qk_norm": False},
    # transformers norms latents with this epsilon whatever the config says, and llama.cpp does not.
    "glm4_moe_lite": _LATENT
    | {
        "model_type": "glm4_moe_lite",
        "q_lora_rank": None,
        "norm_topk_prob": False,
        "rms_norm_eps": 1e-6,
    },
    "gemma4-dense": _GEMMA4,
    "glm5_next-unbounded-decay": _GLM5
    | {"linear_attn_config": _KDA | {"gate_lower_bound": None, "safe_gate": False}},
    "mistral-small": {"model_type": "mistral", "head_dim": 32, "sliding_window": None},
    "qwen4_moe-silu-gate": _QWEN4 | {"model_type": "qwen4_moe_text", "output_gate_type": None},
}


def settings_of(variant):
    """Return the transformers config of a tiny model, by its key in `VARIANTS` or `OPTIONS`."""
    return COMMON | (VARIANTS | OPTIONS)[variant]
