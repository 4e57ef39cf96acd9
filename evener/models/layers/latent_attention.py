"""Multi-head latent attention (MLA) caches one compressed vector for each token.

A head's key and value are linear in that latent. So the key matrix moves to the query and the value
matrix to the output, and all heads attend to the latents themselves, as to one key head.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated

from evener.models.base import Block, Scope, TensorSpec, Values
from evener.models.cache_spec import CacheSpec, TokenCache
from evener.models.config import Count, Keys
from evener.models.layers.attention import AttentionSettings
from evener.models.layers.linear import Linear
from evener.models.layers.norm import RmsNorm
from evener.models.layers.rope import rope
from evener.models.ops import AttentionSpec, Indexer, Ops, T


class LatentSettings(AttentionSettings):
    """Latent attention has one key head, which holds the latent and then the rotary part."""

    latent_rank: Annotated[Count, Keys("attention.kv_lora_rank", "kv_lora_rank")] = 0
    query_rank: Annotated[Count, Keys("attention.q_lora_rank", "q_lora_rank")] = 0
    expanded_key_dim: Annotated[Count, Keys("attention.key_length_mla")] = 0
    expanded_value_dim: Annotated[Count, Keys("attention.value_length_mla", "v_head_dim")] = 0

    def contradictions(self) -> Iterator[str]:
        yield from super().contradictions()
        if (
            self.head_dim != self.latent_rank + self.rotary_dim
            or self.expanded_key_dim <= self.rotary_dim
        ):
            yield f"its heads' sizes do not fit a latent of {self.latent_rank} values"


class LatentAttention(Block):
    """This block is MLA. A subclass may add an indexer's `inputs` and `query_expansions`."""

    def __init__(self, config: LatentSettings) -> None:
        """Declare MLA's projections and norms, and the softmax scale with DeepSeek's YaRN term."""
        self.config = config
        self._rope = rope(config, "gptj")
        self._unrotated_dim = config.expanded_key_dim - config.rotary_dim
        hidden = config.hidden
        rank = config.query_rank
        queries = config.heads * config.expanded_key_dim
        values = config.heads * config.expanded_value_dim

        query = Linear("attn_q", (queries, hidden), "self_attn.q_proj")
        self._query_norm = None
        self.query_expansions: list[Linear] = []  # of the low-rank query
        if rank:
            query = Linear("attn_q_a", (rank, hidden), "self_attn.q_a_proj")
            self._query_norm = RmsNorm(config, "attn_q_a_norm", "self_attn.q_a_layernorm", rank)
            self.query_expansions = [Linear("attn_q_b", (queries, rank), "self_attn.q_b_proj")]
        compress = Linear(
            "attn_kv_a_mqa", (config.head_dim, hidden), "self_attn.kv_a_proj_with_mqa"
        )
        self.inputs = [query, compress]
        self._norm = RmsNorm(
            config, "attn_kv_a_norm", "self_attn.kv_a_layernorm", config.latent_rank
        )
        self._output = Linear("attn_output", (hidden, values), "self_attn.o_proj")

        stretch = config.rope_factor if config.rope_scaling == "yarn" else 1
        mscale = 1 + (config.yarn_log_multiplier or 0) * math.log(max(1, stretch))
        self._scale = mscale**2 * (config.attention_scale or config.expanded_key_dim**-0.5)

    def tensors(self) -> Iterable[TensorSpec]:
        """Yield the tensors, with `kv_b_proj` cut into each head's key and value matrices."""
        config = self.config
        heads = config.heads
        rank = config.latent_rank
        key_dim = self._unrotated_dim
        source = "self_attn.kv_b_proj"

        def key_part(rows: Values) -> Values:
            return rows.reshape(heads, -1, rank)[:, :key_dim].swapaxes(1, 2)

        def value_part(rows: Values) -> Values:
            return rows.reshape(heads, -1, rank)[:, key_dim:]

        blocks = *self.inputs, self._query_norm, *self.query_expansions, self._norm, self._output
        for block in filter(None, blocks):
            yield from block.tensors()
        yield TensorSpec("attn_k_b", (heads, rank, key_dim), source, key_part)
        yield TensorSpec("attn_v_b", (heads, config.expanded_value_dim, rank), source, value_part)

    def caches(self) -> Mapping[str, CacheSpec]:
        return {"latent": TokenCache(1, self.config.head_dim)}

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        """Run MLA in its absorbed form: attend to the latents, then expand them to values."""
        config = self.config
        tokens = x.shape[0]
        q, compressed, *for_indexer = ops.project(x, [each.projection(w) for each in self.inputs])
        if self._query_norm:
            expansions = [each.projection(w) for each in self.query_expansions]
            q, *expanded = ops.project(self._query_norm(ops, w, q), expansions)
            for_indexer += expanded
        q = self._absorbed_queries(ops, w, q.reshape(tokens, config.heads, -1))
        k = self._keys(ops, w, compressed.reshape(tokens, 1, -1))
        spec = AttentionSpec(w.cache("latent"), config.latent_rank, self._scale)
        latents = ops.attention(q, k, None, spec, self._indexer(ops, w, for_indexer))
        heads = ops.linear_by_head(latents, w["attn_v_b"])
        return self._output(ops, w, heads.reshape(tokens, -1))

    def _absorbed_queries(self, ops: Ops[T], w: Scope, q: T) -> T:
        """Return the queries in the latents' space: times the key matrix, and rotated."""
        if not self.config.rotary_dim:
            return ops.linear_by_head(q, w["attn_k_b"])
        q, rotary = ops.split(q, self._unrotated_dim, self.config.rotary_dim)
        return ops.concat(ops.linear_by_head(q, w["attn_k_b"]), ops.rope(rotary, self._rope))

    def _keys(self, ops: Ops[T], w: Scope, compressed: T) -> T:
        """Return what is cached for each token: the normed latent, and then the rotary part."""
        if not self.config.rotary_dim:
            return self._norm(ops, w, compressed)
        latent, rotary = ops.split(compressed, self.config.latent_rank, self.config.rotary_dim)
        return ops.concat(self._norm(ops, w, latent), ops.rope(rotary, self._rope))

    def _indexer(self, ops: Ops[T], w: Scope, projected: Sequence[T]) -> Indexer[T] | None:
        """Return None, for dense attention. A sparse subclass returns its key selector's inputs.

        `projected` has the results of the projections that the subclass added to `inputs`, and then
        of those that it added to `query_expansions`.
        """
        return None
