"""Qwen3 MoE: attention with normed queries and keys, and routed experts."""

from evener.models.base import Family, Layer, unchanged
from evener.models.config import Config
from evener.models.layers.attention import Attention
from evener.models.layers.mlp import Moe, unless_dense
from evener.models.layers.norm import final_norm, pre_norm_layer


def _layer(config: Config, index: int) -> Layer:
    experts = unless_dense(config, index, Moe(config))
    return pre_norm_layer(config, Attention(config, qk_norm=unchanged), experts)


FAMILY = Family("qwen3_moe", "qwen3moe", _layer, final_norm)
