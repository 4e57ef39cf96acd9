"""Decide how a host's RAM is spent on weights. The planner prices this, and the workers do it."""

from collections.abc import Sequence

import numpy as np

from evener.planning.memory import GIB, Floats

# RAM also keeps this coldest share of a card's experts, whose slots decode's fetches overwrite.
DUPLICATED_SHARE = 1 / 8
# This allows for a card's worker process, its driver and its pinned buffers. It is an estimate.
CARD_WORKER_BYTES = GIB
# Where RAM is short, a table of embeddings keeps this much of the file cache.
MAX_CACHED_TABLE_BYTES = 32 * 2**20

# Free RAM that is left to the host itself and to the services' own processes.
_ROOM_SHARE = 1 / 16
_MIN_ROOM_BYTES = GIB


def layer_buffer_bytes(layer_bytes: Floats | int, ram_bytes: Floats | int) -> Floats:
    """Return the RAM that a CPU stage spends on double-buffering experts from disk.

    Each of the two buffers holds `layer_bytes`, one layer's experts. The stage does without them if
    they would take over half of `ram_bytes`, the RAM that it has for experts.
    """
    return np.where(4 * layer_bytes <= ram_bytes, 2.0 * layer_bytes, 0.0)


def budget_bytes(free_bytes: int, ram_gib: float | None) -> int:
    """Return how much of a host's free RAM its stages may share.

    That is `ram_gib` (`--ram`), capped at what is free. Without it, the host keeps some headroom.
    """
    if ram_gib is not None:
        return min(int(ram_gib * GIB), free_bytes)
    headroom_bytes = max(_ROOM_SHARE * free_bytes, min(_MIN_ROOM_BYTES, free_bytes / 4))
    return int(free_bytes - headroom_bytes)


def share_out(nbytes: float, needs: Sequence[Sequence[float]]) -> list[int]:
    """Divide `nbytes` of RAM among stages, and return each stage's bytes.

    `needs[stage]` lists rising levels of RAM, equally many for each stage. All stages reach one
    level before any passes it, and come equally far toward the next. Any RAM beyond the last level
    is shared in proportion to that level. With needs of [[2, 4], [1, 9]], 8 bytes give [3, 5].
    """
    levels = np.array([[0, *each] for each in needs])
    totals = levels.sum(0)
    if nbytes >= totals[-1]:
        return [int(each) for each in levels[:, -1] * max(nbytes / max(totals[-1], 1), 1)]
    return [int(np.interp(nbytes, totals, each)) for each in levels]
