"""Qwen3 has attention with normed queries and keys, and a dense MLP."""

from evener.models.base import Family, Layer, unchanged
from evener.models.layers.attention import Attention, AttentionSettings
from evener.models.layers.mlp import Mlp, MlpSettings
from evener.models.layers.norm import final_norm, pre_norm_layer


class Qwen3Config(AttentionSettings, MlpSettings):
    pass


def _layer(config: Qwen3Config, index: int) -> Layer:
    """Return a layer of attention and an MLP. Its QK norms' weights load as they are stored."""
    attention = Attention(config, qk_norm=unchanged)
    return pre_norm_layer(config, attention, Mlp(config, config.feed_forward))


FAMILY = Family("qwen3", "qwen3", _layer, final_norm, Qwen3Config, is_moe=False)
