"""Grouped-query attention has rotary positions, and is dense, windowed or sparse."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from evener.models.base import Block, Rearrange, Scope, TensorSpec, Values, plus_one, unchanged
from evener.models.cache_spec import CacheSpec, ConvState, IndexCache, TokenCache, WindowCache
from evener.models.config import Count, Keys, Size, Sizes
from evener.models.layers.linear import Linear
from evener.models.layers.norm import RmsNorm
from evener.models.layers.rope import RopeSettings, rope
from evener.models.ops import AttentionSpec, Indexer, Ops, Projection, T
from evener.models.roles import TensorTable

# Beside a recent transformers, llama.cpp's converter writes a group size of 0 for every layer.
PUBLISHED_INDEX_GROUP = 4


class AttentionSettings(RopeSettings):
    kv_heads: Annotated[Size, Keys("attention.head_count_kv", "num_key_value_heads")] = Field(
        default_factory=lambda known: known.get("heads", 1)
    )
    attention_scale: Annotated[float | None, Keys("attention.scale", "attention_multiplier")] = None
    attention_bias: bool = False
    qk_norm: Annotated[bool, Keys("", "use_qk_norm")] = False  # in a family where that varies
    keys_as_values: Annotated[bool, Keys("", "attention_k_eq_v")] = False  # outside windows

    def contradictions(self) -> Iterator[str]:
        yield from super().contradictions()
        if self.heads % self.kv_heads:
            yield f"{self.heads} heads cannot share {self.kv_heads} key heads"
        if self.head_dim % 2 or self.rotary_dim % 2 or self.rotary_dim > self.head_dim:
            yield f"cannot rotate {self.rotary_dim} of a head's {self.head_dim} values"

    @classmethod
    def from_tensors(cls, table: TensorTable) -> dict[str, Any]:
        """Add the config fields that a GGUF shows only by which attention tensors it has."""
        having = table.layers_with
        return super().from_tensors(table) | {
            "attention_bias": bool(having("attn_q.bias", "attn_qkv.bias")),
            "qk_norm": bool(having("attn_q_norm.weight")),
            "keys_as_values": having("attn_k.weight") != having("attn_v.weight"),
        }


class WindowSettings(AttentionSettings):
    """A layer with a sliding window has the other layers' sizes, unless its own are stated."""

    window: Annotated[Count | None, Keys("attention.sliding_window")] = None
    window_layers: Annotated[tuple[bool, ...], Keys("attention.sliding_window_pattern")] = ()
    window_kv_heads: Size | None = None  # GGUF lists the key heads of every layer
    window_head_dim: Annotated[Size | None, Keys("attention.key_length_swa")] = None
    window_rotary_dim: Annotated[Size | None, Keys("rope.dimension_count_swa")] = None
    window_rope_base: Annotated[float | None, Field(gt=1), Keys("rope.freq_base_swa")] = None

    def of_layer(self, layer: int) -> Self:
        """Return the settings with this layer's heads, rope and window, if it has one."""
        if not any(self.window_layers[layer : layer + 1]):
            return self.model_copy(update={"window": None})
        names = "kv_heads", "head_dim", "rotary_dim", "rope_base"
        own = {name: size for name in names if (size := getattr(self, f"window_{name}"))}
        return self.model_copy(update=own)

    def contradictions(self) -> Iterator[str]:
        yield from super().contradictions()
        if not any(self.window_layers):
            return
        if not self.window:
            yield "it has layers with a sliding window, and does not state its size"
        windowed = self.of_layer(self.window_layers.index(True))
        yield from windowed.model_copy(update={"window_layers": ()}).contradictions()

    def to_gguf(self) -> dict[str, Any]:
        """Return the GGUF metadata, with key heads listed by layer if windows have their own."""
        metadata = super().to_gguf()
        if self.window_kv_heads:
            by_layer = [self.of_layer(layer).kv_heads for layer in range(self.layers)]
            metadata[f"{self.architecture}.attention.head_count_kv"] = by_layer
        return metadata


