"""Mixtral is a Llama with experts, and GGUF stores it as one."""

from evener.models.base import Family, Layer
from evener.models.layers.attention import Attention, AttentionSettings
from evener.models.layers.mlp import Moe, MoeSettings
from evener.models.layers.norm import final_norm, pre_norm_layer


class MixtralConfig(AttentionSettings, MoeSettings):
    pass


def _layer(config: MixtralConfig, index: int) -> Layer:
    experts = Moe(config, source="block_sparse_moe", matrices=("w1", "w3", "w2"))
    return pre_norm_layer(config, Attention(config, rope_style="gptj"), experts)


FAMILY = Family(
    "mixtral", "llama", _layer, final_norm, MixtralConfig, required={"sliding_window": None}
)
