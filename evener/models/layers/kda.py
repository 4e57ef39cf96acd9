"""Kimi delta attention (KDA) is a gated delta net with a separate decay for each key channel."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import NegativeFloat

from evener.models.base import Block, Scope, TensorSpec
from evener.models.cache_spec import CacheSpec, ConvState, DeltaState
from evener.models.config import Config, Keys, Size
from evener.models.layers.delta_net import L2_EPS, silu_conv
from evener.models.layers.linear import Linear
from evener.models.layers.norm import RmsNorm
from evener.models.ops import Ops, Projection, T


class KdaSettings(Config):
    """Kimi Delta Attention has as many heads as the model's ordinary attention."""

    recurrent_layers: Annotated[tuple[bool, ...], Keys("attention.recurrent_layers")] = ()
    kda_dim: Annotated[Size, Keys("kda.head_dim", "linear_head_dim")]
    kda_taps: Annotated[Size, Keys("ssm.conv_kernel", "linear_conv_kernel_dim")]
    # A token's logarithm of decay lies between this and 0. Without it there is no bound.
    min_log_decay: Annotated[
        NegativeFloat | None, Keys("kda.gate_lower_bound", "linear_lower_bound")
    ] = None

    def is_recurrent(self, layer: int) -> bool:
        return any(self.recurrent_layers[layer : layer + 1])

    def to_gguf(self) -> dict[str, Any]:
        """Return the GGUF metadata, in which a recurrent layer is listed with 0 key heads."""
        metadata = super().to_gguf()
        key = f"{self.architecture}.attention.head_count_kv"
        layers = range(self.layers)
        return metadata | {key: [0 if self.is_recurrent(n) else metadata[key] for n in layers]}


class Kda(Block):
    def __init__(self, config: KdaSettings) -> None:
        self._config = config
        hidden = config.hidden
        dim = config.kda_dim
        self._inner = inner = config.heads * dim
        self._inputs = [
            *(Linear(f"attn_{part}", (inner, hidden), f"self_attn.{part}_proj") for part in "qkv"),
            # The decay (f) and the output's gate (g) each pass through a low rank.
            *(Linear(f"ssm_{part}_a", (dim, hidden), f"self_attn.{part}_a_proj") for part in "fg"),
            Linear("ssm_beta", (config.heads, hidden), "self_attn.b_proj"),
        ]
        self._gate = Linear("ssm_g_b", (inner, dim), "self_attn.g_b_proj")
        self._norm = RmsNorm(config, "ssm_norm", "self_attn.o_norm", dim)
        self._output = Linear("attn_output", (hidden, inner), "self_attn.o_proj")

    def tensors(self) -> Iterable[TensorSpec]:
        config = self._config
        for block in *self._inputs, self._gate, self._norm, self._output:
            yield from block.tensors()
        for part in "qkv":
            shape = self._inner, 1, config.kda_taps
            yield TensorSpec(f"ssm_conv1d_{part}", shape, f"self_attn.{part}_conv1d")
        yield TensorSpec("ssm_f_b", (self._inner, config.kda_dim), "self_attn.f_b_proj")
        yield TensorSpec("ssm_dt.bias", (self._inner,), "self_attn.dt_bias")
        yield TensorSpec(
            "ssm_a",
            (config.heads,),
            "self_attn.A_log",
            lambda logs: -np.exp(logs.reshape(-1)),
            folded_scale=-1 if config.min_log_decay else 1,  # the sigmoid takes positive rates
        )

    def caches(self) -> Mapping[str, CacheSpec]:
        config = self._config
        return {
            "conv": ConvState(config.kda_taps - 1, 3 * self._inner),
            "delta": DeltaState(config.heads, config.heads, config.kda_dim, config.kda_dim),
        }

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        """Run Kimi delta attention: a short convolution, the delta rule, and a gated norm."""
        tokens = x.shape[0]
        by_head = tokens, self._config.heads, self._config.kda_dim
        *qkv, decay, gate, beta = ops.project(x, [each.projection(w) for each in self._inputs])
        q, k, v = (part.reshape(*by_head) for part in self._convolved(ops, w, ops.concat(*qkv)))
        beta = ops.sigmoid(beta).reshape(tokens, -1, 1)
        heads = ops.gated_delta(q, k, v, self._log_decay(ops, w, decay), beta, w.cache("delta"))
        normed = self._norm(ops, w, heads).reshape(tokens, -1)
        return self._output(ops, w, ops.sigmoid(self._gate(ops, w, gate)) * normed)

    def _convolved(self, ops: Ops[T], w: Scope, qkv: T) -> list[T]:
        """Run the causal convolution over the joined `qkv`, and return queries, keys and values.

        Each head of the queries and keys is L2-normed.
        """
        tokens = qkv.shape[0]
        inner = self._inner
        dim = self._config.kda_dim
        taps = (
            ops.values(w[f"ssm_conv1d_{part}"], inner * self._config.kda_taps) for part in "qkv"
        )
        all_taps = ops.concat(*taps).reshape(3 * inner, -1)
        mixed = ops.fused(silu_conv)(ops, qkv, all_taps, w.cache("conv"))
        qk, v = ops.split(mixed, 2 * inner, inner)
        qk = ops.rms_norm(qk.reshape(tokens, -1, dim), L2_EPS / dim) * dim**-0.5
        return [*ops.split(qk.reshape(tokens, -1), inner, inner), v]

    def _log_decay(self, ops: Ops[T], w: Scope, low_rank: T) -> T:
        """Return the logarithm of each key channel's decay, as [tokens, heads, kda_dim].

        `low_rank` is the block's input after the first of the decay's two projections.
        """
        heads = self._config.heads
        (logits,) = ops.project(low_rank, [Projection(w["ssm_f_b"], w["ssm_dt.bias"])])
        logits = logits.reshape(-1, heads, self._config.kda_dim)
        rates = ops.values(w["ssm_a"], heads, 1)
        if bound := self._config.min_log_decay:
            return ops.sigmoid(logits * rates) * bound
        return ops.softplus(logits) * rates
