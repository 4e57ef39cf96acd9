"""Qwen3.5 MoE is Qwen3-Next, with the delta net's projections apart and its heads tiled."""

import dataclasses
from functools import partial

from evener.models.families import qwen3_next

FAMILY = dataclasses.replace(
    qwen3_next.FAMILY,
    model_type="qwen3_5_moe",
    architecture="qwen35moe",
    layer=partial(qwen3_next.layer, tiled=True),
    defaults=lambda config: {"mrope_sections": (11, 11, 10)},
)
