"""Qwen4 MoE has Qwen3.8-Flash-Next's layer in other sizes. GGUF has one architecture for both."""

import dataclasses

from evener.models.families import qwen4_exp

FAMILY = dataclasses.replace(qwen4_exp.FAMILY, model_type="qwen4_moe")
