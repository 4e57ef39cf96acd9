"""Flint has mostly windowed attention with sinks, and sigmoid routing beside a shared expert.

The layers that see the whole context have no rope.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from evener.models.base import Family, Layer, StoredFacts, unchanged
from evener.models.config import Keys
from evener.models.layers.attention import Attention, WindowSettings, window_settings
from evener.models.layers.mlp import SIGMOID, Mlp, Moe, MoeSettings, unless_dense
from evener.models.layers.norm import final_norm, pre_norm_layer


class FlintConfig(WindowSettings, MoeSettings):
    rope_layers: Annotated[tuple[bool, ...], Keys("attention.rope_pattern")]

    def contradictions(self) -> Iterator[str]:
        yield from super().contradictions()
        if len(self.rope_layers) < self.layers:
            yield f"its rope pattern covers {len(self.rope_layers)} of its {self.layers} layers"


def _layer(config: FlintConfig, index: int) -> Layer:
    """Return layer `index`: attention with QK norms, sinks and perhaps no RoPE, then experts."""
    own = config.of_layer(index)
    if not config.rope_layers[index]:
        own = own.model_copy(update={"rotary_dim": 0})
    attention = Attention(own, qk_norm=unchanged, window=own.window, sinks="softmax_offset")
    shared = Mlp(config, config.shared_width, "ffn_{}_shexp", "mlp.shared_expert")
    return pre_norm_layer(config, attention, unless_dense(config, index, Moe(config, shared)))


def _derive(values: Mapping[str, Any], stored: StoredFacts | None) -> dict[str, Any]:
    """Derive which layers have a rope: those with a window, unless the config lists others."""
    derived = window_settings(values)
    rope_layers = derived["window_layers"]
    if (without_rope := values.get("no_rope_layer_indices")) is not None:
        rope_layers = [layer not in without_rope for layer in range(len(rope_layers))]
    return derived | {"rope_layers": rope_layers, "gating": SIGMOID}


FAMILY = Family(
    "flint",
    "flint",
    _layer,
    final_norm,
    FlintConfig,
    required={"router_expert_bias": False, "router_score_function": "sigmoid"},
    honours=("attention.sliding_window", "attention.rope_pattern"),
    defaults=lambda config: {"experts_overflow_f16": True},
    derive=_derive,
)
