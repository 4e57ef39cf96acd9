"""Size the host memory that keeps conversations for reuse, as snapshots and parked caches.

The planner sets both budgets and counts them, and the gateway's scheduler keeps within them.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from evener.planning.memory import (
    GIB,
    Floats,
    Ints,
    KvFormat,
    kv_bytes_per_token,
    layer_sum,
    snapshot_bytes,
)
from evener.planning.model_shape import ModelShape

MAX_SNAPSHOTS = 8  # of one conversation's recurrent state
MAX_PARKED = 256  # swapped-out conversations; this also bounds the search for a cached prefix

_DEFAULT_RAM_SHARE = 1 / 8  # of the smallest host's, for each of the two budgets
# Parking would push weights out of a RAM that they nearly fill, so it takes only a share of what
# is spare, down to the least share of the whole.
_SPARE_RAM_SHARE = 1 / 2
_MIN_RAM_SHARE = 1 / 32
# An agent resumes after its system prompt, its last user message and its last message. Those
# snapshots save so much prefill that by default they may take more of the RAM.
_AGENT_SNAPSHOTS = 3
_AGENT_RAM_SHARE = 1 / 2
# A slot holds one more than its conversation keeps, while it is being copied, loaded or saved.
_SNAPSHOTS_IN_TRANSIT = 1
_TOKEN_ID_BYTES = 4  # each stage keeps a conversation's tokens beside its layers' caches


@dataclass(frozen=True)
class ConversationSizes:
    """One conversation takes this much of each layer. A draft layer counts with the last."""

    token_bytes_by_layer: tuple[int, ...]
    state_bytes_by_layer: tuple[int, ...]  # in one snapshot

    @classmethod
    def of(cls, shape: ModelShape, context: int, kv: KvFormat, spec: int) -> Self:
        """Work out each layer's KV bytes for one token, and its bytes in one snapshot.

        A snapshot holds recurrent state and sliding windows. `spec` is the most draft tokens in a
        step. With any, the model's draft layer is added to the last layer.
        """
        one_layer_shapes = [dataclasses.replace(shape, layers=(layer,)) for layer in shape.layers]
        token_bytes = [kv_bytes_per_token(each, range(1), kv) for each in one_layer_shapes]
        state_bytes = [snapshot_bytes(each, context, kv, spec) for each in one_layer_shapes]
        if spec and shape.draft_layer:
            draft = dataclasses.replace(shape, layers=(shape.draft_layer,))
            token_bytes[-1] += kv_bytes_per_token(draft, range(1), kv)
            # The draft layer runs the accepted drafts again before its own, hence twice `spec`.
            state_bytes[-1] += snapshot_bytes(draft, context, kv, 2 * spec)
        return cls(tuple(token_bytes), tuple(state_bytes))

    @property
    def token_bytes(self) -> int:
        return sum(self.token_bytes_by_layer) + _TOKEN_ID_BYTES

    @property
    def state_bytes(self) -> int:
        """Return the size of one snapshot of every layer's recurrent state or sliding window."""
        return sum(self.state_bytes_by_layer)

    @property
    def state_tokens(self) -> int:
        """Return the size of a checkpoint of recurrent state, in tokens of KV cache."""
        return math.ceil(self.state_bytes / self.token_bytes)


@dataclass(frozen=True)
class ConversationBudget:
    sizes: ConversationSizes
    slots: int
    context: int
    max_snapshots: int  # of one conversation
    park_bytes: int  # over all stages

    @classmethod
    def within(
        cls,
        ram_bytes: float,
        used_bytes: float,
        sizes: ConversationSizes,
        *,
        slots: int,
        context: int,
        park_gib: float | None,
        snapshot_gib: float | None,
    ) -> Self:
        """Choose a conversation's number of state checkpoints, and the RAM for swapped-out KV.

        The user may set these budgets with `snapshot_gib` and `park_gib`. None takes a share of
        `ram_bytes`, the smallest host's RAM, of which the model takes `used_bytes`.
        """

        def snapshots_in(nbytes: float) -> int:
            """Return how many snapshots of recurrent state each slot can keep within `nbytes`."""
            if not sizes.state_bytes:
                return 0
            count = int(nbytes / (slots * sizes.state_bytes)) - _SNAPSHOTS_IN_TRANSIT
            return min(max(count, 0), MAX_SNAPSHOTS)

        if snapshot_gib is None:
            for_agents = min(_AGENT_SNAPSHOTS, snapshots_in(_AGENT_RAM_SHARE * ram_bytes))
            max_snapshots = max(for_agents, snapshots_in(_DEFAULT_RAM_SHARE * ram_bytes))
        else:
            max_snapshots = snapshots_in(snapshot_gib * GIB)
        used_bytes += slots * (max_snapshots + _SNAPSHOTS_IN_TRANSIT) * sizes.state_bytes
        spare_bytes = max(_SPARE_RAM_SHARE * (ram_bytes - used_bytes), _MIN_RAM_SHARE * ram_bytes)
        default_bytes = min(spare_bytes, _DEFAULT_RAM_SHARE * ram_bytes)
        park_bytes = default_bytes if park_gib is None else park_gib * GIB
        return cls(sizes, slots, context, max_snapshots, int(park_bytes))

    def snapshot_bytes(self, first: Ints, end: Ints) -> Floats:
        """Return the most RAM for all slots' state checkpoints, in the layers [first, end)."""
        state_bytes = layer_sum(self.sizes.state_bytes_by_layer, first, end)
        return self.slots * (self.max_snapshots + _SNAPSHOTS_IN_TRANSIT) * state_bytes

    def parked_bytes(self, first: Ints, end: Ints) -> Floats:
        """Return the most RAM that swapped-out conversations take, for layers [first, end).

        Long ones fill the budget with tokens' KV, and short ones with snapshots of recurrent state.
        A stage's share of the two may differ, so it is charged the greater.
        """
        sizes = self.sizes
        token_bytes = layer_sum(sizes.token_bytes_by_layer, first, end) + _TOKEN_ID_BYTES
        state_bytes = layer_sum(sizes.state_bytes_by_layer, first, end)
        share = np.maximum(token_bytes / sizes.token_bytes, state_bytes / max(sizes.state_bytes, 1))
        longest_bytes = self.context * token_bytes + (self.max_snapshots + 1) * state_bytes
        # A cache is held twice while it is read off the device.
        in_transit = min(self.park_bytes, self.context * max(sizes.token_bytes_by_layer))
        return np.asarray(
            np.minimum(share * self.park_bytes, MAX_PARKED * longest_bytes) + in_transit
        )
