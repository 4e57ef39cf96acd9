"""The planner, which promises memory, and the worker, which allocates it, share this accounting."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from evener.errors import InputError
from evener.planning.drafts import pruned_head
from evener.planning.model_shape import LayerShape, ModelShape

KvFormat = Literal["f16", "int8", "f32"]
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Size = TypeVar("Size", int, Floats)

GIB = 2**30
KV_PADDING = 256  # tokens: a cache's capacity, and the length that attention reads, are multiples
KV_BYTES_PER_ELEMENT: dict[KvFormat, float] = {"f32": 4, "f16": 2, "int8": 34 / 32}  # Q8_0
CPU_RUNTIME_BYTES = 400_000_000  # a worker process, its decode graphs, and torch for prefill

# Kept free on a real card, so that a short prompt borrows nothing from the expert cache.
SHORT_PREFILL_BYTES = 128_000_000

TILE_TOKENS = 2048  # of one prefill graph, unless a card has room for more
MAX_OVERTAKING_TOKENS = 8192  # of a prefill that may run while another is paused
# These lie in a card's fixed runtime. The misses of a prefill that the host routes pass through the
# first, or through room for one expert, and their products' scratch is at most the second.
FETCH_BUFFER_BYTES = 96_000_000
EXPERT_BATCH_BYTES = 32_000_000
# Decode's graphs get this share of spare memory, so that a longer context seldom makes them stale.
DECODE_HEADROOM = 0.25

_F32_BYTES = 4
_MASK_CELLS = 2**26  # of one tile of queries
_MIN_ATTENTION_TILE = 64
_MAX_ATTENTION_TILE = 1024
_MASK_BYTES_PER_CELL = 5  # two f16 masks, or one and the indexer's scores
# Where rows are compressed: scores and the mask of candidates, or a mask in three stages.
_COMPRESSED_BYTES_PER_CELL = 8
_LINED_UP_BYTES = 6  # for each key or value: half are in two f32 copies at once, or all in f16
# What a recurrent layer keeps of a drafted token, in widths of the residual stream: its
# convolution's input, k, v, g and beta. Qwen3.8-Flash-Next needs 7.3, and Qwen3-Next 8.1.
_PENDING_UPDATE_HIDDENS = 10


@dataclass(frozen=True)
class Uses(Generic[Size]):
    """A stage's memory is counted by use, in integers for one stage or arrays for many at once."""

    runtime_bytes: Size
    dense_bytes: Size  # its layers' dense weights, and the head if it holds that
    expert_bytes: Size
    kv_bytes: Size  # the KV pool, and each slot's windows and recurrent state, with room for drafts
    buffer_bytes: Size  # one chunk's activations, and the last stage's logits


@dataclass(frozen=True)
class StageMemory(Uses[int]):
    @property
    def total_bytes(self) -> int:
        weights = self.dense_bytes + self.expert_bytes
        return self.runtime_bytes + weights + self.kv_bytes + self.buffer_bytes


def stage_memory(
    shape: ModelShape,
    layers: range,
    *,
    slots: int,
    context: int,
    chunk: int,
    kv: KvFormat,
    spec: int = 0,
    kv_tokens: int = 0,
    kv_resident: int = 0,
    prefills: bool = True,
) -> StageMemory:
    """Return what a worker allocates for these layers, with a full KV pool and a chunk.

    `spec` is the most draft tokens in a step, and `kv_tokens` the size of the slots' shared KV pool
    (0 is a context each). `kv_resident`, unless 0, is how many tokens of a slot's KV stay on the
    card, and the rest are not counted. Without `prefills`, `chunk` is a decode step's tokens.
    """
    first = np.array(layers.start)
    end = np.array(layers.stop)
    sizes = {"slots": slots, "context": context, "chunk": chunk, "spec": spec}
    sizes |= {"kv_tokens": kv_tokens, "kv_resident": kv_resident}
    return as_integers(memory_by_use(shape, first, end, kv=kv, prefills=prefills, **sizes))


