"""GLM-5.3-Flash joins KDA and sparse latent attention, without a rope, by hyper-connections.

Its draft layer has a plain residual, and reads the state after the final norm.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import PositiveFloat

from evener.errors import InputError
from evener.models.base import Block, DraftLayer, Family, Layer, Scope, StoredFacts, TensorSpec
from evener.models.cache_spec import CacheSpec, IndexCache, PoolState
from evener.models.config import Keys, Size
from evener.models.families.glm4_moe import draft_around
from evener.models.layers.clamped_swiglu import CLAMP_KEYS, ClampSettings
from evener.models.layers.kda import Kda, KdaSettings
from evener.models.layers.latent_attention import LatentAttention, LatentSettings
from evener.models.layers.linear import Linear
from evener.models.layers.mhc import Mhc, MhcSettings
from evener.models.layers.mlp import (
    Moe,
    MoeSettings,
    sigmoid_routing,
    ungated_shared_experts,
    unless_dense,
)
from evener.models.layers.norm import RmsNorm, final_norm, pre_norm_layer
from evener.models.ops import Indexer, Ops, Pooling, T

_INDEXER = "self_attn.indexer"
_MIN_LOG_DECAY = -5.0  # where a config states no bound


class PooledIndexSettings(LatentSettings):
    """A query reads the `index_budget` tokens of the best groups, and its own unfinished group."""

    index_heads: Annotated[Size, Keys("attention.indexer.head_count", "index_n_heads")]
    index_dim: Annotated[Size, Keys("attention.indexer.key_length", "index_head_dim")]
    index_budget: Annotated[Size, Keys("attention.indexer.top_k", "index_topk")]
    index_group: Annotated[Size, Keys("attention.indexer.kpool", "index_kpool")]  # tokens
    index_norm_eps: Annotated[PositiveFloat, Keys("attention.layer_norm_epsilon")] = 1e-6
    # False for a layer that reads what the last indexer picked.
    has_own_indexer: Annotated[tuple[bool, ...], Keys("attention.indexer.types")] = ()

    def contradictions(self) -> Iterator[str]:
        yield from super().contradictions()
        if not self.query_rank:
            yield "its indexer reads low-rank queries, and it does not state their rank"
        # KV caches are padded to multiples of 256 tokens, which must hold whole groups.
        if 256 % self.index_group or self.index_budget % self.index_group:
            yield (
                f"its indexer's groups of {self.index_group} tokens do not divide both 256 and "
                f"its budget of {self.index_budget}"
            )


class Glm5NextConfig(MhcSettings, KdaSettings, PooledIndexSettings, ClampSettings, MoeSettings):
    def contradictions(self) -> Iterator[str]:
        yield from super().contradictions()
        for layer, has_own in enumerate(self.has_own_indexer):
            if not (has_own or self.is_recurrent(layer)):
                yield f"its layer {layer} shares another's indexer, which Evener cannot run"


def _layer(config: Glm5NextConfig, index: int) -> Layer:
    """Return layer `index`: linear (KDA) or sparse attention, and then experts or a dense MLP.

    Each block is wrapped in a hyper-connection (mHC), which mixes the residual streams.
    """

    def norm(name: str, source: str) -> RmsNorm:
        return RmsNorm(config, name, source, config.hidden)

    mixer = Kda(config) if config.is_recurrent(index) else IndexedAttention(config)
    feed_forward = unless_dense(config, index, _experts(config))
    return Layer(
        Mhc(config, "attn", norm("attn_norm", "input_layernorm"), mixer),
        Mhc(config, "ffn", norm("ffn_norm", "post_attention_layernorm"), feed_forward),
    )


def _experts(config: MoeSettings) -> Moe:
    return Moe(config, ungated_shared_experts(config))


class IndexedAttention(LatentAttention):
    """A group's key in the indexer is its tokens' keys, pooled by a learnt softmax."""

    config: PooledIndexSettings

    def __init__(self, config: PooledIndexSettings) -> None:
        """Add the indexer's projections to MLA's: its keys, pooling gates, weights and queries."""
        super().__init__(config)
        key_shape = config.index_dim, config.hidden
        self.inputs += [
            Linear("indexer.attn_k", key_shape, f"{_INDEXER}.wk"),
            Linear("indexer_compressor_gate", key_shape, f"{_INDEXER}.index_kpool_compress_gate"),
            Linear("indexer.proj", (config.index_heads, config.hidden), f"{_INDEXER}.weights_proj"),
        ]
        query_shape = config.index_heads * config.index_dim, config.query_rank
        self.query_expansions.append(Linear("indexer.attn_q_b", query_shape, f"{_INDEXER}.wq_b"))

    def tensors(self) -> Iterable[TensorSpec]:
        width = self.config.index_dim
        yield from super().tensors()
        yield TensorSpec("indexer.k_norm", (width,), f"{_INDEXER}.k_norm")
        yield TensorSpec("indexer.k_norm.bias", (width,), f"{_INDEXER}.k_norm.bias")
        by_position = self.config.index_group, width
        source = f"{_INDEXER}.index_kpool_compress_ape"
        yield TensorSpec("indexer_compressor_ape", by_position, source)

    def caches(self) -> Mapping[str, CacheSpec]:
        """Add the indexer's key for each group of tokens, and the keys and gates not yet pooled."""
        config = self.config
        return {
            **super().caches(),
            "index": IndexCache(config.index_dim, config.index_group),
            "index_pool": PoolState(config.index_group, 2 * config.index_dim),
        }

    def _indexer(self, ops: Ops[T], w: Scope, projected: Sequence[T]) -> Indexer[T]:
        """Return the queries and pooled keys by which the indexer scores each group of tokens.

        `projected` has the results of the projections that `__init__` added. The published model
        also scales all scores alike, which is left out since it changes no selection.
        """
        config = self.config
        keys, gates, head_weights, queries = projected
        keys = ops.layer_norm(keys, config.index_norm_eps) * ops.values(w["indexer.k_norm"])
        keys = keys + ops.values(w["indexer.k_norm.bias"])
        pooling = Pooling(w.cache("index_pool"), config.index_group, w["indexer_compressor_ape"])
        return Indexer(
            queries.reshape(-1, config.index_heads, config.index_dim),
            ops.pool_groups(keys, gates, pooling),
            w.cache("index"),
            config.index_group,
            config.index_budget,
            head_weights,
            is_pooled=True,
        )


