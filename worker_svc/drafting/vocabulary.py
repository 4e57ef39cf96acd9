"""Choose the tokens that a draft layer scores for one reply.

Reading the whole head for each draft would cost more than the layer itself. The vocabulary's first
tokens cover most English and code, and a conversation's own tokens cover its subject and, in
time, its language. While those two miss too many of its tokens, it gets the whole head.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from evener.planning.drafts import pruned_head
from worker_svc.backends.interface import NO_TOKEN

# A miss ends a run of right drafts. At this rate, that costs about what the whole head does.
_MAX_MISS_RATE = 0.08
_MEMORY_TOKENS = 64  # of the miss rate
_REPLAYED_TOKENS = 4 * _MEMORY_TOKENS
_MAX_SCANNED_TOKENS = 2**16


class DraftVocabulary:
    """A vocabulary depends on its conversation alone, so other requests never change its drafts."""

    def __init__(self, size: int, conversation: Sequence[int]) -> None:
        """Start from the conversation's latest uncommon tokens. `size` is the whole vocabulary's.

        A draft layer scores only the vocabulary's first `_common_rows` tokens and `own_tokens`. The
        conversation's end is replayed, to estimate how often a token is in neither.
        """
        self._size = size
        self._common_rows, own_rows = pruned_head(size)
        self.own_tokens = np.full(own_rows, NO_TOKEN, np.int64)  # a ring
        self._held = set[int]()
        self._next_row = 0
        self._miss_rate = 0.0

        earlier = np.array(conversation[-_MAX_SCANNED_TOKENS:-_REPLAYED_TOKENS], np.int64)
        newest_first = earlier[(self._common_rows <= earlier) & (earlier < size)][::-1]
        distinct = list(dict.fromkeys(newest_first.tolist()))
        for token in reversed(distinct[:own_rows]):
            self._hold(token)
        self.extend(conversation[-_REPLAYED_TOKENS:])

    @property
    def is_enough(self) -> bool:
        """Return whether the reduced vocabulary has lately missed few enough tokens to be used."""
        return self._miss_rate <= _MAX_MISS_RATE

    def extend(self, tokens: Iterable[int]) -> None:
        """Add any of these tokens that the reduced vocabulary lacks, and update its miss rate."""
        for token in tokens:
            # An image's tokens lie beyond the vocabulary, and are never drafted.
            is_missed = self._common_rows <= token < self._size and token not in self._held
            self._miss_rate += (is_missed - self._miss_rate) / _MEMORY_TOKENS
            if is_missed:
                self._hold(token)

    def _hold(self, token: int) -> None:
        """Put a token in the ring of this reply's own tokens, in the place of the oldest."""
        self._held.discard(int(self.own_tokens[self._next_row]))
        self._held.add(token)
        self.own_tokens[self._next_row] = token
        self._next_row = (self._next_row + 1) % len(self.own_tokens)
