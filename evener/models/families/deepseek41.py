"""DeepSeek V4.1 adds shared caches and key selections, Engram and single-pass streams to V4.

A layer that compresses reads the rows of the latest KV source, as the latest index source picked
them. Indexers after the candidate source pick only within the blocks that it named.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from evener.errors import InputError
from evener.models.base import Block, Family, Layer, Scope, StoredFacts, TensorSpec
from evener.models.cache_spec import CacheKey, CacheSpec, CompressedCache
from evener.models.config import Count, Keys, Sizes
from evener.models.families import deepseek_v4
from evener.models.families.deepseek_v4 import DeepseekSettings, connected, experts
from evener.models.layers.compressed_attention import (
    CompressedAttention,
    CompressedRows,
    Compressor,
    LightningIndexer,
)
from evener.models.layers.engram import Engram, EngramSettings, engram_table
from evener.models.layers.linear import Linear
from evener.models.layers.mhc import CARRIED_PRE, collapse_by_carried_pre
from evener.models.layers.norm import RmsNorm, final_norm
from evener.models.ops import GroupCache, Ops, Picking, T

_KV_SOURCES = "attention.kv_source_layers"
_INDEX_SOURCES = "attention.indexer.source_layers"
_CANDIDATE_SOURCE = "attention.indexer.candidate_source_layer"


class Deepseek41Config(DeepseekSettings, EngramSettings):
    kv_sources: Annotated[Sizes, Keys(_KV_SOURCES, "kv_source_layer_ids")] = ()
    index_sources: Annotated[Sizes, Keys(_INDEX_SOURCES, "index_source_layer_ids")] = ()
    candidate_source: Annotated[int, Keys(_CANDIDATE_SOURCE, "candidate_source_layer_id")] = -1
    candidate_blocks: Annotated[
        Count, Keys("attention.indexer.candidate_top_k_blocks", "candidate_topk_blocks")
    ] = 0
    candidate_block: Annotated[  # rows
        Count, Keys("attention.indexer.candidate_block_size", "candidate_block_size")
    ] = 0

    @property
    def carried(self) -> dict[str, int]:
        """Return the width, by name, of each value that a token takes from layer to layer.

        They are the next block's weights for the residual streams, the indices of the selected
        compressed rows, and those of any candidate blocks that later indexers select within.
        """
        widths = {CARRIED_PRE: self.streams, "picks": self.index_top_k}
        if self.candidate_source >= 0:
            widths["candidates"] = self.candidate_blocks
        return widths

    def layer_terms(self, layer: int) -> dict[str, int]:
        """Return the fields of the planner's `LayerShape` for this layer's compressed attention.

        `shares_cache` says that this layer or a later one reads a cache from before this layer, so
        that no stage can start here.
        """
        has_indexer = layer in self.index_sources
        terms = self.attention_terms(layer, reads_picks=True, has_indexer=has_indexer)
        readers = (n for n, ratio in enumerate(self.compress_ratios[: self.layers]) if ratio)
        shares = any(_latest(self.kv_sources, n) < layer <= n for n in readers)
        return terms | {"shares_cache": shares}

    def contradictions(self) -> Iterator[str]:
        """Yield an error message for each conflict in how the layers share their compressed KV.

        A KV source is a layer that writes the compressed rows for those after it, and an index
        source selects rows for them. The candidate source narrows what later indexers may select.
        """
        yield from super().contradictions()
        ratios = self.compress_ratios[: self.layers]
        if self.hash_layers or max(ratios) > 2:
            yield "V4.1 neither routes by token id nor compresses by more than 2"
        compressing = {layer for layer, ratio in enumerate(ratios) if ratio}
        if not {*self.kv_sources} <= {*self.index_sources} <= compressing:
            yield "its KV sources must be index sources, and those must be layers that compress"
        for layer in sorted(compressing):
            source = _latest(self.kv_sources, layer)
            if source < 0 or ratios[source] != ratios[layer]:
                yield f"its layer {layer} has no KV source that compresses by {ratios[layer]}"
        if (source := self.candidate_source) < 0:
            return
        later = {ratios[layer] for layer in self.index_sources if layer >= source}
        if source not in self.index_sources or len(later) > 1:
            yield "its candidate source must be an index source with the later ones' ratio"
        block = self.candidate_block
        # KV caches are padded to multiples of 256 tokens, which must hold whole blocks.
        if not block or 256 % (block * ratios[source]):
            yield f"its candidate blocks of {block} rows do not divide 256 tokens"
        # The newest block is always a candidate, and may have only one row.
        if (self.candidate_blocks - 1) * block + 1 < self.index_top_k:
            yield f"its {self.candidate_blocks} candidate blocks hold too few rows to pick from"

    def to_gguf(self) -> dict[str, Any]:
        """Return the GGUF metadata, with the source layers typed so as to be written as int32."""
        typed = {
            _KV_SOURCES: list(self.kv_sources),
            _INDEX_SOURCES: list(self.index_sources),
            _CANDIDATE_SOURCE: np.int32(self.candidate_source),
        }
        return super().to_gguf() | {
            f"{self.architecture}.{key}": value for key, value in typed.items()
        }


def _latest(sources: Iterable[int], layer: int) -> int:
    """Return the last of these source layers at or before `layer`, or -1 if there is none."""
    return max((source for source in sources if source <= layer), default=-1)


def _layer(config: Deepseek41Config, index: int) -> Layer:
    """Return layer `index`: attention over a window and any compressed KV, and then experts.

    Some layers first add Engram's n-gram embeddings. Hyper-connections join the blocks.
    """
    ratio = config.compress_ratios[index]
    rows = SharedRows(config, index) if ratio else None
    attention = CompressedAttention(config, ratio, rows, norms_heads=False)
    renormalises = config.norm_topk and config.top_k > 1  # a lone expert keeps its score
    moe = experts(config.model_copy(update={"norm_topk": renormalises}))
    return Layer(
        *([Engram(config, index)] if index in config.engram_layers else []),
        *connected(config, attention, moe, is_single_pass=True),
    )


class SharedRows(CompressedRows):
    """A layer reads its KV source's rows. That source also makes the indexers' keys.

    It makes them from its rows before those are rotated.
    """

    def __init__(self, config: Deepseek41Config, layer: int) -> None:
        """Declare the parts that make and select compressed rows, of which a layer may use none.

        `_source` is the layer whose cache this one reads, which may be itself. The empty strings
        stand for transformers names, since this family runs from GGUF only.
        """
        self._config = config
        self._layer = layer
        self._ratio = config.compress_ratios[layer]
        self._source = _latest(config.kv_sources, layer)
        self._compressor = Compressor(config, "attn_compressor", "", self._ratio, config.head_dim)
        self._index_keys = Linear("indexer.attn_k", (config.index_dim, config.head_dim), "")
        self._index_norm = RmsNorm(config, "indexer.k_norm", "", config.index_dim)
        self._indexer = LightningIndexer(config) if layer in config.index_sources else None

    def tensors(self) -> Iterable[TensorSpec]:
        """Yield the compressor's weights if this layer writes the shared KV, and any indexer's."""
        if self._layer == self._source:
            for part in self._compressor, self._index_keys, self._index_norm:
                yield from part.tensors()
        if self._indexer:
            yield from self._indexer.tensors()

    def caches(self) -> Mapping[str, CacheSpec]:
        """Return the caches of compressed rows and indexer keys, which only a KV source has."""
        if self._layer != self._source:
            return {}
        return {
            "rows": CompressedCache(self._config.head_dim, self._ratio),
            "index": CompressedCache(self._config.index_dim, self._ratio),
            **self._compressor.caches(),
        }

    def __call__(self, ops: Ops[T], w: Scope, x: T, latent: T) -> tuple[GroupCache, T | None]:
        """Return the cache of compressed rows, and the indices of those that each query reads.

        Only a KV source writes rows, and only a layer with an indexer selects anew. The others
        reuse an earlier layer's selection, which `ops.carried` brings them. `x` is the attention's
        input, and `latent` is the low-rank query.
        """
        rows = GroupCache(CacheKey(self._source, "rows"), self._ratio)
        index = GroupCache(CacheKey(self._source, "index"), self._ratio)
        if self._layer == self._source:
            new_rows = self._compressor(ops, w, x)
            keys = self._index_norm(ops, w, self._index_keys(ops, w, new_rows))
            self._compressor.store(ops, new_rows, rows)
            self._compressor.store(ops, keys, index)
        if self._indexer:
            config = self._config
            is_after_candidates = 0 <= config.candidate_source < self._layer
            within = ops.carried["candidates"] if is_after_candidates else None
            blocks = config.candidate_blocks if self._layer == config.candidate_source else 0
            picking = Picking(
                self._layer, index, config.index_top_k, config.candidate_block, blocks
            )
            ops.carried["picks"], candidates = self._indexer.pick(
                ops, w, x, latent, picking, within
            )
            if candidates is not None:
                ops.carried["candidates"] = candidates
        return rows, ops.carried["picks"]


@dataclass(frozen=True)
class HeadMixer(Block):
    """This block sums the streams by the last hyper-connection's input weights, and norms that."""

    config: Deepseek41Config

    def tensors(self) -> Iterable[TensorSpec]:
        return final_norm(self.config).tensors()

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        """Sum the residual streams `x` by the last hyper-connection's weights, and norm the sum."""
        return final_norm(self.config)(ops, w, collapse_by_carried_pre(ops, x))


