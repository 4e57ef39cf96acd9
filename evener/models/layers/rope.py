"""Rotary position embeddings may be scaled linearly, as in Llama 3, or by YaRN."""

import math
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat

from evener.errors import InputError
from evener.models.config import Config, Count, Keys, Sizes
from evener.models.ops import Rope


class RopeSettings(Config):
    rotary_dim: Annotated[Count, Keys("rope.dimension_count")] = Field(
        default_factory=lambda known: known.get("head_dim", 1)
    )
    rope_base: Annotated[float, Field(gt=1), Keys("rope.freq_base", "rope_theta")] = 10_000.0
    rope_scaling: Annotated[str, Keys("rope.scaling.type", "rope_type")] = "none"
    rope_factor: Annotated[PositiveFloat, Keys("rope.scaling.factor", "factor")] = 1.0
    yarn_context: Annotated[
        Count, Keys("rope.scaling.original_context_length", "original_max_position_embeddings")
    ] = 0
    yarn_attn_factor: Annotated[
        PositiveFloat | None, Keys("rope.scaling.yarn_attn_factor", "attention_factor")
    ] = None
    yarn_beta_fast: Annotated[PositiveFloat, Keys("rope.scaling.yarn_beta_fast", "beta_fast")] = (
        32.0
    )
    yarn_beta_slow: Annotated[PositiveFloat, Keys("rope.scaling.yarn_beta_slow", "beta_slow")] = 1.0
    yarn_truncate: Annotated[bool, Keys("rope.scaling.yarn_truncate", "truncate")] = True
    # DeepSeek's YaRN scales whole scores by (1 + this x ln(factor))^2, and not the rotation.
    yarn_log_multiplier: Annotated[float | None, Keys("rope.scaling.yarn_log_multiplier")] = None
    rope_divisors: tuple[float, ...] = ()  # one a frequency; GGUF keeps them as a tensor
    # M-RoPE: how many pairs rotate by an image's time, height and width.
    mrope_sections: Annotated[Sizes, Keys("rope.dimension_sections", "mrope_section")] = ()


def rope(config: RopeSettings, style: Literal["gptj", "neox"]) -> Rope:
    """Return the RoPE frequencies and magnitude scale for these settings, with scaling applied.

    In the "gptj" style neighbouring values rotate together, and in "neox" one from each half.
    """
    pairs = np.arange(config.rotary_dim // 2)
    inv_freq = config.rope_base ** (-2 * pairs / config.rotary_dim)
    mscale = 1.0
    if config.rope_divisors:
        inv_freq /= config.rope_divisors
    if config.rope_scaling == "linear":
        inv_freq /= config.rope_factor
    elif config.rope_scaling == "yarn":
        inv_freq *= 1 + (1 / config.rope_factor - 1) * _yarn_ramp(config, pairs)
        growth = 0 if config.yarn_log_multiplier else 0.1 * math.log(max(1, config.rope_factor))
        mscale = config.yarn_attn_factor or 1 + growth
    mrope_pairs = _mrope_pairs(config) if style == "neox" else None
    return Rope(tuple(inv_freq.tolist()), mscale, style, mrope_pairs)


def _mrope_pairs(config: RopeSettings) -> tuple[int, int] | None:
    """Return how many rotary pairs follow an image's height and its width, or None without M-RoPE.

    The axes are interleaved: of every three pairs, only the second can follow the height, and only
    the third the width.
    """
    if len(config.mrope_sections) < 3:
        return None
    pairs = config.rotary_dim // 2
    _, height_pairs, width_pairs, *_ = config.mrope_sections
    return min(height_pairs, (pairs + 1) // 3), min(width_pairs, pairs // 3)


def with_yarn(config: Config, yarn_factor: float, name: str) -> Config:
    """Return the config with YaRN, for a context of `yarn_factor` times the trained one.

    `name` names the model in errors.
    """
    if not (isinstance(config, RopeSettings) and config.rotary_dim):
        raise InputError(
            f"{name} has no rope to stretch. Leave out --rope-scaling, and keep --context within "
            f"{config.trained_context}."
        )
    if config.rope_scaling == "linear" and config.rope_factor != 1:
        raise InputError(
            f"{name} already scales its rope linearly, by {config.rope_factor:g}, and YaRN would "
            "undo that. Leave out --rope-scaling, and keep --context within "
            f"{config.trained_context}."
        )
    if config.rope_divisors:  # Llama 3's scaling has an original context too, which is not YaRN's
        config = config.model_copy(update={"yarn_context": 0})
    # A model that YaRN already stretches states the stretched length as its trained one.
    factor = yarn_factor * config.trained_context / (config.yarn_context or config.trained_context)
    return config.model_copy(update={"rope_scaling": "yarn", "rope_factor": factor})


def _yarn_ramp(config: RopeSettings, pairs: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return how far YaRN slows each of the rotary `pairs`, given by index, from 0 to 1.

    Pairs that rotated often in training keep their frequency, and get 0.
    """
    trained = config.yarn_context or config.trained_context

    def pair_rotating(times: float) -> float:
        """Return the fractional index of the pair that turns so often in the trained context."""
        return config.rotary_dim / 2 * math.log(trained / (times * math.tau), config.rope_base)

    first = pair_rotating(config.yarn_beta_fast)
    last = pair_rotating(config.yarn_beta_slow)
    if config.yarn_truncate:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, config.rotary_dim - 1)
    return np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
