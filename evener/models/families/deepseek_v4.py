"""DeepSeek V4 has compressed attention and hyper-connections. Early layers route by token id."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from evener.models.base import Block, Family, Layer, Scope, StoredFacts, TensorSpec
from evener.models.cache_spec import CacheSpec, CompressedCache
from evener.models.config import Count, Keys
from evener.models.layers.clamped_swiglu import CLAMP_KEYS, ClampSettings
from evener.models.layers.compressed_attention import (
    CompressedAttention,
    CompressedRows,
    CompressedSettings,
    Compressor,
    LightningIndexer,
)
from evener.models.layers.mhc import Mhc, MhcSettings, projection_tensors, stream_logits
from evener.models.layers.mlp import SQRT_SOFTPLUS, Mlp, Moe, MoeSettings, stored_experts
from evener.models.layers.norm import RmsNorm, final_norm
from evener.models.ops import GroupCache, Ops, Picking, Routing, T

# The two kinds of layer that compress: one picks among its rows, and one reads them all.
SPARSE_RATIO = 4
HEAVY_RATIO = 128
HONOURED = "attention.sliding_window", "hyper_connection.count", *CLAMP_KEYS
REQUIRED = {
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "n_shared_experts": 1,
    "attention_factor": 1,
}


class DeepseekSettings(MhcSettings, CompressedSettings, MoeSettings, ClampSettings):
    """DeepSeek V4 and V4.1 have these settings in common."""

    hash_layers: Annotated[Count, Keys("hash_layer_count", "num_hash_layers")] = 0

    def contradictions(self) -> Iterator[str]:
        yield from super().contradictions()
        if not (self.experts and self.shared_experts and self.gating == SQRT_SOFTPLUS):
            yield "it lacks routed experts, shared experts or their sqrtsoftplus scoring"
        if self.hash_layers >= self.layers:
            yield f"{self.hash_layers} of its {self.layers} layers would route by token id"


class DeepseekV4Config(DeepseekSettings):
    def contradictions(self) -> Iterator[str]:
        yield from super().contradictions()
        if others := set(self.compress_ratios) - {0, SPARSE_RATIO, HEAVY_RATIO}:
            yield f"it compresses by {min(others)}, and V4 only by {SPARSE_RATIO} or {HEAVY_RATIO}"

    def layer_terms(self, layer: int) -> dict[str, int]:
        """Return the fields of the planner's `LayerShape` for this layer's compressed attention."""
        is_sparse = self.compress_ratios[layer] == SPARSE_RATIO
        return self.attention_terms(layer, reads_picks=is_sparse, has_indexer=is_sparse)


def _layer(config: DeepseekV4Config, index: int) -> Layer:
    """Build layer `index`, whose compress ratio decides its kind of attention.

    The first `hash_layers` layers choose their experts by token id.
    """
    ratio = config.compress_ratios[index]
    rows = {SPARSE_RATIO: SparseRows, HEAVY_RATIO: HeavyRows}[ratio](config) if ratio else None
    attention = CompressedAttention(config, ratio, rows, norms_heads=True)
    if index < config.hash_layers:
        moe = experts(config.model_copy(update={"selection_bias": False}), HashMoe)
    else:
        moe = experts(config)
    return Layer(*connected(config, attention, moe))


def experts(config: DeepseekSettings, kind: type[Moe] = Moe) -> Moe:
    """Return a MoE block of class `kind` with its shared experts, under DeepSeek's tensor names."""
    width = config.shared_experts * config.expert_width
    matrices = "w1", "w3", "w2"
    shared = Mlp(config, width, "ffn_{}_shexp", "ffn.shared_experts", matrices)
    return kind(config, shared, "ffn", matrices, selection_bias="gate.bias")


def connected(
    config: DeepseekSettings, attention: Block, moe: Block, is_single_pass: bool = False
) -> tuple[Block, Block]:
    """Return a layer's two blocks, each normed and wrapped in a hyper-connection.

    If `is_single_pass`, each block's input is mixed by weights that the block before computed.
    """

    def norm(name: str) -> RmsNorm:
        return RmsNorm(config, name, name, config.hidden)

    return (
        Mhc(config, "attn", norm("attn_norm"), attention, is_single_pass),
        Mhc(config, "ffn", norm("ffn_norm"), moe, is_single_pass),
    )


class HeavyRows(CompressedRows):
    """Heavily compressed rows are so few that a query reads them all."""

    def __init__(self, config: DeepseekV4Config) -> None:
        """Set up the compressor that merges each `HEAVY_RATIO` tokens into one KV row."""
        names = "attn_compressor", "attn.compressor"
        self._compressor = Compressor(config, *names, HEAVY_RATIO, config.head_dim, has_bias=True)

    def tensors(self) -> Iterable[TensorSpec]:
        return self._compressor.tensors()

    def caches(self) -> Mapping[str, CacheSpec]:
        rows = CompressedCache(self._compressor.width, HEAVY_RATIO)
        return {"rows": rows, **self._compressor.caches()}

    def __call__(self, ops: Ops[T], w: Scope, x: T, latent: T) -> tuple[GroupCache, T | None]:
        """Cache the new compressed rows, and return their cache with no selection among them."""
        cache = GroupCache(w.cache("rows"), HEAVY_RATIO)
        self._compressor.store(ops, self._compressor(ops, w, x), cache)
        return cache, None


