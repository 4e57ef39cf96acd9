"""Mistral Small 3, Ministral 3 and Devstral are Llamas whose queries may grow with position.

Only the text model is here. Earlier Mistrals without a sliding window are the same.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from evener.models.base import Family, Layer, StoredFacts, Values
from evener.models.config import Keys
from evener.models.layers.attention import Attention, AttentionSettings
from evener.models.layers.mlp import Mlp, MlpSettings
from evener.models.layers.norm import final_norm, pre_norm_layer
from evener.models.ops import Ops, T


class Mistral3Config(AttentionSettings, MlpSettings):
    temperature_scale: Annotated[
        float, Field(ge=0), Keys("attention.temperature_scale", "llama_4_scaling_beta")
    ] = 0.0

    def contradictions(self) -> Iterator[str]:
        yield from super().contradictions()
        if self.temperature_scale and not self.yarn_context:
            yield "it scales its queries beyond an original context, and does not state that"


def _layer(config: Mistral3Config, index: int) -> Layer:
    kind = TemperedAttention if config.temperature_scale else Attention
    return pre_norm_layer(config, kind(config, rope_style="gptj"), Mlp(config, config.feed_forward))


@dataclass(frozen=True)
class QueryScale:
    """A query's scale is 1 within the original context, and steps up with each multiple of it."""

    growth: float
    context: int

    def __call__(self, positions: NDArray[np.int32]) -> Values:
        """Return the query's scale at each position, which is 1 within the original context."""
        return (1 + self.growth * np.log1p(positions // self.context)).astype(np.float32)


class TemperedAttention(Attention):
    """Later queries are scaled up, so that attention stays sharp over many keys."""

    config: Mistral3Config

    def _with_positions(self, ops: Ops[T], q: T, k: T) -> tuple[T, T]:
        """Apply RoPE, and scale up the queries that lie beyond the original context."""
        q, k = super()._with_positions(ops, q, k)
        scale = QueryScale(self.config.temperature_scale, self.config.yarn_context)
        return q * ops.of_positions(scale).reshape(-1, 1, 1), k


def _yarn_attn_factor(factor: float, mscale: float, mscale_all_dim: float) -> float:
    """Return YaRN's `attention_factor` for a context scaled by `factor`, as transformers does."""
    growth = 0.1 * math.log(max(1, factor))
    return (1 + growth * mscale) / (1 + growth * mscale_all_dim)


def _defaults(config: Mistral3Config) -> dict[str, Any]:
    """Derive YaRN's scale. This family's GGUFs state `mscale_all_dim`, and take `mscale` as 1."""
    if not (mscale_all_dim := config.yarn_log_multiplier):
        return {}
    return {"yarn_attn_factor": _yarn_attn_factor(config.rope_factor, 1, mscale_all_dim)}


def _derive(values: Mapping[str, Any], stored: StoredFacts | None) -> dict[str, Any]:
    """Derive YaRN's scale from a transformers config that has both kinds of `mscale`."""
    if not (values.get("mscale") and values.get("mscale_all_dim")):
        return {}
    factor = _yarn_attn_factor(values["factor"], values["mscale"], values["mscale_all_dim"])
    return {
        "yarn_log_multiplier": values["mscale_all_dim"],
        "attention_factor": values.get("attention_factor") or factor,
    }


FAMILY = Family(
    "mistral3",
    "mistral3",
    _layer,
    final_norm,
    Mistral3Config,
    is_moe=False,
    aliases=("ministral3", "mistral"),
    required={"sliding_window": None},
    honours=("attention.temperature_scale", "rope.scaling.yarn_log_multiplier", "mscale"),
    defaults=_defaults,
    derive=_derive,
)
