"""Qwen3-Next mixes delta nets and gated attention, and has routed experts and a shared one."""

from functools import partial

from evener.models.base import Block, DraftLayer, Family, Layer, plus_one
from evener.models.layers.attention import Attention, AttentionSettings
from evener.models.layers.delta_net import DeltaNet, DeltaNetSettings, hybrid_settings
from evener.models.layers.draft import DraftInput, attending, qwen_draft
from evener.models.layers.mlp import GatedSharedMoe, Mlp, MoeSettings, unless_dense
from evener.models.layers.norm import RmsNorm, final_norm, pre_norm_layer


class Qwen3NextConfig(DeltaNetSettings, AttentionSettings, MoeSettings):
    pass


def layer(config: Qwen3NextConfig, index: int, tiled: bool = False) -> Layer:
    """Build layer `index`: a delta net or gated attention, and then experts or a plain MLP.

    `tiled` is the order of a delta net's value heads from Qwen3.5's GGUFs on: value head h belongs
    to key head h % key heads.
    """
    mixer: Block
    if config.is_recurrent(index):
        mixer = DeltaNet(config, tiled)
    else:
        mixer = Attention(config, qk_norm=plus_one, is_gated=True)
    feed_forward: Block = Mlp(config, config.feed_forward)
    if config.experts:
        feed_forward = unless_dense(config, index, GatedSharedMoe(config))
    return pre_norm_layer(config, mixer, feed_forward, "post_attention_norm", plus_one)


def _draft(config: Qwen3NextConfig) -> DraftLayer:
    """Build the draft (MTP) layer, which always attends, and reads the normed hidden state."""
    join = DraftInput(config, ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc"), plus_one)
    norm = RmsNorm(config, "nextn.shared_head_norm", "norm", config.hidden, plus_one)
    return qwen_draft(layer(attending(config), config.layers), join, norm, reads_normed=True)


FAMILY = Family(
    "qwen3_next",
    "qwen3next",
    layer,
    partial(final_norm, rearrange=plus_one),
    Qwen3NextConfig,
    derive=hybrid_settings,
    draft=_draft,
)
