"""Granite MoE has Mixtral's layer, and scales the embedding, scores, residuals and logits."""

from evener.models.base import Family, Layer
from evener.models.layers.attention import Attention, AttentionSettings
from evener.models.layers.mlp import Moe, MoeSettings
from evener.models.layers.norm import final_norm, pre_norm_layer


class GraniteMoeConfig(AttentionSettings, MoeSettings):
    pass


def _layer(config: GraniteMoeConfig, index: int) -> Layer:
    stacks = "input_linear", "output_linear"
    experts = Moe(config, source="block_sparse_moe", stacks=stacks, router="router.layer")
    return pre_norm_layer(config, Attention(config, rope_style="gptj"), experts)


FAMILY = Family("granitemoe", "granitemoe", _layer, final_norm, GraniteMoeConfig)
