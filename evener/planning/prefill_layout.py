"""Lay out a prefill in a card's free memory. The planner prices this, and the worker does it.

A chunk passes each layer in tiles of tokens. Larger tiles use a card better, and a staging stack
holds one layer's experts, so that they cross the link once for all of a chunk's tiles.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from evener.planning.memory import TILE_TOKENS, Floats, Ints, KvFormat, buffer_bytes
from evener.planning.model_shape import ModelShape

MAX_TILE_TOKENS = 8192  # CUDA sorts a product's expert ids in shared memory
# A prefill with this many tokens for each expert streams all misses, without reading the routing.
# Even routing would then leave 2% of the experts untouched.
STAGED_TOKENS_PER_EXPERT = 4
# A tile that gives each expert this many tokens fills the widest block of ggml's CUDA kernels.
_AMPLE_TOKENS_PER_EXPERT = 128
# An H100 prefills Qwen3.8-Flash-Next at about this rate, so few cards will outrun the estimate.
_FAST_CARD_FLOPS = 40e12


@dataclass(frozen=True)
class PrefillLayout:
    """Each field has one value for each stage that was asked about.

    With two staging stacks the link fills one while the card computes from the other. With one they
    take turns. With none, the host routes each tile, and any misses cross the link for each.
    """

    tile_tokens: Ints
    staging_stacks: Ints
    buffer_bytes: Floats  # everything that a chunk needs, the staging stacks included


def prefill_layout(
    shape: ModelShape,
    chunk: int,
    kv_tokens: int,
    kv: KvFormat,
    kv_resident: int,
    *,
    room_bytes: Floats | float,
    expert_bytes: Floats | float,
    link_gbps: float,
    cache_bytes: float = math.inf,
    allows_tile: Callable[[int], bool] = lambda _: True,
) -> PrefillLayout:
    """Return the best prefill layout that fits a card, or the smallest if none does.

    A layout is a tile size (the tokens of one graph) and a number of staging stacks (buffers that
    each hold one layer's experts). It serves a `chunk` in a conversation of up to `kv_tokens`.

    `room_bytes` is for the expert cache, of at most `cache_bytes`, and the buffers together.
    `expert_bytes` is the size of all the stage's experts. A larger tile takes its room from the
    cache, so it is chosen only where the link would still keep ahead of the card. `allows_tile`
    may rule out any tile size but the smallest.
    """
    *larger, smallest = _tile_sizes(shape, chunk)
    stack_bytes = staging_stack_bytes(shape)
    hidden_share = _hidden_share(shape, chunk, link_gbps)
    # Each option is a tile size, a number of staging stacks, and the experts that must stay.
    options: list[tuple[int, int, Floats | float]] = []
    for tile in *filter(allows_tile, larger), smallest:
        kept_bytes = (1 - hidden_share) * expert_bytes if tile > smallest else 0
        options += [(tile, 0, expert_bytes), (tile, 2, kept_bytes)]
    options += [(smallest, 1, 0), (smallest, 0, 0)]

    sizes = []
    fits = []
    for tile, stacks, kept_bytes in options:
        nbytes = buffer_bytes(shape, chunk, kv_tokens, kv, kv_resident, tile) + stacks * stack_bytes
        left_bytes = room_bytes - nbytes - _kernel_scratch_bytes(shape, tile)
        sizes.append(float(nbytes))
        fits.append(kept_bytes <= np.minimum(left_bytes, cache_bytes))
    chosen = np.select(fits, range(len(options)), default=len(options) - 1)
    return PrefillLayout(
        tile_tokens=np.take([tile for tile, _, _ in options], chosen),
        staging_stacks=np.take([stacks for _, stacks, _ in options], chosen),
        buffer_bytes=np.take(sizes, chosen),
    )


def staging_stack_bytes(shape: ModelShape) -> int:
    """Return the size of a staging stack, which holds the largest layer's experts."""
    return max(layer.experts * layer.expert_bytes for layer in shape.layers)


def is_staged(tokens: float, experts: int, top_k: int) -> bool:
    """Return whether a prefill of this size streams every miss, or only the experts it chose."""
    return tokens > max_unstaged_tokens(experts, top_k)


def max_unstaged_tokens(experts: int, top_k: int) -> int:
    """Return the most tokens for which a prefill copies only the experts that it chose."""
    return (STAGED_TOKENS_PER_EXPERT * experts - 1) // max(top_k, 1)


def _tile_sizes(shape: ModelShape, chunk: int) -> list[int]:
    """Return the numbers of tokens worth trying for one prefill graph, largest first."""
    experts = max(layer.experts for layer in shape.layers)
    ample_tokens = _AMPLE_TOKENS_PER_EXPERT * experts / max(shape.top_k, 1)
    sizes = [min(chunk, TILE_TOKENS)]
    while sizes[0] < min(chunk, ample_tokens, MAX_TILE_TOKENS):
        sizes.insert(0, min(chunk, 2 * sizes[0]))
    return sizes


def _hidden_share(shape: ModelShape, chunk: int, link_gbps: float) -> float:
    """Return the share of the experts that the link carries while a fast card computes a chunk."""
    compute_s = chunk * sum(layer.flops_per_token for layer in shape.layers) / _FAST_CARD_FLOPS
    expert_bytes = sum(layer.experts * layer.expert_bytes for layer in shape.layers)
    return min(1.0, compute_s * link_gbps * 1e9 / max(expert_bytes, 1))


def _kernel_scratch_bytes(shape: ModelShape, tile: int) -> int:
    """Return CUDA's memory for the experts' inputs in 8 bits, in a graph of `tile` tokens.

    A value takes 9/8 bytes with its scale. A card's fixed runtime covers the first `TILE_TOKENS`.
    """
    return (tile - min(tile, TILE_TOKENS)) * shape.top_k * shape.hidden * 9 // 8
