"""The slots share one pool of KV cache. The gateway hands it out, and each stage lays it out.

A slot's *room* is the tokens that it may hold. On a stage it lies in an *extent* of adjacent rows,
which is at least as long, so attention reads a conversation and nothing else.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from evener.planning.memory import kv_capacity, kv_pool_tokens

# Rounding rooms up to blocks wastes at most one part in this many of the pool.
_BLOCKS_PER_SLOT = 16


@dataclass(frozen=True)
class KvPool:
    """A pool's sizes are all in tokens."""

    tokens: int
    capacity: int  # the most room of one slot
    block: int  # any less room is a multiple of this

    def is_shared(self, slots: int) -> bool:
        """Return whether the slots compete for KV cache, as it cannot hold a full context each."""
        return self.tokens < slots * self.capacity

    def room_for(self, tokens: int) -> int:
        """Round `tokens` up to what a slot can be allocated: whole blocks, or a full context."""
        return min(tokens + -tokens % self.block, self.capacity)

    def first_rooms(self, slots: int) -> list[int]:
        """Return each slot's initial allocation: a full context while the pool lasts, then 0."""
        whole = self.tokens // self.capacity
        return [self.capacity if slot < whole else 0 for slot in range(slots)]

    def extents(self, rooms: Sequence[int]) -> list[int]:
        """Return how many adjacent KV cache rows to lay out for each slot.

        `rooms` holds the tokens allocated to each slot. The pool's unallocated rows are shared
        evenly on top, so that a slot can usually grow without any slot being moved.
        """
        spare_blocks = (self.tokens - sum(rooms)) // len(rooms) // self.block
        spare = spare_blocks * self.block
        return [min(room + spare, self.capacity) for room in rooms]


UNLIMITED = KvPool(tokens=2**48, capacity=2**32, block=2**32)


def kv_pool(slots: int, context: int, kv_tokens: int) -> KvPool:
    """Size the KV pool that the slots share. `kv_tokens` of 0 asks for a full context each.

    A smaller pool is allocated in blocks: a fraction of a slot's even share, padded as a cache is.
    """
    tokens = kv_pool_tokens(slots, context, kv_tokens)
    capacity = kv_capacity(context)
    if tokens == slots * capacity:
        return KvPool(tokens, capacity, block=capacity)
    return KvPool(tokens, capacity, block=kv_capacity(tokens // (_BLOCKS_PER_SLOT * slots) or 1))