class SparseAttentionSettings(AttentionSettings):
    """A query reads the `index_budget` tokens of the best-scoring groups."""

    index_heads: Annotated[Count, Keys("attention.indexer.head_count", "indexer_n_heads")] = 0
    index_dim: Annotated[Count, Keys("attention.indexer.key_length", "indexer_head_dim")] = 0
    index_budget: Annotated[Count, Keys("attention.indexer.top_k", "indexer_budget")] = 0
    index_groups: Annotated[Sizes, Keys("attention.compress_ratios")] = ()  # tokens, by layer

    @property
    def index_group(self) -> int:
        """Return how many consecutive tokens the indexer scores and selects as one group."""
        return max(self.index_groups, default=0) or PUBLISHED_INDEX_GROUP

    def contradictions(self) -> Iterator[str]:
        yield from super().contradictions()
        # KV caches are padded to multiples of 256 tokens, which must hold whole groups.
        if self.index_heads and 256 % self.index_group:
            yield f"its indexer's groups of {self.index_group} tokens do not divide 256"


def window_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the window's size and which layers have it, from a transformers config."""
    layers = [kind == "sliding_attention" for kind in values["layer_types"]]
    return {"window": values["sliding_window"], "window_layers": layers}


class Attention(Block):
    """This block is grouped-query attention, with the variations that families need.

    If it is gated, each head's query is followed in the projection by that head's gate.
    """

    def __init__(
        self,
        config: AttentionSettings,
        qk_norm: Rearrange | None = None,
        is_gated: bool = False,
        *,
        rope_style: Literal["gptj", "neox"] = "neox",
        norm_spans_heads: bool = False,
        biased: str = "",
        window: int | None = None,
        sinks: str = "",
    ) -> None:
        """Declare the projections, and the variations that a family asks for.

        `qk_norm`, if given, RMS-norms queries and keys: head by head, unless `norm_spans_heads`.
        Its value is the function that converts those norms' stored weights, such as `plus_one`.

        `is_gated` adds a sigmoid gate on each head's output. `biased` has the initials of the
        projections with a bias, such as "qkv". `window` is a sliding window in tokens. `sinks` is
        the name of the attention sinks in a transformers checkpoint, if there are any.
        """
        self.config = config
        self.rope = rope(config, rope_style)
        self._is_gated = is_gated
        self._window = window or 0
        self._sinks = sinks
        self._cache_names = ("window_k", "window_v") if window else ("k", "v")
        hidden = config.hidden
        head_dim = config.head_dim
        queries = config.heads * head_dim
        keys = config.kv_heads * head_dim

        def projection(name: str, shape: tuple[int, int]) -> partial[Linear]:
            source = f"self_attn.{name[0]}_proj"
            return partial(Linear, f"attn_{name}", shape, source, has_bias=name[0] in biased)

        # llama.cpp's converter reorders the Llamas' rows so that neighbours rotate together.
        order = self._interleave_halves if rope_style == "gptj" else unchanged
        self.projections = {  # of the block's input
            "q": projection("q", (2 * queries if is_gated else queries, hidden))(order),
            "k": projection("k", (keys, hidden))(order),
            "v": projection("v", (keys, hidden))(),
        }
        self._output = projection("output", (hidden, queries))(overflows_f16=config.overflows_f16)
        widths = (queries, keys) if norm_spans_heads else (head_dim, head_dim)
        self._norms = [
            RmsNorm(config, f"attn_{part}_norm", f"self_attn.{part}_norm", width, qk_norm)
            for part, width in zip("qk", widths, strict=True)
            if qk_norm
        ]

    def tensors(self) -> Iterable[TensorSpec]:
        for block in *self.projections.values(), self._output, *self._norms:
            yield from block.tensors()
        if self._sinks:
            yield TensorSpec("attn_sinks", (self.config.heads,), f"self_attn.{self._sinks}")

    def caches(self) -> Mapping[str, CacheSpec]:
        """Return the specs of the K and V caches, which are ring buffers under a sliding window."""
        heads = self.config.kv_heads, self.config.head_dim
        spec = WindowCache(*heads, self._window) if self._window else TokenCache(*heads)
        return dict.fromkeys(self._cache_names, spec)

    def __call__(self, ops: Ops[T], w: Scope, x: T) -> T:
        config = self.config
        tokens = x.shape[0]
        head_dim = config.head_dim
        projections = self._input_projections(w)
        projected = dict(zip(projections, ops.project(x, [*projections.values()]), strict=True))
        q = projected["q"]
        k = projected["k"]
        if self._is_gated:
            q, gate = ops.split(q.reshape(tokens, config.heads, -1), head_dim, head_dim)
        if self._norms:
            q, k = (
                norm(ops, w, each.reshape(tokens, -1, norm.width))
                for norm, each in zip(self._norms, (q, k), strict=True)
            )
        q, k = self._with_positions(ops, *(x.reshape(tokens, -1, head_dim) for x in (q, k)))

        keys, values = map(w.cache, self._cache_names)
        scale = config.attention_scale or head_dim**-0.5
        sinks = w["attn_sinks"] if self._sinks else None
        spec = AttentionSpec(keys, values, scale, self._window, sinks)
        v = self._values(ops, projected)
        heads = ops.attention(q, k, v, spec, self._indexer(ops, w, projected))
        if self._is_gated:
            heads = heads * ops.sigmoid(gate)
        return self._output(ops, w, heads.reshape(tokens, -1))

    def _with_positions(self, ops: Ops[T], q: T, k: T) -> tuple[T, T]:
        """Return the queries and keys with RoPE applied, unless this layer has none."""
        if not self.config.rotary_dim:
            return q, k
        return ops.rope(q, self.rope), ops.rope(k, self.rope)

    def _input_projections(self, w: Scope) -> dict[str, Projection]:
        return {name: linear.projection(w) for name, linear in self.projections.items()}

    def _values(self, ops: Ops[T], projected: Mapping[str, T]) -> T:
        """Return the values by head. A layer with no matrix for them takes the raw keys."""
        values = projected.get("v", projected["k"])
        return values.reshape(values.shape[0], -1, self.config.head_dim)

    def _indexer(self, ops: Ops[T], w: Scope, projected: Mapping[str, T]) -> Indexer[T] | None:
        """Return None, for dense attention. A sparse subclass returns its key selector's inputs.

        `projected` has the results of `_input_projections`, by name.
        """
        return None

    def _interleave_halves(self, rows: Values) -> Values:
        """Reorder each head's rows, so that the two of a rotating pair are neighbours."""
        halves = rows.reshape(-1, 2, self.config.head_dim // 2, *rows.shape[1:])
        return halves.swapaxes(1, 2).reshape(rows.shape)


class SparseAttention(Attention):
    """In this gated attention, a query reads only the groups of tokens that an indexer picks."""

    config: SparseAttentionSettings

    def __init__(self, config: SparseAttentionSettings) -> None:
        """Declare gated attention, and the norms of the indexer's queries and keys."""
        super().__init__(config, qk_norm=plus_one, is_gated=True)
        source = "self_attn.indexer.{}_layernorm"
        self._query_norm, self._key_norm = (
            RmsNorm(config, f"indexer.{part}_norm", source.format(part), config.index_dim, plus_one)
            for part in "qk"
        )

    def tensors(self) -> Iterable[TensorSpec]:
        hidden = self.config.hidden
        width = self.config.index_dim
        queries = self.config.index_heads * width
        fused = "self_attn.indexer.index_qk_proj"
        yield from super().tensors()
        yield TensorSpec("indexer.q_proj", (queries, hidden), fused, lambda both: both[:queries])
        yield TensorSpec("indexer.k_proj", (width, hidden), fused, lambda both: both[queries:])
        yield from (*self._query_norm.tensors(), *self._key_norm.tensors())

    def _input_projections(self, w: Scope) -> dict[str, Projection]:
        indexer = {f"index_{part}": Projection(w[f"indexer.{part}_proj"]) for part in "qk"}
        return super()._input_projections(w) | indexer

    def caches(self) -> Mapping[str, CacheSpec]:
        """Add the indexer's key for each group of tokens, and the last raw keys to be averaged."""
        width = self.config.index_dim
        group = self.config.index_group
        return {
            **super().caches(),
            "index": IndexCache(width, group),
            "index_conv": ConvState(group - 1, width),
        }

    def _indexer(self, ops: Ops[T], w: Scope, projected: Mapping[str, T]) -> Indexer[T]:
        """Return the queries and keys by which the indexer scores each group of tokens."""
        tokens = projected["k"].shape[0]
        width = self.config.index_dim
        group = self.config.index_group
        queries = projected["index_q"].reshape(tokens, -1, width)
        queries = ops.rope(self._query_norm(ops, w, queries), self.rope)
        # A group's key is the mean of its tokens' keys, rotated to the position of the first.
        mean = ops.constant(1 / group, width, group)
        keys = ops.causal_conv(projected["index_k"], mean, w.cache("index_conv"))
        keys = self._key_norm(ops, w, keys.reshape(tokens, 1, width))
        keys = ops.rope(keys, self.rope, shift=1 - group).reshape(tokens, width)
        return Indexer(queries, keys, w.cache("index"), group, self.config.index_budget)
