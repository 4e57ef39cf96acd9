"""Qwen3.8-Flash-Next has delta nets, sparse attention, hyper-connections and n-gram embeddings.

The residual is [tokens, streams, hidden]. Each block reads a mix of the streams and adds to all.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Generic, Literal, Self

import numpy as np

from evener.errors import InputError
from evener.models.base import (
    Block,
    DraftLayer,
    Family,
    Layer,
    Scope,
    StoredFacts,
    TensorSpec,
    plus_one,
)
from evener.models.cache_spec import CacheSpec, ConvState
from evener.models.config import Config, Count, Keys, Sizes
from evener.models.layers.attention import SparseAttention, SparseAttentionSettings
from evener.models.layers.delta_net import DeltaNet, DeltaNetSettings, hybrid_settings
from evener.models.layers.draft import DraftInput, attending, qwen_draft
from evener.models.layers.mlp import GatedSharedMoe, MoeSettings
from evener.models.layers.norm import RmsNorm
from evener.models.ops import Lookup, Ops, T, TokenIds, Weight
from evener.models.roles import NGRAM_TABLE, TensorTable

MAX_INJECTION = 2.0  # times a block's output, which is the most that a stream takes

_TABLE = "ple.ple_embedding.ngram_embedding"
_IMAGE_PAD = "<|image_pad|>"


class StreamMixerSettings(Config):
    stream_rank: Annotated[Count, Keys("hyper_connection.low_rank", "hc_lowrank")] = 0


class NgramSettings(Config):
    ngram_layers: Annotated[Sizes, Keys("ple.layers")] = ()
    ngram_size: Annotated[Count, Keys("ple.ngram_size", "ngram_size")] = 0
    ngram_taps: Annotated[Count, Keys("ple.conv_kernel", "ple_conv_kernel_size")] = 0
    ngram_break: Annotated[Count, Keys("ple.eos_token_id")] = 0  # no n-gram reaches past this token
    ngram_width: Annotated[Count, Keys("embedding_length_per_layer_input")] = 0  # of a table row
    ngram_rows: Annotated[Count, Keys("ple.rows")] = 0
    ngram_multipliers: Annotated[Sizes, Keys("ple.layer_multipliers")] = ()
    ngram_offsets: Annotated[Sizes, Keys("ple.head_offsets")] = ()  # each head's first row
    ngram_moduli: Annotated[Sizes, Keys("ple.head_vocab_sizes")] = ()
    # The hash reads this id for each token of an image. The default is transformers'.
    image_token: Annotated[Count, Keys("ple.image_token_id", "image_token_id")] = 248_056

    def contradictions(self) -> Iterator[str]:
        yield from super().contradictions()
        ends = map(sum, zip(self.ngram_offsets, self.ngram_moduli, strict=False))
        if 0 in self.ngram_moduli or max(ends, default=0) > self.ngram_rows:
            yield f"its n-gram heads do not fit their table of {self.ngram_rows} rows"

    @classmethod
    def from_tensors(cls, table: TensorTable) -> dict[str, Any]:
        """Add the config field `ngram_rows`: the length of the GGUF's n-gram table, or 0."""
        ngrams = table.tensors.get(NGRAM_TABLE)
        return super().from_tensors(table) | {"ngram_rows": ngrams.shape[0] if ngrams else 0}

    @classmethod
    def from_gguf(
        cls,
        metadata: Mapping[str, Any],
        found: Mapping[str, Any],
        defaults: Callable[[Self], Mapping[str, Any]],
        source: str,
    ) -> Self:
        """Build the config as the base class does, and find the image token if no key states it.

        An older file lacks that token's id, so it is looked up in the vocabulary.
        """
        config = super().from_gguf(metadata, found, defaults, source)
        tokens = metadata.get("tokenizer.ggml.tokens", ())
        if "image_token" in config.model_fields_set or _IMAGE_PAD not in tokens:
            return config
        return config.model_copy(update={"image_token": tokens.index(_IMAGE_PAD)})


