"""Gated DeltaNet (linear attention) is the recurrent layer of the Qwen hybrids."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Generic, Literal

import numpy as np

from evener.models.base import Block, Scope, StoredFacts, TensorSpec, Values
from evener.models.cache_spec import CacheKey, CacheSpec, ConvState, DeltaState
from evener.models.config import Config, Count, Keys, Size
from evener.models.layers.norm import RmsNorm
from evener.models.ops import Ops, Projection, T
from evener.models.roles import TensorTable

L2_EPS = 1e-6
_MIN_KERNEL_DIM = 16


class DeltaNetSettings(Config):
    """Without `recurrent_layers`, every `attention_every`-th layer attends and others recur."""

    recurrent_layers: Annotated[tuple[bool, ...], Keys("attention.recurrent_layers")] = ()
    attention_every: Annotated[Size, Keys("full_attention_interval", "full_attention_interval")] = 4
    delta_taps: Annotated[Count, Keys("ssm.conv_kernel", "linear_conv_kernel_dim")] = 0
    delta_key_heads: Annotated[Count, Keys("ssm.group_count", "linear_num_key_heads")] = 0
    delta_key_dim: Annotated[Count, Keys("ssm.state_size", "linear_key_head_dim")] = 0
    delta_heads: Annotated[Count, Keys("ssm.time_step_rank", "linear_num_value_heads")] = 0
    delta_inner: Annotated[Count, Keys("ssm.inner_size")] = 0  # of all value heads together
    fused_qkvz: bool = False  # one input matrix, as in Qwen3-Next's first GGUFs

    def is_recurrent(self, layer: int) -> bool:
        if layer < len(self.recurrent_layers):
            return self.recurrent_layers[layer]
        return bool(self.delta_heads and (layer + 1) % self.attention_every)

    def contradictions(self) -> Iterator[str]:
        yield from super().contradictions()
        sizes = self.delta_heads, self.delta_key_heads, self.delta_key_dim, self.delta_taps
        if any(map(self.is_recurrent, range(self.layers))) and not all(sizes):
            yield "it has recurrent layers, and does not state all their sizes"
        if self.delta_heads and (
            self.delta_heads % max(1, self.delta_key_heads) or self.delta_inner % self.delta_heads
        ):
            yield f"its {self.delta_heads} recurrent heads do not divide evenly"

    @classmethod
    def from_tensors(cls, table: TensorTable) -> dict[str, Any]:
        """Add the config field `fused_qkvz`: whether the GGUF has one matrix for q, k, v and z."""
        is_fused = bool(table.layers_with("ssm_in.weight"))
        return super().from_tensors(table) | {"fused_qkvz": is_fused}


def hybrid_settings(values: Mapping[str, Any], stored: StoredFacts | None) -> dict[str, Any]:
    """Return the delta net's settings that a transformers config states only indirectly."""
    return {
        "recurrent_layers": [
            kind == "linear_attention" for kind in values.get("layer_types") or ()
        ],
        "delta_inner": values["linear_num_value_heads"] * values["linear_value_head_dim"],
    }


@dataclass(frozen=True)
class DeltaHeads:
    count: int  # of value heads
    key_heads: int
    key_dim: int
    value_dim: int
    is_tiled: bool  # see `DeltaNet`
    output_gate: Literal["silu", "sigmoid"]
    norm_eps: float

    @property
    def padded_dim(self) -> int:
        """Return the width to which keys and values are padded, since kernels take a power of two.

        Published models have 128, and so need no padding.
        """
        widest = max(self.key_dim, self.value_dim, _MIN_KERNEL_DIM)
        return 1 << math.ceil(math.log2(widest))


@dataclass(frozen=True)
class DeltaInputs(Generic[T]):
    mixed: T  # [tokens, all queries, keys and values], after the convolution
    z: T  # [tokens, all values]: the output's gate
    beta: T  # [tokens, heads]
    alpha: T  # [tokens, heads]
    dt_bias: T  # [heads]
    decay_rate: T  # [heads]
    norm: T  # [value_dim]


def silu_conv(ops: Ops[T], x: T, taps: T, state: CacheKey) -> T:
    return ops.silu(ops.causal_conv(x, taps, state))


def delta_heads(ops: Ops[T], inputs: DeltaInputs[T], heads: DeltaHeads, state: CacheKey) -> T:
    """Run the delta rule, and return its outputs normed and gated, as [tokens, all values].

    `inputs` has the projected activations and small weights, `heads` has the sizes, and `state`
    names the cache of the recurrent state.
    """
    tokens, values = inputs.z.shape
    qk, v = ops.split(inputs.mixed, 2 * heads.key_heads * heads.key_dim, values)
    q, k = _queries_and_keys(ops, qk, heads)
    v = ops.pad(v.reshape(tokens, heads.count, -1), heads.padded_dim)
    g = ops.softplus(inputs.alpha + inputs.dt_bias) * inputs.decay_rate
    beta = ops.sigmoid(inputs.beta).reshape(tokens, -1, 1)
    outputs = ops.gated_delta(q, k, v, g.reshape(tokens, -1, 1), beta, state)

    (outputs,) = ops.split(outputs, heads.value_dim)
    normed = (ops.rms_norm(outputs, heads.norm_eps) * inputs.norm).reshape(tokens, -1)
    if heads.output_gate == "silu":
        return ops.glu(inputs.z, normed, "swiglu")
    return normed * ops.sigmoid(inputs.z)


