"""How a card spends its room on a prefill. The planner prices this, and the worker does it.

A chunk passes each layer in tiles of tokens. Larger tiles use a card better, and a staging stack
holds one layer's experts, so that they cross the link once for all of a chunk's tiles.
"""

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
) -> PrefillLayout:
    """Return the best layout that fits, or the smallest if none does.

    `room_bytes` is for the expert cache and the buffers together. `expert_bytes` is the size of
    all the stage's experts.
    """
    tiles = _tile_sizes(shape, chunk)
    stack_bytes = staging_stack_bytes(shape)
    # Each option is a tile size, a number of staging stacks, and the experts that must stay.
    options = [(tile, 0, expert_bytes) for tile in tiles]
    options += [(tile, 2, 0) for tile in tiles]
    options += [(tiles[-1], 1, 0), (tiles[-1], 0, 0)]

    sizes = []
    fits = []
    for tile, stacks, kept_bytes in options:
        nbytes = buffer_bytes(shape, chunk, kv_tokens, kv, kv_resident, tile) + stacks * stack_bytes
        needed_bytes = nbytes + kept_bytes + _kernel_scratch_bytes(shape, tile)
        sizes.append(float(nbytes))
        fits.append(np.asarray(needed_bytes <= room_bytes))
    chosen = np.select(fits, range(len(options)), default=len(options) - 1)
    return PrefillLayout(
        tile_tokens=np.take([tile for tile, _, _ in options], chosen),
        staging_stacks=np.take([stacks for _, stacks, _ in options], chosen),
        buffer_bytes=np.take(sizes, chosen),
    )


def staging_stack_bytes(shape: ModelShape) -> int:
    return max(layer.experts * layer.expert_bytes for layer in shape.layers)


def is_staged(tokens: float, experts: int, top_k: int) -> bool:
    """Return whether a prefill of this size streams every miss, or only the experts it chose."""
    return tokens > max_unstaged_tokens(experts, top_k)


def max_unstaged_tokens(experts: int, top_k: int) -> int:
    return (STAGED_TOKENS_PER_EXPERT * experts - 1) // max(top_k, 1)


def _tile_sizes(shape: ModelShape, chunk: int) -> list[int]:
    """Return the sizes worth trying, largest first."""
    experts = max(layer.experts for layer in shape.layers)
    ample_tokens = _AMPLE_TOKENS_PER_EXPERT * experts / max(shape.top_k, 1)
    sizes = [min(chunk, TILE_TOKENS)]
    while sizes[0] < min(chunk, ample_tokens, MAX_TILE_TOKENS):
        sizes.insert(0, min(chunk, 2 * sizes[0]))
    return sizes


def _kernel_scratch_bytes(shape: ModelShape, tile: int) -> int:
    """Return what CUDA takes beyond a card's fixed runtime, for a product's input in 8 bits."""
    return (tile - min(tile, TILE_TOKENS)) * shape.top_k * shape.hidden * 9 // 8