def memory_by_use(
    shape: ModelShape,
    first: Ints,
    end: Ints,
    *,
    slots: int,
    context: int,
    chunk: int,
    kv: KvFormat,
    spec: int,
    kv_tokens: int = 0,
    kv_resident: int = 0,
    prefills: bool = True,
) -> Uses[Floats]:
    """Return a worker's memory by use, with all experts, for each range of layers [first, end).

    The two arrays broadcast, so that many candidate stages are sized at once.

    `spec` is the most draft tokens in a step, and `kv_tokens` the size of the slots' shared KV pool
    (0 is a context each). `kv_resident`, unless 0, is how many tokens of a slot's KV stay on the
    card, and the rest are not counted. Without `prefills`, `chunk` is a decode step's tokens.
    """
    is_last = end == len(shape.layers)
    capacity = kv_capacity(context)
    dense = layer_sum((layer.dense_bytes for layer in shape.layers), first, end)
    pending = (spec + 1) * _PENDING_UPDATE_HIDDENS * shape.hidden * _F32_BYTES if spec else 0
    pool = kv_pool_tokens(slots, context, kv_tokens)
    resident = resident_tokens(context, kv_resident)

    def cache_bytes(layer: LayerShape) -> int:
        rows = slots * window_rows(layer.window, capacity, spec) if layer.window else pool
        kv_rows = slots * resident if resident and layer.is_sparse else rows
        state = slots * (layer.state_bytes + pending) if layer.state_bytes else 0
        if layer.compression:  # its state is a ring, which has room for drafts already
            state = slots * layer.state_bytes + pool * compressed_bytes_per_token(layer, kv)
        return kv_rows * _row_bytes(shape, layer, kv) + rows * layer.index_bytes_per_token + state

    buffers = buffer_bytes(shape, chunk, capacity, kv, kv_resident if prefills else 0)
    caches = layer_sum(map(cache_bytes, shape.layers), first, end)
    logits = (slots + spec) * logit_bytes_per_token(shape)
    beside_head = shape.head_bytes
    draft_kv = 0
    if spec and (draft := shape.draft_layer):
        beside_head += draft.dense_bytes + draft.experts * draft.expert_bytes
        beside_head += draft_head_bytes(shape, slots)
        draft_kv = cache_bytes(draft)
    return Uses(
        runtime_bytes=np.array(float(CPU_RUNTIME_BYTES)),
        dense_bytes=dense + np.where(is_last, beside_head, 0),
        expert_bytes=layer_sum((x.experts * x.expert_bytes for x in shape.layers), first, end),
        kv_bytes=caches + np.where(is_last, draft_kv, 0),
        buffer_bytes=buffers + np.where(is_last, logits, 0.0),
    )


def draft_head_bytes(shape: ModelShape, slots: int) -> int:
    """Return the size of the rows of the output head that a draft layer copies, for all slots.

    Besides the commonest tokens, it scores the rarer ones in each slot's conversation.
    """
    return slots * shape.head_bytes * pruned_head(shape.vocabulary).own_rows // shape.vocabulary


def host_kv_bytes_per_token(
    shape: ModelShape, first: Ints, end: Ints, kv: KvFormat, spec: int
) -> Floats:
    """Return the host RAM that each token of the KV pool takes, for the layers [first, end).

    Under --kv-resident, the host holds the keys and values of layers with sparse attention. With
    drafts (`spec`), the last stage's count includes its draft layer.
    """
    by_layer = (_row_bytes(shape, x, kv) if x.is_sparse else 0 for x in shape.layers)
    layers = layer_sum(by_layer, first, end)
    if spec and (draft := shape.draft_layer) and draft.is_sparse:
        return layers + np.where(end == len(shape.layers), _row_bytes(shape, draft, kv), 0)
    return layers


def on_cpu(uses: Uses[Floats], shape: ModelShape, first: Ints, end: Ints) -> Uses[Floats]:
    """Return the memory `uses` of stages of layers [first, end), if they run on a CPU.

    A first stage gains the embedding table, which is always in host RAM and so never on a card.
    """
    is_head_too = (end == len(shape.layers)) & shape.tied_head
    embedding = np.where((first == 0) & ~is_head_too, shape.embedding_bytes, 0)
    return replace(uses, dense_bytes=uses.dense_bytes + embedding)


