"""DeepSeek V3, Kimi K2 and GLM-4.7-Flash use latent attention, and route within groups."""

import math
from collections.abc import Mapping
from typing import Any

from evener.models.base import Family, Layer, StoredFacts
from evener.models.layers.latent_attention import LatentAttention, LatentSettings
from evener.models.layers.mlp import (
    Moe,
    MoeSettings,
    sigmoid_routing,
    ungated_shared_experts,
    unless_dense,
)
from evener.models.layers.norm import final_norm, pre_norm_layer


class DeepseekV3Config(LatentSettings, MoeSettings):
    pass


def _layer(config: DeepseekV3Config, index: int) -> Layer:
    """Return layer `index`: latent attention, and then experts or a dense MLP."""
    experts = unless_dense(config, index, Moe(config, ungated_shared_experts(config)))
    return pre_norm_layer(config, LatentAttention(config), experts)


def _derive(values: Mapping[str, Any], stored: StoredFacts | None) -> dict[str, Any]:
    """Derive the latent's sizes, and DeepSeek's variant of YaRN, from a transformers config."""
    rotary_dim = values["qk_rope_head_dim"]
    derived = sigmoid_routing(values, stored) | {
        "num_key_value_heads": 1,
        "head_dim": values["kv_lora_rank"] + rotary_dim,
        "rotary_dim": rotary_dim,
        "expanded_key_dim": values["qk_nope_head_dim"] + rotary_dim,
    }
    if values["rope_type"] == "yarn" and (mscale_all_dim := values.get("mscale_all_dim")):
        # `mscale_all_dim` scales whole scores, and the rotation gets `mscale` relative to that.
        growth = 0.1 * math.log(max(1, values["factor"]))
        mscale = values.get("mscale")
        ratio = (1 + growth * mscale) / (1 + growth * mscale_all_dim) if mscale else 1 + growth
        derived["yarn_log_multiplier"] = 0.1 * mscale_all_dim
        derived["attention_factor"] = values.get("attention_factor") or ratio
    return derived


FAMILY = Family(
    "deepseek_v3",
    "deepseek2",
    _layer,
    final_norm,
    DeepseekV3Config,
    aliases=("kimi_k2", "glm4_moe_lite"),
    required={"rope_interleave": True, "scoring_func": "sigmoid", "moe_layer_freq": 1},
    honours=("attention.kv_lora_rank", "rope.scaling.yarn_log_multiplier", "mscale"),
    defaults=lambda config: {"norm_topk": False},
    derive=_derive,
)
