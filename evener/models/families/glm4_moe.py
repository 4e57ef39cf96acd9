"""GLM-4.5 and 4.6 have half-rotary attention, and sigmoid routing after some dense layers."""

from evener.models.base import DraftLayer, Family, Layer, unchanged
from evener.models.config import Config
from evener.models.layers.attention import Attention, AttentionSettings
from evener.models.layers.draft import DraftInput
from evener.models.layers.mlp import (
    Moe,
    MoeSettings,
    sigmoid_routing,
    ungated_shared_experts,
    unless_dense,
)
from evener.models.layers.norm import RmsNorm, final_norm, pre_norm_layer


class Glm4MoeConfig(AttentionSettings, MoeSettings):
    pass


def _layer(config: Glm4MoeConfig, index: int) -> Layer:
    """Return layer `index`: attention, and then experts or a dense MLP."""
    qk_norm = unchanged if config.qk_norm else None
    biased = "qkv" if config.attention_bias else ""
    attention = Attention(config, qk_norm, biased=biased)
    experts = unless_dense(config, index, Moe(config, ungated_shared_experts(config)))
    return pre_norm_layer(config, attention, experts, "post_attention_norm")


def draft_around(config: Config, layer: Layer) -> DraftLayer:
    """Make `layer` a draft layer, which GLM's checkpoints keep as the one after the last."""
    join = DraftInput(config, ("enorm", "hnorm", "eh_proj"), unchanged)
    norm = RmsNorm(config, "nextn.shared_head_norm", "shared_head.norm", config.hidden)
    source = f"model.layers.{config.layers}."
    return DraftLayer(join, layer, norm, reads_normed=True, source=source, layer_source=source)


FAMILY = Family(
    "glm4_moe",
    "glm4moe",
    _layer,
    final_norm,
    Glm4MoeConfig,
    honours=("attention_bias",),
    defaults=lambda config: {"norm_topk": False, "overflows_f16": True},
    derive=sigmoid_routing,
    draft=lambda config: draft_around(config, _layer(config, config.layers)),
)
