"""DeepSeek V4 attends to a short window, and beyond it to one compressed row per token group.

All heads share one vector a token, which is both key and value. Its last values rotate, so the
output is rotated back. An indexer may pick which compressed rows a query reads.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from evener.models.base import Block, Scope, TensorSpec
from evener.models.cache_spec import CacheSpec, PoolState, WindowCache
from evener.models.config import Keys, Size, Sizes
from evener.models.layers.linear import Linear
from evener.models.layers.norm import RmsNorm
from evener.models.layers.rope import RopeSettings, rope
from evener.models.ops import AttentionSpec, GroupCache, Ops, Picking, Pooling, Rope, T


class CompressedSettings(RopeSettings):
    kv_heads: Annotated[
        Size, Field(le=1), Keys("attention.head_count_kv", "num_key_value_heads")
    ] = 1
    window: Annotated[Size, Keys("attention.sliding_window", "sliding_window")]
    query_rank: Annotated[Size, Keys("attention.q_lora_rank", "q_lora_rank")]
    output_groups: Annotated[Size, Keys("attention.output_group_count", "o_groups")]
    output_rank: Annotated[Size, Keys("attention.output_lora_rank", "o_lora_rank")]
    # By layer, the tokens of one compressed row. A layer with 0 reads its window alone.
    compress_ratios: Annotated[Sizes, Keys("attention.compress_ratios")]
    compress_rope_base: Annotated[
        float, Field(gt=1), Keys("attention.compress_rope_freq_base", "compress_rope_theta")
    ]
    index_heads: Annotated[Size, Keys("attention.indexer.head_count", "index_n_heads")]
    index_dim: Annotated[Size, Keys("attention.indexer.key_length", "index_head_dim")]
    index_top_k: Annotated[Size, Keys("attention.indexer.top_k", "index_topk")]  # rows

    def contradictions(self) -> Iterator[str]:
        yield from super().contradictions()
        if (stated := len(self.compress_ratios)) < self.layers:
            yield f"it states compress ratios for {stated} of its {self.layers} layers"
        if self.heads % self.output_groups:
            yield f"its {self.heads} heads do not make {self.output_groups} equal groups"
        for width in self.head_dim, self.index_dim:
            if width % 2 or self.rotary_dim % 2 or not 0 < self.rotary_dim <= width:
                yield f"cannot rotate {self.rotary_dim} of a head's {width} values"

    def to_gguf(self) -> dict[str, Any]:
        """Return the GGUF metadata. The ratios go as a list, which is written as int32."""
        ratios = {f"{self.architecture}.attention.compress_ratios": list(self.compress_ratios)}
        return super().to_gguf() | ratios

    def attention_terms(self, layer: int, reads_picks: bool, has_indexer: bool) -> dict[str, int]:
        """Return the fields of the planner's `LayerShape` for a layer's compressed attention.

        `reads_picks` says that a query reads only the top-k compressed rows, and not all of them.
        `has_indexer` says that this layer selects those rows itself.
        """
        if not (ratio := self.compress_ratios[layer]):
            return {}
        terms = {"compression": ratio, "picked_rows": self.index_top_k if reads_picks else 0}
        if has_indexer:
            terms |= {"index_heads": self.index_heads, "index_dim": self.index_dim}
        return terms

    def layer_rope(self, ratio: int, width: int) -> Rope:
        """Return the RoPE for the last `rotary_dim` values of a head of `width` values.

        `ratio` is the layer's tokens per compressed row, or 0 if it does not compress. Only layers
        that compress use `compress_rope_base` and RoPE scaling.
        """
        own = {"rope_base": self.compress_rope_base} if ratio else {"rope_scaling": "none"}
        rotation = rope(self.model_copy(update=own), "gptj")
        return dataclasses.replace(rotation, mscale=1.0, offset=width - self.rotary_dim)


@dataclass(frozen=True)
class Compressor(Block):
    """This block compresses each group of `ratio` tokens into one normed row of `width` values.

    The rows come in the order that `pool_groups` gives. If `overlaps`, a row also pools the group
    before its own.
    """

    config: CompressedSettings
    name: str
    source: str
    ratio: int
    width: int
    has_bias: bool = False
    overlaps: bool = False

    def tensors(self) -> Iterable[TensorSpec]:
        for part in *self._matrices, self._norm:
            yield from part.tensors()
        if self.has_bias:
            yield TensorSpec(f"{self.name}_ape", (self.ratio, self._channels), f"{self.source}.ape")

    def caches(self) -> Mapping[str, CacheSpec]:
        """Keep the values and gates of the last tokens, until their group is complete."""
        reach = 2 * self.ratio if self.overlaps else self.ratio
        return {self.name: PoolState(reach, 2 * self._channels)} if self.ratio > 1 else {}

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        """Compress each `ratio` tokens into one normed KV row, a weighted sum of their values."""
        rows, *gates = ops.project(x, [matrix.projection(w) for matrix in self._matrices])
        if gates:
            bias = w[f"{self.name}_ape"] if self.has_bias else None
            pooling = Pooling(w.cache(self.name), self.ratio, bias, self.overlaps)
            rows = ops.pool_groups(rows, gates[0], pooling)
        return self._norm(ops, w, rows)

    def store(self, ops: Ops[T], rows: T, cache: GroupCache) -> None:
        """Apply RoPE to compressed `rows`, at each group's first position, and cache them."""
        count, width = rows.shape
        rotation = dataclasses.replace(self.config.layer_rope(self.ratio, width), group=self.ratio)
        ops.store_groups(ops.rope(rows.reshape(count, 1, width), rotation), cache)

    @property
    def _channels(self) -> int:
        """Return a token's width before pooling, which is doubled if it feeds two groups."""
        return 2 * self.width if self.overlaps else self.width

    @property
    def _matrices(self) -> list[Linear]:
        """Return the matrices of the values and the gates. A group of one token needs no gate."""
        shape = self._channels, self.config.hidden
        parts = ("kv", "gate") if self.ratio > 1 else ("kv",)
        return [Linear(f"{self.name}_{part}", shape, f"{self.source}.w{part}") for part in parts]

    @property
    def _norm(self) -> RmsNorm:
        return RmsNorm(self.config, f"{self.name}_norm", f"{self.source}.norm", self.width)