class SparseRows(CompressedRows):
    """An indexer picks among these rows, whose groups overlap. It compresses its keys alike."""

    def __init__(self, config: DeepseekV4Config) -> None:
        """Set up an indexer, and compressors that merge tokens into KV rows and indexer keys."""

        def compressor(name: str, source: str, width: int) -> Compressor:
            return Compressor(
                config, name, source, SPARSE_RATIO, width, has_bias=True, overlaps=True
            )

        self._indexer = LightningIndexer(config)
        self._compressors = {
            "rows": compressor("attn_compressor", "attn.compressor", config.head_dim),
            "index": compressor("indexer_compressor", "attn.indexer.compressor", config.index_dim),
        }

    def tensors(self) -> Iterable[TensorSpec]:
        for compressor in self._compressors.values():
            yield from compressor.tensors()
        yield from self._indexer.tensors()

    def caches(self) -> Mapping[str, CacheSpec]:
        caches: dict[str, CacheSpec] = {}
        for name, compressor in self._compressors.items():
            caches |= {name: CompressedCache(compressor.width, SPARSE_RATIO), **compressor.caches()}
        return caches

    def __call__(self, ops: Ops[T], w: Scope, x: T, latent: T) -> tuple[GroupCache, T | None]:
        """Cache the new compressed rows and the indexer's keys, and select rows for each query.

        Return the rows' cache and the selected indices. `latent` is the low-rank query.
        """
        caches = {name: GroupCache(w.cache(name), SPARSE_RATIO) for name in self._compressors}
        for name, compressor in self._compressors.items():
            compressor.store(ops, compressor(ops, w, x), caches[name])
        index = caches["index"]
        picking = Picking(index.key.layer, index, self._indexer.config.index_top_k)
        return caches["rows"], self._indexer.pick(ops, w, x, latent, picking)[0]


class HashMoe(Moe):
    """A table names each token's experts, and the router only weights them."""

    def start(self, ops: Ops[T], w: Scope, x: T, router_logits: T) -> Callable[[], T]:
        """Start the experts that a table lists for each token's id, weighted by the router.

        Return a function that gives their weighted sum.
        """
        config = self.config
        # The named experts alone then have scores. One that is named twice counts twice.
        times_named = ops.tally(w["ffn_gate_tid2eid"], config.experts)
        scores = ops.sqrt(ops.softplus(router_logits)) * times_named
        routing = Routing(config.top_k, "given", None, config.norm_topk, config.routed_scale or 1.0)
        assert w.layer is not None
        return ops.moe(x, scores, stored_experts(config, w.tensors, w.layer), routing)


def _hash_tables(config: DeepseekV4Config) -> Iterable[TensorSpec]:
    """Yield the table of each token's experts, for each layer that routes by token id."""
    shape = config.vocabulary, config.top_k
    for index in range(config.hash_layers):
        yield TensorSpec(f"blk.{index}.ffn_gate_tid2eid", shape, f"layers.{index}.ffn.gate.tid2eid")


@dataclass(frozen=True)
class HeadMixer(Block):
    """This block weights and sums the streams as a hyper-connection does, and norms the sum."""

    config: DeepseekV4Config

    def tensors(self) -> Iterable[TensorSpec]:
        """Yield the weights that merge the residual streams for the head, and the last norm's."""
        streams = self.config.streams
        yield from projection_tensors(self.config, "output_hc", "hc_head", logits=streams, scales=1)
        yield from final_norm(self.config).tensors()

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        """Sum the residual streams `x` by learnt sigmoid weights, and apply the final norm."""
        logits = stream_logits(self.config, ops, w, x, "output_hc")
        gates = logits * ops.values(w["output_hc_scale"]) + ops.values(w["output_hc_base"])
        weights = ops.sigmoid(gates) + ops.constant(self.config.stream_eps, 1)
        return final_norm(self.config)(ops, w, ops.collapse_streams(x, weights))


def derive(values: Mapping[str, Any], stored: StoredFacts | None) -> dict[str, Any]:
    """Derive settings from a config.json, as DeepSeek publishes it or as transformers saves it.

    transformers nests RoPE settings under "main" and "compress", and lists the layers' types.
    """
    derived: dict[str, Any] = {"gating": SQRT_SOFTPLUS, "selection_bias": True}
    if "compress" in values:
        derived |= values["compress"]
        derived["compress_rope_theta"] = derived["rope_theta"]
        derived["rope_theta"] = values["main"]["rope_theta"]
    if "rotary_dim" not in values:
        derived["rotary_dim"] = values["qk_rope_head_dim"]
    if kinds := values.get("layer_types"):
        ratios = {"sliding_attention": 0} | values["compress_rates"]
        derived["compress_ratios"] = [ratios[kind] for kind in kinds]
    if kinds := values.get("mlp_layer_types"):
        derived["num_hash_layers"] = kinds.count("hash_moe")
    return derived


FAMILY = Family(
    "deepseek_v4",
    "deepseek4",
    _layer,
    HeadMixer,
    config=DeepseekV4Config,
    tables=_hash_tables,
    required=REQUIRED,
    honours=HONOURED,
    derive=derive,
)