class Qwen4ExpConfig(
    NgramSettings, StreamMixerSettings, DeltaNetSettings, SparseAttentionSettings, MoeSettings
):
    # GGUF has no key for this, so llama.cpp always takes the sigmoid.
    output_gate: Annotated[
        Literal["silu", "sigmoid"], Keys("ssm.output_gate", "output_gate_type")
    ] = "sigmoid"


def _layer(config: Qwen4ExpConfig, index: int) -> Layer:
    """Return layer `index`: a delta net or sparse attention, and then experts.

    Each is wrapped in a hyper-connection. Some layers first add n-gram embeddings.
    """
    mixer: Block
    if config.is_recurrent(index):
        mixer = DeltaNet(config, tiled=True, output_gate=config.output_gate)
    else:
        mixer = SparseAttention(config)
    experts = GatedSharedMoe(config)
    return Layer(
        *([NgramEmbedding(config)] if index in config.ngram_layers else []),
        HyperConnection(StreamMixer(config, "hc_attn", "attn_hyper_connection"), mixer),
        HyperConnection(StreamMixer(config, "hc_ffn", "mlp_hyper_connection"), experts),
    )


def _stream_norm(config: Config, name: str, source: str, scale: float = 1.0) -> RmsNorm:
    """Return an RMS norm with separate weights for each residual stream, multiplied by `scale`.

    `name` is its GGUF name, and `source` its name in transformers.
    """
    return RmsNorm(config, name, source, config.hidden, plus_one, config.streams, scale)


@dataclass(frozen=True)
class MixWeights(Generic[T]):
    norm: T  # [streams, hidden]
    norm_eps: float
    down: Weight
    up: Weight


def hyper_connection(
    ops: Ops[T], streams: T, weights: MixWeights[T], inject: Weight, block: Callable[[T], T]
) -> T:
    """Run `block` on a mix of the residual `streams`, and add its output to each of them.

    `weights` make the mix. The matrix `inject` gives each stream's gate on the output.
    """
    normed = _norm_streams(ops, streams, weights)
    gates = ops.linear(normed.reshape(streams.shape[0], -1), inject)
    output = block(_mix_streams(ops, normed, weights))
    return ops.add_to_streams(streams, output, gates, MAX_INJECTION)


def _norm_streams(ops: Ops[T], streams: T, weights: MixWeights[T]) -> T:
    return ops.rms_norm(streams, weights.norm_eps) * weights.norm


def _mix_streams(ops: Ops[T], normed: T, weights: MixWeights[T]) -> T:
    """Sum the `normed` residual streams into one, each value behind a low-rank sigmoid gate."""
    low_rank = ops.linear(normed.reshape(normed.shape[0], -1), weights.down)
    gates = ops.linear(ops.silu(low_rank), weights.up)
    return ops.mix_streams(normed, gates.reshape(*normed.shape))


class StreamMixer(Block):
    """This block norms each stream and averages them, behind a low-rank gate on each value."""

    def __init__(self, config: StreamMixerSettings, name: str, source: str) -> None:
        """`name` starts the names of the block's tensors in GGUF, and `source` in transformers."""
        self.config = config
        self.name = name
        self.source = source
        # The average and both kinds of gate divide by the number of streams, so the norm does that.
        self.norm = _stream_norm(config, f"{name}_norm", f"{source}.hc_norm", 1 / config.streams)

    def tensors(self) -> Iterable[TensorSpec]:
        wide = self.config.streams * self.config.hidden
        rank = self.config.stream_rank
        yield from self.norm.tensors()
        yield TensorSpec(f"{self.name}_down", (rank, wide), f"{self.source}.input_mix_weight_down")
        yield TensorSpec(f"{self.name}_up", (wide, rank), f"{self.source}.input_mix_weight_up")

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        """Normalise the parallel residual streams in `x`, and mix them into one block input."""
        weights = self.weights(ops, w)
        return _mix_streams(ops, _norm_streams(ops, x, weights), weights)

    def weights(self, ops: Ops[T], w: Scope) -> MixWeights[T]:
        norm = ops.values(w[self.norm.name], self.norm.groups, self.norm.width)
        return MixWeights(norm, self.config.norm_eps, w[f"{self.name}_down"], w[f"{self.name}_up"])


