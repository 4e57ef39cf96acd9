"""Gemma 4's text model has mostly windowed attention, and an MLP that may have experts beside it.

Each block is normed on both sides. E2B and E4B, whose layers share KV and have embeddings of their
own, are not among these.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from evener.models.base import Block, Family, Layer, Scope, StoredFacts, TensorSpec, unchanged
from evener.models.layers.attention import Attention, WindowSettings, window_settings
from evener.models.layers.mlp import Mlp, Moe, MoeSettings
from evener.models.layers.norm import RmsNorm, final_norm
from evener.models.ops import Ops, T


class Gemma4Config(WindowSettings, MoeSettings):
    pass


def _layer(config: Gemma4Config, index: int) -> Layer:
    return Layer(GemmaAttention(config.of_layer(index)), FeedForward(config))


def _norm(config: Gemma4Config, name: str, source: str) -> RmsNorm:
    """Return an RMS norm whose weight is `name` in a GGUF, and `source` in safetensors."""
    return RmsNorm(config, name, source, config.hidden)


class GemmaAttention(Attention):
    """Gemma's attention norms its values too. With no window they may use the keys' matrix."""

    def __init__(self, config: Gemma4Config) -> None:
        """Declare attention with a norm before and after it. `config` is this one layer's."""
        if config.window:  # only the layers that see the whole context are ever stretched
            config = config.model_copy(update={"rope_scaling": "none", "rope_divisors": ()})
        super().__init__(config, qk_norm=unchanged, window=config.window)
        if config.keys_as_values and not config.window:
            del self.projections["v"]
        self._before = _norm(config, "attn_norm", "input_layernorm")
        self._after = _norm(config, "post_attention_norm", "post_attention_layernorm")

    def tensors(self) -> Iterable[TensorSpec]:
        return *self._before.tensors(), *super().tensors(), *self._after.tensors()

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        return self._after(ops, w, super().__call__(ops, w, self._before(ops, w, x))) + x

    def _values(self, ops: Ops[T], projected: Mapping[str, T]) -> T:
        """Return attention's values, which Gemma normalises without a weight."""
        return ops.rms_norm(super()._values(ops, projected), self.config.norm_eps)


class FeedForward(Block):
    """This block runs the MLP and any experts, and then scales the whole residual stream."""

    def __init__(self, config: Gemma4Config) -> None:
        self._config = config
        self._mlp = Mlp(config, config.feed_forward)
        self._moe = Moe(config)
        self._before = _norm(config, "ffn_norm", "pre_feedforward_layernorm")
        self._after = _norm(config, "post_ffw_norm", "post_feedforward_layernorm")
        self._moe_norms = [
            _norm(config, f"{side}_ffw_norm_{branch}", f"{side}_feedforward_layernorm_{branch}")
            for side, branch in (("post", 1), ("pre", 2), ("post", 2))
        ]

    def tensors(self) -> Iterable[TensorSpec]:
        experts = self._config.experts
        hidden = self._config.hidden
        yield from (*self._before.tensors(), *self._mlp.tensors(), *self._after.tensors())
        yield TensorSpec("layer_output_scale", (1,), "layer_scalar")
        if experts:
            yield from (spec for norm in self._moe_norms for spec in norm.tensors())
            yield TensorSpec("ffn_gate_inp", (experts, hidden), "router.proj")
            yield TensorSpec(
                "ffn_gate_inp.scale", (hidden,), "router.scale", folded_scale=hidden**-0.5
            )
            yield from self._moe.expert_tensors("")
            yield TensorSpec("ffn_down_exps.scale", (experts,), "router.per_expert_scale")

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        feed_forward = self._dense_and_routed if self._config.experts else self._dense
        output = feed_forward(ops, w, x)
        return (self._after(ops, w, output) + x) * ops.values(w["layer_output_scale"])

    def _dense(self, ops: Ops[T], w: Scope, x: T) -> T:
        return self._mlp(ops, w, self._before(ops, w, x))

    def _dense_and_routed(self, ops: Ops[T], w: Scope, x: T) -> T:
        """Return the sum of the dense MLP and the routed experts, each between its own norms."""
        config = self._config
        after_mlp, before_experts, after_experts = self._moe_norms
        scaled = ops.rms_norm(x, config.norm_eps) * ops.values(w["ffn_gate_inp.scale"])
        logits = ops.linear(scaled, w["ffn_gate_inp"])
        routed = self._moe.start(ops, w, before_experts(ops, w, x), logits)
        dense = after_mlp(ops, w, self._dense(ops, w, x))
        return after_experts(ops, w, routed()) + dense


def _defaults(config: Gemma4Config) -> dict[str, Any]:
    """Return Gemma 4's values for the settings that a checkpoint leaves out."""
    return {
        "activation": "geglu",
        "embedding_scale": config.hidden**0.5,
        "attention_scale": 1.0,
        "window_rope_base": 10_000.0,
    }


def _derive(values: Mapping[str, Any], stored: StoredFacts | None) -> dict[str, Any]:
    """Derive settings from a config.json, with the sizes of both kinds of attention layer.

    In transformers, plain keys such as `head_dim` describe the sliding-window layers. Here, as in
    GGUF, they describe the full-attention layers, and the `window_` keys the others.
    """
    full = {"head_dim": values.get("global_head_dim", 512)}
    if values.get("attention_k_eq_v") and (kv_heads := values.get("num_global_key_value_heads")):
        full["num_key_value_heads"] = kv_heads
    for overrides in (values.get("per_layer_config") or {}).values():
        full |= overrides
    return {
        **window_settings(values),
        **full,
        "rotary_dim": full["head_dim"],
        "window_kv_heads": values["num_key_value_heads"],
        "window_head_dim": values["head_dim"],
        "window_rotary_dim": values["head_dim"],
        "window_rope_base": values["rope_parameters"]["sliding_attention"]["rope_theta"],
        "num_local_experts": values["num_experts"] if values.get("enable_moe_block") else 0,
        "num_experts_per_tok": values.get("top_k_experts"),
        "tie_word_embeddings": values.get("tie_word_embeddings", True),
        "hidden_size_per_layer_input": values.get("hidden_size_per_layer_input", 256),
        "is_causal": values.get("use_bidirectional_attention") != "all",
    }


FAMILY = Family(
    "gemma4",
    "gemma4",
    _layer,
    final_norm,
    Gemma4Config,
    is_moe=None,
    required={
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
    },
    honours=("attention.sliding_window",),
    defaults=_defaults,
    derive=_derive,
)
