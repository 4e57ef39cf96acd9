"""Count a layer's work in a step. The probe turns its timings into rates by the same figures."""

import functools
import math

import numpy as np

from evener.planning.memory import Floats
from evener.planning.model_shape import LayerShape, ModelShape

# Kernels that a layer launches, beside a plain one of attention and experts.
_RECURRENT_KERNELS = 0.3
_KERNELS_PER_EXTRA_STREAM = 0.7

_RANKS = (np.arange(64) + 0.5) / 64  # of a layer's experts, from the most used to the least


def plain_layers(shape: ModelShape, layer: LayerShape) -> float:
    """Return the layer's launch cost, as a multiple of one with only attention and experts."""
    recurrence = _RECURRENT_KERNELS if layer.state_bytes else 0
    return 1 + recurrence + _KERNELS_PER_EXTRA_STREAM * (shape.residual_streams - 1)


def expert_flops(shape: ModelShape) -> int:
    """Return the arithmetic of one token through one expert."""
    return 6 * shape.hidden * shape.feed_forward_width


def attended_keys(shape: ModelShape, layer: LayerShape, depth: float, queries: float = 1) -> float:
    """Return how many keys a token reads after `depth` others.

    A sparse kernel that takes several `queries` at once reads the union of the keys they selected.
    """
    if not layer.kv_width:
        return 0
    if layer.compression:
        rows = depth / layer.compression
        return min(depth, layer.window) + min(rows, queries * layer.picked_rows or rows)
    picked = queries * shape.attention_window if shape.attention_window else depth
    return min(depth, picked, layer.window or depth)


def attention_flops(shape: ModelShape, layer: LayerShape, depth: float, queries: float) -> float:
    """Return a token's FLOPs in a layer's attention and indexer, after `depth` earlier tokens.

    A sparse kernel takes `queries` tokens at once, and each reads the keys that any of them chose.
    """
    scoring = 2 * layer.index_heads * layer.index_dim * _scored_rows(layer, depth)
    return 4 * shape.query_width * attended_keys(shape, layer, depth, queries) + scoring


def kv_read_bytes(
    shape: ModelShape, layer: LayerShape, depth: float, element_bytes: float
) -> float:
    """Return what a decoded token reads of the layer's caches after `depth` others."""
    keys_and_values = attended_keys(shape, layer, depth) * layer.kv_width * element_bytes
    index_keys = _scored_rows(layer, depth) * layer.index_dim * element_bytes
    return keys_and_values + index_keys + depth * layer.index_bytes_per_token


def _scored_rows(layer: LayerShape, depth: float) -> float:
    """Return how many compressed KV rows the layer's indexer scores after `depth` tokens."""
    return depth / layer.compression if layer.compression else 0


def routed_share(shape: ModelShape, hottest_share: Floats) -> Floats:
    """Return the share of the routings that go to the hottest share of the experts."""
    experts = max(layer.experts for layer in shape.layers)
    return 1 - (1 - hottest_share) ** _skew(experts, shape.top_k)


@functools.lru_cache(maxsize=256)
def touched_experts(experts: int, top_k: int, tokens: float) -> float:
    """Estimate how many distinct experts of a layer these `tokens` use, under uneven routing."""
    if experts <= top_k or not top_k:
        return experts
    popularity = (1 - _RANKS) ** (_skew(experts, top_k) - 1)
    probabilities = popularity * top_k / experts / popularity.mean()
    return float(experts * (1 - (1 - probabilities) ** tokens).mean())


def _skew(experts: int, top_k: int) -> float:
    """Return the exponent k of a model of uneven routing, which is 1 where routing is even.

    In it, the hottest share s of the experts gets 1 - (1 - s)^k of the routings. This k gives
    Granite (8 of 32) its measured hit rate within 4 points, and Qwen3.6 (8 of 256) the hit rates
    that a user simulated within 9.
    """
    return max(1.0, math.log2(max(experts, 1) / max(top_k, 1)))