@dataclass(frozen=True)
class NormedMean(Block):
    """This block averages the residual streams for the head."""

    norm: RmsNorm

    def tensors(self) -> Iterable[TensorSpec]:
        return self.norm.tensors()

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        """Return the normalised mean of the residual streams in `x`, [tokens, streams, hidden]."""
        tokens, streams, _ = x.shape
        weights = ops.expand(ops.constant(1 / streams, 1, streams), tokens, streams)
        return self.norm(ops, w, ops.collapse_streams(x, weights))


def _draft(config: Glm5NextConfig) -> DraftLayer:
    """Build the draft layer, which has a plain residual in place of hyper-connections."""
    plain = config.model_copy(update={"streams": 1})
    return draft_around(plain, pre_norm_layer(plain, IndexedAttention(plain), _experts(plain)))


def _derive(values: Mapping[str, Any], stored: StoredFacts | None) -> dict[str, Any]:
    """Derive settings from a config.json, which may nest KDA's under `linear_attn_config`."""
    kda = values.get("linear_attn_config") or {}
    heads = kda.get("num_heads") or values["linear_num_heads"]
    if heads != values["num_attention_heads"]:
        raise InputError(
            f"The model has {heads} recurrent heads and {values['num_attention_heads']} that "
            "attend. Evener runs it with one number, since GGUF has room for one."
        )
    min_log_decay = kda.get("gate_lower_bound", values.get("linear_lower_bound", _MIN_LOG_DECAY))
    if min_log_decay is None and kda and kda.get("safe_gate", True):
        min_log_decay = _MIN_LOG_DECAY
    return sigmoid_routing(values, stored) | {
        "recurrent_layers": [kind == "linear_attention" for kind in values["layer_types"]],
        "linear_head_dim": kda.get("head_dim") or values["linear_head_dim"],
        "linear_conv_kernel_dim": kda.get("short_conv_kernel_size")
        or values["linear_conv_kernel_dim"],
        "linear_lower_bound": min_log_decay,
        "has_own_indexer": [kind == "full" for kind in values.get("indexer_types") or ()],
        "num_key_value_heads": 1,
        "head_dim": values["kv_lora_rank"],
        "rotary_dim": 0,
        "expanded_key_dim": values["qk_nope_head_dim"],
    }


FAMILY = Family(
    "glm5_next",
    "glm5-next",
    _layer,
    lambda config: NormedMean(final_norm(config)),
    Glm5NextConfig,
    required={
        "qk_rope_head_dim": 0,
        "index_kpool_always_select_tail": True,
        "index_topk_freq": 1,
        "index_topk_pattern": None,
        "scoring_func": "sigmoid",
        "mhc": True,
    },
    honours=("attention.kv_lora_rank", "hyper_connection.count", *CLAMP_KEYS),
    defaults=lambda config: {"norm_topk": False},
    derive=_derive,
    draft=_draft,
)
