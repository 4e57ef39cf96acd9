"""Llama: attention and a dense MLP."""

from evener.models.base import Family, Layer
from evener.models.config import Config
from evener.models.layers.attention import Attention
from evener.models.layers.mlp import Mlp
from evener.models.layers.norm import final_norm, pre_norm_layer


def _layer(config: Config, index: int) -> Layer:
    attention = Attention(config, rope_style="gptj")
    return pre_norm_layer(config, attention, Mlp(config, config.feed_forward))


FAMILY = Family("llama", "llama", _layer, final_norm, is_moe=False)
