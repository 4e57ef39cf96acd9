"""A Llama layer is attention followed by a dense MLP."""

from evener.models.base import Family, Layer
from evener.models.layers.attention import Attention, AttentionSettings
from evener.models.layers.mlp import Mlp, MlpSettings
from evener.models.layers.norm import final_norm, pre_norm_layer


class LlamaConfig(AttentionSettings, MlpSettings):
    pass


def _layer(config: LlamaConfig, index: int) -> Layer:
    attention = Attention(config, rope_style="gptj")
    return pre_norm_layer(config, attention, Mlp(config, config.feed_forward))


FAMILY = Family("llama", "llama", _layer, final_norm, LlamaConfig, is_moe=False)
