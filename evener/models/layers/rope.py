"""Rotary position embeddings under each scaling: linear, Llama 3's and YaRN."""

import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from evener.errors import InputError
from evener.models.config import Config
from evener.models.ops import Rope


def rope(config: Config, style: Literal["gptj", "neox"]) -> Rope:
    pairs = np.arange(config.rotary_dim // 2)
    inv_freq, mscale = config.rope_base ** (-2 * pairs / config.rotary_dim), 1.0
    if config.rope_divisors:
        inv_freq /= config.rope_divisors
    if config.rope_scaling == "linear":
        inv_freq /= config.rope_factor
    elif config.rope_scaling == "yarn":
        inv_freq *= 1 + (1 / config.rope_factor - 1) * _yarn_ramp(config, pairs)
        growth = 0 if config.yarn_log_multiplier else 0.1 * math.log(max(1, config.rope_factor))
        mscale = config.yarn_attn_factor or 1 + growth
    return Rope(tuple(inv_freq.tolist()), mscale, style)


def stretched(config: Config, yarn_factor: float, name: str) -> Config:
    """For a context of `yarn_factor` times the trained one."""
    if config.rope_scaling == "linear" and config.rope_factor != 1:
        raise InputError(
            f"{name} already scales its rope linearly, by {config.rope_factor:g}, and YaRN would "
            "undo that. Leave out --rope-scaling, and keep --context within "
            f"{config.trained_context}."
        )
    # A model that YaRN already stretches states the stretched length as its trained one.
    factor = yarn_factor * config.trained_context / (config.yarn_context or config.trained_context)
    return config.model_copy(update={"rope_scaling": "yarn", "rope_factor": factor})


def _yarn_ramp(config: Config, pairs: NDArray[np.int64]) -> NDArray[np.float64]:
    """0 for pairs that rotated often in training and keep their frequency, 1 for the slowed."""
    trained = config.yarn_context or config.trained_context

    def pair_rotating(times: float) -> float:
        return config.rotary_dim / 2 * math.log(trained / (times * math.tau), config.rope_base)

    first, last = pair_rotating(config.yarn_beta_fast), pair_rotating(config.yarn_beta_slow)
    if config.yarn_truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, config.rotary_dim - 1)
    return np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
