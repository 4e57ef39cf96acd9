"""How a host's RAM is spent on weights. The planner prices this, and the workers do it."""

import numpy as np

from evener.planning.memory import Floats

# RAM also keeps this coldest share of a card's experts, whose slots decode's fetches overwrite.
DUPLICATED_SHARE = 1 / 8
# Where RAM is short, a table of embeddings keeps this much of the file cache.
MAX_CACHED_TABLE_BYTES = 32 * 2**20

# Free RAM that is left to the host itself and to the services' own processes.
_ROOM_SHARE = 1 / 16
_MIN_ROOM_BYTES = 2**30


def layer_buffer_bytes(layer_bytes: Floats | int, ram_bytes: Floats | int) -> Floats:
    """Return what a CPU stage that reads from disk spends on two buffers for a layer's experts.

    It does without them if they would take over half of the RAM that it has for experts.
    """
    return np.where(4 * layer_bytes <= ram_bytes, 2.0 * layer_bytes, 0.0)


def default_budget_bytes(free_bytes: int) -> int:
    """Return the RAM that a host's stages may share, when `--ram` does not say."""
    room_bytes = max(_ROOM_SHARE * free_bytes, min(_MIN_ROOM_BYTES, free_bytes / 4))
    return int(free_bytes - room_bytes)
