"""Qwen2, Qwen2.5 and QwQ have attention with biases, and a dense MLP."""

from evener.models.base import Family, Layer
from evener.models.layers.attention import Attention, AttentionSettings
from evener.models.layers.mlp import Mlp, MlpSettings
from evener.models.layers.norm import final_norm, pre_norm_layer


class Qwen2Config(AttentionSettings, MlpSettings):
    pass


def _layer(config: Qwen2Config, index: int) -> Layer:
    attention = Attention(config, biased="qkv" if config.attention_bias else "")
    return pre_norm_layer(config, attention, Mlp(config, config.feed_forward))


FAMILY = Family(
    "qwen2",
    "qwen2",
    _layer,
    final_norm,
    Qwen2Config,
    is_moe=False,
    honours=("attention_bias",),
    derive=lambda values, stored: {"attention_bias": True},
)