@dataclass(frozen=True)
class LightningIndexer:
    """An indexer scores the compressed rows for each query. Each family makes its own keys."""

    config: CompressedSettings

    def tensors(self) -> Iterable[TensorSpec]:
        config = self.config
        queries = config.index_heads * config.index_dim, config.query_rank
        yield TensorSpec("indexer.attn_q_b", queries, "attn.indexer.wq_b")
        weights = config.index_heads, config.hidden
        yield TensorSpec("indexer.proj", weights, "attn.indexer.weights_proj")

    def pick(
        self, ops: Ops[T], w: Scope, x: T, latent: T, picking: Picking, candidates: T | None = None
    ) -> tuple[T, T | None]:
        """Return the indices of each query's best compressed rows, and of its best blocks of rows.

        `x` is the attention's input, and `latent` is the low-rank query. The blocks are None unless
        `picking` asks for them. `candidates` limits the choice to an earlier indexer's blocks.
        """
        heads = self.config.index_heads
        width = self.config.index_dim
        queries = ops.linear(latent, w["indexer.attn_q_b"]).reshape(-1, heads, width)
        queries = ops.rope(queries, self.config.layer_rope(picking.keys.group, width))
        # The models scale these by a constant, which changes no pick.
        weights = ops.linear(x, w["indexer.proj"])
        return ops.pick_groups(queries, weights, picking, candidates)