def _derive(values: Mapping[str, Any], stored: StoredFacts | None) -> dict[str, Any]:
    """Derive settings from a config.json, with stand-ins for Engram's hash constants.

    The real constants are in no config or tensor, so the result serves for planning only. `stored`
    is given when the safetensors are to be run, which is therefore refused.
    """
    if stored:
        raise InputError("Evener runs DeepSeek V4.1 from a GGUF, and not from its safetensors.")
    derived = deepseek_v4.derive(values, stored)
    if not (layers := values.get("engram_layer_ids")):
        return derived
    size = values["engram_max_ngram_size"]
    heads = len(layers) * (size - 1) * values["engram_n_heads"]
    modulus = values["engram_vocab_size"]  # the real ones are the primes that follow
    return derived | {
        "engram_layers": layers,
        "engram_size": size,
        "engram_heads": values["engram_n_heads"],
        "engram_width": values["engram_head_dim"],
        "engram_rows": heads * modulus,
        "engram_moduli": [modulus] * heads,
        "engram_offsets": range(0, heads * modulus, modulus),
        "engram_multipliers": [1] * (len(layers) * size),
        "engram_token_map": range(values["vocab_size"]),
    }


FAMILY = Family(
    "deepseek_v41",
    "deepseek41",
    _layer,
    HeadMixer,
    config=Deepseek41Config,
    tables=engram_table,
    required=deepseek_v4.REQUIRED,
    honours=(*deepseek_v4.HONOURED, "embedding_length_per_layer_input"),
    derive=_derive,
)