def buffer_bytes(
    shape: ModelShape,
    tokens: int,
    kv_tokens: int,
    kv: KvFormat,
    kv_resident: int = 0,
    tile: int = TILE_TOKENS,
) -> int:
    """Return the working memory for a step of `tokens`, in conversations of up to `kv_tokens`.

    The step passes each layer in graphs of at most `tile` tokens. If `kv_resident` leaves part of
    the KV cache on the host, the result includes room to copy one layer's cache to the card.
    """
    is_kv_on_host = bool(resident_tokens(kv_tokens, kv_resident))
    workspace = workspace_bytes(shape, min(tokens, tile), kv_tokens, kv, is_kv_on_host)
    return workspace + residual_bytes(shape, tokens) + routed_bytes(shape, min(tokens, TILE_TOKENS))


def residual_bytes(shape: ModelShape, tokens: int) -> int:
    """Return the size of a chunk's residual stream, and of another's that interrupts it."""
    return (tokens + min(tokens, MAX_OVERTAKING_TOKENS)) * hand_off_bytes_per_token(shape)


def routed_bytes(shape: ModelShape, tokens: int) -> int:
    """Return the size of the experts' inputs, ids and outputs, for a layer of so many tokens."""
    return tokens * (shape.hidden + shape.top_k * (1 + shape.hidden)) * _F32_BYTES


def workspace_bytes(
    shape: ModelShape, tokens: int, kv_tokens: int, kv: KvFormat, is_kv_on_host: bool = False
) -> int:
    """Return a bound on the inputs and scratch memory of one layer's graph.

    The graph runs up to `tokens`, in a conversation of up to `kv_tokens`. With `is_kv_on_host`, it
    copies the layer's keys and values to the card. Tests hold every family's graphs to this bound.
    """
    hidden = shape.hidden
    wide = hidden * shape.residual_streams
    width = shape.feed_forward_width
    mixer = max(5 * wide, (4 if shape.has_latents else 7) * shape.query_width)
    feed_forward = max(shape.top_k, 1) * max(2 * hidden + width, 3 * width)
    # Cards keep the inputs of fused kernels until the last of them has run.
    held = 4 * wide + hidden + 3 * shape.carried_width
    floats = tokens * (held + max(mixer, feed_forward))
    mask_cells = _max_mask_cells(tokens, kv_tokens)
    converted = _converted_bytes(shape.layers, kv_tokens, kv)
    windows = (_window_bytes(x, tokens) for x in shape.layers if x.window)
    compressed = (
        _compressed_bytes(x, tokens, kv_tokens, kv) for x in shape.layers if x.compression
    )
    attention = max([mask_cells * _MASK_BYTES_PER_CELL + converted, *windows, *compressed])
    if is_kv_on_host:
        rows = (_row_bytes(shape, x, kv) for x in shape.layers if x.is_sparse)
        attention += kv_tokens * max(rows, default=0)
    return floats * _F32_BYTES + attention


def card_workspace_bytes(
    shape: ModelShape,
    layer_count: Ints | int,
    slots: int,
    spec: int = 0,
    context: int = 0,
    kv: KvFormat = "f16",
) -> Floats:
    """Return the scratch memory that decode takes on a real card, beyond the fixed runtime.

    The stage has `layer_count` layers, and a step has a token for each slot and `spec` drafts.
    """
    expert = max(layer.expert_bytes for layer in shape.layers)
    beyond_fetch_buffer = max(0, expert - FETCH_BUFFER_BYTES)
    # Decode keeps each layer's residual stream and shared expert across its graph break.
    carried = layer_count * (slots + spec) * (shape.residual_streams + 2) * shape.hidden
    # A sparse query gathers its keys and values as f32, and CUDA converts those to f16.
    keys = shape.attention_window + KV_PADDING if shape.attention_window else 0
    gathered = 1.5 * (spec + 1) * keys * max(layer.kv_width for layer in shape.layers)
    dense_layers = (layer for layer in shape.layers if not layer.is_sparse)
    converted = (1 + DECODE_HEADROOM) * _converted_bytes(dense_layers, kv_capacity(context), kv)
    scored = (_compressed_decode_bytes(x, spec + 1, context) for x in shape.layers if x.compression)
    compressed = (1 + DECODE_HEADROOM) * max(scored, default=0)
    nbytes = beyond_fetch_buffer + (carried + gathered) * _F32_BYTES + converted + compressed
    return np.asarray(nbytes, np.float64)


