"""MiniMax-M2 norms its queries and keys across all heads at once, and routes by sigmoid."""

from evener.models.base import Family, Layer, unchanged
from evener.models.layers.attention import Attention, AttentionSettings
from evener.models.layers.mlp import Moe, MoeSettings, sigmoid_routing
from evener.models.layers.norm import final_norm, pre_norm_layer


class MiniMaxM2Config(AttentionSettings, MoeSettings):
    pass


def _layer(config: MiniMaxM2Config, index: int) -> Layer:
    experts = Moe(
        config,
        source="block_sparse_moe",
        matrices=("w1", "w3", "w2"),
        selection_bias="e_score_correction_bias",
    )
    attention = Attention(config, qk_norm=unchanged, norm_spans_heads=True)
    return pre_norm_layer(config, attention, experts)


FAMILY = Family(
    "minimax_m2",
    "minimax-m2",
    _layer,
    final_norm,
    MiniMaxM2Config,
    required={"sliding_window": None},
    derive=sigmoid_routing,
)
