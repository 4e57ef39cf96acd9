"""gpt-oss has attention with sinks, windowed on every other layer, and experts with biases."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from evener.models.base import Family, Layer, Scope, StoredFacts, TensorSpec, Values
from evener.models.layers.attention import Attention, WindowSettings, window_settings
from evener.models.layers.linear import Linear
from evener.models.layers.mlp import Moe, MoeSettings, matrix_shapes
from evener.models.layers.norm import final_norm, pre_norm_layer
from evener.models.ops import OAI_ALPHA, OAI_LIMIT, Ops, T


class GptOssConfig(WindowSettings, MoeSettings):
    pass


def _layer(config: GptOssConfig, index: int) -> Layer:
    own = config.of_layer(index)
    attention = Attention(own, biased="qkvo", window=own.window, sinks="sinks")
    return pre_norm_layer(config, attention, BiasedMoe(config), "post_attention_norm")


class BiasedMoe(Moe):
    """gpt-oss's router and experts have biases.

    transformers keeps an expert's outputs last, with the gate's and the up's alternating.
    """

    def tensors(self) -> Iterable[TensorSpec]:
        """Yield the router's tensors, and the experts' matrices and biases.

        transformers fuses gate and up, with their outputs alternating, so each takes every other.
        """
        config = self.config
        yield from self._router.tensors()
        outputs = {"gate": slice(0, None, 2), "up": slice(1, None, 2), "down": slice(None)}
        for part, shape in matrix_shapes(config.hidden, config.expert_width).items():
            name = f"ffn_{part}_exps"
            stacked = (config.experts, *shape)
            source = "mlp.experts.down_proj" if part == "down" else "mlp.experts.gate_up_proj"
            pick = partial(_outputs_first, outputs[part])
            yield TensorSpec(name, stacked, source, pick)
            yield TensorSpec(f"{name}.bias", stacked[:2], f"{source}_bias", pick)

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        """Route `x`, and return its experts' output. `start` returns a function that gives it."""
        return self.start(ops, w, x, self._router(ops, w, x))()

    @property
    def _router(self) -> Linear:
        shape = self.config.experts, self.config.hidden
        return Linear("ffn_gate_inp", shape, "mlp.router", has_bias=True)


def _outputs_first(outputs: slice, values: Values) -> Values:
    """Select `outputs` of the last dimension, and move that to just after the expert dimension.

    So transformers' [experts, inputs, outputs] becomes GGUF's [experts, outputs, inputs].
    """
    return values[..., outputs].swapaxes(1, -1)


def _defaults(config: GptOssConfig) -> dict[str, Any]:
    """Return gpt-oss's values for the settings that a checkpoint leaves out."""
    return {
        "activation": "swiglu_oai",
        "window_layers": tuple(layer % 2 == 0 for layer in range(config.layers)),
        "yarn_truncate": False,  # as it was trained; its first GGUFs have no such key
    }


def _derive(values: Mapping[str, Any], stored: StoredFacts | None) -> dict[str, Any]:
    """Derive the sliding windows from a config.json. YaRN's `truncate` is on unless it says no."""
    return window_settings(values) | {"truncate": values.get("truncate", True)}


FAMILY = Family(
    "gpt_oss",
    "gpt-oss",
    _layer,
    final_norm,
    GptOssConfig,
    required={"attention_bias": True, "swiglu_alpha": OAI_ALPHA, "swiglu_limit": OAI_LIMIT},
    honours=("attention.sliding_window",),
    defaults=_defaults,
    derive=_derive,
)
