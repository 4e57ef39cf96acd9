"""Qwen3 MoE has attention with normed queries and keys, and routed experts."""

from evener.models.base import Family, Layer, unchanged
from evener.models.layers.attention import Attention, AttentionSettings
from evener.models.layers.mlp import Moe, MoeSettings, unless_dense
from evener.models.layers.norm import final_norm, pre_norm_layer


class Qwen3MoeConfig(AttentionSettings, MoeSettings):
    pass


def _layer(config: Qwen3MoeConfig, index: int) -> Layer:
    """Return layer `index`: attention with QK norms, and then experts or a dense MLP."""
    experts = unless_dense(config, index, Moe(config))
    return pre_norm_layer(config, Attention(config, qk_norm=unchanged), experts)


FAMILY = Family("qwen3_moe", "qwen3moe", _layer, final_norm, Qwen3MoeConfig)
