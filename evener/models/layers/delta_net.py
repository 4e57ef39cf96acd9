"""Gated DeltaNet (linear attention), the recurrent layer of the Qwen hybrids."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Literal

import numpy as np

from evener.models.base import Block, Scope, StoredFacts, TensorSpec, Values
from evener.models.cache_spec import CacheSpec, ConvState, DeltaState
from evener.models.config import Config
from evener.models.layers.norm import RmsNorm
from evener.models.ops import Ops, T

_L2_EPS = 1e-6


def hybrid_settings(values: Mapping[str, Any], stored: StoredFacts | None) -> dict[str, Any]:
    return {
        "recurrent_layers": [
            kind == "linear_attention" for kind in values.get("layer_types") or ()
        ],
        "delta_inner": values["linear_num_value_heads"] * values["linear_value_head_dim"],
    }


class DeltaNet(Block):
    """transformers keeps each key head's value heads together, and so does Qwen3-Next's GGUF.

    Later GGUFs are `tiled`: value head h belongs to key head h % key heads.
    """

    def __init__(
        self, config: Config, tiled: bool, output_gate: Literal["silu", "sigmoid"] = "silu"
    ) -> None:
        self._config, self._tiled, self._output_gate = config, tiled, output_gate
        self._heads, self._key_heads = config.delta_heads, config.delta_key_heads
        self._key_dim, self._value_dim = config.delta_key_dim, config.delta_inner // self._heads
        self._keys = self._key_heads * self._key_dim
        self._conv_width = 2 * self._keys + config.delta_inner
        # Kernels take keys and values of one width, a power of two. Published models have 128.
        self._head_dim = max(16, 1 << (max(self._key_dim, self._value_dim) - 1).bit_length())
        self._norm = RmsNorm(config, "ssm_norm", "linear_attn.norm", self._value_dim)

    def tensors(self) -> Iterable[TensorSpec]:
        hidden, inner, heads = self._config.hidden, self._config.delta_inner, self._heads
        order, qkv = self._order_heads, (self._conv_width, hidden)

        def values_last(rows: Values) -> Values:
            return np.concatenate([rows[: 2 * self._keys], order(rows[2 * self._keys :])])

        def spec(name: str, shape: tuple[int, ...], source: str, *rearrange: Any) -> TensorSpec:
            return TensorSpec(name, shape, f"linear_attn.{source}", *rearrange)

        taps = self._conv_width, self._config.delta_taps
        yield spec("ssm_conv1d", taps, "conv1d", lambda filters: values_last(filters[:, 0]))
        yield spec("ssm_a", (heads,), "A_log", lambda logs: -np.exp(order(logs)))
        yield spec("ssm_dt.bias", (heads,), "dt_bias", order)
        yield from self._norm.tensors()
        yield spec("ssm_out", (hidden, inner), "out_proj", lambda matrix: order(matrix.T).T)
        if self._tiled:
            yield spec("attn_qkv", qkv, "in_proj_qkv", values_last)
            yield spec("attn_gate", (inner, hidden), "in_proj_z", order)
            yield spec("ssm_beta", (heads, hidden), "in_proj_b", order)
            yield spec("ssm_alpha", (heads, hidden), "in_proj_a", order)
            return
        if self._config.fused_qkvz:
            yield spec("ssm_in", (self._conv_width + inner, hidden), "in_proj_qkvz")
        else:
            gather = self._gather_parts
            yield spec("attn_qkv", qkv, "in_proj_qkvz", partial(gather, slice(3)))
            yield spec("attn_gate", (inner, hidden), "in_proj_qkvz", partial(gather, slice(3, 4)))
        yield spec("ssm_ba", (2 * heads, hidden), "in_proj_ba")

    def caches(self) -> Mapping[str, CacheSpec]:
        key_heads = self._key_heads if self._tiled else self._heads
        return {
            "conv": ConvState(self._config.delta_taps - 1, self._conv_width),
            "delta": DeltaState(key_heads, self._heads, self._head_dim),
        }

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        tokens, taps = x.shape[0], ops.values(w["ssm_conv1d"])
        qkv, z = self._project(ops, w, x)
        mixed = ops.silu(ops.causal_conv(qkv, taps, w.cache("conv")))
        qk, v = ops.split(mixed, 2 * self._keys, self._config.delta_inner)
        q, k = self._queries_and_keys(ops, qk)
        v = ops.pad(v.reshape(tokens, self._heads, -1), self._head_dim)

        beta, alpha = self._gate_logits(ops, w, x)
        g = ops.softplus(alpha + ops.values(w["ssm_dt.bias"])) * ops.values(w["ssm_a"])
        g, beta = g.reshape(tokens, -1, 1), ops.sigmoid(beta).reshape(tokens, -1, 1)
        heads = ops.gated_delta(q, k, v, g, beta, w.cache("delta"))

        (heads,) = ops.split(heads, self._value_dim)
        heads, is_silu = self._norm(ops, w, heads).reshape(tokens, -1), self._output_gate == "silu"
        gated = ops.glu(z, heads, "swiglu") if is_silu else heads * ops.sigmoid(z)
        return ops.linear(gated, w["ssm_out"])

    def _project(self, ops: Ops[T], w: Scope, x: T) -> tuple[T, T]:
        """The convolution's input, and the output's gate."""
        if self._tiled or not self._config.fused_qkvz:
            return ops.linear(x, w["attn_qkv"]), ops.linear(x, w["attn_gate"])
        tokens, values = x.shape[0], self._config.delta_inner // self._key_heads
        by_key_head = ops.linear(x, w["ssm_in"]).reshape(tokens, self._key_heads, -1)
        parts = ops.split(by_key_head, self._key_dim, self._key_dim, values, values)
        *qkv, z = (part.reshape(tokens, -1) for part in parts)
        return ops.concat(*qkv), z

    def _queries_and_keys(self, ops: Ops[T], both: T) -> tuple[T, T]:
        """Norm each head to a length of one, and lay the heads out as `gated_delta` takes them."""
        tokens = both.shape[0]
        width = self._key_dim
        both = ops.rms_norm(both.reshape(tokens, -1, width), _L2_EPS / width) * width**-0.5
        if not self._tiled:
            grouped = tokens, 2 * self._key_heads, self._heads // self._key_heads, width
            both = ops.expand(both.reshape(tokens, -1, 1, width), *grouped)
        both = ops.pad(both, self._head_dim).reshape(tokens, -1)
        half = both.shape[1] // 2
        q, k = (x.reshape(tokens, -1, self._head_dim) for x in ops.split(both, half, half))
        return q * (self._head_dim / width) ** 0.5, k

    def _gate_logits(self, ops: Ops[T], w: Scope, x: T) -> list[T]:
        """Of beta and of the decay, each [tokens, heads]."""
        if self._tiled:
            return [ops.linear(x, w["ssm_beta"]), ops.linear(x, w["ssm_alpha"])]
        tokens, group = x.shape[0], self._heads // self._key_heads
        both = ops.linear(x, w["ssm_ba"]).reshape(tokens, self._key_heads, -1)
        return [half.reshape(tokens, -1) for half in ops.split(both, group, group)]

    def _order_heads(self, rows: Values) -> Values:
        groups = self._key_heads if self._tiled else 1
        return rows.reshape(groups, self._heads // groups, -1).swapaxes(0, 1).reshape(rows.shape)

    def _gather_parts(self, wanted: slice, rows: Values) -> Values:
        """Each key head's q, k, v and z lie together. This gathers all heads' of each."""
        hidden, values = self._config.hidden, self._config.delta_inner // self._key_heads
        ends = np.cumsum([self._key_dim, self._key_dim, values])
        parts = np.split(rows.reshape(self._key_heads, -1, hidden), ends, axis=1)[wanted]
        return np.concatenate([part.reshape(-1, hidden) for part in parts])
