"""Dense Qwen3.5 uses Qwen3.5 MoE's layer, which has a plain MLP in a model without experts."""

import dataclasses

from evener.models.families import qwen3_5_moe

FAMILY = dataclasses.replace(
    qwen3_5_moe.FAMILY, model_type="qwen3_5", architecture="qwen35", is_moe=False
)