def attention_tile(kv_tokens: int) -> int:
    """Return how many queries attend at once, so that their mask stays small.

    The mask of 8,192 queries over 400,000 keys would take 6.5 GB.
    """
    queries = min(max(_MASK_CELLS // kv_tokens, _MIN_ATTENTION_TILE), _MAX_ATTENTION_TILE)
    return 1 << int(math.log2(queries))  # rounded down to a power of two


def kv_capacity(context: int) -> int:
    """Return the rows of a cache for this many tokens, which is a multiple of `KV_PADDING`."""
    return context + -context % KV_PADDING


def kv_pool_tokens(slots: int, context: int, kv_tokens: int = 0) -> int:
    """Return the rows that the slots share in each cache that grows with the context.

    `kv_tokens` is the size asked for, which is clamped to between one `context` and `slots` of
    them. 0 asks for the largest.
    """
    unshared = slots * kv_capacity(context)
    return min(kv_capacity(max(kv_tokens, context)), unshared) if kv_tokens else unshared


def resident_tokens(context: int, kv_resident: int) -> int:
    """Return the rows of a sparse layer's cache that a slot keeps on a card, or 0 for all."""
    rows = kv_capacity(kv_resident)
    return rows if rows < context else 0


def min_resident_tokens(shape: ModelShape, spec: int) -> int:
    """Return the fewest tokens of KV that a card can keep for a slot, with the rest on the host.

    That is the smallest --kv-resident. It must hold all the keys that sparse attention selects in
    a step, and a pass through the draft layer has up to 2 x `spec` draft tokens.
    """
    return (2 * spec + 1) * (shape.attention_window + KV_PADDING)


def check_kv_resident(shape: ModelShape, kv_resident: int, spec: int) -> None:
    """Refuse to keep only `kv_resident` tokens of a slot's KV on the card, if that cannot work.

    The model must have sparse attention, and a step with `spec` draft tokens must fit.
    """
    if any(layer.compression for layer in shape.layers):
        raise InputError(
            f"--kv-resident cannot page the compressed KV cache of {shape.name}, which is small "
            "already. To save a card's memory, lower --kv-tokens."
        )
    if not any(layer.is_sparse for layer in shape.layers):
        raise InputError(
            f"--kv-resident needs sparse attention, which {shape.name} lacks: each of its tokens "
            "reads the whole KV cache, which would cross the link every time. To save a card's "
            "memory, use --kv int8, or lower --kv-tokens."
        )
    if kv_resident < (least := min_resident_tokens(shape, spec)):
        drafts = f" with {spec} drafts" if spec else ""
        raise InputError(
            f"--kv-resident {kv_resident} cannot hold the keys that one decode step of "
            f"{shape.name} picks{drafts}. Use {least} or more."
        )


def window_rows(window: int, capacity: int, spec: int) -> int:
    """Return the rows of a sliding window's ring buffer, in a cache of at most `capacity`.

    It has room for `spec` drafts too, since rejecting them brings older rows back into the window.
    """
    return min(capacity, kv_capacity(window + spec))


def stored_kv_format(kv: KvFormat, head_dim: int) -> KvFormat:
    """Return the format that a cache really has. int8's blocks of 32 must not straddle heads."""
    return "f16" if kv == "int8" and head_dim % 32 else kv


def as_integers(uses: Uses[Floats]) -> StageMemory:
    return StageMemory(**{name: int(size) for name, size in vars(uses).items()})


def layer_sum(per_layer: Iterable[float], first: Ints, end: Ints) -> Floats:
    """Return the sum of a per-layer figure over the layers from `first` up to `end`."""
    before: Floats = np.cumsum([0.0, *per_layer])
    return before[end] - before[first]


def kv_bytes_per_token(shape: ModelShape, layers: range, kv: KvFormat) -> int:
    """Return what one more token adds to these layers' caches. A window does not grow."""
    own = shape.layers[layers.start : layers.stop]
    compressed = sum(compressed_bytes_per_token(x, kv) for x in own)
    return compressed + sum(_token_bytes(shape, x, kv) for x in own if not x.window)


def compressed_bytes_per_token(layer: LayerShape, kv: KvFormat) -> int:
    """Return a token's share of a compressed row, which is in f16 under --kv int8 too."""
    row_bytes = layer.compressed_width * (_F32_BYTES if kv == "f32" else 2)
    return math.ceil(row_bytes / layer.compression) if layer.compression else 0


def snapshot_bytes(shape: ModelShape, context: int, kv: KvFormat, spec: int) -> int:
    """Return what resuming at a position needs: every recurrent state and sliding window."""
    capacity = kv_capacity(context)
    windows = (x for x in shape.layers if x.window)
    rings = sum(window_rows(x.window, capacity, spec) * _token_bytes(shape, x, kv) for x in windows)
    return rings + sum(layer.state_bytes for layer in shape.layers)


def hand_off_bytes_per_token(shape: ModelShape) -> int:
    """Return the size of the activations that one stage passes to the next for a token."""
    return (shape.hidden * shape.residual_streams + shape.carried_width) * _F32_BYTES


def logit_bytes_per_token(shape: ModelShape) -> int:
    return shape.vocabulary * _F32_BYTES


def _max_mask_cells(queries: int, keys: int) -> int:
    """Return a bound on the cells of one `attention_tile`'s mask, for up to this many keys."""
    cells = min(queries, _MAX_ATTENTION_TILE) * keys
    return min(cells, max(_MASK_CELLS, _MIN_ATTENTION_TILE * keys))


def _converted_bytes(layers: Iterable[LayerShape], kv_tokens: int, kv: KvFormat) -> int:
    """Return the size of the f16 copy that CUDA's attention makes of a cache in another format."""
    widest = max((layer.kv_width for layer in layers if not layer.window), default=0)
    return 0 if kv == "f16" else 2 * kv_tokens * widest


def _window_bytes(layer: LayerShape, tokens: int) -> int:
    """Return a prefill's scratch memory in a layer with a sliding window.

    The layer joins the window's keys and values to the chunk's own, and masks the early queries.
    """
    columns = kv_capacity(layer.window) + KV_PADDING
    mask_cells = min(tokens, columns + KV_PADDING) * columns
    return (columns + tokens) * layer.kv_width * _LINED_UP_BYTES + 2 * mask_cells


def _compressed_bytes(layer: LayerShape, tokens: int, kv_tokens: int, kv: KvFormat) -> int:
    """Return a prefill's scratch memory in a layer with a compressed KV cache.

    The layer copies the compressed rows beside its window's keys, and scores and masks them.
    """
    rows = kv_capacity(kv_tokens // layer.compression) + kv_capacity(layer.window) + KV_PADDING
    cells = _max_mask_cells(tokens, rows)
    # With f32, CUDA also makes an f16 copy. Padding the rows takes one more.
    copies = 2 * rows * layer.kv_width * (_F32_BYTES if kv == "f32" else 2)
    return _window_bytes(layer, tokens) + copies + cells * _COMPRESSED_BYTES_PER_CELL


def _compressed_decode_bytes(layer: LayerShape, tokens: int, context: int) -> int:
    """Return a decode step's scratch memory in a layer with a compressed KV cache.

    The layer scores every compressed row to pick some, or else copies all beside its window's keys.
    """
    rows = kv_capacity(context // layer.compression + 1)
    if layer.picked_rows:
        return tokens * rows * 2 * _COMPRESSED_BYTES_PER_CELL
    return 2 * rows * layer.kv_width * _F32_BYTES


def _token_bytes(shape: ModelShape, layer: LayerShape, kv: KvFormat) -> int:
    """Return the size of one token's keys, values and indexer keys in this layer."""
    return _row_bytes(shape, layer, kv) + layer.index_bytes_per_token


def _row_bytes(shape: ModelShape, layer: LayerShape, kv: KvFormat) -> int:
    """Return the size of one token's keys and values in this layer."""
    return round(layer.kv_width * KV_BYTES_PER_ELEMENT[stored_kv_format(kv, shape.head_dim)])