@dataclass(frozen=True)
class HyperConnection(Block):
    """In place of a residual connection, each stream takes 0 to 2 times the block's output."""

    mixer: StreamMixer
    block: Block

    def tensors(self) -> Iterable[TensorSpec]:
        mixer = self.mixer
        config = self.mixer.config
        shape = config.streams, config.streams * config.hidden
        yield from mixer.tensors()
        yield TensorSpec(f"{mixer.name}_inject", shape, f"{mixer.source}.block_inject_weight")
        yield from self.block.tensors()

    def caches(self) -> Mapping[str, CacheSpec]:
        return self.block.caches()

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        """Run the block on a mix of the residual streams `x`, and add its gated output to each."""
        weights = self.mixer.weights(ops, w)
        inject = w[f"{self.mixer.name}_inject"]
        return ops.fused(hyper_connection)(ops, x, weights, inject, partial(self.block, ops, w))


class NgramEmbedding(Block):
    """Hashes of the last few tokens pick rows of a table, which each stream takes by a gate."""

    def __init__(self, config: NgramSettings) -> None:
        self._config = config
        self._norms = [
            _stream_norm(config, f"ple_norm_{part}", f"ple.norm_{part}")
            for part in ("key", "query", "conv")
        ]

    def tensors(self) -> Iterable[TensorSpec]:
        config = self._config
        wide = self._config.streams * self._config.hidden
        looked_up = len(config.ngram_moduli) * config.ngram_width
        yield TensorSpec("ple_key", (wide, looked_up), "ple.key_proj")
        yield TensorSpec("ple_value", (config.hidden, looked_up), "ple.value_proj")
        yield TensorSpec(
            "ple_conv1d", (wide, config.ngram_taps), "ple.conv1d", lambda taps: taps[:, 0]
        )
        for norm in self._norms:
            yield from norm.tensors()

    def caches(self) -> Mapping[str, CacheSpec]:
        """Keep as many past inputs as the dilated convolution reaches back."""
        config = self._config
        reach = (config.ngram_taps - 1) * config.ngram_size
        return {"ngram_conv": ConvState(reach, config.streams * config.hidden)}

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        """Add a projection of each token's n-gram embeddings to the residual streams `x`.

        Each stream takes it through a sigmoid gate, by how well the stream matches its own key. A
        dilated causal convolution of the gated values is added too.
        """
        config = self._config
        tokens, _, hidden = x.shape
        key_norm, query_norm, conv_norm = self._norms
        heads = len(config.ngram_moduli)
        lookup = Lookup(config.ngram_size - 1, heads, self._hash, config.image_token)
        rows = ops.embedding(w.tensors[NGRAM_TABLE], lookup)

        key = key_norm(ops, w, ops.linear(rows, w["ple_key"]).reshape(*x.shape))
        match = ops.sum(key * query_norm(ops, w, x)) * hidden**-0.5
        value = ops.linear(rows, w["ple_value"]).reshape(tokens, 1, hidden)
        added = ops.expand(value, *x.shape) * ops.sigmoid(ops.signed_sqrt(match, 1e-6))

        normed = conv_norm(ops, w, added).reshape(tokens, -1)
        taps = ops.values(w["ple_conv1d"])
        filtered = ops.causal_conv(normed, taps, w.cache("ngram_conv"), config.ngram_size)
        return ops.silu(filtered).reshape(*x.shape) + added + x

    def _hash(self, recent: TokenIds) -> TokenIds:
        """Return the table rows, [tokens, heads], that each token's n-grams hash to.

        `recent` has each token's id and those before it, newest first, with -1 before the start. No
        n-gram reaches back past the start or the token `ngram_break`. Each length of n-gram, from 2
        up, has its own heads.
        """
        config = self._config
        earlier = recent[:, 1:]
        is_cut = np.logical_or.accumulate((earlier < 0) | (earlier == config.ngram_break), axis=1)
        ids = np.column_stack([recent[:, 0], np.where(is_cut, config.ngram_break, earlier)])
        hashes = np.bitwise_xor.accumulate(ids * config.ngram_multipliers, axis=1)[:, 1:, None]
        moduli = np.reshape(config.ngram_moduli, (config.ngram_size - 1, -1))
        return np.asarray((hashes % moduli).reshape(len(recent), -1) + config.ngram_offsets)