def _queries_and_keys(ops: Ops[T], both: T, heads: DeltaHeads) -> tuple[T, T]:
    """Split `both` into L2-normed queries and keys, each [tokens, heads, padded_dim].

    Unless the heads are tiled, each key head is repeated for its value heads. `gated_delta` divides
    by the root of the padded width, so the queries are scaled to make up for that.
    """
    tokens = both.shape[0]
    width = heads.key_dim
    both = ops.rms_norm(both.reshape(tokens, -1, width), L2_EPS / width) * width**-0.5
    if not heads.is_tiled:
        grouped = tokens, 2 * heads.key_heads, heads.count // heads.key_heads, width
        both = ops.expand(both.reshape(tokens, -1, 1, width), *grouped)
    both = ops.pad(both, heads.padded_dim).reshape(tokens, -1)
    half = both.shape[1] // 2
    q, k = (x.reshape(tokens, -1, heads.padded_dim) for x in ops.split(both, half, half))
    return q * (heads.padded_dim / width) ** 0.5, k


class DeltaNet(Block):
    """This block is a gated delta net, whose value heads may lie in either of two orders.

    transformers keeps each key head's value heads together, and so does Qwen3-Next's GGUF. Later
    GGUFs are `tiled`: value head h belongs to key head h % key heads.
    """

    def __init__(
        self,
        config: DeltaNetSettings,
        tiled: bool,
        output_gate: Literal["silu", "sigmoid"] = "silu",
    ) -> None:
        """Work out the sizes. `output_gate` is the activation of the gate on the output.

        If `tiled`, value head h belongs to key head h % key heads. Otherwise each key head's value
        heads lie together, as in transformers.
        """
        self._config = config
        self._heads = heads = DeltaHeads(
            count=config.delta_heads,
            key_heads=config.delta_key_heads,
            key_dim=config.delta_key_dim,
            value_dim=config.delta_inner // config.delta_heads,
            is_tiled=tiled,
            output_gate=output_gate,
            norm_eps=config.norm_eps,
        )
        self._keys = heads.key_heads * heads.key_dim
        self._conv_width = 2 * self._keys + config.delta_inner
        self._norm = RmsNorm(config, "ssm_norm", "linear_attn.norm", heads.value_dim)

    def tensors(self) -> Iterable[TensorSpec]:
        """Yield the tensors, converted from transformers' layout as llama.cpp's converter does.

        The input projections have three layouts: four matrices if the heads are tiled, and
        otherwise q, k, v and z in one matrix or two, beside one for beta and alpha.
        """
        hidden = self._config.hidden
        inner = self._config.delta_inner
        heads = self._heads.count
        order = self._order_heads
        qkv = (self._conv_width, hidden)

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
        if self._heads.is_tiled:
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
        key_heads = self._heads.key_heads if self._heads.is_tiled else self._heads.count
        return {
            "conv": ConvState(self._config.delta_taps - 1, self._conv_width),
            "delta": DeltaState(key_heads, self._heads.count, self._heads.padded_dim),
        }

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        qkv, z, beta, alpha = self._project(ops, w, x)
        taps = ops.values(w["ssm_conv1d"])
        inputs = DeltaInputs(
            mixed=ops.fused(silu_conv)(ops, qkv, taps, w.cache("conv")),
            z=z,
            beta=beta,
            alpha=alpha,
            dt_bias=ops.values(w["ssm_dt.bias"]),
            decay_rate=ops.values(w["ssm_a"]),
            norm=ops.values(w[self._norm.name]),
        )
        gated = ops.fused(delta_heads)(ops, inputs, self._heads, w.cache("delta"))
        return ops.linear(gated, w["ssm_out"])

    def _project(self, ops: Ops[T], w: Scope, x: T) -> list[T]:
        """Return the convolution's input, the output's gate, and the logits of beta and decay."""

        def project(*names: str) -> list[T]:
            return ops.project(x, [Projection(w[name]) for name in names])

        def ungroup(grouped: T, *sizes: int) -> list[T]:
            """Separate the parts of a projection that keeps each key head's share together."""
            parts = ops.split(grouped.reshape(x.shape[0], self._heads.key_heads, -1), *sizes)
            return [part.reshape(x.shape[0], -1) for part in parts]

        if self._heads.is_tiled:
            return project("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha")
        group = self._heads.count // self._heads.key_heads
        if self._config.fused_qkvz:
            qkvz, gates = project("ssm_in", "ssm_ba")
            values = group * self._heads.value_dim
            *parts, z = ungroup(qkvz, self._heads.key_dim, self._heads.key_dim, values, values)
            qkv = ops.concat(*parts)
        else:
            qkv, z, gates = project("attn_qkv", "attn_gate", "ssm_ba")
        return [qkv, z, *ungroup(gates, group, group)]

    def _order_heads(self, rows: Values) -> Values:
        """Reorder the value heads in `rows` from transformers' order to the GGUF's.

        transformers keeps each key head's value heads together. In a tiled GGUF, value head h
        belongs to key head h % key heads. For any other GGUF nothing moves.
        """
        groups = self._heads.key_heads if self._heads.is_tiled else 1
        return (
            rows.reshape(groups, self._heads.count // groups, -1).swapaxes(0, 1).reshape(rows.shape)
        )

    def _gather_parts(self, wanted: slice, rows: Values) -> Values:
        """Return the rows of some of q, k, v and z, one part after another, from a fused matrix.

        `wanted` is a slice of those four. In `rows`, each key head's q, k, v and z lie together.
        """
        hidden = self._config.hidden
        values = self._config.delta_inner // self._heads.key_heads
        ends = np.cumsum([self._heads.key_dim, self._heads.key_dim, values])
        parts = np.split(rows.reshape(self._heads.key_heads, -1, hidden), ends, axis=1)[wanted]
        return np.concatenate([part.reshape(-1, hidden) for part in parts])
