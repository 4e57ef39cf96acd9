"""Grouped-query attention with rotary positions, dense or sparse."""

from collections.abc import Iterable, Mapping

from evener.models.base import Block, Rearrange, Scope, TensorSpec, Values, plus_one, unchanged
from evener.models.cache_spec import CacheSpec, ConvState, IndexCache, TokenCache
from evener.models.config import Config
from evener.models.layers.norm import RmsNorm
from evener.models.layers.rope import rope
from evener.models.ops import AttentionSpec, Indexer, Ops, T


class Attention(Block):
    """Llama's, or with `qk_norm`, which says how the norms' weights are stored, Qwen's.

    If `is_gated`, each head's query is followed by a sigmoid gate on that head's output.
    """

    def __init__(
        self, config: Config, qk_norm: Rearrange | None = None, is_gated: bool = False
    ) -> None:
        self.config, self._is_gated = config, is_gated
        # llama.cpp's converter reorders the Llamas' rows so that neighbours rotate together.
        self.rope = rope(config, "neox" if qk_norm else "gptj")
        self._norms = [
            RmsNorm(config, f"attn_{part}_norm", f"self_attn.{part}_norm", config.head_dim, qk_norm)
            for part in "qk"
            if qk_norm
        ]

    def tensors(self) -> Iterable[TensorSpec]:
        config, hidden = self.config, self.config.hidden
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        query_rows = 2 * queries if self._is_gated else queries
        order = self._interleave_halves if self.rope.style == "gptj" else unchanged
        yield TensorSpec("attn_q", (query_rows, hidden), "self_attn.q_proj", order)
        yield TensorSpec("attn_k", (keys, hidden), "self_attn.k_proj", order)
        yield TensorSpec("attn_v", (keys, hidden), "self_attn.v_proj")
        yield TensorSpec("attn_output", (hidden, queries), "self_attn.o_proj")
        for norm in self._norms:
            yield from norm.tensors()

    def caches(self) -> Mapping[str, CacheSpec]:
        return dict.fromkeys("kv", TokenCache(self.config.kv_heads, self.config.head_dim))

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        config, tokens, head_dim = self.config, x.shape[0], self.config.head_dim
        q = ops.linear(x, w["attn_q"]).reshape(tokens, config.heads, -1)
        k = ops.linear(x, w["attn_k"]).reshape(tokens, config.kv_heads, head_dim)
        v = ops.linear(x, w["attn_v"]).reshape(tokens, config.kv_heads, head_dim)
        if self._is_gated:
            q, gate = ops.split(q, head_dim, head_dim)
        if self._norms:
            q, k = self._norms[0](ops, w, q), self._norms[1](ops, w, k)
        q, k = ops.rope(q, self.rope), ops.rope(k, self.rope)

        spec = AttentionSpec(w.cache("k"), w.cache("v"), config.attention_scale or head_dim**-0.5)
        heads = ops.attention(q, k, v, spec, self._indexer(ops, w, x))
        if self._is_gated:
            heads = heads * ops.sigmoid(gate)
        return ops.linear(heads.reshape(tokens, -1), w["attn_output"])

    def _indexer(self, ops: Ops[T], w: Scope, x: T) -> Indexer[T] | None:
        return None

    def _interleave_halves(self, rows: Values) -> Values:
        halves = rows.reshape(-1, 2, self.config.head_dim // 2, rows.shape[-1])
        return halves.swapaxes(1, 2).reshape(rows.shape)


class SparseAttention(Attention):
    """Gated attention whose queries read only the groups of tokens that an indexer picks."""

    def __init__(self, config: Config) -> None:
        super().__init__(config, qk_norm=plus_one, is_gated=True)
        source = "self_attn.indexer.{}_layernorm"
        self._query_norm, self._key_norm = (
            RmsNorm(config, f"indexer.{part}_norm", source.format(part), config.index_dim, plus_one)
            for part in "qk"
        )

    def tensors(self) -> Iterable[TensorSpec]:
        hidden, width = self.config.hidden, self.config.index_dim
        queries, fused = self.config.index_heads * width, "self_attn.indexer.index_qk_proj"
        yield from super().tensors()
        yield TensorSpec("indexer.q_proj", (queries, hidden), fused, lambda both: both[:queries])
        yield TensorSpec("indexer.k_proj", (width, hidden), fused, lambda both: both[queries:])
        yield from (*self._query_norm.tensors(), *self._key_norm.tensors())

    def caches(self) -> Mapping[str, CacheSpec]:
        width, group = self.config.index_dim, self.config.index_group
        return {
            **super().caches(),
            "index": IndexCache(width, group),
            "index_conv": ConvState(group - 1, width),
        }

    def _indexer(self, ops: Ops[T], w: Scope, x: T) -> Indexer[T]:
        tokens, width, group = x.shape[0], self.config.index_dim, self.config.index_group
        queries = ops.linear(x, w["indexer.q_proj"]).reshape(tokens, -1, width)
        queries = ops.rope(self._query_norm(ops, w, queries), self.rope)
        # A group's key is the mean of its tokens' keys, rotated to the position of the first.
        mean = ops.constant(1 / group, width, group)
        keys = ops.causal_conv(ops.linear(x, w["indexer.k_proj"]), mean, w.cache("index_conv"))
        keys = self._key_norm(ops, w, keys).reshape(tokens, 1, width)
        keys = ops.rope(keys, self.rope, shift=1 - group).reshape(tokens, width)
        return Indexer(queries, keys, w.cache("index"), group, self.config.index_budget)