def _tables(config: NgramSettings) -> Iterable[TensorSpec]:
    """Yield the n-gram table, which transformers stores in shards or whole."""
    for index in config.ngram_layers:
        shape = (config.ngram_rows, config.ngram_width)
        table = f"layers.{index}.{_TABLE}"
        whole = TensorSpec("per_layer_token_embd", shape, table)
        yield TensorSpec(whole.name, shape, table + ".shard_{}", otherwise=whole)


def _derive(values: Mapping[str, Any], stored: StoredFacts | None) -> dict[str, Any]:
    """Derive the delta net's, the indexer's and the n-grams' settings from a config.json.

    The hash's constants are tensors, which `stored` reads. Without it, the sizes are estimates that
    serve for planning only.
    """
    derived = hybrid_settings(values, stored)
    derived["output_gate_type"] = values.get("output_gate_type") or "silu"
    derived["index_groups"] = [values["indexer_compress_ratio"]] * values["num_hidden_layers"]
    if not values.get("ple_layer_ids"):
        return derived
    ngram_layer, *others = values["ple_layer_ids"]  # counted from 1
    if others:
        raise InputError(
            f"ple_layer_ids names {1 + len(others)} n-gram layers. Evener runs models with one, "
            "since GGUF has room for one table."
        )
    heads = (values["ngram_size"] - 1) * values["heads_per_ngram"]
    eos = values["eos_token_id"]
    derived |= {
        "ngram_layers": [ngram_layer - 1],
        "ngram_break": eos[0] if isinstance(eos, list) else eos,
        "ngram_width": (values.get("ple_embed_dim") or values["hidden_size"]) // heads,
        # Near enough for planning. The real sizes are the primes that follow.
        "ngram_moduli": [values["ngram_vocab_size_base"]] * heads,
        "ngram_rows": values["ngram_vocab_size_base"] * heads,
    }
    if stored:
        hashes = f"model.layers.{ngram_layer - 1}.ple.ple_embedding."
        derived |= {
            "ngram_multipliers": stored.integers(hashes + "layer_multipliers"),
            "ngram_offsets": stored.integers(hashes + "ngram_heads_offsets"),
            "ngram_moduli": stored.integers(hashes + "ngram_heads_vocab_sizes"),
            "ngram_rows": stored.rows(f"model.layers.{ngram_layer - 1}.{_TABLE}"),
        }
    return derived


def _draft(config: Qwen4ExpConfig) -> DraftLayer:
    """Build the draft (MTP) layer, which reads the residual streams before they are mixed."""
    sources = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc_embedding", "fc_hidden"
    mixer = StreamMixer(config, "nextn.hc_head", "hyper_connection_mixer")
    layer = _layer(attending(config), config.layers)
    return qwen_draft(layer, DraftInput(config, sources, plus_one), mixer, reads_normed=False)


FAMILY = Family(
    "qwen4_exp",
    "qwen4exp",
    _layer,
    lambda config: StreamMixer(config, "output_hc", "hyper_connection_mixer"),
    Qwen4ExpConfig,
    tables=_tables,
    honours=("hyper_connection.count", "embedding_length_per_layer_input"),
    defaults=lambda config: {"mrope_sections": (11, 11, 10)},
    derive=_derive,
    draft=_draft,
)