class CompressedRows(ABC):
    """This part of a layer keeps the compressed rows up to date, and says which ones to read."""

    @abstractmethod
    def tensors(self) -> Iterable[TensorSpec]: ...

    @abstractmethod
    def caches(self) -> Mapping[str, CacheSpec]: ...

    @abstractmethod
    def __call__(self, ops: Ops[T], w: Scope, x: T, latent: T) -> tuple[GroupCache, T | None]:
        """Return the cache of compressed rows, and the indices of those that each query reads.

        The indices are None if a query reads every row. `x` is the attention's input, and `latent`
        is the low-rank query.
        """


class CompressedAttention(Block):
    def __init__(
        self, config: CompressedSettings, ratio: int, rows: CompressedRows | None, norms_heads: bool
    ) -> None:
        """Declare attention over a sliding window, and over compressed rows of `ratio` tokens.

        `rows` keeps and selects those rows. A layer with only the window has None, and a ratio of
        0. With `norms_heads`, each query head is RMS-normed.
        """
        self._config = config
        self._rows = rows
        self._norms_heads = norms_heads
        self._rope = config.layer_rope(ratio, config.head_dim)
        self._inputs = (
            Linear("attn_q_a", (config.query_rank, config.hidden), "attn.wq_a"),
            Linear("attn_kv", (config.head_dim, config.hidden), "attn.wkv"),
        )
        self._query_norm = RmsNorm(config, "attn_q_a_norm", "attn.q_norm", config.query_rank)
        self._kv_norm = RmsNorm(config, "attn_kv_a_norm", "attn.kv_norm", config.head_dim)

    def tensors(self) -> Iterable[TensorSpec]:
        config = self._config
        for part in *self._inputs, self._query_norm, self._kv_norm:
            yield from part.tensors()
        width = config.heads * config.head_dim
        groups = config.output_groups
        by_group = groups, config.output_rank, width // groups
        yield TensorSpec("attn_q_b", (width, config.query_rank), "attn.wq_b")
        yield TensorSpec("attn_sinks", (config.heads,), "attn.attn_sink")
        yield TensorSpec("attn_output_a", by_group, "attn.wo_a", lambda a: a.reshape(by_group))
        yield TensorSpec("attn_output_b", (config.hidden, groups * config.output_rank), "attn.wo_b")
        if self._rows:
            yield from self._rows.tensors()

    def caches(self) -> Mapping[str, CacheSpec]:
        window = WindowCache(1, self._config.head_dim, self._config.window)
        return {"window": window, **(self._rows.caches() if self._rows else {})}

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        """Attend to the window and any compressed rows, and project the heads group by group.

        The rotated key is also the value, so the output is rotated back by the query's position.
        """
        config = self._config
        tokens = x.shape[0]
        width = config.head_dim
        latent, kv = ops.project(x, [matrix.projection(w) for matrix in self._inputs])
        latent = self._query_norm(ops, w, latent)
        q = ops.linear(latent, w["attn_q_b"]).reshape(tokens, config.heads, width)
        if self._norms_heads:
            q = ops.rms_norm(q, config.norm_eps)
        q = ops.rope(q, self._rope)
        kv = ops.rope(self._kv_norm(ops, w, kv.reshape(tokens, 1, width)), self._rope)

        spec = AttentionSpec(w.cache("window"), width, width**-0.5, config.window, w["attn_sinks"])
        if self._rows:
            output = ops.compressed_attention(q, kv, spec, *self._rows(ops, w, x, latent))
        else:
            output = ops.attention(q, kv, None, spec)

        backward = tuple(-frequency for frequency in self._rope.inv_freq)
        output = ops.rope(output, dataclasses.replace(self._rope, inv_freq=backward))
        by_group = output.reshape(tokens, config.output_groups, -1)
        low_rank = ops.linear_by_head(by_group, w["attn_output_a"]).reshape(tokens, -1)
        return ops.linear(low_rank, w["attn_output_b"])
